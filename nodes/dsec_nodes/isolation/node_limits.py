"""The CPUs and memory that a node has: the host's, or less in a pod or a unit with limits.

/proc shows the host's in any case, so this also reads the cgroups above the node. It reads their
limits once.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dsec_nodes.host import resources
from dsec_nodes.host.contention import CORES
from dsec_nodes.isolation import hierarchy


class _MemoryFiles(NamedTuple):
    limit: str
    used: str
    reclaimable: tuple[str, ...]
    """The counters in `memory.stat` of what `MemAvailable` also counts as free."""


_V1 = _MemoryFiles(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _MemoryFiles(
    "memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
)


def cores() -> int:
    """How many CPUs the node can keep busy, rounded up."""
    return math.ceil(min(CORES, cpu_quota()))


@cache
def cpu_quota() -> float:
    """The lowest quota above the node, in CPUs."""
    lowest = math.inf
    for cgroup in hierarchy.own_and_above("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match " ".join(_text(cgroup / name) for name in names).split():
            case [quota, period] if quota.isdigit():
                lowest = min(lowest, int(quota) / int(period))
    return lowest


def memory() -> resources.Memory:
    found = resources.memory()
    for cgroup, files, limit in _memory_limits():
        counters = hierarchy.counters(f"{cgroup}/memory.stat")
        used = int(_text(cgroup / files.used)) - sum(int(counters[n]) for n in files.reclaimable)
        found = found._replace(
            total_mb=min(found.total_mb, limit >> 20),
            available_mb=min(found.available_mb, max(limit - used, 0) >> 20),
        )
    return found


@cache
def _memory_limits() -> list[tuple[Path, _MemoryFiles, int]]:
    host_bytes = resources.memory().total_mb << 20
    return [
        (cgroup, files, int(limit))
        for cgroup in hierarchy.own_and_above("memory")
        for files in (_V1, _V2)
        if (limit := _text(cgroup / files.limit)).isdigit() and int(limit) < host_bytes
    ]


def _text(file: Path) -> str:
    return file.read_text().strip() if file.exists() else ""
