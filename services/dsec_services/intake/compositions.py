"""Answers the calls about compositions, which act on all of their members at once."""

from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from dsec_events.api import subjects, wire
from dsec_events.api.compositions import (
    ChangeComposition,
    CompositionInfo,
    CompositionRef,
    CreateComposition,
    has_guest,
)
from dsec_events.api.control_calls import Create
from dsec_events.api.sandbox_info import describe
from dsec_events.api.volumes import creation_events
from dsec_events.model import events as ev
from dsec_events.model.errors import Conflict, Error, InvalidRequest, NotFound, SandboxEnded
from dsec_events.model.state import Request, State
from dsec_services.intake import guests, replies
from dsec_services.intake.pending_operations import PendingOperations
from dsec_services.intake.secret_delivery import Key
from dsec_services.runtime.service import Incoming, Outputs, Waiters

MAX_CREATE_BYTES = 500_000


class Creator(Protocol):
    """How intake creates one request's sandboxes."""

    def check_create(self, call: Incoming, args: Create) -> ev.Requested:
        """Return the event for a request, or raise why it is refused."""

    def begin_create(self, event: ev.Requested, args: Create, now: float) -> Outputs: ...

    def is_ready(self, request: Request) -> bool: ...


class Compositions:
    def __init__(
        self,
        state: State,
        creator: Creator,
        operations: PendingOperations,
        unlogged: Callable[[str], list[ev.Requested]],
    ) -> None:
        self._state = state
        self._creator = creator
        self._operations = operations
        self._unlogged = unlogged
        self._creating = Waiters[Key, str]()
        self._guests: dict[Key, str] = {}
        """Each host's guest. If intake has restarted since that came, the node holds the next."""

    def call(self, call: Incoming, now: float) -> Outputs:
        match verb := call.subject.split(".", 2)[2]:
            case subjects.COMPOSITION_CREATE:
                return self._create(call, now)
            case subjects.COMPOSITION_GET:
                return [call.answer(self._describe(call.project, call.parse(CompositionRef).id))]
            case subjects.COMPOSITION_PAUSE:
                return self._change(call, ev.PauseRequested)
            case subjects.COMPOSITION_RESUME:
                return self._change(call, ev.ResumeRequested)
            case subjects.COMPOSITION_STOP:
                return self._change(call, ev.StopRequested)
        raise InvalidRequest(f"there is no call {subjects.public(verb)}")

    def on_change(self, request: Request) -> Outputs:
        """Answer those who create this member's composition, once its outcome is known."""
        member = request.spec.member
        if member and member.guest_of:
            self._guest_of(request.project, member.guest_of)
        if not member or (key := (request.project, member.composition)) not in self._creating:
            return ()
        members = self._state.gang_of(request)
        if len(members) == member.size and all(map(self._creator.is_ready, members)):
            return self._creating.answer(key, self._describe(*key))
        # The error waits for the last member to end, so that none is left once it is seen.
        if all(each.ended_at is not None for each in members):
            return self._creating.answer(key, _failure(members))
        return ()

    def fail(self, event: ev.Requested | Request, error: Error) -> Outputs:
        """Answer with an error that the log does not show, if this is a member's request."""
        member = event.spec.member
        return self._creating.answer((event.project, member.composition), error) if member else ()

    def _create(self, call: Incoming, now: float) -> Outputs:
        if len(call.head) > MAX_CREATE_BYTES:
            raise InvalidRequest(
                f"a composition's request may have {MAX_CREATE_BYTES:,} bytes, and this has "
                f"{len(call.head):,}. Put large values in files."
            )
        args = call.parse(CreateComposition)
        id = args.id or wire.new_id()
        members = args.members(id)
        if host := args.guest_of:
            project = self._state.project(call.project)
            members = [guests.in_place(project, host, each) for each in members]
        events = [self._creator.check_create(call, each) for each in members]
        logged = self._members(call.project, id)
        earlier = {each.id for each in logged}
        earlier |= {each.id for each in self._unlogged_members(call.project, id)}
        ids = {event.id for event in events}
        if not earlier <= ids or (earlier != ids and any(each.ended_at for each in logged)):
            raise Conflict(f"the id {id} was used for another composition. Choose another.")
        if host and not earlier:
            if guest := self._guest_of(call.project, host):
                raise has_guest(f"composition {host}", guest)
            self._guests[call.project, host] = id
        if call.reply:
            self._creating.add((call.project, id), call.reply)
        if not earlier:
            yield from creation_events(call.project, args.volumes, id)
        # Those with secrets go first, so that a retry is not answered before they are delivered.
        pairs = zip(events, members, strict=True)
        for event, member in sorted(pairs, key=lambda pair: not pair[0].spec.secret_names):
            yield from self._creator.begin_create(event, member, now)

    def _guest_of(self, project: str, host: str) -> str | None:
        """A host's guest. One that has ended is forgotten."""
        if guest := self._guests.get((project, host)):
            is_live = any(each.ended_at is None for each in self._members(project, guest))
            if is_live or self._unlogged_members(project, guest):
                return guest
            del self._guests[project, host]
        return None

    def _change(self, call: Incoming, kind: type[ev.PauseIntent | ev.StopRequested]) -> Outputs:
        args, project = call.parse(ChangeComposition), call.project
        members = [each.sandboxes[0] for each in self._members(project, args.id)]
        unlogged = self._unlogged_members(project, args.id)
        if not members and not unlogged:
            raise _missing(args.id)

        def answer() -> object:
            errors = [replies.ended_error(each) for each in members]
            if kind is not ev.StopRequested and errors and all(errors):
                return errors[0]
            return self._describe(project, args.id)

        return self._operations.change_all(
            call, args.id, args.call, kind, "requested", members, unlogged, answer
        )

    def _describe(self, project: str, id: str) -> CompositionInfo | NotFound:
        services = self._state.project(project).compositions.get(id, {})
        found = {name: describe(self._state, each.sandboxes[0]) for name, each in services.items()}
        return CompositionInfo(id, found) if found else _missing(id)

    def _members(self, project: str, id: str) -> list[Request]:
        return list(self._state.project(project).compositions.get(id, {}).values())

    def _unlogged_members(self, project: str, id: str) -> list[ev.Requested]:
        return [
            event
            for event in self._unlogged(project)
            if event.spec.member and event.spec.member.composition == id
        ]


def _missing(id: str) -> NotFound:
    return NotFound(f"there is no composition {id}. If it ended some time ago, SQL has it.")


def _failure(members: list[Request]) -> Error:
    """The error of the member that failed first, under its service's name."""
    causes = [each for each in members if each.sandboxes[0].end_reason != "group_failed"]
    first = min(causes or members, key=lambda each: each.ended_at or 0)
    sandbox, member = first.sandboxes[0], first.spec.member
    assert member
    ended = SandboxEnded(f"it ended ({sandbox.end_reason})", reason=sandbox.end_reason)
    problem = first.failure or sandbox.problem or ended.problem()
    name = f"service {member.service}"
    if not problem.message.removeprefix("the main process of ").startswith(f"{name} "):
        problem = replace(problem, message=f"{name}: {problem.message}")
    return problem.exception()
