"""Starts the sandboxes of one grade, with the agent's files or without, and runs its tests."""

import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from msgspec import structs

from dsec import creation
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.grading import known_tasks, sandboxes
from dsec.grading.commands import GraderCommand
from dsec.grading.composed.copies import Around
from dsec.grading.run import Plan, Run
from dsec.grading.sandboxes import ARGUMENTS_LABEL, IDLE_SECONDS, PURPOSE_LABEL
from dsec.grading.submission import Files, Rollout
from dsec.grading.verdict import Case
from dsec.snapshots import describe
from dsec_events.api import node_calls
from dsec_events.api.control_calls import Create
from dsec_events.api.grades import GradeRequest
from dsec_events.api.node_calls import unescape
from dsec_events.masking.masks import Mask
from dsec_events.masking.shared import given_to
from dsec_events.model import main_process
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.spec import GRADES, Image, settings_of

MAX_HIDE = 64

_INHERITED = ("backend", "cpus", "memory_mb", "disk_mb", "pids", "job")
_HOST_NAMES = ("hostname", "extra_hosts")
CAUSED_BY_FILES = (node_calls.UNGUARDABLE, main_process.FAILED, main_process.TIMED_OUT)
"""The reasons for which an agent's files can keep a grader from starting."""
_KEPT_OUTPUT_BYTES = 4096


class NotStarted(Exception):
    """The grader did not start, and the agent's files may be why."""


class NotStartedLive(Exception):
    """Services that had started in a whole copy did not start beside the live ones."""


class Grader(NamedTuple):
    """A grader that has started with the agent's files, and has not run the tests."""

    node: NodeClient
    files: Files
    is_live: bool = False
    """Whether it is beside some of the rollout's own services."""
    reconsider: Callable[[Files], Awaitable[Files]] | None = None
    """Adds the doubts that only the end of the tests can show."""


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

    async def test(self, grader: Grader) -> Case:
        node, files = grader.node, grader.files
        run = await self._run(node, files, is_baseline=False)
        if grader.reconsider:
            files = await grader.reconsider(files)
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
                async with self.create(files, "baseline") as node:
                    run = await self._run(node, files, is_baseline=True)
                # The verdict reads no more than this of its output.
                stdout = run.result.stdout[-_KEPT_OUTPUT_BYTES:]
                stderr = run.result.stderr[-_KEPT_OUTPUT_BYTES:]
                result = replace(run.result, stdout=stdout, stderr=stderr)
                task.baseline = replace(run, result=result)
            return task.baseline

    @asynccontextmanager
    async def with_changes(
        self, files: Files, purpose: str, id: str, around: Around | None = None
    ) -> AsyncIterator[NodeClient]:
        """As `create`, but raise `NotStarted` where the agent's files may be at fault."""
        async with AsyncExitStack() as stack:
            try:
                node = await stack.enter_async_context(self.create(files, purpose, id, around))
            except InvalidRequest as error:
                if error.reason not in CAUSED_BY_FILES:
                    raise
                if purpose == "live" and error.reason != node_calls.UNGUARDABLE:
                    raise NotStartedLive(error) from None
                raise NotStarted(error) from None
            yield node

    def create(
        self, files: Files, purpose: str, id: str | None = None, around: Around | None = None
    ) -> AbstractAsyncContextManager[NodeClient]:
        """Start a grader for the block. Its `purpose` is `grade`, `live` or `baseline`."""
        around = around or files.around.get(purpose)
        return sandboxes.temporary(self.connection, self._arguments(files, purpose), around, id)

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
            "idle_timeout": sandboxes.GUEST_IDLE_SECONDS if purpose == "live" else IDLE_SECONDS,
            "hide": files.hide,
            **given,
            **_layer_arguments((*files.base, *changes, *files.tests)),
            **creation.inheriting(image.env | spec["env"], rollout.keys, options, rollout.secrets),
            "user": options.user or spec["user"] or image.user,
            "workdir": options.workdir or spec["workdir"] or image.workdir,
            "labels": options.labels | labels,
        }


async def _mask_of(grader: NodeClient, arguments: dict[str, Any]) -> Mask:
    """Return the secrets of a grader that was created with these arguments, and of its layers."""
    own = creation.parse(arguments).secret_values()
    found = await describe(grader)
    return Mask(own, of_layers=(*found.layer_secrets, *found.shared_secrets))


def _layer_arguments(layers: tuple[str, ...]) -> dict[str, Any]:
    return {"image": layers[0], "layers": layers[1:]}
