"""Intake: turns calls into events, and answers each once the log shows its outcome."""

from collections.abc import Mapping

from dsec_events.api import subjects, wire
from dsec_events.api.control_calls import Call, Create, List, Renew, SandboxInfo, SandboxRef
from dsec_events.api.notes import check_note
from dsec_events.api.sandbox_info import describe
from dsec_events.fold import expiry
from dsec_events.fold.verdicts import Verdict
from dsec_events.masking.keys import withheld
from dsec_events.model import events as ev
from dsec_events.model.errors import Conflict, Error, InvalidRequest, SandboxEnded, Unavailable
from dsec_events.model.lifecycle import TRANSITIONS, Phase
from dsec_events.model.state import Request, Sandbox, State
from dsec_events.transport.backpressure import OVERLOADED
from dsec_services.intake import replies
from dsec_services.intake.compositions import Compositions
from dsec_services.intake.event_publisher import EventPublisher
from dsec_services.intake.notes import record_note
from dsec_services.intake.pending_operations import PendingOperations
from dsec_services.intake.rewards import Rewards
from dsec_services.intake.secret_delivery import Key, SecretDelivery
from dsec_services.runtime.service import AppendThen, Handler, Incoming, Outputs, Service, Waiters

MAX_CREATE_BYTES = 100_000
MAX_STARTING = 100_000
"""How many of a project's sandboxes may be waiting to start at once."""
MAX_SECRETS = 64


class Intake(Service):
    role = "intake"

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._in_flight: dict[Key, ev.Requested] = {}
        self._creating = Waiters[Key, str]()
        self._stopping = Waiters[Key, str]()
        self._publisher = EventPublisher()
        self._secrets = SecretDelivery()
        self._rewards = Rewards(state)
        self._operations = PendingOperations(state, self._unlogged)
        self._compositions = Compositions(state, self, self._operations, self._unlogged)

    def routes(self) -> Mapping[str, Handler]:
        return {
            # One subscription, so that a stop cannot overtake the create that was sent before it.
            subjects.served("sandbox.*"): self._sandbox_call,
            subjects.served("composition.*"): self._compositions.call,
            subjects.served("job.*"): self._operations.job_call,
            subjects.served(subjects.STATUS): self._status,
            EventPublisher.BOUNCES: self._publisher.bounced,
            SecretDelivery.ACKS: self._receive_ack,
            Rewards.LOOKUPS: self._rewards.looked_up,
            Rewards.COUNTS: self._rewards.counted,
            subjects.shutdown(): lambda call, _: self._stop(call, "shutdown"),
        }

    def on_own_verdict(self, verdict: Verdict) -> Outputs:
        if isinstance(event := verdict.event, ev.Requested):
            del self._in_flight[event.project, event.id]
            if not verdict.accepted:
                return self._refuse_taken(event)
        return ()

    def on_event(self, verdict: Verdict, now: float) -> Outputs:
        if verdict.set_aside is not None:
            return ()
        outputs = [*self._publisher.republish(verdict.event, now)]
        if request := verdict.request:
            if request.spec.recover:
                self._secrets.follow_recovery(request, verdict.event)
            if request.failure or (request.started and request.fulfilled):
                outputs += self._answer_creators(request, now)
            if request.ended:
                outputs += self._answer_stoppers(request, verdict.sandboxes)
            if self._operations.by_serial:
                outputs += self._operations.on_event(verdict)
        return outputs

    def tick(self, now: float) -> Outputs:
        for key in self._secrets.in_flight():
            yield from self._continue_delivery(key, now)

    def _refuse_taken(self, event: ev.Requested) -> Outputs:
        key = (event.project, event.id)
        self._secrets.drop(key)
        taken = Conflict(f"the id {event.id}, or that of one of its members, is taken")
        yield from self._creating.answer(key, taken)
        yield from self._stopping.answer(key, taken)
        yield from self._compositions.fail(event, taken)

    def _unlogged(self, project: str) -> list[ev.Requested]:
        return [event for event in self._in_flight.values() if event.project == project]

    def _receive_ack(self, ack: Incoming, now: float) -> Outputs:
        return self._continue_delivery(key, now) if (key := self._secrets.receive_ack(ack)) else ()

    def _continue_delivery(self, key: Key, now: float) -> Outputs:
        if request := self.state.project(key[0]).requests.get(key[1]):
            return self._answer_creators(request, now)
        self._secrets.drop(key)
        return ()

    def _sandbox_call(self, call: Incoming, now: float) -> Outputs:
        match call.subject.split(".", 2)[2]:
            case subjects.CREATE:
                return self._create(call, now)
            case subjects.STOP:
                return self._stop(call, "stopped")
            case subjects.PAUSE:
                return self._operations.sandbox_call(call, ev.PauseRequested)
            case subjects.RESUME:
                return self._operations.sandbox_call(call, ev.ResumeRequested)
            case subjects.RENEW:
                return self._renew(call)
            case subjects.GRADE:  # the role "grading" answers
                return ()
            case subjects.REWARD:
                return self._rewards.record(call, now)
            case subjects.NOTE:
                return record_note(self.state, call)
            case subjects.ACKNOWLEDGE:
                event = ev.Acknowledged(call.project, call.parse(SandboxRef).id)
                return [AppendThen(event, lambda _: [call.answer({})])]
            case subjects.GET:
                sandbox = replies.find(self.state, call.project, call.parse(SandboxRef).id)
                return [call.answer(describe(self.state, sandbox))]
            case subjects.LIST:
                query = call.parse(List)
                return [call.answer(replies.page(self.state, call.project, query))]
            case other:
                raise InvalidRequest(f"there is no call {subjects.public(other)}")

    def _status(self, call: Incoming, now: float) -> Outputs:
        call.parse(Call)
        yield call.answer(replies.status(self.state, call.project))

    def _create(self, call: Incoming, now: float) -> Outputs:
        if len(call.head) > MAX_CREATE_BYTES:
            raise InvalidRequest(
                f"a create request may have {MAX_CREATE_BYTES:,} bytes, and this has "
                f"{len(call.head):,}. Write large values to a file in the sandbox."
            )
        args = call.parse(Create)
        if args.member:
            raise InvalidRequest("only `dsec.composition.create` makes a composition's members")
        if args.network_of:
            raise InvalidRequest("only a composition's service takes `network_of`")
        event = self.check_create(call, args)
        if call.reply:
            self._creating.add((event.project, event.id), call.reply)
        return self.begin_create(event, args, now)

    def check_create(self, call: Incoming, args: Create) -> ev.Requested:
        if args.annotations:
            check_note(args.annotations, "`annotations`")
        event = ev.Requested(call.project, args.id or wire.new_id(), args.spec(), args.count)
        if len(names := event.spec.secret_names) > MAX_SECRETS:
            raise InvalidRequest(f"a sandbox may have {MAX_SECRETS} secrets, not {len(names)}")
        if (secrets := args.secret_values()) and len(secrets) < len(names):
            raise InvalidRequest(
                "`secrets` must have a value for each of `secret_names`. To send the values to the "
                "node instead, move each key of `env` to `secret_names` too."
            )
        if missing := [name for name in withheld(event.spec.env) if name not in names]:
            raise InvalidRequest(
                f"the log does not keep the value of {', '.join(missing)}, which looked like a "
                "key. Give it again in `env`."
            )
        if args.count is not None and len(f"{event.id}-{args.count - 1}") > 64:
            raise InvalidRequest("a group's `id` must leave room for `-<n>` within 64 characters")

        key = (event.project, event.id)
        project = self.state.project(event.project)
        if secrets:
            self._secrets.check_same(key, secrets)
        if first := project.requests.get(event.id) or self._in_flight.get(key):
            if (first.spec, first.count) != (event.spec, event.count):
                raise Conflict(f"the id {event.id} was used with other arguments. Choose another.")
        elif expiry.was_evicted(project, event.id):
            raise Conflict(
                f"the id {event.id} was used in the last hour, and too many sandboxes have ended "
                f"since to keep its answer. See `dsec history {event.id}`, or choose another id."
            )
        elif project.starting + len(self._in_flight) + (event.count or 1) > MAX_STARTING:
            waiting = f"{MAX_STARTING:,} sandboxes already wait to start"
            raise Unavailable(f"{waiting}. Try again later.", reason=OVERLOADED)
        else:
            call.check_backpressure()
        return event

    def begin_create(self, event: ev.Requested, args: Create, now: float) -> Outputs:
        key = (event.project, event.id)
        if secrets := args.secret_values():
            self._secrets.hold(key, secrets)
        if logged := self.state.project(event.project).requests.get(event.id):
            yield from self._answer_creators(logged, now)
        elif key not in self._in_flight:
            self._in_flight[key] = event
            yield event

    def is_ready(self, request: Request) -> bool:
        return request.ready and (request.project, request.id) not in self._secrets

    def _stop(self, call: Incoming, reason: str) -> Outputs:
        """Stop a sandbox or, given a group's id, all of its members."""
        id = call.parse(SandboxRef).id
        key, project = (call.project, id), self.state.project(call.project)
        if unlogged := self._in_flight.get(key):
            if call.reply:
                self._stopping.add(key, call.reply)
            for each in unlogged.sandbox_ids():
                if each not in project.sandboxes:  # else it is another request's
                    yield ev.StopRequested(call.project, each, reason)
            return
        request = project.requests.get(id)
        if request is None and id not in project.sandboxes:
            # Only the log can say so: we may have lost our role, and not have read that yet.
            unknown = [call.answer(replies.missing(id))]
            stop = ev.StopRequested(call.project, id, reason)
            yield AppendThen(stop, lambda it: self._stop(call, reason) if it.sandboxes else unknown)
            return
        sandboxes = request.sandboxes if request else (project.sandboxes[id],)
        for sandbox in sandboxes:
            if ev.StopRequested in TRANSITIONS[sandbox.phase]:
                yield ev.StopRequested(sandbox.project, sandbox.id, reason)
        if call.reply:
            self._stopping.add(key, call.reply)
        yield from self._answer_stoppers(self.state.request_of(sandboxes[0]), sandboxes)

    def _renew(self, call: Incoming) -> Outputs:
        args = call.parse(Renew)
        replies.find(self.state, call.project, args.id)
        event = ev.Renewed(call.project, args.id, args.lifetime)
        yield AppendThen(event, lambda verdict: [call.answer(self._renewal(event, verdict))])

    def _renewal(self, event: ev.Renewed, verdict: Verdict) -> SandboxInfo | Error:
        if not verdict.sandboxes:
            return SandboxEnded(f"sandbox {event.id} ended long ago")
        (sandbox,) = verdict.sandboxes
        if verdict.accepted:
            return describe(self.state, sandbox)
        early = Conflict(f"sandbox {event.id} has not started, so it has no lifetime yet")
        return replies.ended_error(sandbox) or early

    def _answer_creators(self, request: Request, now: float) -> Outputs:
        key = (request.project, request.id)
        if key in self._secrets and (request.fulfilled or request.failure):
            if request.fulfilled and (sends := self._secrets.deliver(request, now)) is not None:
                return sends
            if refusal := self._secrets.drop(key):
                return [
                    *self._creating.answer(key, refusal),
                    *self._compositions.fail(request, refusal),
                ]
        if request.spec.member:
            return self._compositions.on_change(request)
        if key not in self._creating:
            return ()
        if request.ready:
            return self._creating.answer(key, replies.describe_request(self.state, request))
        # A group's error waits for its last member to end, so that none is left once it is seen.
        if request.failure and (request.count is None or request.ended_at is not None):
            return self._creating.answer(key, request.failure.exception())
        return ()

    def _answer_stoppers(self, request: Request, sandboxes: tuple[Sandbox, ...]) -> Outputs:
        for sandbox in sandboxes:
            key = (sandbox.project, sandbox.id)
            if sandbox.phase is Phase.ENDED and key in self._stopping:
                yield from self._stopping.answer(key, describe(self.state, sandbox))
        key = (request.project, request.id)
        if request.ended_at is not None and key in self._stopping:
            yield from self._stopping.answer(key, replies.describe_request(self.state, request))
