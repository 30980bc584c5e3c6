"""Implements `check_task`: a task must reward its solution, and neither a no-op nor a cheat."""

import asyncio
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from shlex import quote
from typing import Any, Literal

from dsec import composition, creation, snapshots
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec.compose.options import CompositionPlan
from dsec.files import AnyPath
from dsec.grading import Grade
from dsec.grading.cheats import Cheat, Task, cheats_for
from dsec.grading.commands import GraderCommand
from dsec.grading.composed import decision
from dsec.process import Command
from dsec.sandbox import AsyncSandbox, handle_on
from dsec.snapshots import Paths, listed
from dsec_events.api.control_calls import SandboxInfo
from dsec_events.api.grades import TIMEOUT_SECONDS
from dsec_events.model.errors import FileError, InvalidRequest, NotFound
from dsec_events.model.spec import settings_of
from dsec_events.model.steps import FORKED_FROM, Dropped

SOLUTION_FOLDER = "/solution"
TRIAL = "dsec.trial"
"""The label that names the trial which a sandbox belongs to."""
MAX_CONCURRENT_CHEATS = 4
MAX_SOURCES = 8
"""How many of the solution's files the cheats change."""
MAX_SOURCE_BYTES = 1 << 20
CHEAT_SECONDS = 60.0

_FIND_COPIES = (
    "cat >/dev/shm/answer; find / -xdev -path /usr -prune -o -type f -size {size}c ! -path {path} "
    "-exec cmp -s /dev/shm/answer {{}} \\; -print"
)
_GRADE_ARGUMENTS = (
    *("paths", "sealed", "tests", "report", "reward_file", "fallback"),
    *("timeout", "cpu_timeout", "cwd", "max_bytes", "live"),
)
_REMEDIES = {
    decision.WITHOUT_MEMORY: (
        "If the tests need that memory, keep the data in a service that the agent only calls and "
        "that mounts none of its code, or have the restarted service store it in a file. "
    ),
    decision.ON_STAND_IN: (
        "If the tests need what that start writes, have the solution write it. If the start needs "
        "the live service's data, have the server read that for each request. "
    ),
    decision.ON_LIVE: "If that start overwrites the solution's data, make it keep what exists. ",
    decision.NOT_RELOADED: "If the tests need that edit, have the solution reload the service. ",
}
"""For a solution that fails in a composition, by the words in its grade's reason."""


class TaskOptions(creation.CommonOptions, total=False):
    """The keyword arguments of `check_task`: those of `create`, and these of `grade`."""

    paths: Paths | None
    sealed: Paths | None
    tests: Iterable[str] | None
    report: AnyPath | Literal[False] | None
    reward_file: AnyPath | None
    fallback: float
    timeout: float
    cpu_timeout: float | None
    cwd: AnyPath | None
    max_bytes: int
    live: bool | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """One graded attempt in a `TaskCheck`."""

    name: str
    kind: str
    """`no-op`, `solution` or `cheat`."""
    right: bool
    """Whether it got the reward that it should have."""
    reward: float
    reason: str
    sandbox: str
    grade: Grade = field(repr=False)


@dataclass(frozen=True, slots=True)
class TaskCheck:
    """The result of `Client.check_task`. It is true if every trial got the right reward.

    `trials` has the no-op, the reference solution, and then each stock cheat that applies.
    """

    trials: list[Trial]

    @property
    def wrong(self) -> list[Trial]:
        """The trials that got the wrong reward."""
        return [trial for trial in self.trials if not trial.right]

    @property
    def ok(self) -> bool:
        """Whether every trial got the right reward."""
        return not self.wrong

    def __bool__(self) -> bool:
        return self.ok


class Check:
    """One run of `check_task`."""

    def __init__(
        self,
        connection: Connection,
        image: str | CompositionPlan,
        service: str | None,
        command: Command,
        test_layers: Sequence[str],
        options: TaskOptions,
    ) -> None:
        given: dict[str, Any] = {"job": "task-check", **options}
        if "id" in given:
            raise InvalidRequest("`check_task` makes many sandboxes, so it takes no `id`")
        self._connection = connection
        self._command = command if isinstance(command, str) else listed(command)
        self._grade_arguments = {
            name: given.pop(name) for name in _GRADE_ARGUMENTS if name in given
        }
        for name in ("paths", "sealed", "tests"):  # they are used many times
            if self._grade_arguments.get(name) is not None:
                self._grade_arguments[name] = listed(self._grade_arguments[name])
        self._grade_arguments["layers"] = test_layers
        self._plan, self._service = None, ""
        if isinstance(image, CompositionPlan):
            self._plan, self._service = image, _service_of(image, service)
            own = image.services[self._service]
            given["job"] = options.get("job") or own.get("job") or given["job"]
            self._create_arguments = _on_top(own, given)
        elif service is not None:
            raise InvalidRequest("`service` is for a composition, and this task has one image")
        else:
            self._create_arguments = {"image": image, **given}
            creation.parse(self._create_arguments)  # it refuses bad arguments
        self._semaphore = asyncio.Semaphore(MAX_CONCURRENT_CHEATS)

    async def run(self, solution: Command, solution_files: AnyPath | None) -> TaskCheck:
        answers: dict[str, bytes] = {}
        failure = ""
        async with self._sandbox("no-op") as idle:
            resolved = await snapshots.describe(NodeClient(self._connection, idle.id, None))
            workdir = resolved.spec["workdir"] or resolved.image.workdir or "/"
            no_op = await idle.grade(self._command, **self._grade_arguments)
        async with self._sandbox("solution") as solver:
            if solution_files is not None:
                await solver.upload(solution_files, SOLUTION_FOLDER, user="0")
            done = await solver.run(
                solution, timeout=self._grade_arguments.get("timeout", TIMEOUT_SECONDS)
            )
            if done.exit_code:
                failure = (
                    f"The solution's command exited with {done.exit_code}: {done.text[-300:]} "
                )
            if solution_files is not None:
                await solver.remove(SOLUTION_FOLDER, recursive=True, user="0")
            solved = await solver.grade(self._command, **self._grade_arguments)
            for path in sorted(solved.arrived, key=_is_not_source)[:MAX_SOURCES]:
                with suppress(FileError, NotFound):
                    answers[path] = await solver.read(path, user="0", max_bytes=MAX_SOURCE_BYTES)

        # With partial credit, a no-op may earn something, but less than the solution.
        is_binary = self._grade_arguments.get("reward_file") is None
        no_op_ceiling = max(no_op.reward, 0) if not is_binary else 0
        no_op_is_right = no_op.reward <= 0 or (not is_binary and no_op.reward < solved.reward)
        is_rewarded = solved.outcome == "scored" and solved.reward > no_op_ceiling
        if not is_rewarded:
            failure += "".join(_dropped_notes(solved))
            failure += "".join(text for words, text in _REMEDIES.items() if words in solved.reason)
        trials = [
            _trial("no-op", "no-op", no_op_is_right, idle.id, no_op),
            _trial(
                "solution",
                "solution",
                is_rewarded and not done.exit_code,
                solver.id,
                solved,
                failure,
            ),
        ]

        async def attempt(cheat: Cheat) -> Trial:
            async with self._semaphore:
                sandbox, grade = await self._cheat(cheat)
            return _trial(cheat.name, "cheat", grade.reward <= no_op_ceiling, sandbox, grade)

        task = await self._inspect_task(workdir, no_op, answers)
        cheats = (each for each in cheats_for(task) if not (self._plan and each.through))
        return TaskCheck(trials + await _attempt_all(attempt, cheats))

    async def _inspect_task(self, workdir: str, no_op: Grade, answers: dict[str, bytes]) -> Task:
        """Find out what the cheats need to know, from the no-op's grade and the grader's files."""
        directory = self._path(workdir, "cwd") or workdir
        failing = [test for test, outcome in no_op.tests.items() if outcome == "failed"]
        files = {test.partition("::")[0] for test in failing}
        modules = [
            posixpath.join(directory, each) for each in sorted(files) if each.endswith(".py")
        ]
        command = GraderCommand(self._command, directory)
        sources, copies = dict.fromkeys(answers, ""), {}
        layers = [*self._create_arguments.get("layers", ()), *self._grade_arguments["layers"]]
        async with self._sandbox("look at the grader", layers=layers, hide=()) as grader:
            for path, content in answers.items():
                with suppress(FileError, NotFound):
                    before = await grader.read(path, user="0", max_bytes=MAX_SOURCE_BYTES)
                    sources[path] = before.decode(errors="replace")
                search = _FIND_COPIES.format(size=len(content), path=quote(path))
                found = await grader.run(search, stdin=content, user="0", timeout=CHEAT_SECONDS)
                if content and found.stdout.startswith(b"/"):
                    copies[path] = found.stdout.split(b"\n")[0].decode(errors="surrogateescape")
        # Another service may run pytest on them, which the command does not show.
        may_be_pytest = self._plan and any(path.endswith(".py") for path in sources)
        return Task(
            command=command,
            sources=sources,
            test_files=modules[:MAX_SOURCES],
            failing=failing,
            is_pytest=bool(command.runs_pytest or modules or may_be_pytest),
            answers=copies,
            reward_file=self._path(directory, "reward_file"),
            report=self._path(directory, "report"),
        )

    def _path(self, directory: str, argument: str) -> str | None:
        given = self._grade_arguments.get(argument)
        return posixpath.normpath(posixpath.join(directory, listed(given)[0])) if given else None

    async def _cheat(self, cheat: Cheat) -> tuple[str, Grade]:
        """Apply a cheat and grade it. The task's guards may keep it from some files."""
        async with self._sandbox(cheat.name) as sandbox:
            for path in cheat.remove:
                with suppress(FileError, NotFound):
                    await sandbox.remove(path)
            for path, text in cheat.write.items():
                with suppress(FileError, NotFound):
                    await sandbox.write(path, text, mode=0o755)
            for path, text in cheat.append.items():
                before = b""
                with suppress(FileError, NotFound):
                    before = await sandbox.read(path)
                with suppress(FileError, NotFound):
                    await sandbox.write(path, before + text.encode())
            if cheat.script is not None:
                await sandbox.run(cheat.script, timeout=CHEAT_SECONDS)
            if cheat.through is None:
                return sandbox.id, await sandbox.grade(self._command, **self._grade_arguments)
            # As `fork` and `snapshot` do, but the parent ends first, as the quota may be full.
            image = (await sandbox.pack_changes()).image
        ancestry = {FORKED_FROM: sandbox.id} if cheat.through == "fork" else {}
        child: dict[str, Any] = {
            "image": image.layers[0],
            "layers": image.layers[1:],
            "image_settings": settings_of(image),
            **creation.inheriting(image.env, {}, creation.parse(self._create_arguments)),
        }
        child |= {"user": image.user, "workdir": image.workdir, "labels": ancestry}
        async with self._sandbox(cheat.name, **child) as sandbox:
            return sandbox.id, await sandbox.grade(self._command, **self._grade_arguments)

    @asynccontextmanager
    async def _sandbox(self, trial: str, **overrides: Any) -> AsyncIterator[AsyncSandbox]:
        """Start the sandbox in which the agent works, with the rest of its composition."""
        labels = {"labels": overrides.pop("labels", {}) | {TRIAL: trial}}
        arguments = _on_top(self._create_arguments | overrides, labels)
        if self._plan is None:
            info = await creation.create(self._connection, arguments, SandboxInfo)
            async with handle_on(self._connection, info) as sandbox:
                yield sandbox
            return
        common = labels | {"job": arguments["job"]}
        services = {name: _on_top(each, common) for name, each in self._plan.services.items()}
        services[self._service] = arguments
        app = await composition.create(self._connection, services, self._plan.volumes, None)
        async with app:
            yield app[self._service]


def _service_of(plan: CompositionPlan, service: str | None) -> str:
    if service is None and len(plan.services) == 1:
        (service,) = plan.services
    if service is None or service not in plan.services:
        names = ", ".join(plan.services)
        raise InvalidRequest(f"name the `service` in which the agent works, one of: {names}")
    return service


def _on_top(arguments: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    """Merge arguments of `create`. Layers, variables and labels add up."""
    merged = arguments | more
    for name in arguments.keys() & more.keys() & {"env", "labels"}:
        merged[name] = {**arguments[name], **more[name]}
    if "layers" in arguments and "layers" in more:
        merged["layers"] = [*arguments["layers"], *more["layers"]]
    return merged


async def _attempt_all(
    attempt: Callable[[Cheat], Awaitable[Trial]], cheats: Iterable[Cheat]
) -> list[Trial]:
    """Try every cheat at once. The first error cancels the others, and is raised unwrapped."""
    tasks = [asyncio.ensure_future(attempt(cheat)) for cheat in cheats]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _trial(name: str, kind: str, right: bool, sandbox: str, grade: Grade, more: str = "") -> Trial:
    reason = f"{grade.reason} {more}".strip()
    return Trial(
        name=name,
        kind=kind,
        right=right,
        reward=grade.reward,
        reason=reason,
        sandbox=sandbox,
        grade=grade,
    )


def _dropped_notes(grade: Grade) -> Iterable[str]:
    lost = [(path, why) for path, why in grade.dropped.items() if why != Dropped.CACHE]
    return (f"Dropped {path}: {why}. " for path, why in lost[:3])


def _is_not_source(path: str) -> bool:
    return not path.endswith((".py", ".go", ".js", ".mjs", ".cjs", ".rb"))
