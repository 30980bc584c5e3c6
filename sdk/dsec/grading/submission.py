"""Describes a rollout, the changes that a grade asks of it, and the files that it gets."""

import posixpath
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec._transport.retry import QUOTA_FULL, Retries
from dsec.grading.commands import MAX_PATHS, GraderCommand, program_folders
from dsec.grading.composed.copies import Around
from dsec.grading.composed.observation import Observation
from dsec_events.api import grading_calls, node_calls
from dsec_events.api.control_calls import History
from dsec_events.api.grades import GradeRequest
from dsec_events.api.node_calls import escape, unescape
from dsec_events.model import steps
from dsec_events.model.errors import Error, FileError, InvalidRequest, QuotaExceeded
from dsec_events.model.spec import Image
from dsec_events.model.steps import FORKED_FROM, Dropped, Submission, Submitted

T = TypeVar("T")

_TEST_FOLDERS = frozenset(("test", "tests"))


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollout:
    """The sandbox that is graded."""

    spec: dict[str, Any]
    image: Image
    """Its image. Once the sandbox has ended, this has its last snapshot on top."""
    keys: dict[str, str] = field(default_factory=dict, repr=False)
    """The values for the placeholders in its `env`. They are lost when the sandbox ends."""
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    serial: int | None = None
    asked: Submission | None = None
    """If that snapshot was for a grade, the files that the grade asked for."""
    kept: Submitted | None = None
    """If that snapshot was for a grade, the files that it kept and dropped."""

    @property
    def workdir(self) -> str:
        return self.spec["workdir"] or self.image.workdir or "/"

    @property
    def is_member(self) -> bool:
        return "member" in self.spec

    @classmethod
    def of(cls, live: node_calls.ResolvedSpec) -> Self:
        return cls(spec=live.spec, image=live.image, keys=live.keys, secrets=live.secrets)

    @classmethod
    async def from_history(cls, connection: Connection, id: str, ended: Error) -> Self:
        """Describe an ended sandbox from its history.

        Raise `ended` if no snapshot has its last files, or `FileError` if a snapshot refused them.
        """
        history = await paging.history(connection, id)
        spec, image = _spec_and_image(history, ended)
        if "member" in spec:
            why = f"{ended}. A composition's member can be graded only while it runs."
            raise type(ended)(why, reason=ended.reason)
        for step in reversed(history.steps):
            action, result = step.action, step.result
            if not isinstance(action, steps.Snapshot):
                break
            if result is not None and result.layer is not None:
                if not action.exclude and action.include is None and action.volume is None:
                    base = image.layers if result.base is None else result.base
                    return cls(
                        spec=spec,
                        image=replace(image, layers=(*base, result.layer.digest)),
                        serial=step.serial,
                        asked=action.submission,
                        kept=result.submitted,
                    )
            elif action.submission and result and result.problem:  # noqa: SIM102
                if isinstance(refusal := result.problem.exception(), FileError):
                    raise refusal
        raise type(ended)(
            f"{ended}. It can be graded after its end only if its last step was a grade, a "
            "snapshot or a fork, which keep its files.",
            reason=ended.reason,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Files:
    """The layers that a grader stacks, and the report of which changes are in them."""

    base: tuple[str, ...]
    changes: tuple[str, ...]
    tests: tuple[str, ...]
    submitted: Submitted
    hide: tuple[str, ...]
    """What was hidden from the agent, and is not among the tests."""
    reaches_programs: bool
    """Whether the agent could have put a program on the grader's `PATH`."""
    mounts: Mapping[str, Any] = field(default_factory=dict)
    """For a sandbox outside a composition: the arguments for the grader's volumes."""
    around: Mapping[str, Around] = field(default_factory=dict, repr=False)
    """For a composition's member: the compositions for `grade` and `baseline`."""
    notes: tuple[str, ...] = ()
    """How the grader is unlike the rollout, in ways that may explain a failure."""
    services: Observation | None = field(default=None, repr=False)
    doubts_failure: bool = False
    """Whether the tests may have missed the rollout's work, through no fault of the agent."""
    doubts_success: bool = False
    """Whether they may have missed its damage."""


async def ask(
    node: NodeClient,
    rollout: Rollout,
    request: GradeRequest,
    command: GraderCommand,
    path_variable: str | None,
) -> Submission:
    """Work out which changes may reach the grader."""
    named = None if request.paths is None else _absolute(command, request.paths)
    if named is None and rollout.asked is not None and request.cwd is None:
        named = rollout.asked.paths
    folders = _directories(rollout, command)
    is_fork = FORKED_FROM in rollout.spec["labels"]  # its `layers` have its parent's changes
    outline = grading_calls.Outline(
        sandbox=node.sandbox,
        layers=request.layers,
        shared=("/", *(folders if named is None else named)) if request.sealed is None else (),
        workspace=tuple(rollout.spec["layers"]) if named is None and not is_fork else (),
    )
    task, _ = await node.call(outline, grading_calls.Outlined)
    sealed = task.sealed if request.sealed is None else _absolute(command, request.sealed)
    asked = Submission(
        paths=_working_tree(rollout, folders, task.workspace) if named is None else named,
        tests=task.layers,
        sealed=sealed,
        find_tests=request.sealed is None,
        scripts=tuple(sorted(map(escape, {*command.scripts()})))[:MAX_PATHS],
        programs=program_folders(path_variable),
        hidden=tuple(map(escape, rollout.spec["hide"])),
    )
    _check_kept(rollout, asked)
    return asked


def files_of(
    asked: Submission, ending: steps.Ending, command: GraderCommand, kept: Submitted | None
) -> Files:
    """Describe a submission's snapshot. `kept` is the report of an earlier review of its files."""
    assert ending.layer is not None
    assert ending.base is not None
    assert ending.submitted is not None
    submitted = ending.submitted
    if kept is not None:
        submitted = replace(submitted, dropped=kept.dropped | submitted.dropped)
    shown = command.paths()
    return Files(
        base=ending.base,
        changes=(ending.layer.digest,) if ending.layer.entries or not ending.base else (),
        tests=asked.tests,
        submitted=submitted,
        hide=tuple(
            path
            for path in map(unescape, submitted.hide)
            if not any(_within(each, path) for each in shown)
        ),
        reaches_programs=any(_within(each, top) for each in asked.programs for top in asked.paths),
    )


async def within_quota(take: Callable[[], Awaitable[T]], patience: float) -> T:
    """Take snapshots. At the storage quota, wait: other grades free space as they end."""
    retries = Retries(QUOTA_FULL, patience)
    while True:
        try:
            return await take()
        except QuotaExceeded:
            if not await retries.wait():
                raise


def _directories(rollout: Rollout, command: GraderCommand) -> list[str]:
    """Return where the rollout works, and where its tests are run."""
    folders = [posixpath.normpath(rollout.workdir)]
    for folder in command.directories:
        parent, name = posixpath.split(folder)
        folders.append(parent if name in _TEST_FOLDERS else folder)
    return [escape(each) for each in dict.fromkeys(folders) if each != "/"][:MAX_PATHS]


def _working_tree(
    rollout: Rollout, folders: list[str], workspace: Sequence[str]
) -> tuple[str, ...]:
    """Return the folders, with the workspace unless the sandbox works in only a part of that."""
    if not any(_within(escape(rollout.workdir), top) for top in workspace):
        holding = [top for top in workspace if any(_within(each, top) for each in folders)]
        folders = [*dict.fromkeys([*folders, *(holding or workspace)])]
    # Naming a folder would let in what is dropped by its name.
    return tuple(
        each for each in folders if not any(each != top and _within(each, top) for top in folders)
    )


def _absolute(command: GraderCommand, paths: Sequence[str]) -> tuple[str, ...]:
    whole = (posixpath.join(escape(command.directory), path) for path in paths)
    return tuple("/" + posixpath.normpath(path).lstrip("/") for path in whole)


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def _check_kept(rollout: Rollout, asked: Submission) -> None:
    """Refuse a grade that needs files which the sandbox's last grade dropped, as they are gone."""
    before, kept = rollout.asked, rollout.kept
    if before is None or kept is None:
        return
    lost: list[str] = []
    for path in set(asked.paths) - set(before.paths):
        top = posixpath.dirname(path.partition("*")[0]) if "*" in path else path
        lost += (each for each in kept.dropped if _within(top, each) or path == "/")
        if not any(_within(top, each) for each in before.paths):
            outside = (Dropped.OUTSIDE, Dropped.SYSTEM)
            lost += (at for at, why in kept.dropped.items() if why in outside and _within(at, top))
            lost += [top] * (kept.dropped_count > len(kept.dropped))
    if not asked.find_tests and (before.find_tests or asked.sealed != before.sealed):
        lost += (each for each, why in kept.dropped.items() if why == Dropped.TESTS)
    if asked.tests != before.tests:
        lost += (each for each, why in kept.dropped.items() if why == Dropped.COVERED)
    if lost:
        raise InvalidRequest(
            f"the sandbox has ended, and its last grade did not keep {unescape(min(lost))!r}, "
            "which these `paths`, `cwd`, `sealed` or `layers` may need. Give those of that grade."
        )


def _spec_and_image(history: History, ended: Error) -> tuple[dict[str, Any], Image]:
    events = {event.kind: event.data for event in history.events if event.accepted}
    if "started" not in events:
        raise ended
    return events["requested"]["spec"], msgspec.convert(events["resolved"]["image"], Image)
