"""The interface to a node's cgroups, and the code that cgroup v1 and v2 share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from dsec_events.model.errors import Unavailable
from dsec_events.model.spec import Spec, Usage
from dsec_nodes.backend import Load
from dsec_nodes.host.contention import CpuTimes
from dsec_nodes.isolation import hierarchy, node_limits
from dsec_nodes.isolation.hierarchy import UNIFIED, read, write
from dsec_nodes.isolation.plan import Plan, StepResult

SPARE_PIDS = 32
"""Pids for the init's own tasks, such as moving a file, once the workload has used all of its."""
INIT_GROUP = 1 << 30
"""The host group of every init. It is above all that useradd puts in /etc/subgid."""
MANY_SANDBOXES = 256
"""With fewer on a node, no kernel operation is slow enough to be worth a pool."""
CPU_PERIOD_US = 100_000  # the kernel's default
_CORES = os.cpu_count() or 1
MIB = 1 << 20
LATENCY_WEIGHT = 16  # times a standard sandbox's; the inits together have it too
_MAX_WEIGHT = 100  # times a standard sandbox's, which is all that v2 allows
_MAX_THREADS = 256  # whose waits are read one by one
_POOLS = ("work", "spare")
PREFIX = "sandbox-"  # keeps names apart from the kernel's files


class CgroupFds(NamedTuple):
    """What the init needs to put commands under the sandbox's limits."""

    commands: str
    """The cgroup that holds `work/` and `spare/`."""
    oom_counter: StepResult
    freezer: StepResult
    joins: list[StepResult]
    shown: dict[str, str]
    """The cgroups that the workload can read its limits from, by their mount points."""
    cpuacct: str | None = None
    """On v1, where the init makes a cgroup for each command whose CPU time it counts."""


class Cgroups(ABC):
    """Creates, limits, measures and freezes the cgroups of one backend's sandboxes, by name.

    Plans see each folder in `folders` at `/cgroup/KEY`. A sandbox has one memory cgroup and all
    inits share another, because the kernel's cost for each grows with the number of file systems
    mounted on the host.
    """

    counts_swap: bool
    _WEIGHT: tuple[str, int]
    """The name of the CPU weight file, and a standard sandbox's value in it."""

    def __init__(self, folders: dict[str, str], pressure: str | None) -> None:
        self.folders = folders
        self._pressure = pressure
        self._distinct = {folder: key for key, folder in folders.items()}  # v1 may co-mount
        self._roots = list(dict.fromkeys([*self._distinct, *([pressure] if pressure else [])]))

    @abstractmethod
    def init_cgroup(self, name: str) -> str:
        """The cgroup of a sandbox's init. It is the only record of which process that is."""

    @abstractmethod
    def limit(self, plan: Plan, name: str, spec: Spec, init_id: int) -> CgroupFds:
        """Add the steps that set up the sandbox's cgroups and limits to `plan`."""

    @abstractmethod
    def enter(self, plan: Plan, name: str, spec: Spec, init_id: int) -> None:
        """Add the part of `limit` that sets up the cgroups which `renew` keeps."""

    @abstractmethod
    def renew(self, plan: Plan, name: str, spec: Spec, init_id: int) -> CgroupFds:
        """Add the steps that replace each cgroup that a workload can read, with all its limits."""

    @abstractmethod
    def limit_cpu(self, name: str, spec: Spec) -> None:
        """Set the CPU quota. That visits every cgroup, so it runs in parallel with the plan."""

    @abstractmethod
    def usage(self, name: str) -> Usage: ...

    @abstractmethod
    def load(self) -> Load: ...

    @abstractmethod
    def create(self, name: str) -> int | None:
        """Create the top-level cgroups. Returns a descriptor of the v2 one to start the init in."""

    @abstractmethod
    def freeze(self, name: str) -> bool:
        """Freeze the workload but not the init. Repeat it until it returns True."""

    @abstractmethod
    def thaw(self, name: str) -> None: ...

    @abstractmethod
    def freeze_commands(self, name: str, groups: Iterable[str]) -> None:
        """Keep these `command_groups` of a frozen workload frozen when the rest is thawed."""

    @abstractmethod
    def thaw_commands(self, name: str) -> None: ...

    def thaw_for_kill(self, name: str) -> None:
        self.thaw(name)

    def command_groups(self, name: str) -> set[str]:
        """The cgroups that the init has made for commands and that have processes, as `work/0`."""
        top = Path(self.path_of("pids", name))
        files = (file for pool in _POOLS for file in top.glob(f"{pool}/*/cgroup.procs"))
        return {str(file.parent.relative_to(top)) for file in files if file.read_bytes()}

    @abstractmethod
    def is_frozen(self, name: str) -> bool:
        """Whether this or an earlier agent last told it to freeze."""

    @abstractmethod
    def swapping(self, name: str) -> AbstractContextManager[tuple[str, str]]:
        """Let the workload swap. Yields a file, and the value to write to reclaim all memory."""

    @abstractmethod
    def memory_mb(self, name: str) -> float: ...

    @abstractmethod
    def swapped_bytes(self, name: str) -> int: ...

    @abstractmethod
    def cpu_quota(self, name: str) -> float:
        """The workload's quota in CPUs, or 0 until it has one."""

    @abstractmethod
    def cpu_seconds(self, name: str) -> tuple[float, float]:
        """How long the workload has run, and how long it has been throttled."""

    @abstractmethod
    def threads(self, name: str) -> list[str]:
        """The ids of the workload's threads."""

    def cpu_times(self, name: str) -> CpuTimes:
        used, throttled = self.cpu_seconds(name)
        if (stalled := self.stalled_seconds(name, "cpu")) is not None:
            return CpuTimes(used, throttled, stalled)
        waits = {}
        for thread in self.threads(name)[-_MAX_THREADS:]:
            with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
                waits[thread] = int(read(f"/proc/{thread}/schedstat").split()[1]) / 1e9
        return CpuTimes(used, throttled, thread_waits=waits)

    def stalled_seconds(self, name: str, resource: str) -> float | None:
        """PSI's `full` time, in which all of its tasks waited for `resource`. None without PSI."""
        if self._pressure is not None:
            with suppress(FileNotFoundError):  # the sandbox is older than that folder
                pressure = read(f"{self._pressure}/{PREFIX}{name}/{resource}.pressure")
                return int(pressure.rpartition("=")[2]) / 1e6
        return None

    def set_cpu_weight(self, name: str, spec: Spec, sandboxes: float) -> None:
        """Set a sandbox's CPU weight to that of this many sandboxes with its `qos`."""
        if spec.qos != "best_effort":  # which has no weight
            file, standard = self._WEIGHT
            weight = sandboxes * (LATENCY_WEIGHT if spec.qos == "latency" else 1)
            write(f"{self.path_of('cpu', name)}/{file}", round(standard * min(weight, _MAX_WEIGHT)))

    def other_cgroups(self, name: str) -> set[str]:
        """The cgroups that a workload's process must join, outside the pids hierarchy."""
        roots = set(self._distinct)
        if self._pressure and os.path.isdir(f"{self._pressure}/{PREFIX}{name}"):
            roots.add(self._pressure)  # unless the sandbox is older than that folder
        return {f"{top}/{PREFIX}{name}" for top in roots} - {self.path_of("pids", name)}

    def is_reused(self, name: str) -> bool:
        """Whether `create` gave the sandbox a memory cgroup that has counted another's use."""
        return False

    def has_many_sandboxes(self) -> bool:
        return os.stat(self._folder("pids")).st_nlink > MANY_SANDBOXES  # a link for each child

    def require_qos(self, spec: Spec) -> None:
        if spec.qos == "best_effort" and not os.path.exists(f"{self._folder('cpu')}/cpu.idle"):
            raise Unavailable("this node's kernel has no cpu.idle, so it cannot run best_effort")

    def path_of(self, controller: str, name: str) -> str:
        """The cgroup in which a controller limits a sandbox."""
        return f"{self._folder(controller)}/{PREFIX}{name}"

    def _folder(self, controller: str) -> str:
        return self.folders.get(controller) or self.folders[UNIFIED]

    def is_init_cgroup(self, name: str, membership: str) -> bool:
        """Whether a process with this `/proc/PID/cgroup` is in the sandbox's `init_cgroup`."""
        node = os.path.basename(next(iter(self._distinct)))
        cgroup = self.init_cgroup(name)
        return f"{cgroup[cgroup.rindex(f'/{node}/') :]}\n" in membership

    def names(self) -> set[str]:
        entries = (entry for folder in self._roots for entry in os.listdir(folder))
        return {entry.removeprefix(PREFIX) for entry in entries if entry.startswith(PREFIX)}

    def remove(self, name: str) -> None:
        # Remove the usual children by name, as listing a cgroup's many files is slow.
        parent = self.path_of("pids", name)
        for usual in ("work/0", "work", "spare"):
            hierarchy.remove(f"{parent}/{usual}")
        hierarchy.remove(parent)

    def close(self) -> None:
        with suppress(FileNotFoundError):
            if not self.names():
                for folder in self._roots:
                    hierarchy.remove(folder)


def cpu_quota_us(spec: Spec) -> int:
    quota = round(min(spec.cpus, _CORES) * CPU_PERIOD_US)
    return int(min(quota, node_limits.cpu_quota() * CPU_PERIOD_US))  # or v1 would refuse it


def inits_memory_bytes() -> int:
    return node_limits.memory().total_mb * MIB // 2


def replace_cgroup(plan: Plan, cgroup: str) -> None:
    plan.call("remove_cgroup", cgroup)
    plan.mkdir(cgroup)


def add_qos_steps(plan: Plan, cgroup: str, spec: Spec, weight: str, standard: int) -> None:
    if spec.qos == "best_effort":
        plan.write(f"{cgroup}/cpu.idle", 1)
    elif spec.qos == "latency":
        plan.write(f"{cgroup}/{weight}", standard * LATENCY_WEIGHT)


def limit_pids(plan: Plan, parent: str, spec: Spec, init_id: int) -> None:
    for pool, count in (("work", spec.pids), ("spare", SPARE_PIDS)):
        plan.mkdir(f"{parent}/{pool}")
        plan.write(f"{parent}/{pool}/pids.max", count)
        plan.chown(f"{parent}/{pool}", init_id)
