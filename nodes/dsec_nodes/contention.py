"""Works out how long a sandbox has waited for CPUs that others held, from the kernel's counters."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
MAX_SPREAD = 8
"""The most CPUs over which one wait is taken to have moved between two readings."""


@dataclass(frozen=True, slots=True)
class CpuTimes:
    """One reading of a sandbox's counters, in seconds since its start."""

    used: float = 0.0
    throttled: float = 0.0
    """By its own quota, summed over the CPUs."""
    stalled: float = 0.0
    """PSI's `full`: it had a runnable thread on a CPU and none running there. So it leaves out a
    wait behind the sandbox's own threads. It includes throttling, and it is a mean over CPUs."""
    thread_waits: Mapping[str, float] = field(default_factory=dict)
    """Without PSI: how long each living thread has waited for a CPU, for whatever reason."""

    def thread_waits_since(self, before: "CpuTimes") -> float:
        earlier = before.thread_waits
        return sum(max(wait - earlier.get(id, 0.0), 0.0) for id, wait in self.thread_waits.items())


class Contention:
    """Adds up the time that a sandbox loses to others, from one reading to the next.

    As `stalled` is a mean, the time lost lies between it and a multiple of it: a thread that waits
    on two CPUs in turn shows half of its wait. Within that range, all is lost that the sandbox's
    CPU time does not explain. Only a sleep that shares an interval with a wait gains by that.
    """

    def __init__(self, cpus: float, now: float, first: CpuTimes, cores: int = CORES) -> None:
        self._quota = min(cpus, cores)
        # A command is held to `cpus` cores. The init and other commands may be on another.
        self._spread = min(math.ceil(cpus) + 1, cores, MAX_SPREAD)
        self._began, self._first = now, first
        self._at, self._last = now, first
        self._lost = self._lost_last = 0.0

    @property
    def used(self) -> float:
        """The sandbox's CPU time between the first reading and the last."""
        return self._last.used - self._first.used

    @property
    def lost(self) -> float:
        """Never more than leaves the sandbox the time that its own quota would have cost it."""
        return max(min(self._lost, self._at - self._began - self.used / self._quota), 0.0)

    def add(self, now: float, times: CpuTimes) -> None:
        last, seconds = self._last, now - self._at
        throttled = times.throttled - last.throttled
        least = times.stalled - last.stalled - throttled
        most = max(least * self._spread, times.thread_waits_since(last) - throttled)
        lost = min(max(least, min(most, seconds - (times.used - last.used))), seconds)
        # The kernel counts a throttle when it ends, so the last interval may have had its start.
        self._lost += max(lost, -self._lost_last)
        self._at, self._last, self._lost_last = now, times, max(lost, 0.0)
