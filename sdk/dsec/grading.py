"""Grading: a sandbox's files, without its processes, judged in a sandbox of their own."""

import hashlib
import math
import os
import posixpath
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from dsec import creation, files, snapshots
from dsec.connection import Connection
from dsec.files import remote
from dsec.line import Line
from dsec.process import Command, launch
from dsec.result import Result
from dsec_events import calls, requests, subjects, wire
from dsec_events.calls import unescape
from dsec_events.errors import (
    Conflict,
    FileError,
    InvalidRequest,
    NotADirectory,
    NotFound,
    SandboxEnded,
    Unavailable,
)
from dsec_events.requests import History, Identify, SandboxInfo
from dsec_events.steps import Payload

GRADES = "dsec.grades"
"""The label by which a grader names the sandbox that it grades."""
TIMEOUT_SECONDS = 600.0
MAX_FILE_BYTES = 1 << 30
MAX_REWARD_BYTES = 256
MAX_OUTPUT_BYTES = 64 << 10
"""Of each stream. The history holds so much inline, so a repeat of the call can give it again."""
MAX_ATTEMPTS = 16
"""Graders for one `id`. A call that is cut short costs one."""

_ARGUMENTS = "dsec.grading"
_IDLE_SECONDS = 300.0  # ends the grader of a client that has died
_INHERITED = ("backend", "cpus", "memory_mb", "disk_mb", "pids", "job")
_NUMBER = re.compile(rb"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_COMMAND = "grade"  # the id of the grader's step


@dataclass(frozen=True, slots=True, kw_only=True)
class Grade:
    """What the agent's files earned. As with a `Result`, the platform's faults are exceptions."""

    reward: float
    outcome: str
    """`scored`; or, with the `fallback` as the reward, `no_reward` or `files_refused`."""
    result: Result | None
    """The grader's command. `None` if the files were refused."""
    grader: str
    """The id of the sandbox that it ran in."""
    refusal: str | None = None
    """Why the files were refused."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Rubric:
    """The arguments of `grade`."""

    command: Command
    paths: tuple[str, ...] | None
    sealed: tuple[str, ...] | None
    reward_file: str | None
    fallback: float
    timeout: float
    cwd: str | None
    max_bytes: int


def parse_reward(content: bytes) -> float | None:
    """One finite decimal number, and nothing else but white space around it."""
    if _NUMBER.fullmatch(text := content.strip()) and math.isfinite(reward := float(text)):
        return reward
    return None


class Grading:
    """One call of `grade`. Every id that it makes follows from the call's, so it can be redone."""

    def __init__(
        self, connection: Connection, line: Line, rubric: Rubric, options: creation.Options
    ) -> None:
        if "image" in options or "count" in options:
            raise InvalidRequest("a grader is one sandbox on the same image; `layers` adds to it")
        if not math.isfinite(rubric.fallback):
            raise InvalidRequest(f"the `fallback` must be a finite number, not {rubric.fallback}")
        if rubric.timeout is None or not rubric.timeout > 0:
            raise InvalidRequest("a grader needs a `timeout`: the agent's code may never return")
        if rubric.reward_file is not None and options.get("backend") == "function":
            raise InvalidRequest("a `reward_file` needs a grader with state, which no function has")
        self._connection, self._line = connection, line
        self._rubric, self._options = rubric, options
        self._wishes = creation.parse({"image": "parent", **options})
        self._name = f"grade-{_digest(line.sandbox, self._wishes.id or wire.new_id())}"
        self._arguments = _digest(rubric, wire.encode(self._wishes.spec()))

    async def run(self) -> Grade:
        if self._wishes.id is None:
            return await self._attempt(f"{self._name}-1")
        # In this order: a grader is stopped only after its reward has been recorded.
        grader = await self._free_grader()
        if earlier := await self._recall():
            return earlier
        try:
            return await self._attempt(grader)
        except SandboxEnded:  # perhaps by the same call from another client
            if earlier := await self._recall():
                return earlier
            raise

    async def _attempt(self, grader: str) -> Grade:
        rubric, line = self._rubric, self._line
        makeup, _ = await line.ask(calls.Describe(sandbox=line.sandbox), calls.Makeup)
        workdir = makeup.spec["workdir"] or makeup.image.workdir or "/"
        paths = rubric.paths and tuple(_absolute(workdir, path) for path in rubric.paths)
        tests = await self._outline(workdir, paths)
        sealed = [_absolute(workdir, path) for path in rubric.sealed or map(unescape, tests.sealed)]
        reward_file = rubric.reward_file and _absolute(
            workdir, rubric.cwd or "", rubric.reward_file
        )
        try:
            changes = await snapshots.pack_changes(
                line, include=paths, exclude=sealed, max_bytes=rubric.max_bytes, id=self._name
            )
        except FileError as refusal:
            return await self._record(_refused(rubric.fallback, grader, str(refusal)))
        arguments = self._grader_arguments(grader, changes, tests.layers)
        ours = True
        try:
            info = await creation.create(self._connection, arguments, SandboxInfo)
            judged = await self._judge(Line(self._connection, grader, info.node), reward_file)
            return await self._record(judged)
        except InvalidRequest as refusal:
            if refusal.reason != calls.UNGUARDABLE:
                raise
            await self._try_guards(arguments, (*makeup.image.layers, *tests.layers))
            return await self._record(_refused(rubric.fallback, grader, str(refusal)))
        except Conflict:
            ours = False  # a call with this id and other arguments is using it
            raise
        finally:
            if ours:
                with suppress(NotFound, Unavailable):  # never made, or its idleness will end it
                    await self._connection.call(subjects.STOP, Identify(id=grader), SandboxInfo)

    async def _try_guards(self, arguments: dict[str, Any], layers: tuple[str, ...]) -> None:
        """Raise if the guards fail without the agent's files too: the fault is then not its."""
        control = {**arguments, "id": None, "image": layers[0], "layers": layers[1:]}
        info = await creation.create(self._connection, control, SandboxInfo)
        await self._connection.call(subjects.STOP, Identify(id=info.id), SandboxInfo)

    async def _outline(self, workdir: str, paths: tuple[str, ...] | None) -> calls.Outlined:
        shared = (workdir, "/tmp", *(paths or ())) if self._rubric.sealed is None else ()
        call = calls.Outline(
            sandbox=self._line.sandbox, layers=self._wishes.layers, shared=(*map(remote, shared),)
        )
        return (await self._line.ask(call, calls.Outlined))[0]

    def _grader_arguments(
        self, grader: str, changes: snapshots.Changes, tests: tuple[str, ...]
    ) -> dict[str, Any]:
        image, wishes = changes.image, self._wishes
        return {
            **{name: changes.spec[name] for name in _INHERITED},
            "idle_timeout": _IDLE_SECONDS,
            **self._options,
            "id": grader,
            "image": image.layers[0],
            "layers": image.layers[1:] + tests,
            "env": image.env | wishes.env,
            "user": wishes.user or image.user,
            "workdir": wishes.workdir or image.workdir,
            "labels": wishes.labels | {GRADES: self._line.sandbox, _ARGUMENTS: self._arguments},
        }

    async def _judge(self, grader: Line, reward_file: str | None) -> Grade:
        rubric = self._rubric
        clear = reward_file is None or await _clear(grader, reward_file)
        options = {"timeout": rubric.timeout, "cwd": rubric.cwd, "max_output": MAX_OUTPUT_BYTES}
        result = await (await launch(grader, rubric.command, options, id=_COMMAND)).wait()
        reward = None
        if result.outcome == "exited" and reward_file is None:
            reward = float(result.exit_code == 0)
        elif result.outcome == "exited" and reward_file is not None and clear:
            await grader.do(calls.Signal(sandbox=grader.sandbox, id="sweep", process=_COMMAND))
            with suppress(FileError, NotFound):
                reward = parse_reward(await files.read(grader, reward_file, "0", MAX_REWARD_BYTES))
        if reward is not None:
            return Grade(reward=reward, outcome="scored", result=result, grader=grader.sandbox)
        fallback = float(rubric.fallback)
        return Grade(reward=fallback, outcome="no_reward", result=result, grader=grader.sandbox)

    async def _record(self, grade: Grade) -> Grade:
        word = requests.Reward(
            id=self._line.sandbox, grader=grade.grader, reward=grade.reward, outcome=grade.outcome
        )
        await self._connection.call(subjects.REWARD, word, SandboxInfo)
        return grade

    async def _free_grader(self) -> str:
        """The id of the first of this call's graders that has not ended."""
        for attempt in range(1, MAX_ATTEMPTS + 1):
            grader = Line(self._connection, f"{self._name}-{attempt}", None)
            try:
                if (await grader.info()).end_reason is None:
                    break
            except NotFound:
                break
        return grader.sandbox

    async def _recall(self) -> Grade | None:
        """What an earlier call with this id came to, if the log has its reward."""
        history = await self._history(self._line.sandbox, after_step=1 << 62)
        for event in history.events:
            if event.kind == "graded" and event.data["grader"].startswith(self._name):
                grader, reward = event.data["grader"], event.data["reward"]
                if (outcome := event.data["outcome"]) == "files_refused":
                    return _refused(reward, grader, "see the sandbox's history, and its grader's")
                return self._retell(await self._history(grader), reward, outcome)
        return None

    def _retell(self, grader: History, reward: float, outcome: str) -> Grade:
        if grader.events[0].data["spec"]["labels"][_ARGUMENTS] != self._arguments:
            raise Conflict(
                f"sandbox {self._line.sandbox} was graded with the id {self._wishes.id!r} and "
                "other arguments; use a new id"
            )
        steps = {step.id: step for step in grader.steps}
        ending = steps[_COMMAND].result
        assert ending is not None
        assert ending.exit_code is not None
        result = Result(
            outcome=ending.outcome,
            exit_code=ending.exit_code,
            stdout=(ending.stdout or Payload(0)).data,
            stderr=(ending.stderr or Payload(0)).data,
            stdout_size=ending.stdout_size,
            stderr_size=ending.stderr_size,
            duration=ending.duration,
            step=steps[_COMMAND].step,
            id=_COMMAND,
        )
        return Grade(reward=reward, outcome=outcome, result=result, grader=grader.id)

    async def _history(self, id: str, after_step: int = 0) -> History:
        asked = requests.Recall(id=id, after_step=after_step)
        return await self._connection.call(subjects.HISTORY, asked, History)


async def _clear(grader: Line, reward_file: str) -> bool:
    """Leave nothing at the reward file's path, and only real folders on the way to it.

    Says whether that worked. Through a link, the path could lead elsewhere by the time it is read.
    """
    box, path = grader.sandbox, remote(reward_file)
    with suppress(NotFound):
        await grader.ask(calls.Wait(sandbox=box, id="cleared", wait=0), calls.StepState)
        return await _remove(grader, "cleared", path)  # an earlier call came as far as this
    for folder in reversed(PurePosixPath(reward_file).parents[:-1]):
        try:
            (entry,) = await files.entries(grader, folder, "0", children=False)
        except NotFound:
            break
        except FileError:
            return False
        if entry.kind != "directory":
            if not await _remove(grader, "unlink", remote(folder)):
                return False
            break
    else:
        if not await _remove(grader, "unplant", path):  # or the write would follow a link
            return False
    with suppress(FileError, NotFound):  # this makes its folders, if the grader's user may
        await grader.do(calls.Write(sandbox=box, id="folders", path=path), b"")
    return await _remove(grader, "cleared", path)


async def _remove(grader: Line, id: str, path: str) -> bool:
    call = calls.Remove(sandbox=grader.sandbox, id=id, path=path, recursive=True, user="0")
    try:
        await grader.do(call)
    except (NotFound, NotADirectory):
        pass
    except FileError:
        return False
    return True


def _refused(reward: float, grader: str, refusal: str) -> Grade:
    return Grade(
        reward=float(reward), outcome="files_refused", result=None, grader=grader, refusal=refusal
    )


def _absolute(*parts: str) -> str:
    return posixpath.normpath(posixpath.join(*parts))


def _digest(*parts: object) -> str:
    return hashlib.sha256(os.fsencode(ascii(parts))).hexdigest()[:24]
