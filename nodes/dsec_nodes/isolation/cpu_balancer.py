"""Moves commands that share a core to cores that are idle.

The init pins each command to `cpus` cores, so that `nproc` shows that many. The kernel then cannot
move it, so this does. A command keeps the number of its cores, and any that it visibly chose.
"""

import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dsec_nodes.isolation.cgroups import Cgroups

INTERVAL_SECONDS = 0.25
MAX_CPU_SHARE = 0.01
"""Of one CPU, for the balancer itself. So on a full node it looks less often."""
_IDLE_ABOVE, _BUSY_BELOW = 0.7, 0.1  # parts of an interval for which a core was idle
_STATE, _SESSION, _PROCESSOR = 0, 3, 36  # in /proc/PID/stat, after the name


class _Thread(NamedTuple):
    id: int
    session: int
    cores: frozenset[int]
    core: int | None
    """The one that it runs on or waits for."""


class _Pinned(NamedTuple):
    """The threads of a sandbox that have one affinity. They move together, as children inherit."""

    sandbox: str
    cores: frozenset[int]


class CpuBalancer:
    """Works in a thread, until `close`."""

    def __init__(self, cgroups: Cgroups) -> None:
        self._cgroups = cgroups
        self._used: dict[str, float] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="cpu-balancer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        before, spent = _ticks(), 0.0
        while not self._closing.wait(max(INTERVAL_SECONDS, spent / MAX_CPU_SHARE)):
            began, now = time.thread_time(), _ticks()
            idleness = {
                core: (now[core][0] - before[core][0]) / max(now[core][1] - before[core][1], 1)
                for core in os.sched_getaffinity(0) & now.keys() & before.keys()
            }
            idle = {core for core, part in idleness.items() if part > _IDLE_ABOVE}
            if idle and min(idleness.values()) < _BUSY_BELOW:
                with suppress(FileNotFoundError):  # the node's cgroups have been removed
                    self.spread(idle)
            before, spent = now, time.thread_time() - began

    def spread(self, idle: set[int]) -> None:
        """Give one of these cores to each that runs on a core beside another, while they last."""
        movable: defaultdict[_Pinned, list[int]] = defaultdict(list)
        running: defaultdict[int, set[_Pinned]] = defaultdict(set)
        for sandbox in self._active():
            with suppress(OSError):  # it is ending
                threads = [*self._threads(sandbox)]
                chosen = _chosen(threads, math.ceil(self._cgroups.cpu_quota(sandbox)))
                for thread in threads:
                    pinned = _Pinned(sandbox, thread.cores)
                    if thread.cores not in chosen:
                        movable[pinned].append(thread.id)
                    if thread.core is not None and thread.core in thread.cores - idle:
                        running[thread.core].add(pinned)
        for core, sharing in running.items():
            for pinned in sorted(sharing, key=movable.__contains__)[1:]:
                if pinned in movable and (free := idle - pinned.cores):
                    idle = idle - {target := min(free)}
                    _move(movable.pop(pinned), pinned.cores, pinned.cores - {core} | {target})

    def _active(self) -> list[str]:
        """The sandboxes that have used a CPU since the last call."""
        before, self._used = self._used, {}
        for name in self._cgroups.names():
            with suppress(OSError):  # it is starting or ending
                self._used[name] = self._cgroups.cpu_seconds(name)[0]
        return [name for name, used in self._used.items() if used != before.get(name)]

    def _threads(self, sandbox: str) -> Iterator[_Thread]:
        for id in map(int, self._cgroups.threads(sandbox)):
            with suppress(FileNotFoundError, ProcessLookupError):
                fields = Path(f"/proc/{id}/task/{id}/stat").read_bytes().rpartition(b")")[2].split()
                core = int(fields[_PROCESSOR]) if fields[_STATE] == b"R" else None
                yield _Thread(id, int(fields[_SESSION]), frozenset(os.sched_getaffinity(id)), core)


def _chosen(threads: list[_Thread], cpus: int) -> set[frozenset[int]]:
    """The affinities that show a workload's own choice: the init gives a command one, of `cpus`."""
    by_command: defaultdict[int, set[frozenset[int]]] = defaultdict(set)
    for thread in threads:
        by_command[thread.session].add(thread.cores)
    return {
        cores
        for seen in by_command.values()
        for cores in seen
        if len(seen) > 1 or len(cores) != cpus
    }


def _move(threads: list[int], old: frozenset[int], new: frozenset[int]) -> None:
    for thread in threads:
        with suppress(OSError):  # it has ended
            if os.sched_getaffinity(thread) == old:  # else it has chosen meanwhile
                os.sched_setaffinity(thread, new)


def _ticks() -> dict[int, tuple[int, int]]:
    """For each core, its idle time and all of its time."""
    ticks = {}
    for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()[1:]):
        if not name.startswith("cpu"):
            break
        times = [*map(int, counts[:8])]  # the rest, the guests', are part of these
        ticks[int(name.removeprefix("cpu"))] = times[3] + times[4], sum(times)
    return ticks
