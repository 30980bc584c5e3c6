"""Reclaim: stops sandboxes that time out, stay idle, lose their node, or whose group fails.

It also pauses sandboxes to free memory, and jobs whose leases lapse.
"""

import heapq
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from dsec_events.api import subjects
from dsec_events.api.assignments import Heartbeat
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.model import events as ev
from dsec_events.model.errors import Problem, SandboxEnded, SandboxLost, Unavailable
from dsec_events.model.lifecycle import STARTING, TRANSITIONS, Phase
from dsec_events.model.state import Request, Sandbox, State, node_role
from dsec_services.reclaim.guests import Guests
from dsec_services.reclaim.leases import Leases
from dsec_services.reclaim.memory import MemoryReclaim
from dsec_services.runtime.service import Handler, Incoming, Outputs, Service

MAX_TICK_SECONDS = 1.0
"""A longer gap between ticks was our own stall, and does not count against a node or a lease."""
RESTART_SECONDS = 900.0
"""How long a node may be silent once its host has stopped cleanly and kept its sandboxes."""
OUTAGE_SECONDS = 5.0
"""A longer gap between ticks was an outage, which postpones every deadline by its length."""
GRACE_SECONDS = 60.0
"""The most that a start's deadline is postponed, as its caller waits only so long.

It is also the time left to a deadline that passed while no reclaim ran, as nobody knows how long
that outage was.
"""


@dataclass(slots=True)
class _Entry:
    logged: float
    at: float
    """When it is enforced: later than `logged` after an outage."""
    sandbox: Sandbox


class Deadlines:
    """Every sandbox's deadline, in one heap. Outdated heap entries are skipped when popped."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._current: dict[int, _Entry] = {}

    def update(self, sandbox: Sandbox) -> None:
        entry = self._current.get(sandbox.serial)
        if (due_at := sandbox.due_at) is None:
            self._current.pop(sandbox.serial, None)
        elif entry is None or entry.logged != due_at:
            self._current[sandbox.serial] = _Entry(due_at, due_at, sandbox)
            heapq.heappush(self._heap, (due_at, sandbox.serial))
            if len(self._heap) > 2 * len(self._current) + 1000:
                self._rebuild()

    def postpone(self, seconds: float) -> None:
        """Postpone every current deadline."""
        for entry in self._current.values():
            entry.at += seconds
            if entry.sandbox.phase in STARTING:
                entry.at = min(entry.at, entry.logged + GRACE_SECONDS)
        self._rebuild()

    def postpone_missed(self, now: float) -> None:
        """Give a client the time to renew or resume what ran out while no reclaim ran."""
        for entry in self._current.values():
            if entry.at < now - OUTAGE_SECONDS:
                is_start = entry.sandbox.phase in STARTING
                entry.at = (entry.logged if is_start else now) + GRACE_SECONDS
        self._rebuild()

    def due(self, now: float) -> list[Sandbox]:
        found = []
        while self._heap and self._heap[0][0] <= now:
            at, serial = heapq.heappop(self._heap)
            if (entry := self._current.get(serial)) and entry.at == at:
                found.append(self._current.pop(serial).sandbox)
        return found

    def _rebuild(self) -> None:
        self._heap = sorted((entry.at, serial) for serial, entry in self._current.items())


class Reclaim(Service):
    role = "reclaim"
    ignores = (ev.Resolved, ev.Admitted, ev.Placed)  # they move no deadline, and end nothing

    def __init__(
        self, state: State, node_silence_seconds: float, pause_idle_seconds: float | None
    ) -> None:
        super().__init__(state)
        self._node_silence_seconds = node_silence_seconds
        self._deadlines = Deadlines()
        self._guests = Guests(state)
        self._leases = Leases(state)
        self._memory = MemoryReclaim(state, pause_idle_seconds)
        self._silence: dict[str, float] = {}
        self._ticked_at = 0.0
        self._in_flight: Counter[tuple[str, str]] = Counter()
        self._failed_groups: set[tuple[str, str]] = set()

    def routes(self) -> Mapping[str, Handler]:
        return {subjects.heartbeat(): self._receive_heartbeat}

    def recover(self, now: float) -> Outputs:
        self._ticked_at = now
        self._leases.recover()
        yield from self._stop_after_tail_loss()
        for request in self.state.requests():
            yield from self._track(request, request.sandboxes)
        self._deadlines.postpone_missed(now)
        for name, node in self.state.nodes.items():
            if node.lost:
                yield from self._lose_sandboxes(name)
            else:
                self._silence[name] = 0.0

    def on_own_verdict(self, verdict: Verdict) -> Outputs:
        if isinstance(event := verdict.event, ev.StopRequested):
            key = (event.project, event.id)
            self._in_flight[key] -= 1
            if not self._in_flight[key]:
                del self._in_flight[key]
            if verdict.set_aside is SetAside.OLD_DEADLINE and verdict.request:
                # It started just in time, but its group or composition may have failed meanwhile.
                if verdict.request.spec.member:
                    return self._end_composition(verdict.request)
                return self._stop_members(verdict.request, verdict.sandboxes)
        return ()

    def on_event(self, verdict: Verdict, now: float) -> Outputs:
        if not verdict.accepted:
            return ()
        if verdict.request:
            return self._track(verdict.request, verdict.sandboxes)
        if isinstance(verdict.event, ev.TailLost):
            return self._stop_after_tail_loss()
        if isinstance(verdict.event, ev.NodeLost):
            return self._lose_sandboxes(verdict.event.node)
        if isinstance(verdict.event, ev.NodeRemoved) and verdict.event.node in self.state.nodes:
            self._silence.pop(verdict.event.node, None)
            return self._lose_sandboxes(verdict.event.node)
        if isinstance(verdict.event, ev.JobEvent):
            self._leases.update(verdict.event)
        if isinstance(verdict.event, ev.NodeJoined):
            self._silence[verdict.event.node] = 0.0
        return ()

    def tick(self, now: float) -> Outputs:
        if (gap := now - self._ticked_at) > OUTAGE_SECONDS:
            self._deadlines.postpone(gap)
        for sandbox in self._deadlines.due(now):
            yield self._expire(sandbox)
        elapsed = min(max(gap, 0.0), MAX_TICK_SECONDS)
        self._ticked_at = now
        yield from self._leases.pass_time(elapsed)
        for name in list(self._silence):
            self._silence[name] += elapsed
            if self._silence[name] > self._allowed_silence(name):
                del self._silence[name]
                yield ev.NodeLost(name, self.state.epoch(node_role(name)))

    def _allowed_silence(self, node: str) -> float:
        is_restarting = node in self.state.restarting
        return max(self._node_silence_seconds, RESTART_SECONDS if is_restarting else 0.0)

    def _receive_heartbeat(self, call: Incoming, now: float) -> Outputs:
        heartbeat = call.parse_own(Heartbeat)
        if heartbeat.node not in self._silence:
            return
        self._silence[heartbeat.node] = 0.0
        for idle in heartbeat.idle:
            sandbox = self.state.nodes[heartbeat.node].sandboxes.get(idle.serial)
            stopping = (idle.project, idle.id) in self._in_flight
            if (
                sandbox
                and sandbox.phase in (Phase.RUNNING, Phase.PAUSED)
                and not (stopping or sandbox.on_purpose)
            ):
                yield self._stop(sandbox, "idle_timeout")
        yield from self._memory.relieve(heartbeat)

    def _stop_after_tail_loss(self) -> Outputs:
        """Stop those that may have started in the log's lost tail, or they would restart empty."""
        reason = "the log lost its last events, which may have had its start"
        for request in self.state.requests() if self.state.serial_at_loss else ():
            for each in request.sandboxes:
                if each.phase in STARTING and each.serial <= self.state.serial_at_loss:
                    lost = SandboxLost(f"sandbox {each.id} was lost: {reason}", reason=reason)
                    yield self._stop(each, "lost", lost.problem())

    def _track(self, request: Request, changed: tuple[Sandbox, ...]) -> Outputs:
        for sandbox in changed:
            self._deadlines.update(sandbox)
        if request.spec.member:
            return [*self._end_composition(request), *self._end_guests(request)]
        return () if request.failure is None else self._fail_group(request)

    def _end_composition(self, request: Request) -> Outputs:
        """Stop a composition if this member is ending, unless a client stopped just that one."""
        (ended,), members = request.sandboxes, self.state.gang_of(request)
        # A member that starts, or is requested, just as another ends must not be missed.
        for cause in members if ended.end_reason is None else [request]:
            reason, problem = cause.sandboxes[0].end_reason, cause.sandboxes[0].problem
            if reason is None or (reason == "stopped" and all(each.ready for each in members)):
                continue
            if not cause.ready or reason == "stopped":
                reason, problem = "group_failed", cause.failure
            for sandbox in (each.sandboxes[0] for each in members):
                stopping = (sandbox.project, sandbox.id) in self._in_flight
                if ev.StopRequested in TRANSITIONS[sandbox.phase] and not stopping:
                    yield self._stop(sandbox, reason, problem)
            return

    def _end_guests(self, request: Request) -> Outputs:
        for each in self._guests.orphaned_by(request):
            if (each.project, each.id) not in self._in_flight:
                ended = SandboxEnded("the composition that it was a guest of has ended")
                yield self._stop(each, "group_failed", ended.problem())

    def _fail_group(self, request: Request) -> Outputs:
        key = (request.project, request.id)
        if request.ended_at is not None:
            self._failed_groups.discard(key)
        elif key not in self._failed_groups:
            self._failed_groups.add(key)
            yield from self._stop_members(request, request.sandboxes)

    def _stop_members(self, request: Request, members: tuple[Sandbox, ...]) -> Outputs:
        """Stop these members of a group that has failed."""
        for member in members:
            stopping = (member.project, member.id) in self._in_flight
            if request.failure and ev.StopRequested in TRANSITIONS[member.phase] and not stopping:
                yield self._stop(member, "group_failed", request.failure)

    def _expire(self, sandbox: Sandbox) -> ev.StopRequested:
        is_recovery = sandbox.recovery and sandbox.recovery.deadline == sandbox.due_at
        if sandbox.started_at is not None and not is_recovery:
            reason = "lifetime" if sandbox.due_at == sandbox.deadline else "retention"
            return self._stop(sandbox, reason, deadline=sandbox.due_at)
        request = self.state.request_of(sandbox)
        error = Unavailable(
            f"sandbox {sandbox.id} did not start within {request.spec.start_timeout:g} s: "
            f"{request.waiting or f'it was still {sandbox.phase}'}",
            reason="start_timeout",
        )
        return self._stop(sandbox, "start_timeout", error.problem(), sandbox.due_at)

    def _stop(
        self,
        sandbox: Sandbox,
        reason: str,
        problem: Problem | None = None,
        deadline: float | None = None,
    ) -> ev.StopRequested:
        self._in_flight[sandbox.project, sandbox.id] += 1
        return ev.StopRequested(sandbox.project, sandbox.id, reason, problem, deadline)

    def _lose_sandboxes(self, node: str) -> Outputs:
        reason = f"node {node} was silent for {self._allowed_silence(node):g} s"
        if self.state.nodes[node].removed:
            reason = f"node {node} was removed"
        return [
            self._lose(each, node, reason) for each in self.state.nodes[node].sandboxes.values()
        ]

    def _lose(self, sandbox: Sandbox, node: str, reason: str) -> ev.Lost | ev.Recovering:
        kind = ev.Recovering if self.state.request_of(sandbox).can_recover(sandbox) else ev.Lost
        if kind is ev.Lost and sandbox.recoveries:
            reason += f", after {sandbox.recoveries} recoveries"
        return kind(sandbox.project, sandbox.id, node, sandbox.attempt, reason)
