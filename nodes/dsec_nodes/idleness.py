"""Which of a node's sandboxes are idle: past their timeout, or just enough to be paused."""

import heapq
import time
from collections.abc import Iterable
from contextlib import suppress

from dsec_events.orders import Cold, Identity
from dsec_nodes.pause import JUST_ACTIVE_SECONDS
from dsec_nodes.resident import Resident

MAX_OVERDUE = 1000
MAX_COLD = 128
"""Of each quality of service, so that those which reclaim passes over hide no others."""
REMEASURE_SECONDS = 30.0
"""For a sandbox that stays idle. What it left running may still grow."""


def overdue(residents: Iterable[Resident]) -> list[Identity]:
    """Those that have been idle for longer than their `idle_timeout`."""
    now = time.monotonic()
    return [
        resident.deed.sandbox
        for resident in residents
        if resident.session is not None
        and (since := resident.session.idle_since) is not None
        and (timeout := resident.deed.spec.idle_timeout) is not None
        and now - since > timeout
        and (resident.pause is None or resident.pause.held_since is None)
    ][:MAX_OVERDUE]


class Coldest:
    """Names the best to pause. Only those are measured, and seldom."""

    def __init__(self) -> None:
        self._measured: dict[Resident, tuple[float, float]] = {}  # when, and MiB

    def among(self, residents: Iterable[Resident]) -> list[Cold]:
        now = time.monotonic()
        idle = {
            resident: since
            for resident in residents
            if resident.session is not None
            and (since := resident.session.idle_since) is not None
            and now - since >= JUST_ACTIVE_SECONDS
            and not resident.paused
        }
        earlier, self._measured = self._measured, {}
        cold = []
        for qos in ("best_effort", "standard", "latency"):
            kind = [each for each in idle if each.deed.spec.qos == qos]
            for resident in heapq.nsmallest(MAX_COLD, kind, key=idle.__getitem__):
                at, memory_mb = earlier.get(resident, (0.0, 0.0))
                if at < max(idle[resident], now - REMEASURE_SECONDS):
                    assert resident.instance is not None
                    with suppress(OSError):  # it has died, as its session is about to hear
                        at, memory_mb = now, round(resident.instance.memory_mb(), 1)
                self._measured[resident] = at, memory_mb
                seconds = round(now - idle[resident], 1)
                cold.append(Cold(resident.deed.sandbox, seconds, memory_mb, qos == "best_effort"))
        return cold
