"""Sends each node its assignments, and resends them until the log shows them carried out."""

from collections import OrderedDict, defaultdict
from itertools import islice

from msgspec import UNSET
from msgspec.structs import replace

from dsec_events.api import subjects
from dsec_events.api.assignments import Assignment, Assignments, AttemptRef, Reconcile
from dsec_events.model.lifecycle import ON_NODE, Phase
from dsec_events.model.private_networks import with_subnets
from dsec_events.model.state import Sandbox, State, node_role
from dsec_services import volume_names
from dsec_services.runtime.service import Outputs, Send

RESEND_SECONDS = 2.0
ASSIGNMENTS_PER_MESSAGE = 50  # with the largest specs, this still fits in a message
DELETIONS_PER_MESSAGE = 1000
GIVEN_UP = "the cluster gave its node up"


class Dispatch:
    def __init__(self, state: State) -> None:
        self._state = state
        self._unconfirmed: OrderedDict[int, tuple[float, Sandbox]] = OrderedDict()  # oldest first
        self._outgoing: dict[str, list[Assignment]] = defaultdict(list)

    def update(self, sandbox: Sandbox, now: float) -> None:
        """Queue an assignment for the sandbox, unless its node has confirmed this generation."""
        self._unconfirmed.pop(sandbox.serial, None)
        unconfirmed = sandbox.phase in ON_NODE and sandbox.confirmed < sandbox.generation
        if unconfirmed and sandbox.node is not None:
            self._unconfirmed[sandbox.serial] = (now, sandbox)
            self._outgoing[sandbox.node].append(self._assignment(sandbox, now))

    def stop_orphan(self, node: str, orphan: AttemptRef) -> None:
        """Tell a node to stop a sandbox that the log has ended, or has placed elsewhere."""
        self._outgoing[node].append(self._stop_assignment(orphan))

    def discard_unsent(self, node: str) -> None:
        """Drop what was queued for an agent that has been replaced. The next one reconciles."""
        self._outgoing.pop(node, None)

    def resend(self, now: float) -> None:
        while self._unconfirmed:
            sent_at, sandbox = next(iter(self._unconfirmed.values()))
            if 0 <= now - sent_at < RESEND_SECONDS:
                return
            self.update(sandbox, now)

    def flush(self) -> Outputs:
        while self._outgoing:
            node, assignments = self._outgoing.popitem()
            log, writer = self._state.log or "", self._state.roles[node_role(node)].writer
            for start in range(0, len(assignments), ASSIGNMENTS_PER_MESSAGE):
                batch = assignments[start : start + ASSIGNMENTS_PER_MESSAGE]
                yield Send(subjects.assignments(node), Assignments(log, batch, writer=writer))

    def delete_volumes(self, node: str) -> Outputs:
        """Tell a node of the removed volumes that it has not confirmed deleting."""
        if ids := [*islice(self._state.volumes_to_delete.get(node, ()), DELETIONS_PER_MESSAGE)]:
            log, writer = self._state.log or "", self._state.roles[node_role(node)].writer
            yield Send(
                subjects.assignments(node), Assignments(log, writer=writer, delete_volumes=ids)
            )

    def reconcile(self, args: Reconcile) -> Assignments:
        """The assignments for a returning agent. Those of unstarted sandboxes follow by resend."""
        logged = self._state.nodes[args.node].sandboxes.values()
        live = {_attempt_of(sandbox) for sandbox in logged}
        started = [self._assignment(each) for each in logged if each.phase is not Phase.PLACED]
        orphans = [self._stop_assignment(each) for each in args.held if each not in live]
        return self.message(started + orphans)

    def holds(self, node: str, ref: AttemptRef) -> bool:
        """Whether the attempt is current, so that no later one has been assigned."""
        held = self._state.nodes[node].sandboxes if node in self._state.nodes else {}
        return ref.serial in held and _attempt_of(held[ref.serial]) == ref

    def message(self, assignments: list[Assignment], *, rejoin: bool = False) -> Assignments:
        return Assignments(self._state.log or "", assignments, rejoin)

    def _stop_assignment(self, orphan: AttemptRef) -> Assignment:
        known = self._state.project(orphan.project).sandboxes.get(orphan.id)
        lost = None
        if known and known.serial == orphan.serial:
            if known.end_reason == "lost" and known.problem:
                lost = known.problem.reason
            elif known.recovery:
                lost = GIVEN_UP
        return Assignment(orphan, 1 << 62, "ended", lost=lost)  # no generation is later

    def _assignment(self, sandbox: Sandbox, now: float = 0.0) -> Assignment:
        ref, request = _attempt_of(sandbox), self._state.request_of(sandbox)
        if sandbox.phase is Phase.PLACED:
            spec = request.spec
            if spec.image_settings is not UNSET or spec.annotations is not UNSET:
                spec = replace(spec, image_settings=UNSET, annotations=UNSET)
            if spec.networks and not spec.member:
                declared = self._state.project(ref.project).networks
                spec = replace(spec, networks=with_subnets(spec.networks, declared))
            volumes = volume_names.sources(self._state, ref.project, spec, sandbox.node or "")
            left = sandbox.deadline - now if request.unready and sandbox.deadline else None
            if sandbox.recovery:
                left = spec.start_timeout
            return Assignment(
                ref,
                sandbox.generation,
                "running",
                spec,
                request.image,
                ready_within=left,
                volumes=volumes,
                takes_over=sandbox.recovery is not None,
            )
        if sandbox.phase is Phase.STOPPING:
            return Assignment(ref, sandbox.generation, "ended")
        return Assignment(
            ref,
            sandbox.generation,
            "running" if sandbox.pause_reason is None else "paused",
            on_purpose=sandbox.on_purpose,
            requested=sandbox.pause_reason == "requested",
            can_recover=request.can_recover(sandbox),
        )


def _attempt_of(sandbox: Sandbox) -> AttemptRef:
    return AttemptRef(sandbox.project, sandbox.id, sandbox.serial, sandbox.attempt)
