"""One run of the command in a grader, and all that it left as evidence."""

import asyncio
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from dsec import files
from dsec.files import remote
from dsec.grading import reports
from dsec.grading.commands import GraderCommand
from dsec.grading.reports import Report
from dsec.line import Line
from dsec.process import launch
from dsec.result import Result
from dsec_events import calls
from dsec_events.calls import unescape
from dsec_events.errors import FileError, IsADirectory, NotADirectory, NotFound
from dsec_events.grades import GradeRequest

STEP = "grade"
"""The id of the command's step."""
MAX_OUTPUT_BYTES = 16 << 20
"""Of each stream. Some runners report on their output alone."""
MAX_REPORT_BYTES = 64 << 20
MAX_REPORT_FILES = 2000
MAX_REWARD_BYTES = 256
_SMALL_BYTES = 64 << 10
"""So much is parsed in less time than it takes to hand it to a thread."""


@dataclass(frozen=True, slots=True)
class Run:
    result: Result
    report: Report | None
    reward: float | None
    """The number in the `reward_file`, if there was one."""


async def run(
    grader: Line,
    request: GradeRequest,
    command: GraderCommand,
    env: dict[str, str],
    *,
    stateless: bool,
    baseline_timeout: float | None = None,
) -> Run:
    """`env` is the grader's own. Repeating this in one grader gives the same run."""
    stem = f"/dev/shm/.{grader.sandbox}"  # no layer holds /dev, so nothing can be planted there
    given, junit = command.given, []
    options: dict[str, Any] = {
        "timeout": baseline_timeout or request.timeout,
        "cpu_timeout": request.cpu_timeout,
        "cwd": request.cwd and command.directory,
        "max_output": MAX_OUTPUT_BYTES,
    }
    if request.report:
        junit = [_absolute(command, request.report)]
    elif request.report is None:
        given, junit = command.with_reports(stem)
        options["env"] = _runner_env(command, env, stem, baseline=baseline_timeout is not None)
    reward_file = request.reward_file and _absolute(command, request.reward_file)
    wanted = [*junit, *filter(None, [reward_file])]
    if stateless:
        options |= {"outputs": wanted, "max_files_bytes": MAX_REPORT_BYTES}
        result = await (await launch(grader, given, options, id=STEP)).wait()
        found = {path: [content] for path, content in result.files.items()}
    else:
        named = [path for path in wanted if not path.startswith(stem)]
        unsafe = [path for n, path in enumerate(named) if not await _clear(grader, path, n)]
        result = await (await launch(grader, given, options, id=STEP)).wait()
        found = {}
        if result.outcome == "exited":
            if named:  # or what the command left running could still write them
                await grader.do(calls.Signal(sandbox=grader.sandbox, id="sweep", process=STEP))
            for path in (each for each in wanted if each not in unsafe):
                limit = MAX_REWARD_BYTES if path == reward_file else MAX_REPORT_BYTES
                found[path] = await _read(grader, path, limit)

    rewards = found.pop(reward_file, []) if reward_file else []
    contents = [content for path in junit for content in found.get(path, ())]
    if contents and not command.has_branches:  # then each that is missing did not finish
        contents += [b"" for path in junit if not found.get(path)]

    def parse() -> Report | None:
        if contents:
            return reports.read_junit(contents)
        return reports.read_output(result.text) if request.report is None else None

    is_small = sum(map(len, (*contents, result.stdout, result.stderr))) <= _SMALL_BYTES
    report = parse() if is_small else await asyncio.to_thread(parse)
    return Run(result, report, reports.parse_reward(rewards[0]) if len(rewards) == 1 else None)


def _absolute(command: GraderCommand, path: str) -> str:
    return posixpath.normpath(posixpath.join(command.directory, unescape(path)))


def _runner_env(
    command: GraderCommand, env: dict[str, str], stem: str, *, baseline: bool
) -> dict[str, str]:
    """Variables that make the runners say which tests they ran, wherever they are started from."""
    # Only xunit1 names each test's file.
    more = {"PYTEST_ADDOPTS": f"--override-ini=junit_family=xunit1 --junitxml={stem}.xml"}
    if baseline:
        more["PYTEST_ADDOPTS"] += " --continue-on-collection-errors"
    if "go test" in command.text:
        more["GOFLAGS"] = "-v"
    return {name: f"{env.get(name, '')} {value}".lstrip() for name, value in more.items()}


async def _read(grader: Line, path: str, limit: int) -> list[bytes]:
    """A file, or the XML files of a folder. Whatever else is there is the workload's doing."""
    with suppress(FileError, NotFound):
        try:
            return [await files.read(grader, path, "0", limit)]
        except IsADirectory:
            contents = []
            entries = await files.entries(grader, path, "0", children=True)
            for entry in [each for each in entries if each.name.endswith(".xml")][
                :MAX_REPORT_FILES
            ]:
                contents.append(await files.read(grader, f"{path}/{entry.name}", "0", limit))
                limit -= len(contents[-1])
            return contents
    return []


async def _clear(grader: Line, file: str, number: int) -> bool:
    """Leave nothing at the file's path, and only real folders on the way to it.

    Says whether that worked. Through a link, the path could lead elsewhere by the time it is read.
    """
    box, path, cleared = grader.sandbox, remote(file), f"cleared-{number}"
    with suppress(NotFound):
        await grader.ask(calls.Wait(sandbox=box, id=cleared, wait=0), calls.StepState)
        return await _remove(grader, cleared, path)  # an earlier call came as far as this
    for folder in reversed(PurePosixPath(file).parents[:-1]):
        try:
            (entry,) = await files.entries(grader, folder, "0", children=False)
        except NotFound:
            break
        except FileError:
            return False
        if entry.kind != "directory":
            if not await _remove(grader, f"unlink-{number}", remote(folder)):
                return False
            break
    else:
        if not await _remove(grader, f"unplant-{number}", path):  # or the write would follow a link
            return False
    with suppress(FileError, NotFound):  # this makes its folders, if the grader's user may
        await grader.do(calls.Write(sandbox=box, id=f"folders-{number}", path=path), b"")
    return await _remove(grader, cleared, path)


async def _remove(grader: Line, id: str, path: str) -> bool:
    call = calls.Remove(sandbox=grader.sandbox, id=id, path=path, recursive=True, user="0")
    try:
        await grader.do(call)
    except (NotFound, NotADirectory):
        pass
    except FileError:
        return False
    return True
