"""Finds idle sandboxes: those past their `idle_timeout`, and candidates for a pause.

One is idle while no call is under way on it or its peers, and none of them computes. CPU time is
read only when something is about to depend on it, so most sandboxes cost nothing here.
"""

import heapq
import time
from collections.abc import Iterable
from contextlib import suppress

from dsec_events.api.assignments import AttemptRef, ReclaimCandidate
from dsec_events.model.errors import Error
from dsec_nodes.agent.local_sandbox import LocalSandbox
from dsec_nodes.agent.pause import JUST_ACTIVE_SECONDS

MAX_OVERDUE = 1000
MAX_CANDIDATES = 128
"""Candidates of each quality of service, so that those which reclaim skips hide no others."""
REMEASURE_SECONDS = 30.0
"""How often an idle sandbox's memory is measured again. What it left running may still grow."""
MAX_IDLE_TIMEOUTS = 4
"""After this many `idle_timeout`s without a call, even a sandbox that computes is abandoned."""
READINGS = 10
"""How often a sandbox's CPU time is read in one `idle_timeout`."""
MIN_GAP_SECONDS = 0.5
MAX_CANDIDATE_GAP_SECONDS = 3.0
"""How old the reading of a sandbox that is offered for a pause can be."""


def overdue(sandboxes: Iterable[LocalSandbox]) -> list[AttemptRef]:
    """The sandboxes that have been idle for longer than their `idle_timeout`."""
    now = time.monotonic()
    return [
        sandbox.ref
        for sandbox in sandboxes
        if (since := sandbox.idle_since) is not None
        and (timeout := sandbox.record.spec.idle_timeout) is not None
        and now - since > timeout / READINGS
        and (sandbox.pause is None or sandbox.pause.explicit_since is None)
        and _is_overdue(sandbox, now, since, timeout)
    ][:MAX_OVERDUE]


def discount_idle_time(sandboxes: Iterable[LocalSandbox], since: float) -> None:
    """Do not count the time from `since` until now as idle, as no call could arrive."""
    now = time.monotonic()
    for sandbox in sandboxes:
        if sandbox.session is not None:
            sandbox.session.discount_idle_time(since)
        if computed_at := sandbox.activity.computed_at:
            sandbox.activity.computed_at += now - max(since, computed_at)


def _is_overdue(sandbox: LocalSandbox, now: float, since: float, timeout: float) -> bool:
    if now - since > MAX_IDLE_TIMEOUTS * timeout:
        return True
    late = now - _active_at(sandbox, since) > timeout
    _read_cpu_time(sandbox, now, since, gap=0 if late else timeout / READINGS)
    return _has_two_readings(sandbox, since) and now - _active_at(sandbox, since) > timeout


def _active_at(sandbox: LocalSandbox, idle_since: float) -> float:
    return max(idle_since, *(each.activity.computed_at for each in sandbox.active_with))


def _has_two_readings(sandbox: LocalSandbox, idle_since: float) -> bool:
    """Whether there have been two readings since its last call."""
    return sandbox.activity.read_at >= idle_since and sandbox.activity.computing is not None


def _read_cpu_time(sandbox: LocalSandbox, now: float, idle_since: float, gap: float) -> None:
    activity = sandbox.activity
    if now - activity.read_at >= max(gap, MIN_GAP_SECONDS) or activity.read_at < idle_since:
        assert sandbox.instance is not None
        with suppress(OSError, Error):  # it has died, as its session will notice
            times = sandbox.instance.cpu_times()
            activity.add(now, times, idle_since=idle_since, cpus=sandbox.record.spec.cpus)


class ReclaimCandidates:
    """Picks the sandboxes that are best to pause. Only those are measured, and seldom.

    A sandbox that computes is listed too, with an idle time of zero.
    """

    def __init__(self) -> None:
        self._measured: dict[LocalSandbox, tuple[float, float]] = {}  # when, and MiB

    def among(self, sandboxes: Iterable[LocalSandbox]) -> list[ReclaimCandidate]:
        now = time.monotonic()
        idle = {
            sandbox: since
            for sandbox in sandboxes
            if (since := sandbox.idle_since) is not None
            and now - since >= JUST_ACTIVE_SECONDS
            and not sandbox.paused
        }
        earlier, self._measured = self._measured, {}
        candidates = []
        for qos in ("best_effort", "standard", "latency"):
            active = {s: _active_at(s, at) for s, at in idle.items() if s.record.spec.qos == qos}
            for sandbox in heapq.nsmallest(MAX_CANDIDATES, active, key=active.__getitem__):
                since = idle[sandbox]
                gap = min((now - active[sandbox]) / 4, MAX_CANDIDATE_GAP_SECONDS)
                _read_cpu_time(sandbox, now, since, gap)
                if not _has_two_readings(sandbox, since):
                    continue
                active_at = _active_at(sandbox, since)
                at, memory_mb = earlier.get(sandbox, (0.0, 0.0))
                if at < max(active_at, now - REMEASURE_SECONDS):
                    assert sandbox.instance is not None
                    with suppress(OSError):  # it has died, as its session will notice
                        at, memory_mb = now, round(sandbox.instance.memory_mb(), 1)
                self._measured[sandbox] = at, memory_mb
                seconds = 0.0 if sandbox.activity.computing else round(now - active_at, 1)
                candidates.append(
                    ReclaimCandidate(sandbox.ref, seconds, memory_mb, qos == "best_effort")
                )
        return candidates
