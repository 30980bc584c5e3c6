"""Sandbox cgroups on cgroup v2, the unified hierarchy."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsec_events.model.errors import Unavailable
from dsec_events.model.spec import Spec, Usage
from dsec_nodes.backend import Load
from dsec_nodes.isolation import hierarchy, sysfs
from dsec_nodes.isolation.cgroups.base import (
    CPU_PERIOD_US,
    INIT_GROUP,
    LATENCY_WEIGHT,
    MIB,
    PREFIX,
    CgroupFds,
    Cgroups,
    add_qos_steps,
    cpu_quota_us,
    inits_memory_bytes,
    limit_pids,
    replace_cgroup,
)
from dsec_nodes.isolation.hierarchy import UNIFIED, counter, read, write
from dsec_nodes.isolation.plan import Plan

LEAF = "dsec-processes"
"""The child cgroup to which the processes of the node's own cgroup are moved."""
_ENABLE = " ".join(f"+{name}" for name in hierarchy.V2_CONTROLLERS)


class CgroupsV2(Cgroups):
    """On v2, the init is in a cgroup of the sandbox's name below `inits/`, with no controllers."""

    _WEIGHT = ("cpu.weight", 100)

    def __init__(self, folders: dict[str, str], pressure: str | None) -> None:
        super().__init__(folders, pressure)
        self._root = folders[UNIFIED]
        _enable_controllers(os.path.dirname(self._root))
        write(f"{self._root}/cgroup.subtree_control", _ENABLE)
        os.makedirs(f"{self._root}/inits", exist_ok=True)
        write(f"{self._root}/inits/memory.max", inits_memory_bytes())
        write(f"{self._root}/inits/cpu.weight", 100 * LATENCY_WEIGHT)
        # Starting a child in another cgroup needs write access to `cgroup.procs` of the target
        # and of the common ancestor. An init can reach no target but its own.
        os.chown(f"{self._root}/cgroup.procs", 0, INIT_GROUP)
        os.chmod(f"{self._root}/cgroup.procs", 0o664)
        self.counts_swap = os.path.exists(f"{self._root}/memory.swap.max")
        if not self.counts_swap and len(read("/proc/swaps").splitlines()) > 1:
            raise Unavailable(
                "memory limits would leak into swap, which this kernel does not account for; "
                "boot with swapaccount=1, or turn swap off"
            )

    def init_cgroup(self, name: str) -> str:
        return f"{self._root}/inits/{PREFIX}{name}"

    def remove(self, name: str) -> None:
        hierarchy.remove(self.init_cgroup(name))
        super().remove(name)

    def create(self, name: str) -> int:
        os.mkdir(f"{self._root}/{PREFIX}{name}")
        os.mkdir(self.init_cgroup(name))
        return os.open(self.init_cgroup(name), os.O_RDONLY | os.O_DIRECTORY)

    def limit_cpu(self, name: str, spec: Spec) -> None:
        write(f"{self.path_of('cpu', name)}/cpu.max", f"{cpu_quota_us(spec)} {CPU_PERIOD_US}")

    def limit(self, plan: Plan, name: str, spec: Spec, init_id: int) -> CgroupFds:
        commands = f"/cgroup/{UNIFIED}/{PREFIX}{name}"
        if self.counts_swap:
            plan.write(f"{commands}/memory.swap.max", 0)
        add_qos_steps(plan, commands, spec, *self._WEIGHT)
        return limit_on_v2(plan, commands, spec, init_id)

    def enter(self, plan: Plan, name: str, spec: Spec, init_id: int) -> None:
        """Nothing: the plan starts in the init's cgroup, and a workload can read all others."""

    def renew(self, plan: Plan, name: str, spec: Spec, init_id: int) -> CgroupFds:
        replace_cgroup(plan, commands := f"/cgroup/{UNIFIED}/{PREFIX}{name}")
        plan.write(f"{commands}/cpu.max", f"{cpu_quota_us(spec)} {CPU_PERIOD_US}")
        return self.limit(plan, name, spec, init_id)

    def freeze(self, name: str) -> bool:
        write(f"{self._root}/{PREFIX}{name}/cgroup.freeze", 1)
        return counter(f"{self._root}/{PREFIX}{name}/cgroup.events", "frozen") == 1

    def thaw(self, name: str) -> None:
        self._stop_swapping(name)  # an agent may have died in `swapping`
        write(f"{self._root}/{PREFIX}{name}/cgroup.freeze", 0)

    def freeze_commands(self, name: str, groups: Iterable[str]) -> None:
        for group in groups:
            write(f"{self.path_of(UNIFIED, name)}/{group}/cgroup.freeze", 1)

    def thaw_commands(self, name: str) -> None:
        for file in Path(self.path_of(UNIFIED, name)).glob("*/*/cgroup.freeze"):
            write(str(file), 0)

    def is_frozen(self, name: str) -> bool:
        return read(f"{self.path_of(UNIFIED, name)}/cgroup.freeze") == "1\n"

    @contextmanager
    def swapping(self, name: str) -> Iterator[tuple[str, str]]:
        """Allow swap only for the block. It has its own limit, which a workload must not gain."""
        commands = self.path_of(UNIFIED, name)
        limit = read(f"{commands}/memory.max").strip()
        if self.counts_swap:
            write(f"{commands}/memory.swap.max", limit)
        try:
            yield f"{commands}/memory.reclaim", limit
        finally:
            self._stop_swapping(name)

    def _stop_swapping(self, name: str) -> None:
        if self.counts_swap:
            write(f"{self.path_of(UNIFIED, name)}/memory.swap.max", 0)

    def memory_mb(self, name: str) -> float:
        return int(read(f"{self.path_of(UNIFIED, name)}/memory.current")) / MIB

    def swapped_bytes(self, name: str) -> int:
        return int(read(f"{self.path_of(UNIFIED, name)}/memory.swap.current"))

    def usage(self, name: str) -> Usage:
        commands = f"{self._root}/{PREFIX}{name}"
        peak = int(read(f"{commands}/memory.peak"))
        return Usage(counter(f"{commands}/cpu.stat", "usage_usec") / 1e6, peak / MIB)

    def cpu_quota(self, name: str) -> float:
        quota = read(f"{self.path_of('cpu', name)}/cpu.max").split()[0]
        return 0 if quota == "max" else int(quota) / CPU_PERIOD_US

    def cpu_seconds(self, name: str) -> tuple[float, float]:
        stat = hierarchy.counters(f"{self.path_of(UNIFIED, name)}/cpu.stat")
        return int(stat["usage_usec"]) / 1e6, int(stat["throttled_usec"]) / 1e6

    def threads(self, name: str) -> list[str]:
        groups = (group for group, _, _ in os.walk(self.path_of(UNIFIED, name)))
        return [thread for group in groups for thread in read(f"{group}/cgroup.threads").split()]

    def load(self) -> Load:
        used = int(read(f"{self._root}/memory.current"))
        cold = counter(f"{self._root}/memory.stat", "inactive_file")
        cpu_seconds = counter(f"{self._root}/cpu.stat", "usage_usec") / 1e6
        return Load(cpu_seconds, max(used - cold, 0) / MIB)


def limit_on_v2(plan: Plan, commands: str, spec: Spec, init_id: int) -> CgroupFds:
    """Add the steps that limit memory and processes, on a host or in a guest."""
    plan.write(f"{commands}/memory.max", spec.memory_mb * MIB)
    plan.write(f"{commands}/cgroup.subtree_control", "+pids")
    limit_pids(plan, commands, spec, init_id)
    for pool in ("work", "spare"):
        plan.write(f"{commands}/{pool}/cgroup.subtree_control", "+pids")
    # To move a persistent shell, the init must own the common ancestor's `cgroup.procs`.
    for ancestor in (commands, f"{commands}/work", f"{commands}/spare"):
        plan.chown(f"{ancestor}/cgroup.procs", init_id)
    oom_counter = plan.open(f"{commands}/memory.events", os.O_RDONLY)
    freezer = plan.open(f"{commands}/cgroup.freeze", os.O_RDONLY)
    return CgroupFds(commands, oom_counter, freezer, [], {sysfs.CGROUPS: commands})


def _enable_controllers(parent: str) -> None:
    """Enable the controllers for the children of `parent`.

    A v2 cgroup that delegates memory cannot hold processes, so they are first moved into `LEAF`.
    """
    for _ in range(10):  # they may fork meanwhile
        try:
            write(f"{parent}/cgroup.subtree_control", _ENABLE)
            return
        except OSError as error:
            if error.errno != errno.EBUSY:
                break
        os.makedirs(f"{parent}/{LEAF}", exist_ok=True)
        for pid in read(f"{parent}/cgroup.procs").split():
            with suppress(ProcessLookupError):
                write(f"{parent}/{LEAF}/cgroup.procs", pid)
    raise Unavailable(f"cgroup {parent} will not hand down its controllers; {hierarchy.DELEGATE}")
