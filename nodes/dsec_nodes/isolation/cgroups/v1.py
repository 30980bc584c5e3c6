"""Sandbox cgroups on cgroup v1, where each controller has its own hierarchy."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dsec_events.model.spec import Spec, Usage
from dsec_nodes.backend import Load
from dsec_nodes.isolation import hierarchy, sysfs
from dsec_nodes.isolation.cgroups.base import (
    CPU_PERIOD_US,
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
from dsec_nodes.isolation.cgroups.memory_pool import MemoryCgroupPool
from dsec_nodes.isolation.hierarchy import counter, read, write
from dsec_nodes.isolation.plan import Plan


class CgroupsV1(Cgroups):
    """On v1, the init is in its sandbox's pids cgroup, above the limited `work` and `spare`.

    If the host also mounts v2, the init starts in a cgroup there. That one has no controllers, and
    only reports how long the sandbox waits for a CPU.
    """

    _WEIGHT = ("cpu.shares", 1024)

    def __init__(self, folders: dict[str, str], pressure: str | None) -> None:
        super().__init__(folders, pressure)
        self._pool = MemoryCgroupPool(folders["memory"])
        self._reused: set[str] = set()
        # Another controller in the same hierarchy would carry its own state over.
        self._reuses = list(folders.values()).count(folders["memory"]) == 1
        inits = f"{folders['memory']}/inits"
        os.makedirs(inits, exist_ok=True)
        write(f"{inits}/memory.limit_in_bytes", inits_memory_bytes())
        # Beside the sandboxes, as `cpu.idle` only counts between siblings.
        os.makedirs(f"{folders['cpu']}/inits", exist_ok=True)
        write(f"{folders['cpu']}/inits/cpu.shares", 1024 * LATENCY_WEIGHT)
        self.counts_swap = os.path.exists(f"{inits}/memory.memsw.limit_in_bytes")

    def init_cgroup(self, name: str) -> str:
        return f"{self.folders['pids']}/{PREFIX}{name}"

    def create(self, name: str) -> int | None:
        for folder in self._roots:
            cgroup = f"{folder}/{PREFIX}{name}"
            if folder == self.folders["memory"] and self._pool.reuse(cgroup):
                self._reused.add(name)
            else:
                os.mkdir(cgroup)
        if self._pressure is None:
            return None
        return os.open(f"{self._pressure}/{PREFIX}{name}", os.O_RDONLY | os.O_DIRECTORY)

    def is_reused(self, name: str) -> bool:
        return name in self._reused

    def remove(self, name: str) -> None:
        super().remove(name)  # which fails while the sandbox has any process
        if self._reuses and self.has_many_sandboxes():
            self._pool.keep(self.path_of("memory", name))
        for folder in self._roots:
            hierarchy.remove(f"{folder}/{PREFIX}{name}")
        self._reused.discard(name)

    def close(self) -> None:
        with suppress(FileNotFoundError):
            self._pool.clear()
        super().close()

    def limit_cpu(self, name: str, spec: Spec) -> None:
        write(f"{self.path_of('cpu', name)}/cpu.cfs_quota_us", cpu_quota_us(spec))

    def limit(self, plan: Plan, name: str, spec: Spec, init_id: int) -> CgroupFds:
        self.enter(plan, name, spec, init_id)
        return self._limit_workload(plan, name, spec, init_id)

    def enter(self, plan: Plan, name: str, spec: Spec, init_id: int) -> None:
        pids = f"/cgroup/pids/{PREFIX}{name}"
        # Through `tasks`, a thread moves itself without the lock that stalls every fork.
        plan.write(f"{pids}/tasks", 0)
        plan.write("/cgroup/memory/inits/tasks", 0)
        plan.write("/cgroup/cpu/inits/tasks", 0)
        limit_pids(plan, pids, spec, init_id)

    def renew(self, plan: Plan, name: str, spec: Spec, init_id: int) -> CgroupFds:
        for key in {self.folders[key]: key for key in sysfs.V1_CGROUPS}.values():
            replace_cgroup(plan, f"/cgroup/{key}/{PREFIX}{name}")
        plan.write(f"/cgroup/cpu/{PREFIX}{name}/cpu.cfs_quota_us", cpu_quota_us(spec))
        return self._limit_workload(plan, name, spec, init_id)

    def _limit_workload(self, plan: Plan, name: str, spec: Spec, init_id: int) -> CgroupFds:
        pids, memory, cpu = (f"/cgroup/{key}/{PREFIX}{name}" for key in ("pids", "memory", "cpu"))
        joins = []
        for key in self._distinct.values():
            if key != "pids":
                joins.append(plan.open(f"/cgroup/{key}/{PREFIX}{name}/tasks", os.O_WRONLY))
        plan.write(f"{memory}/memory.limit_in_bytes", spec.memory_mb * MIB)
        if self.counts_swap:
            plan.write(f"{memory}/memory.memsw.limit_in_bytes", spec.memory_mb * MIB)
        else:
            plan.write(f"{memory}/memory.swappiness", 0)
        add_qos_steps(plan, cpu, spec, *self._WEIGHT)
        oom_counter = plan.open(f"{memory}/memory.oom_control", os.O_RDONLY)
        freezer = plan.open(f"/cgroup/freezer/{PREFIX}{name}/freezer.self_freezing", os.O_RDONLY)
        cpuacct = f"/cgroup/cpuacct/{PREFIX}{name}"
        plan.chown(cpuacct, init_id)
        shown = {
            f"{sysfs.CGROUPS}/{key}": f"/cgroup/{key}/{PREFIX}{name}" for key in sysfs.V1_CGROUPS
        }
        return CgroupFds(pids, oom_counter, freezer, joins, shown, cpuacct)

    def freeze(self, name: str) -> bool:
        state = f"{self.path_of('freezer', name)}/freezer.state"
        write(state, "FROZEN")
        return read(state) == "FROZEN\n"

    def thaw(self, name: str) -> None:
        write(f"{self.path_of('freezer', name)}/freezer.state", "THAWED")

    def freeze_commands(self, name: str, groups: Iterable[str]) -> None:
        """Their threads move to a cgroup below the sandbox's freezer, and stay there."""
        os.makedirs(commands := self._commands_freezer(name), exist_ok=True)
        write(f"{commands}/freezer.state", "FROZEN")
        for group in groups:
            for thread in Path(self.path_of("pids", name), group, "tasks").read_text().split():
                with suppress(ProcessLookupError):
                    write(f"{commands}/tasks", thread)

    def thaw_commands(self, name: str) -> None:
        with suppress(FileNotFoundError):
            write(f"{self._commands_freezer(name)}/freezer.state", "THAWED")

    def thaw_for_kill(self, name: str) -> None:
        """On v1, SIGKILL does not end a frozen process."""
        self.thaw_commands(name)
        self.thaw(name)

    def _commands_freezer(self, name: str) -> str:
        return f"{self.path_of('freezer', name)}/commands"

    def is_frozen(self, name: str) -> bool:
        return read(f"{self.path_of('freezer', name)}/freezer.self_freezing") == "1\n"

    @contextmanager
    def swapping(self, name: str) -> Iterator[tuple[str, str]]:
        # One limit covers memory and swap together, so this never has to be taken back.
        if self.counts_swap:
            write(f"{self.path_of('memory', name)}/memory.swappiness", 100)
        yield f"{self.path_of('memory', name)}/memory.force_empty", "1"

    def memory_mb(self, name: str) -> float:
        return int(read(f"{self.path_of('memory', name)}/memory.usage_in_bytes")) / MIB

    def swapped_bytes(self, name: str) -> int:
        return counter(f"{self.path_of('memory', name)}/memory.stat", "total_swap")

    def usage(self, name: str) -> Usage:
        return Usage(
            int(read(f"{self.path_of('cpuacct', name)}/cpuacct.usage")) / 1e9,
            int(read(f"{self.path_of('memory', name)}/memory.max_usage_in_bytes")) / MIB,
        )

    def cpu_quota(self, name: str) -> float:
        return max(int(read(f"{self.path_of('cpu', name)}/cpu.cfs_quota_us")), 0) / CPU_PERIOD_US

    def cpu_seconds(self, name: str) -> tuple[float, float]:
        used = int(read(f"{self.path_of('cpuacct', name)}/cpuacct.usage"))
        return used / 1e9, counter(f"{self.path_of('cpu', name)}/cpu.stat", "throttled_time") / 1e9

    def threads(self, name: str) -> list[str]:
        threads = read(f"{self.path_of('freezer', name)}/tasks").split()
        with suppress(FileNotFoundError):
            threads += read(f"{self._commands_freezer(name)}/tasks").split()
        return threads

    def load(self) -> Load:
        memory = self.folders["memory"]
        used = int(read(f"{memory}/memory.usage_in_bytes"))
        cold = counter(f"{memory}/memory.stat", "total_inactive_file")
        cpu_seconds = int(read(f"{self.folders['cpuacct']}/cpuacct.usage")) / 1e9
        return Load(cpu_seconds, max(used - cold, 0) / MIB)
