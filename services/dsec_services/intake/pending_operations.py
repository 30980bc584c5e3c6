"""Calls that change a sandbox, or many at once, and are answered once the nodes confirm it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from dsec_events.api import control_calls, subjects, wire
from dsec_events.api.jobs import ChangeJob, JobRef, Jobs, RenewLease
from dsec_events.api.sandbox_info import describe
from dsec_events.fold.verdicts import Verdict
from dsec_events.model import events as ev
from dsec_events.model.errors import Conflict, InvalidRequest, Unavailable
from dsec_events.model.lifecycle import STARTING, TRANSITIONS, Phase
from dsec_events.model.state import Sandbox, State
from dsec_services.intake import replies
from dsec_services.runtime.service import AppendThen, Incoming, Outputs, Waiters

MAX_OPERATIONS = 100_000
MAX_LEASES = 10_000
"""For each project."""
_FIRST_PAUSE_GENERATION = 2  # the generation after the one that starts a sandbox

_Key = tuple[str, str, str, str]
"""A call's project, subject, target and idempotency key."""


@dataclass(slots=True)
class _Operation:
    key: _Key
    answer: Callable[[], object]
    waits_for_end: bool
    awaited: dict[int, int] = field(default_factory=dict)
    """By serial, the generation that a sandbox's node has yet to confirm."""


class PendingOperations:
    def __init__(self, state: State, unlogged: Callable[[str], list[ev.Requested]]) -> None:
        self._state = state
        self._unlogged = unlogged
        self._waiters = Waiters[_Key, str]()
        self.by_serial: defaultdict[int, list[_Operation]] = defaultdict(list)
        """The operations that wait for each sandbox."""

    def sandbox_call(self, call: Incoming, kind: type[ev.PauseIntent]) -> Outputs:
        args = call.parse(control_calls.PauseOrResume)
        sandbox = replies.find(self._state, call.project, args.id)
        token = args.call or wire.new_id()
        events = [kind(call.project, args.id, "requested", token)]

        def answer() -> object:
            return replies.ended_error(sandbox) or describe(self._state, sandbox)

        return self._begin(call, args.id, token, events, lambda: [sandbox], answer)

    def job_call(self, call: Incoming, now: float) -> Outputs:
        state, project = self._state, call.project
        match verb := call.subject.split(".", 2)[2]:
            case subjects.JOB_LIST:
                call.parse(control_calls.Call)
                return [call.answer(Jobs(replies.jobs(state, project)))]
            case subjects.JOB_GET:
                return [call.answer(replies.job(state, project, call.parse(JobRef).job))]
            case subjects.JOB_RELEASE:
                job = call.parse(JobRef).job
                released = ev.LeaseReleased(project, job)
                return [
                    AppendThen(released, lambda _: [call.answer(replies.job(state, project, job))])
                ]
            case subjects.JOB_RENEW:
                args, leases = call.parse(RenewLease), state.project(project).leases
                if args.job not in leases and len(leases) >= MAX_LEASES:
                    raise Conflict(f"a project may have {MAX_LEASES:,} leases. Release some.")
                renewed = ev.LeaseRenewed(project, args.job, args.seconds)
                return [AppendThen(renewed, lambda _: self._resume_after_renewal(call, args.job))]
            case subjects.JOB_PAUSE:
                return self._change_job(call, ev.PauseRequested)
            case subjects.JOB_RESUME:
                return self._change_job(call, ev.ResumeRequested)
            case subjects.JOB_STOP:
                return self._change_job(call, ev.StopRequested)
        raise InvalidRequest(f"there is no call {subjects.public(verb)}")

    def on_event(self, verdict: Verdict) -> Outputs:
        for sandbox in verdict.sandboxes:
            for operation in self.by_serial.pop(sandbox.serial, ()):
                if not self._is_confirmed(operation, sandbox, operation.awaited[sandbox.serial]):
                    self.by_serial[sandbox.serial].append(operation)
                    continue
                del operation.awaited[sandbox.serial]
                yield from self._answer_if_done(operation)

    def change_all(
        self,
        call: Incoming,
        target: str,
        token: str | None,
        kind: type[ev.PauseIntent | ev.StopRequested],
        pause_reason: str,
        members: list[Sandbox],
        unlogged: list[ev.Requested],
        answer: Callable[[], object],
        last: Sequence[ev.Event] = (),
    ) -> Outputs:
        """Pause, resume or stop `members` and the sandboxes of `unlogged`, and append `last`."""
        state, project, token = self._state, call.project, token or wire.new_id()
        ids = [
            each.id
            for each in members
            if ev.StopRequested in TRANSITIONS[each.phase] and token not in each.calls
        ]
        known = state.project(project).sandboxes
        unlogged_ids = [
            id
            for request in unlogged
            for id in request.sandbox_ids()
            if id not in known  # else it is another request's
        ]
        events = [
            kind(project, id, "stopped")
            if issubclass(kind, ev.StopRequested)
            else kind(project, id, pause_reason, token)
            for id in ids + unlogged_ids
        ]

        def changed() -> list[Sandbox]:
            logged = state.project(project).sandboxes
            return members + [logged[id] for id in unlogged_ids if id in logged]

        return self._begin(call, target, token, [*events, *last], changed, answer)

    def _change_job(self, call: Incoming, kind: type[ev.PauseIntent | ev.StopRequested]) -> Outputs:
        args, state, project = call.parse(ChangeJob), self._state, call.project
        members = state.job_sandboxes(project, args.job)
        unlogged = [each for each in self._unlogged(project) if each.spec.job == args.job]
        last = [ev.LeaseReleased(project, args.job)] if kind is ev.StopRequested else []
        answer = partial(replies.job, state, project, args.job)
        return self.change_all(
            call, args.job, args.call, kind, "job", members, unlogged, answer, last
        )

    def _resume_after_renewal(self, call: Incoming, job: str) -> Outputs:
        """Resume what an expired lease paused. A renewal may be logged amid those pauses."""
        members = self._state.job_sandboxes(call.project, job)
        lapsed = [each for each in members if each.pause_reason == "lease"]
        events = [ev.ResumeRequested(call.project, each.id, "lease") for each in lapsed]

        def resuming() -> list[Sandbox]:
            return [s for s in members if s.confirmed < s.generation and s.phase not in STARTING]

        def answer() -> object:
            return replies.job(self._state, call.project, job)

        return self._begin(call, job, wire.new_id(), events, resuming, answer)

    def _begin(
        self,
        call: Incoming,
        target: str,
        token: str,
        events: Sequence[ev.Event],
        changed: Callable[[], list[Sandbox]],
        answer: Callable[[], object],
    ) -> Outputs:
        """Append `events`. Once they are logged, wait for the `changed` sandboxes' nodes."""
        key = (call.project, call.subject, target, token)
        if self._waiters.join(key, call.reply):
            return ()
        if len(self._waiters) >= MAX_OPERATIONS:
            busy = Unavailable(f"{MAX_OPERATIONS:,} calls wait for nodes. Try later.")
            return [call.answer(busy)]
        stops = call.subject.endswith((subjects.JOB_STOP, subjects.COMPOSITION_STOP))
        self._waiters.add(key, call.reply)
        operation = _Operation(key, answer, waits_for_end=stops)
        if not events:
            return self._await(operation, changed())
        return [*events[:-1], AppendThen(events[-1], lambda _: self._await(operation, changed()))]

    def _await(self, operation: _Operation, sandboxes: list[Sandbox]) -> Outputs:
        for sandbox in sandboxes:
            generation = max(sandbox.generation, _FIRST_PAUSE_GENERATION)
            if not self._is_confirmed(operation, sandbox, generation):
                operation.awaited[sandbox.serial] = generation
                self.by_serial[sandbox.serial].append(operation)
        return self._answer_if_done(operation)

    def _is_confirmed(self, operation: _Operation, sandbox: Sandbox, generation: int) -> bool:
        if operation.waits_for_end or sandbox.end_reason is not None:
            return sandbox.phase is Phase.ENDED
        if sandbox.phase in STARTING:
            # One that waits for quota may wait long, and will be paused as soon as it starts.
            delayed = sandbox.phase is not Phase.PLACED and self._state.request_of(sandbox).waiting
            return sandbox.pause_reason is None or bool(delayed)
        return sandbox.confirmed >= min(generation, sandbox.generation)

    def _answer_if_done(self, operation: _Operation) -> Outputs:
        return () if operation.awaited else self._waiters.answer(operation.key, operation.answer())
