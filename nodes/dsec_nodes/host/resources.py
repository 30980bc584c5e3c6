"""The host's CPUs, memory and disk: their size, and how much is free."""

import platform
import resource
import shutil
from pathlib import Path
from typing import NamedTuple

from dsec_events.model.spec import FEATURES, Capacity, Spec

CPUINFO = Path("/proc/cpuinfo")
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "model name", "stepping", "microcode", "flags")


class Memory(NamedTuple):
    total_mb: int
    available_mb: int
    swap_mb: int
    swap_free_mb: int


def capacity(
    folder: Path, backends: tuple[str, ...], max_sandboxes: int, *, cpus: int, memory_mb: int
) -> Capacity:
    return Capacity(
        features=FEATURES,
        backends=backends,
        cpus=cpus,
        memory_mb=memory_mb,
        # Sandboxes' disks are sparse, so even a small host can give one the default size.
        disk_mb=max(shutil.disk_usage(folder).total >> 20, Spec(image="any").disk_mb),
        sandboxes=max_sandboxes,
        architecture=platform.machine(),
    )


def identity() -> list[str]:
    """The CPU's model and features, and the kernel. A VM's snapshot is safe only on the same."""
    first_cpu = CPUINFO.read_text().partition("\n\n")[0].splitlines()
    described = [line for line in first_cpu if line.partition(":")[0].strip() in _CPU_FIELDS]
    return [*described, platform.release(), platform.version()]


def raise_file_limit() -> None:
    """Raise the soft limit, usually 1,024, as each sandbox and connection takes descriptors."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def memory() -> Memory:
    with open("/proc/meminfo", "rb", buffering=0) as file:
        words = file.read(1024).split()
    keys = b"MemTotal:", b"MemAvailable:", b"SwapTotal:", b"SwapFree:"
    return Memory(*(int(words[words.index(key) + 1]) >> 10 for key in keys))


def stalled_percent() -> float:
    """How much of the last ten seconds all work waited for memory; 0 on a kernel without PSI."""
    try:
        with open("/proc/pressure/memory", "rb", buffering=0) as file:
            words = file.read(256).split()
    except OSError:
        return 0.0
    return float(words[words.index(b"full") + 1].removeprefix(b"avg10="))


def disk_free_mb(folder: Path) -> int:
    return shutil.disk_usage(folder).free >> 20
