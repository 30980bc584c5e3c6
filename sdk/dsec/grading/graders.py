"""Starts the sandboxes of one grade, with the agent's files or without, and runs its tests."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from msgspec import structs

from dsec import composition_forks, creation
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.grading import edits, known_tasks, live_runs, rewrites, sandboxes, submission, trials
from dsec.grading.commands import GraderCommand
from dsec.grading.composed import Around
from dsec.grading.live import LiveServices, Trial
from dsec.grading.rewrites import Nodes, Rewrites
from dsec.grading.run import Plan, Run
from dsec.grading.sandboxes import ARGUMENTS_LABEL, IDLE_SECONDS, PURPOSE_LABEL
from dsec.grading.submission import Files, Rollout
from dsec.grading.verdict import Case
from dsec.members import Members
from dsec.snapshots import describe
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.compositions import member_id
from dsec_events.api.control_calls import Create
from dsec_events.api.grades import GradeRequest
from dsec_events.api.node_calls import unescape
from dsec_events.masking.masks import Mask
from dsec_events.masking.shared import given_to
from dsec_events.model import main_process
from dsec_events.model.errors import FileError, InvalidRequest
from dsec_events.model.spec import GRADES, Image, settings_of

MAX_HIDE = 64

_INHERITED = ("backend", "cpus", "memory_mb", "disk_mb", "pids", "job")
_HOST_NAMES = ("hostname", "extra_hosts")
_CAUSED_BY_FILES = (node_calls.UNGUARDABLE, main_process.FAILED, main_process.TIMED_OUT)
"""The reasons for which an agent's files can keep a grader from starting."""
_KEPT_OUTPUT_BYTES = 4096


class NotStarted(Exception):
    """The grader did not start, and the agent's files may be why."""


class Grader(NamedTuple):
    """A grader that has started with the agent's files, and has not run the tests."""

    node: NodeClient
    files: Files
    is_live: bool = False
    """Whether it is beside some of the rollout's own services."""


@dataclass(frozen=True, kw_only=True)
class Graders:
    connection: Connection
    graded: str
    """The id of the rollout's sandbox."""
    rollout: Rollout
    request: GradeRequest
    options: Create
    """The request's `options`."""
    arguments_digest: str

    @cached_property
    def command(self) -> GraderCommand:
        given, workdir = self.request.command, self.options.workdir or self.rollout.workdir
        directory = posixpath.join(workdir, unescape(self.request.cwd or ""))
        return GraderCommand(
            unescape(given) if isinstance(given, str) else tuple(map(unescape, given)),
            "/" + posixpath.normpath(directory).lstrip("/"),
        )

    @cached_property
    def env(self) -> dict[str, str]:
        rollout = self.rollout
        return {**rollout.image.env, **rollout.spec["env"], **rollout.keys, **self.options.env}

    def holding(self, layers: tuple[str, ...]) -> AbstractAsyncContextManager[NodeClient]:
        """Create a sandbox that only holds these layers, to be reviewed."""
        arguments = {name: self.rollout.spec[name] for name in _INHERITED}
        arguments |= _layer_arguments(layers) | {"idle_timeout": IDLE_SECONDS}
        arguments["labels"] = {GRADES: self.graded, PURPOSE_LABEL: "files"}
        return sandboxes.temporary(self.connection, arguments)

    def key(self, files: Files) -> str:
        """Return a digest that is equal for grades with the same arguments and hidden tests."""
        return known_tasks.digest(self.arguments_digest, self.graded, files.tests)

    @asynccontextmanager
    async def start(self, files: Files, id: str) -> AsyncIterator[Grader]:
        """Start the grader for the block: alone, in a whole copy, or beside live services."""
        if (live := files.live) is None:
            async with self._start_with_changes(files, "grade", id, None) as node:
                yield Grader(node, files)
            return
        trial = Trial()
        if live.needs_trial():
            around = files.around["grade"].watching(edits.watched(trials.edited(live)))
            async with self._start_with_changes(files, "grade", id, around) as node:
                copy = await self._nodes_around(node)
                if live.is_copy(trial := await trials.of_copy(live, copy)):
                    # No server runs in a savepoint, so only the copy shows which files they hold.
                    states = (
                        await edits.states_of(copy, {})
                        if self.request.at is not None
                        else live.states
                    )
                    kept = await rewrites.originals(trial.rewrites, live.nodes, states)
                    await rewrites.put_back(kept, copy)
                    yield Grader(node, _explained(files, live, trial, trial.rewrites))
                    return
            id += "-live"
        # Each copy is stopped before the next starts, or they could wait for each other's quota.
        if (deleted := trials.deleted(live, trial)) or live.held(trial):
            around = files.around["baseline"].watching(edits.watched(deleted))
            async with self._start(files, "baseline", None, around) as node:
                trial = await trials.with_baseline(live, trial, await self._nodes_around(node))
        async with self._beside_live(files, live, trial, id) as grader:
            yield grader

    @asynccontextmanager
    async def _beside_live(
        self, files: Files, live: LiveServices, trial: Trial, id: str
    ) -> AsyncIterator[Grader]:
        """Start the services that are to be restarted, in the places of the rollout's own."""
        service, restarts = live.layout.service, live.restarts(trial)
        shared, runs_main = live.shared_volumes(trial), live.runs_main(trial)
        around = live.layout.as_guest(files.around["grade"], restarts, shared, runs_main=runs_main)
        seen = {each: how for each, how in trial.rewrites.items() if each.paths.keys() & restarts}
        kept = await rewrites.originals(seen, live.nodes, live.states)
        grader_id = member_id(id, service, sorted(restarts).index(service))
        await live_runs.record(live.nodes[service], self.key(files), grader_id)
        async with (
            live_runs.undisturbed(self.connection, live.nodes),
            self._start_with_changes(files, "live", id, around) as node,
        ):
            await self._review_again(live, trial, id)
            guest = await self._nodes_around(node)
            again = await rewrites.find(kept, {}, guest)
            await rewrites.put_back({each: kept[each] for each in again}, guest)
            again = {**again, **{each: how for each, how in seen.items() if not each.file}}
            yield Grader(node, _explained(files, live, trial, again), is_live=True)

    async def _review_again(self, live: LiveServices, trial: Trial, guest: str) -> None:
        review = partial(live.late_tampering, trial, guest)
        try:
            path = await submission.within_quota(review, self.options.start_timeout)
        except FileError as refusal:
            raise NotStarted(refusal) from None
        if path:
            raise NotStarted(f"a process that the agent left changed {path!r} after the review")

    async def test(self, grader: Grader) -> Case:
        node, files, _ = grader
        run = await self._run(node, files, is_baseline=False)
        mask = await _mask_of(node, self._arguments(files, "grade")) if node.has_secrets else None
        case = Case(self.request, self.command, files, run, mask)
        return case if files.changes or files.around else replace(case, known_baseline=run)

    async def baseline(self, files: Files) -> Run:
        """Return the run without the agent's changes. Grades of one task share it."""
        arguments = self._arguments(files, "baseline") | {"labels": None}
        around = files.around.get("baseline")
        task = known_tasks.find(
            self.connection, self.arguments_digest, sorted(arguments.items()), around
        )
        async with task.lock:
            if task.baseline is None:
                async with self._start(files, "baseline") as node:
                    run = await self._run(node, files, is_baseline=True)
                # The verdict reads no more than this of its output.
                stdout = run.result.stdout[-_KEPT_OUTPUT_BYTES:]
                stderr = run.result.stderr[-_KEPT_OUTPUT_BYTES:]
                result = replace(run.result, stdout=stdout, stderr=stderr)
                task.baseline = replace(run, result=result)
            return task.baseline

    async def check_starts_unchanged(self, files: Files) -> None:
        """Raise if the grader does not start without the agent's files either."""
        id, again = (f"grade-{wire.new_id()}" for _ in range(2))
        async with self._start(files, "baseline", id):
            if not self.rollout.is_member:
                return
            call = node_calls.Snapshot(sandbox="each", evictable=True)
            members = await Members.describe(self.connection, id)
            save = partial(composition_forks.save, members, again, call, {})
            copy = await submission.within_quota(save, self.options.start_timeout)
        # The baseline has been stopped first, or the two could wait for each other's quota.
        try:
            await creation.send_composition(self.connection, copy)
        except InvalidRequest as error:
            if error.reason not in _CAUSED_BY_FILES:
                raise
            raise InvalidRequest(
                "a grade starts every service again, and without any agent's changes this "
                "composition fails on the files of its own first start. Make its commands safe to "
                f"repeat, and keep pid and lock files in a tmpfs. {error}",
                reason=error.reason,
            ) from None
        finally:
            await sandboxes.stop(self.connection, subjects.COMPOSITION_STOP, again)

    @asynccontextmanager
    async def _start_with_changes(
        self, files: Files, purpose: str, id: str, around: Around | None
    ) -> AsyncIterator[NodeClient]:
        async with AsyncExitStack() as stack:
            try:
                node = await stack.enter_async_context(self._start(files, purpose, id, around))
            except InvalidRequest as error:
                raise NotStarted(error) if error.reason in _CAUSED_BY_FILES else error from None
            yield node

    def _start(
        self, files: Files, purpose: str, id: str | None = None, around: Around | None = None
    ) -> AbstractAsyncContextManager[NodeClient]:
        around = around or files.around.get(purpose)
        return sandboxes.temporary(self.connection, self._arguments(files, purpose), around, id)

    async def _nodes_around(self, node: NodeClient) -> Nodes:
        return (await sandboxes.members_around(self.connection, node)).nodes()

    async def _run(self, node: NodeClient, files: Files, *, is_baseline: bool) -> Run:
        plan = Plan(self.request, self.command, self.env, files.submitted)
        run = await plan.run(node, is_baseline=is_baseline)
        if self.rollout.is_member:  # this raises if the tests failed because a service was lost
            await sandboxes.members_around(self.connection, node)
        return run

    def _arguments(self, files: Files, purpose: str) -> dict[str, Any]:
        """Return the arguments of `create` for a grader. A `baseline` has no changes."""
        rollout, options, given = self.rollout, self.options, self.request.options
        spec, image = rollout.spec, rollout.image
        if len(files.hide) > MAX_HIDE and "hide" not in given:
            raise InvalidRequest(
                f"the hidden tests share a hidden folder with over {MAX_HIDE} other files; give "
                "`grade` its own `hide`"
            )
        if around := files.around.get("grade"):
            own = given_to(around.service, options.secrets, around.services)
            options = structs.replace(options, secrets=own)
        changes = files.changes if purpose != "baseline" or not files.base else ()
        has_main = options.entrypoint or rollout.is_member
        is_container = given.get("backend", spec["backend"]) == "container"
        names = _HOST_NAMES if is_container and not rollout.is_member else ()
        only_volumes = Image(layers=(), volumes=image.volumes)
        labels = {
            GRADES: self.graded,
            ARGUMENTS_LABEL: self.arguments_digest,
            PURPOSE_LABEL: purpose,
        }
        return {
            **{name: spec[name] for name in _INHERITED},
            **{name: spec[name] for name in names if name in spec},
            **files.mounts,
            "ulimits": None if options.backend == "function" else spec.get("ulimits"),
            "image_settings": settings_of(image if has_main else only_volumes),
            "idle_timeout": IDLE_SECONDS,
            "hide": files.hide,
            **given,
            **_layer_arguments((*files.base, *changes, *files.tests)),
            **creation.inheriting(image.env | spec["env"], rollout.keys, options, rollout.secrets),
            "user": options.user or spec["user"] or image.user,
            "workdir": options.workdir or spec["workdir"] or image.workdir,
            "labels": options.labels | labels,
        }


def _explained(files: Files, live: LiveServices, trial: Trial, found: Rewrites) -> Files:
    """Add what the tests have, and what the start of their services has overwritten."""
    notes = (*files.notes, *live.notes(trial), *rewrites.notes(found))
    return replace(files, notes=notes, is_in_doubt=live.is_in_doubt(trial, found))


async def _mask_of(grader: NodeClient, arguments: dict[str, Any]) -> Mask:
    """Return the secrets of a grader that was created with these arguments, and of its layers."""
    own = creation.parse(arguments).secret_values()
    found = await describe(grader)
    return Mask(own, of_layers=(*found.layer_secrets, *found.shared_secrets))


def _layer_arguments(layers: tuple[str, ...]) -> dict[str, Any]:
    return {"image": layers[0], "layers": layers[1:]}
