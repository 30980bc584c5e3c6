"""The steps of one `grade` call.

Every id that a call uses is derived from the call's own, so the call can be repeated.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace

import msgspec

from dsec import creation, savepoints
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.grading.collection import Collection
from dsec.grading.composed import live_runs, past_services, start
from dsec.grading.earlier import earlier_grade
from dsec.grading.graders import Grader, Graders, NotStarted, NotStartedLive
from dsec.grading.known_tasks import digest
from dsec.grading.outcome import NOT_STARTED, Grade, explanation_of, grade_of
from dsec.grading.request import check
from dsec.grading.submission import Files, Rollout
from dsec.grading.verdict import Case, NeedsBaseline
from dsec.snapshots import describe
from dsec_events.api import subjects, wire
from dsec_events.api.grades import GradeRequest, Reward
from dsec_events.masking.masks import Mask
from dsec_events.model.errors import (
    Conflict,
    FileError,
    InvalidRequest,
    NotFound,
    SandboxEnded,
    SandboxLost,
    Unavailable,
)
from dsec_events.model.events import Explanation
from dsec_events.model.spec import Spec

MAX_ATTEMPTS = 16
"""How many graders one `id` may use. Each interrupted call uses up one."""
_FEW_TESTS = 1000


async def grade(connection: Connection, node: NodeClient, request: GradeRequest) -> Grade:
    check(request)
    return await _Grading(connection, node, request).run()


class _AlreadyRun(Exception):
    """The tests of an equal grade have used the live services."""

    def __init__(self, run: live_runs.LiveRun) -> None:
        self.run = run


class _Grading:
    """One call of `grade`."""

    def __init__(self, connection: Connection, node: NodeClient, request: GradeRequest) -> None:
        self._connection, self._node, self._request = connection, node, request
        self._options = creation.parse({"image": "parent", **request.options})
        self._name = f"grade-{digest(node.sandbox, request.call or wire.new_id())}"
        self._is_member = False
        self._serial: int | None = None
        # Without the secrets' values, which the log must not be able to confirm.
        plain = msgspec.structs.replace(request, id="any", call=None, options={})
        self._arguments_digest = digest(
            _non_default_fields(plain, GradeRequest(id="any", command="")),
            _non_default_fields(self._options.spec(), Spec(image="parent")),
        )

    async def run(self) -> Grade:
        """Grade the sandbox, or return the grade that an earlier call with this id recorded."""
        if self._request.call is None:
            return await self._attempt(f"{self._name}-1")
        for attempt in range(1, MAX_ATTEMPTS + 1):
            # In this order: a grader is stopped only after its reward has been recorded, or to
            # free quota for its baseline.
            if await self._has_ended(grader_id := f"{self._name}-{attempt}"):
                continue
            if earlier := await self._earlier():
                return earlier
            try:
                return await self._attempt(grader_id)
            except SandboxEnded:  # perhaps by the same call from another client
                if not await self._has_ended(grader_id):
                    raise
        if earlier := await self._earlier():
            return earlier
        raise Unavailable(f"{MAX_ATTEMPTS} graders for this `id` were cut short; use a new id")

    async def _attempt(self, grader_id: str) -> Grade:
        async with AsyncExitStack() as held:
            try:
                if (at := self._request.at) is None:
                    graders, files = await self._latest(grader_id)
                else:
                    graders, files = await self._at_step(at, grader_id, held)
            except FileError as refusal:
                return await self._record(self._refused(grader_id, refusal), self._serial)

            try:
                return await self._judge(graders, files, grader_id)
            except _AlreadyRun as equal:
                arguments = self._arguments_digest
                return await live_runs.result(self._connection, equal.run, self._request, arguments)
            except NotStarted as refusal:
                await _check_starts_unchanged(graders, files)
                return await self._record(self._refused(grader_id, refusal), self._serial)
            except NotStartedLive as failure:
                why = f"{NOT_STARTED}: {failure}"
                return await self._record(self._refused(grader_id, why, "no_reward"), self._serial)

    async def _latest(self, grader_id: str) -> tuple[Graders, Files]:
        """Collect the files that the rollout has now, or had at its end."""
        try:
            resolved = await describe(self._node)
        except (SandboxEnded, SandboxLost, NotFound) as ended:
            if isinstance(ended, NotFound):
                await _check_is_no_composition(self._connection, self._node.sandbox)
            rollout = await Rollout.from_history(self._connection, self._node.sandbox, ended)
            self._serial, graders = rollout.serial, self._graders(rollout)
            return graders, await Collection(graders, self._name).after_end(ended)
        graders = self._graders(Rollout.of(resolved))
        await self._check_unused(graders.rollout, grader_id)
        return graders, await Collection(graders, self._name).from_live(self._node)

    async def _check_unused(self, rollout: Rollout, grader_id: str) -> None:
        """A member's grader is a composition, which `run` could not know at first."""
        self._is_member = rollout.is_member
        if self._is_member and self._request.call and await self._has_ended(grader_id):
            raise SandboxEnded(f"the grader {grader_id} has ended")

    async def _at_step(
        self, step: int, grader_id: str, held: AsyncExitStack
    ) -> tuple[Graders, Files]:
        """Collect the files of a savepoint. What has to last until the tests goes in `held`."""
        try:
            past = await savepoints.restored(
                self._connection, self._node, step, self._options, evictable=True
            )
        except NotFound as missing:
            if isinstance(cause := missing.__cause__, FileError):  # the agent's own doing
                raise FileError(str(missing), reason=cause.reason) from None
            raise
        image = msgspec.structs.replace(past.sandbox.image, layers=past.layers)
        rollout = replace(Rollout.of(past.sandbox), image=image, serial=past.serial)
        self._serial, graders = past.serial, self._graders(rollout)
        if not rollout.is_member:
            return graders, await Collection(graders, self._name).from_layers()
        await self._check_unused(rollout, grader_id)
        members = await held.enter_async_context(past_services.holding(graders, self._node, step))
        return graders, await Collection(graders, self._name).from_members(members)

    def _graders(self, rollout: Rollout) -> Graders:
        return Graders(
            connection=self._connection,
            graded=self._node.sandbox,
            rollout=rollout,
            request=self._request,
            options=self._options,
            arguments_digest=self._arguments_digest,
        )

    async def _judge(self, graders: Graders, files: Files, grader_id: str) -> Grade:
        """Run the command in a grader, run the baseline if that is needed, and record the grade."""
        serial = graders.rollout.serial
        await self._check_first(graders, files, grader_id)
        async with _start(graders, files, grader_id) as grader:
            if grader.is_live:  # another grade may have had its turn with the services meanwhile
                await self._check_first(graders, files, grader_id)
            case = await graders.test(grader)
            if not grader.is_live:  # else it is not yet known whether the services were disturbed
                with suppress(NeedsBaseline):
                    grade = await self._grade_of(grader.node.sandbox, case)
                    return await self._record(grade, serial, case.mask)
        # The grader has been stopped first, or it and the baseline could wait for each other.
        try:
            grade = await self._grade_of(grader.node.sandbox, case)
        except NeedsBaseline:
            case = replace(case, known_baseline=await graders.baseline(case.files))
            grade = await self._grade_of(grader.node.sandbox, case)
        if self._request.call is not None and (earlier := await self._earlier()):
            return earlier
        return await self._record(grade, serial, case.mask)

    async def _check_first(self, graders: Graders, files: Files, own: str) -> None:
        """Raise if these tests have used the live services, or any have and the agent went on."""
        if not (files.services and files.services.allows_live) or self._request.live:
            return
        runs = await live_runs.find(self._connection, files.services.nodes)
        others = [each for each in runs if not each.grader.startswith((f"{own}-", f"{own}_"))]
        for run in sorted(others, key=lambda each: not each.is_followed):
            if run.is_followed:
                raise run.refusal()
            if run.key == graders.key(files):
                raise _AlreadyRun(run)

    async def _grade_of(self, grader_id: str, case: Case) -> Grade:
        is_large = case.run.report is not None and len(case.run.report.tests) > _FEW_TESTS
        reward, reason = await asyncio.to_thread(case.decide) if is_large else case.decide()
        submitted, run = case.files.submitted, case.run
        explanation = Explanation(
            reason=reason,
            arrived=submitted.arrived,
            dropped=submitted.dropped,
            suspect=submitted.suspect,
        )
        if reward is None:
            grade = grade_of(
                self._request.fallback, "no_reward", grader_id, run.result, explanation
            )
        else:
            grade = grade_of(reward, "scored", grader_id, run.result, explanation)
        return replace(grade, tests=run.report.tests if run.report else {})

    def _refused(
        self, grader_id: str, refusal: Exception | str, outcome: str = "files_refused"
    ) -> Grade:
        explanation = Explanation(reason=str(refusal))
        return grade_of(self._request.fallback, outcome, grader_id, None, explanation)

    async def _record(self, grade: Grade, serial: int | None, mask: Mask | None = None) -> Grade:
        reward_call = Reward(
            id=self._node.sandbox,
            grader=grade.grader,
            reward=grade.reward,
            outcome=grade.outcome,
            name=self._request.name,
            explanation=explanation_of(grade, self._arguments_digest, mask),
            serial=serial,
            step=self._request.at,
        )
        await self._connection.call(subjects.REWARD, reward_call, dict)
        return grade

    async def _has_ended(self, grader_id: str) -> bool:
        try:
            if self._is_member:
                found = await creation.get_composition(self._connection, grader_id)
                return any(each.end_reason for each in found.services.values())
            info = await NodeClient(self._connection, grader_id, None).info()
        except NotFound:
            return False
        return info.end_reason is not None

    async def _earlier(self) -> Grade | None:
        found = await earlier_grade(self._connection, self._node.sandbox, self._name)
        if found is not None and found.arguments not in ("", self._arguments_digest):
            raise Conflict(
                f"sandbox {self._node.sandbox} was graded with the id {self._request.call!r} and "
                "other arguments; use a new id"
            )
        return found and found.grade


@asynccontextmanager
async def _start(graders: Graders, files: Files, id: str) -> AsyncIterator[Grader]:
    if files.services:
        async with start.grader(graders, files, files.services, id) as grader:
            yield grader
    else:
        async with graders.with_changes(files, "grade", id) as node:
            yield Grader(node, files)


async def _check_starts_unchanged(graders: Graders, files: Files) -> None:
    """Raise if the grader does not start without the agent's files either."""
    if files.services:
        await start.check_starts_unchanged(graders, files)
    else:
        async with graders.create(files, "baseline"):
            pass


async def _check_is_no_composition(connection: Connection, id: str) -> None:
    """Refuse a composition's id in place of a sandbox's, as a caller on the bus may give."""
    try:
        found = await creation.get_composition(connection, id)
    except (NotFound, InvalidRequest):
        return
    members = ", ".join(sorted(each.id for each in found.services.values()))
    raise InvalidRequest(f"{id} is a composition. Grade one of its members: {members}")


def _non_default_fields(given: msgspec.Struct, defaults: msgspec.Struct) -> bytes:
    """Encode the fields that differ from their defaults.

    Their digest is stored, so it must not change when a field is added.
    """
    fields = msgspec.structs.asdict(given).items()
    return wire.encode({name: value for name, value in fields if value != getattr(defaults, name)})
