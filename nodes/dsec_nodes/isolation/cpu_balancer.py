"""Moves commands that share a core to cores that are idle.

The init pins each command to `cpus` cores, so that `nproc` shows that many. The kernel then cannot
move it, so this does. A command keeps the number of its cores.
"""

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
_STATE, _PROCESSOR = 0, 36  # in /proc/PID/stat, after the name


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
        threads: defaultdict[_Pinned, list[int]] = defaultdict(list)
        running: defaultdict[int, set[_Pinned]] = defaultdict(set)
        for sandbox in self._active():
            for thread, cores, core in self._threads(sandbox):
                threads[pinned := _Pinned(sandbox, cores)].append(thread)
                if core is not None and core not in idle:
                    running[core].add(pinned)
        for core, sharing in running.items():
            for pinned in [*sharing][1:]:
                if pinned in threads and (free := idle - pinned.cores):
                    idle = idle - {target := min(free)}
                    for thread in threads.pop(pinned):
                        with suppress(OSError):  # it has ended
                            os.sched_setaffinity(thread, pinned.cores - {core} | {target})

    def _active(self) -> list[str]:
        """The sandboxes that have used a CPU since the last call."""
        before, self._used = self._used, {}
        for name in self._cgroups.names():
            with suppress(OSError):  # it is starting or ending
                self._used[name] = self._cgroups.cpu_seconds(name)[0]
        return [name for name, used in self._used.items() if used != before.get(name)]

    def _threads(self, sandbox: str) -> Iterator[tuple[int, frozenset[int], int | None]]:
        """Each thread, its affinity, and the core that it runs on or waits for, if any."""
        with suppress(OSError):  # the sandbox is ending
            for thread in map(int, self._cgroups.threads(sandbox)):
                with suppress(FileNotFoundError, ProcessLookupError):
                    stat = Path(f"/proc/{thread}/task/{thread}/stat").read_bytes()
                    fields = stat.rpartition(b")")[2].split()
                    core = int(fields[_PROCESSOR]) if fields[_STATE] == b"R" else None
                    yield thread, frozenset(os.sched_getaffinity(thread)), core


def _ticks() -> dict[int, tuple[int, int]]:
    """For each core, its idle time and all of its time."""
    ticks = {}
    for name, *counts in map(str.split, Path("/proc/stat").read_text().splitlines()[1:]):
        if not name.startswith("cpu"):
            break
        times = [*map(int, counts[:8])]  # the rest, the guests', are part of these
        ticks[int(name.removeprefix("cpu"))] = times[3] + times[4], sum(times)
    return ticks
