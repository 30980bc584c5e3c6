"""What a heartbeat says about all of a node's sandboxes.

Finding that out visits each one, so a node that holds thousands does not do it for every heartbeat.
"""

import time
from typing import NamedTuple

from dsec_events.api.assignments import AttemptRef, ReclaimCandidate
from dsec_nodes.agent import idleness
from dsec_nodes.agent.reconciler import Reconciler

MAX_TIME_FRACTION = 0.004
"""Of a CPU, for looking for idle sandboxes while nothing comes of it."""


class Totals(NamedTuple):
    paused: int = 0
    asked_cpus: float = 0.0
    asked_memory_mb: int = 0


class Census:
    def __init__(self, sandboxes: Reconciler) -> None:
        self._sandboxes = sandboxes
        self._candidates = idleness.ReclaimCandidates()
        self._totals, self._counted_at = Totals(), (0, 0)
        self._search_due = 0.0

    def totals(self, reports: int) -> Totals:
        """Count again if a sandbox has arrived or the node has made more `reports`."""
        if self._counted_at != (now := (len(self._sandboxes), reports)):
            awake = [each.record.spec for each in self._sandboxes if not each.paused]
            paused = len(self._sandboxes) - len(awake)
            if paused > self._totals.paused:  # more may be due
                self._search_due = 0.0
            cpus, memory_mb = sum(s.cpus for s in awake), sum(s.memory_mb for s in awake)
            self._totals, self._counted_at = Totals(paused, cpus, memory_mb), now
        return self._totals

    def idle(
        self, *, may_end: bool, may_pause: bool, urgent: bool
    ) -> tuple[list[AttemptRef], list[ReclaimCandidate]]:
        """The sandboxes that are past their `idle_timeout`, and the candidates for a pause.

        Between two searches there are none, as old findings could end a sandbox that is in use.
        """
        if (now := time.monotonic()) < self._search_due and not urgent:
            return [], []
        began = time.thread_time()
        overdue = idleness.overdue(self._sandboxes if may_end else ())
        cold = self._candidates.among(self._sandboxes if may_pause else ())
        self._search_due = now + (0 if overdue else time.thread_time() - began) / MAX_TIME_FRACTION
        return overdue, cold
