"""Placement: finds each admitted sandbox a node, and keeps the nodes in step with the log."""

import itertools
import math
import random
from collections.abc import Mapping
from typing import get_args

from dsec_events.api import subjects
from dsec_events.api.assignments import AttemptRef, Heartbeat, Reconcile
from dsec_events.api.control_calls import Call
from dsec_events.fold.verdicts import SetAside, Verdict
from dsec_events.model import events as ev
from dsec_events.model.errors import SandboxEnded, Unavailable
from dsec_events.model.lifecycle import STARTING, Phase
from dsec_events.model.spec import COLOCATE
from dsec_events.model.state import Request, Sandbox, State, node_role
from dsec_services import volume_names
from dsec_services.placement.affinity import Affinity
from dsec_services.placement.dispatch import GIVEN_UP, Dispatch
from dsec_services.placement.gang_queue import GangQueue
from dsec_services.placement.node_picker import NodePicker
from dsec_services.placement.pending_queue import PendingQueue
from dsec_services.runtime.service import CatchUpThen, Handler, Incoming, Outputs, Send, Service

MAX_ATTEMPTS = 10
EXPLAIN_SECONDS = 5.0
EXPLAIN_SANDBOXES = 100
"""Every `EXPLAIN_SECONDS`, this many at the head of each queue get a fresh `waiting` reason."""
SURPLUS_SECONDS = 5.0
"""How long a node may hold more sandboxes than the log gives it, before it must reconcile."""

_PAUSE_INTENTS = frozenset(get_args(ev.PauseIntent))


class Placement(Service):
    role = "placement"
    ignores = (ev.Requested, ev.Resolved, ev.Delayed)

    def __init__(self, state: State, rng: random.Random) -> None:
        super().__init__(state)
        self._picker = NodePicker(state, rng)
        self._dispatch = Dispatch(state)
        self._pending = PendingQueue(state, self._picker)
        self._affinity = Affinity(state)
        self._gangs = GangQueue(state, self._picker, self._affinity)
        self._arrivals: dict[tuple[str, str], Sandbox] = {}  # the latest of each request
        self._explained_at = 0.0
        self._surplus_since: dict[str, float] = {}

    def routes(self) -> Mapping[str, Handler]:
        return {
            subjects.heartbeat(): self._receive_heartbeat,
            subjects.reconcile(): self._reconcile,
            subjects.holds(): self._confirm_holder,
        }

    def recover(self, now: float) -> Outputs:
        for request in self.state.requests():
            for sandbox in request.sandboxes:
                if sandbox.started_at is None or sandbox.confirmed < sandbox.generation:
                    self._update(request, sandbox, now)
                else:
                    self._affinity.update(sandbox)
        return self.on_batch_end(now)

    def on_own_verdict(self, verdict: Verdict) -> Outputs:
        if isinstance(verdict.event, ev.Placed):
            self._picker.placement_logged(verdict.event)
            if verdict.set_aside and verdict.request:
                self._affinity.update(verdict.sandboxes[0])
            if verdict.set_aside in (SetAside.NODE_LOST, SetAside.NODE_CLOSED) and verdict.request:
                self._enqueue(verdict.request, verdict.sandboxes[0], verdict.event.at, again=True)
        return ()

    def on_event(self, verdict: Verdict, now: float) -> Outputs:
        event, request = verdict.event, verdict.request
        if request is None:
            if isinstance(event, ev.NodeJoined) and verdict.accepted:
                self._dispatch.discard_unsent(event.node)
            return ()
        if not verdict.accepted:
            if isinstance(event, ev.Started):
                self._stop_if_orphan(event, verdict.sandboxes[0])
            return ()
        if type(event) in _PAUSE_INTENTS and verdict.sandboxes[0].phase in STARTING:
            return ()
        if (type(event) is ev.Lost or type(event) is ev.Recovering) and self._is_back(event):
            self._stop_if_orphan(event, verdict.sandboxes[0])
        if type(event) is ev.NetworkLeft:
            self._affinity.leave(verdict.sandboxes[0], event.network)
        if type(event) is ev.Refused:
            self._picker.refused(event.node, now)
            if event.attempt >= MAX_ATTEMPTS and verdict.sandboxes[0].phase is Phase.ADMITTED:
                why = f"refused {event.attempt} times, last by {event.node}: {event.reason}"
                problem = Unavailable(why).problem()
                return [ev.StopRequested(event.project, event.id, "failed", problem)]
        for sandbox in verdict.sandboxes:
            self._update(request, sandbox, now)
        return ()

    def on_batch_end(self, now: float) -> Outputs:
        yield from self._place(now)
        arrivals, self._arrivals = self._arrivals, {}
        for sandbox in arrivals.values() if self._pending.queues or self._gangs.gangs else ():
            if sandbox.phase is Phase.ADMITTED and (reason := self._why_waiting(sandbox, now)):
                request = self.state.request_of(sandbox)
                if reason != request.waiting:
                    yield ev.Delayed(request.project, request.id, reason)
        yield from self._dispatch.flush()

    def tick(self, now: float) -> Outputs:
        self._dispatch.resend(now)
        if abs(now - self._explained_at) >= EXPLAIN_SECONDS:
            self._explained_at = now
            gangs = itertools.islice(self._gangs.gangs.values(), EXPLAIN_SANDBOXES)
            for queue in (*self._pending.queues.values(), *gangs):
                for sandbox in itertools.islice(queue.values(), EXPLAIN_SANDBOXES):
                    self._arrivals[sandbox.project, sandbox.request] = sandbox
        yield from self._pending.break_deadlock(now)
        yield from self.on_batch_end(now)

    def _place(self, now: float) -> Outputs:
        """Place what waits. Gangs go before the other sandboxes only if they came before them."""
        reserved: set[str] = set()
        if not self._pending.queues:
            yield from self._gangs.place(now, reserved, before=math.inf)
            return
        yield from self._pending.fail_stranded_forks()
        yield from self._gangs.place(now, reserved, before=self._pending.oldest_serial())
        yield from self._pending.place(now, reserved)
        yield from self._gangs.place(now, reserved, before=math.inf)

    def _why_waiting(self, sandbox: Sandbox, now: float) -> str | None:
        if sandbox in self._pending:
            spec = self.state.request_of(sandbox).spec
            among = volume_names.nodes_with(self.state, sandbox.project, spec)
            return self._picker.explain([spec], now, among)
        return self._gangs.explain(sandbox, now) if sandbox in self._gangs else None

    def _update(self, request: Request, sandbox: Sandbox, now: float) -> None:
        self._dispatch.update(sandbox, now)
        spec = request.spec
        if spec.shared(sandbox.later_addresses) or spec.volumes or COLOCATE in spec.labels:
            self._affinity.update(sandbox)
            if sandbox.phase is Phase.ENDED:
                self._gangs.discard(sandbox)
        if sandbox.phase is Phase.ADMITTED:
            self._enqueue(request, sandbox, now, again=sandbox.attempt > 0)
        elif sandbox.phase is Phase.ENDED and self._pending.queues:
            self._pending.discard(sandbox)

    def _enqueue(self, request: Request, sandbox: Sandbox, now: float, *, again: bool) -> None:
        if self._affinity.ties(request):
            self._gangs.add(sandbox)
        else:
            self._pending.add(sandbox, now, again=again)
        self._arrivals[request.project, request.id] = sandbox

    def _is_back(self, event: ev.NodeStatusEvent) -> bool:
        """Whether the node rejoined, and may have reconciled, before reclaim logged this."""
        back = not self.state.nodes[event.node].lost
        return back and not self._is_current_agent(event.node, event.writer)

    def _stop_if_orphan(self, event: ev.NodeStatusEvent, sandbox: Sandbox) -> None:
        current = (event.node, event.attempt) == (sandbox.node, sandbox.attempt)
        if sandbox.phase is Phase.ENDED or not current:
            orphan = AttemptRef(sandbox.project, sandbox.id, sandbox.serial, event.attempt)
            self._dispatch.stop_orphan(event.node, orphan)

    def _is_current_agent(self, node: str, writer: str) -> bool:
        role = self.state.roles.get(node_role(node))
        return role is not None and role.writer == writer and not self.state.nodes[node].lost

    def _has_orphans(self, heartbeat: Heartbeat, now: float) -> bool:
        """Whether a node still has orphans, as the one stop for each may have been dropped."""
        since = self._surplus_since.pop(heartbeat.node, now)
        if heartbeat.sandboxes <= len(self.state.nodes[heartbeat.node].sandboxes):
            return False
        if now - since < SURPLUS_SECONDS:
            self._surplus_since[heartbeat.node] = since
        return now - since >= SURPLUS_SECONDS

    def _receive_heartbeat(self, call: Incoming, now: float) -> Outputs:
        heartbeat = call.parse_own(Heartbeat)
        is_current = self._is_current_agent(heartbeat.node, heartbeat.writer)
        if is_current and not self._has_orphans(heartbeat, now):
            self._picker.receive_heartbeat(heartbeat, now)
            return [*self.on_batch_end(now), *self._dispatch.delete_volumes(heartbeat.node)]
        return [Send(subjects.assignments(heartbeat.node), self._dispatch.message([], rejoin=True))]

    def _confirm_holder(self, call: Incoming, now: float) -> Outputs:
        """We may be behind, or replaced. A stale yes loses a result, and a stale no a sandbox."""
        ref = call.parse(AttemptRef)

        def answer() -> Outputs:
            holds = self._dispatch.holds(call.node, ref)
            yield call.answer(Call() if holds else SandboxEnded(GIVEN_UP))

        yield CatchUpThen(answer)

    def _reconcile(self, call: Incoming, now: float) -> Outputs:
        args = call.parse_own(Reconcile)
        # Until we have read this agent's joining, we may not have read all that came before it.
        if self._is_current_agent(args.node, args.writer):
            yield call.answer(self._dispatch.reconcile(args))
