"""Answers `dsec.sandbox.reward`, and logs one event for each grader however often it retries.

The fold knows which rewards have been given. For those that it no longer holds, intake asks the
projector before it appends one.

A reward for a step is appended if there is such a step, as the latest one counts. The fold sees no
steps, so intake asks the sandbox's node, which is quick, or else the projector. Steps are numbered
without gaps, so one answer serves for all of a sandbox's earlier steps.
"""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

from msgspec import DecodeError
from msgspec.structs import asdict, replace

from dsec_events.api import subjects, wire
from dsec_events.api.control_calls import Sql, Table
from dsec_events.api.grades import Reward, check_reward_size
from dsec_events.api.node_calls import CountSteps, StepCount
from dsec_events.api.sandbox_info import describe
from dsec_events.fold import rewards
from dsec_events.masking.notes import without_text
from dsec_events.model.errors import Conflict, Error, NotFound, Unavailable
from dsec_events.model.events import Graded
from dsec_events.model.state import State
from dsec_services.intake import replies
from dsec_services.intake.notes import has_secrets
from dsec_services.runtime.service import AppendThen, Incoming, Outputs, Send, Waiters

MAX_LOOKUPS = 10_000
MAX_LOOKUP_BYTES = 64 << 20
"""Limits on the calls that wait for a lookup. Past either, the oldest caller retries."""
LOOKUP_SECONDS = rewards.LATE_REWARD_SECONDS / 10
"""An answer from the projector that takes longer is ignored, as it may be stale."""
MAX_STEP_COUNTS = 10_000
"""For how many sandboxes the number of steps is remembered."""

_FIRST_REWARD = """
    SELECT (
        SELECT reward FROM rewards
        WHERE serial = $1 AND project = $2 AND grader = $4 AND call_step IS NULL
    )
    FROM sandboxes WHERE serial = $1 AND project = $2 AND id = $3"""
_STEP_COUNT = """
    SELECT (SELECT coalesce(max(step), 0) FROM steps WHERE serial = $1)
    FROM sandboxes WHERE serial = $1 AND project = $2 AND id = $3"""


@dataclass(frozen=True, slots=True)
class _Call:
    """A reward call that waits for the log or for a lookup. `size` is its length in bytes."""

    project: str
    reply: str
    size: int
    serial: int
    args: Reward

    @property
    def key(self) -> tuple[str, int, str]:
        return self.project, self.serial, self.args.grader

    @property
    def sandbox(self) -> tuple[int, str, str]:
        return self.serial, self.project, self.args.id

    @property
    def event(self) -> Graded:
        fields = asdict(replace(self.args, serial=self.serial))
        del fields["masked"]
        return Graded(self.project, **fields)


class Rewards:
    LOOKUPS = "lookups.*"
    COUNTS = "step_counts.*"

    def __init__(self, state: State) -> None:
        self._state = state
        self._in_flight = Waiters[tuple[str, int, str], _Call]()
        self._lookups: dict[str, tuple[_Call, float]] = {}
        """By reply subject: each call that waits for a node or the projector, and its time."""
        self._lookup_bytes = 0
        self._step_counts = OrderedDict[tuple[int, str, str], int]()

    def record(self, incoming: Incoming, now: float) -> Outputs:
        check_reward_size(size := len(incoming.head))
        args, project = incoming.parse(Reward), incoming.project
        serial = args.serial or replies.find(self._state, project, args.id).serial
        if args.metadata and not args.masked:
            sandbox = rewards.graded_sandbox(self._state.project(project), args.id, serial)
            if sandbox is None or has_secrets(self._state, sandbox):
                args = replace(args, metadata=without_text(args.metadata))
        call = _Call(project, incoming.reply, size, serial, args)
        if args.step is None:
            return self._decide(call, now)
        return self._append_for_step(call) or [self._count_steps(call, now)]

    def counted(self, answer: Incoming, now: float) -> Outputs:
        """Continue the call whose node has answered. Only the projector can say no."""
        if (call := self._take_lookup(answer.subject)) is None:
            return ()
        # The sandbox may have ended, or its node may be away or of an older release.
        with suppress(Error, DecodeError):
            self._note_steps(call, wire.decode_reply(answer.head, StepCount).steps)
        return self._append_for_step(call) or [self._look_up(call, now)]

    def looked_up(self, answer: Incoming, now: float) -> Outputs:
        """Continue the call whose query the projector has answered. A bounce has an empty head."""
        self._drop_old_lookups(now)
        if (call := self._take_lookup(answer.subject)) is None or not answer.head:
            return ()
        try:
            rows = wire.decode_reply(answer.head, Table).rows
        except Error as error:
            if call.args.step is not None and isinstance(error, Unavailable):
                return ()  # as in a burst, whose other answers serve when the caller sends again
            return [Send(call.reply, error)]
        if not rows:
            missing = f"there has been no sandbox {call.args.id} with the serial {call.serial}"
            return [Send(call.reply, NotFound(f"{missing}. `dsec history` has its serial."))]
        if call.args.step is not None:
            self._note_steps(call, count := rows[0][0])
            missing = f"sandbox {call.args.id} has no step {call.args.step}: it has had {count:,}"
            return self._append_for_step(call) or [Send(call.reply, NotFound(missing))]
        if (first := rows[0][0]) is not None:
            return [self._answer(call, first)]
        return self._decide(call, now, is_looked_up=True)

    def _decide(self, call: _Call, now: float, *, is_looked_up: bool = False) -> Outputs:
        project = self._state.project(call.project)
        sandbox = rewards.graded_sandbox(project, call.args.id, call.serial)
        if (first := self._first(call)) is not None:
            return [self._answer(call, first)]
        # Only its number is needed for an answer, and the rest may be large.
        number = Reward(id=call.args.id, grader=call.args.grader, reward=call.args.reward)
        caller = _Call(call.project, call.reply, 0, call.serial, number)
        if self._in_flight.join(call.key, caller):
            return ()
        if not (is_looked_up or rewards.holds_its_rewards(sandbox)):
            return [self._look_up(call, now)]
        self._in_flight.add(call.key, caller)
        return [AppendThen(call.event, lambda _: self._answer_callers(call))]

    def _append_for_step(self, call: _Call) -> list[AppendThen]:
        """Nothing, unless the step is known to exist. Step 0 does if the sandbox does."""
        if (call.args.step or 0) > self._step_counts.get(call.sandbox, -1):
            return []
        return [AppendThen(call.event, lambda _: [self._answer(call, call.args.reward)])]

    def _note_steps(self, call: _Call, count: int) -> None:
        self._step_counts[call.sandbox] = max(count, self._step_counts.pop(call.sandbox, 0))
        if len(self._step_counts) > MAX_STEP_COUNTS:
            self._step_counts.popitem(last=False)

    def _answer_callers(self, call: _Call) -> Outputs:
        first = self._first(call)
        given = call.args.reward if first is None else first
        return [self._answer(each, given) for each in self._in_flight.pop(call.key)]

    def _first(self, call: _Call) -> float | None:
        project = self._state.project(call.project)
        sandbox = rewards.graded_sandbox(project, call.args.id, call.serial)
        return rewards.first_reward(project, sandbox, call.serial, call.args.grader)

    def _answer(self, call: _Call, first: float) -> Send:
        id, grader = call.args.id, call.args.grader
        if first != call.args.reward:
            return Send(call.reply, Conflict(f"{grader} has already given {id} the reward {first}"))
        sandbox = rewards.graded_sandbox(self._state.project(call.project), id, call.serial)
        return Send(call.reply, {} if sandbox is None else describe(self._state, sandbox))

    def _count_steps(self, call: _Call, now: float) -> Send:
        project = self._state.project(call.project)
        sandbox = rewards.graded_sandbox(project, call.args.id, call.serial)
        if sandbox is None or sandbox.node is None or sandbox.ended_at is not None:
            return self._look_up(call, now)
        subject = subjects.served(subjects.node_call(sandbox.node, CountSteps.verb), call.project)
        return Send(subject, CountSteps(sandbox=sandbox.id), self._hold(call, self.COUNTS, now))

    def _look_up(self, call: _Call, now: float) -> Send:
        if call.args.step is None:
            query = Sql(query=_FIRST_REWARD, parameters=[*call.sandbox, call.args.grader])
        else:
            query = Sql(query=_STEP_COUNT, parameters=[*call.sandbox])
        reply = self._hold(call, self.LOOKUPS, now)
        return Send(subjects.served(subjects.SQL, call.project), query, reply)

    def _hold(self, call: _Call, replies: str, now: float) -> str:
        """Keep the call until an answer comes on the subject that this returns."""
        reply = replies.replace("*", wire.new_id())
        self._lookups[reply] = call, now
        self._lookup_bytes += call.size
        self._drop_old_lookups(now)
        return reply

    def _drop_old_lookups(self, now: float) -> None:
        while self._lookups:
            reply, (_, since) = next(iter(self._lookups.items()))
            fit = len(self._lookups) <= MAX_LOOKUPS and self._lookup_bytes <= MAX_LOOKUP_BYTES
            if fit and now - since <= LOOKUP_SECONDS:
                return
            self._take_lookup(reply)

    def _take_lookup(self, reply: str) -> _Call | None:
        call, _ = self._lookups.pop(reply, (None, 0.0))
        self._lookup_bytes -= call.size if call else 0
        return call
