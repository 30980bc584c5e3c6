"""The machine under the agent: how large it is, and whether it can take one more sandbox."""

import os
import resource
import shutil
from pathlib import Path

from dsec_events.spec import Capacity, Spec

MEMORY_RESERVE = 0.05
"""The part of the host's memory that must be free for a new sandbox to be taken."""
DISK_RESERVE_MB = 256


def capacity(folder: Path, backends: tuple[str, ...], max_sandboxes: int) -> Capacity:
    return Capacity(
        backends=backends,
        cpus=len(os.sched_getaffinity(0)),
        memory_mb=_memory_mb()[0],
        # Sandboxes' disks are sparse, so even a small host can give one the default size.
        disk_mb=max(shutil.disk_usage(folder).total >> 20, Spec(image="any").disk_mb),
        sandboxes=max_sandboxes,
    )


def raise_file_limit() -> None:
    """Each sandbox and each connection takes descriptors, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def shortage(folder: Path) -> str | None:
    """What the host is running out of, if anything."""
    total_mb, available_mb = _memory_mb()
    if available_mb < total_mb * MEMORY_RESERVE:
        return "short of memory"
    if shutil.disk_usage(folder).free >> 20 < DISK_RESERVE_MB:
        return "short of disk space"
    return None


def _memory_mb() -> tuple[int, int]:
    """In all, and available."""
    with open("/proc/meminfo", "rb", buffering=0) as file:
        words = file.read(256).split()
    total, available = (
        int(words[words.index(key) + 1]) for key in (b"MemTotal:", b"MemAvailable:")
    )
    return total >> 10, available >> 10
