"""The cluster's metrics, counted as the log is folded. No I/O."""

from collections import Counter
from operator import attrgetter

from dsec_events.fold.verdicts import Verdict
from dsec_events.model import events as ev
from dsec_events.model.lifecycle import Phase
from dsec_events.model.state import State
from dsec_events.telemetry import metrics
from dsec_events.telemetry.instruments import Count, Readings

ROLE = "intake"
"""Every process folds the same log, so only the holder of this role counts."""

_STAGE_ENDED_BY: dict[type[ev.Event], str] = {
    ev.Resolved: "resolve",
    ev.Admitted: "admit",
    ev.Placed: "place",
    ev.Started: "start",
    ev.Refused: "refused",
}
_ENDED = Phase.ENDED


class EventMetrics:
    def __init__(self, state: State) -> None:
        self.counting = False
        """True while we hold `ROLE`, which is won at the log's end: history is not counted."""
        self._state = state
        self._accepted: dict[type[ev.Event], Count] = {}
        self._stage_began: dict[int, float] = {}
        """By serial, when each starting sandbox entered its current stage."""

    def note(self, verdict: Verdict) -> None:
        if not self.counting:
            return
        event, request = verdict.event, verdict.request
        if verdict.set_aside is not None:
            metrics.EVENTS.add(event.kind, verdict.set_aside.value)
            return
        kind = type(event)
        if kind not in self._accepted:  # which spares each event the lookup of its name
            self._accepted[kind] = metrics.EVENTS.series[event.kind, "accepted"]
        self._accepted[kind].value += 1
        if request is None or isinstance(event, ev.AnnotationEvent):
            return
        stage, began = _STAGE_ENDED_BY.get(kind), self._stage_began
        for sandbox in verdict.sandboxes:
            if sandbox.phase is _ENDED:
                began.pop(sandbox.serial, None)
                metrics.ENDED.series[sandbox.end_reason or "",].value += 1
            elif kind is ev.Requested:
                began[sandbox.serial] = event.at
            elif stage is not None and not sandbox.recovery:
                if (since := began.pop(sandbox.serial, None)) is not None:
                    metrics.STAGE_SECONDS.series[stage,].observe(event.at - since)
                if kind is ev.Started:  # so its backend is one that a node has
                    took = event.at - request.requested_at
                    metrics.CREATE_SECONDS.series[request.spec.backend,].observe(took)
                else:
                    began[sandbox.serial] = event.at

    def sandboxes(self) -> Readings:
        if not self.counting:
            return {}
        phases: Counter[Phase] = Counter()
        for project in self._state.projects.values():
            if project.starting or project.placed:  # else all that it remembers have ended
                phases.update(map(attrgetter("phase"), project.sandboxes.values()))
        return {(phase.value,): phases[phase] for phase in Phase if phase is not _ENDED}

    def nodes(self) -> Readings:
        if not self.counting:
            return {}
        states = Counter(node.state for node in self._state.nodes.values())
        return {(state,): states[state] for state in ("up", "draining", "down", "lost")}
