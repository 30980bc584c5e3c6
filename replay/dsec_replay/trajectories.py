"""Exports a job's trajectories and rewards for training, with one record for each sandbox.

JSON Lines are written as the steps arrive, so memory holds one page of them and one part of a large
payload, however long a trajectory is. Parquet is made from those lines.
"""

import logging
import os
import shlex
import tempfile
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from dsec import AsyncClient
from dsec.atomic import replacing
from dsec.grading.run import STEP as TESTS_STEP
from dsec.worker import ROLLOUT
from dsec_events.api import subjects
from dsec_events.api.past_calls import MAX_SERIALS, MAX_STEPS, ReadSteps, Steps
from dsec_events.model.errors import (
    Error,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    SandboxLost,
    Unavailable,
)
from dsec_events.model.events import Graded, Noted
from dsec_events.model.spec import GRADES
from dsec_events.model.steps import Ending, Note, Payload, Run, Step
from dsec_replay import parquet
from dsec_replay.changes import changes_between, changes_of_step
from dsec_replay.clients import connection_of, either
from dsec_replay.jsonwriter import readable, text_of, write_json
from dsec_replay.lineage import Lineages
from dsec_replay.paging import PAGE_BYTES, WHOLE, WITHIN_PAGE, Pager
from dsec_replay.recording import Progress
from dsec_replay.rewards import reward_record

VERSION = 2
PAGE_SANDBOXES = 4096

# A sandbox that ran out of time was abandoned, unless it has been graded. One that was stopped
# without a reward, after the platform had failed one of its steps, was given up for that.
# A function's sandbox has its rewards in its calls.
_ORDERLY_ENDS = ("stopped", "idle_timeout", "lifetime", "retention")
_FAULTS = tuple(kind.code for kind in (Error, OutcomeUnknown, SandboxLost, Unavailable))

_SANDBOXES = f"""
    WITH page AS (
        SELECT
            id AS sandbox_id, serial, job, labels, image, layers, digests, backend, forked_from,
            forked_at_step, requested_at, started_at, ended_at, state, end_reason, error_code,
            error_message, reward, composition, service
        FROM sandboxes
        WHERE job = $1 AND serial > $2
            AND labels['{GRADES}'] IS NULL AND labels['{ROLLOUT}'] IS NULL
        ORDER BY serial LIMIT $3
    ), rewarded AS (
        SELECT serial FROM rewards SEMI JOIN page USING (serial) WHERE call_step IS NULL
    ), with_calls AS (
        SELECT serial FROM rewards SEMI JOIN page USING (serial) WHERE call_step IS NOT NULL
    ), faulted AS (
        SELECT serial FROM steps SEMI JOIN page USING (serial) WHERE error_code IN {_FAULTS}
    ), graded AS (
        SELECT
            page.*,
            state = 'ended' AND started_at IS NOT NULL AND CASE
                WHEN serial IN (FROM rewarded)
                    OR backend = 'function' AND serial IN (FROM with_calls)
                THEN end_reason IN {_ORDERLY_ENDS}
                ELSE end_reason = 'stopped' AND serial NOT IN (FROM faulted)
            END AS finished
        FROM page
    )
    FROM graded
    QUALIFY sum(strlen(to_json(graded))) OVER (ORDER BY serial) - strlen(to_json(graded))
        < {PAGE_BYTES}
    ORDER BY serial"""
# Two queries for a `Pager`, whose `data` is an event.
_OF_JOB = "serial BETWEEN $2 AND $5 AND serial IN (SELECT serial FROM sandboxes WHERE job = $1)"
_REWARDS = f"""
    WITH standing AS (
        SELECT serial, coalesce(call_step, {WHOLE}) AS place, name, sequence, index, grader
        FROM rewards WHERE {_OF_JOB} AND (serial, place, name) > ($2, $3, $4)
        QUALIFY row_number()
            OVER (PARTITION BY serial, place, name ORDER BY sequence DESC, index DESC) = 1
        ORDER BY serial, place, name LIMIT $6
    ), logged AS (
        SELECT standing.*, data::VARCHAR AS data
        FROM standing JOIN (
            FROM events WHERE kind = 'graded' AND serial BETWEEN $2 AND $5
        ) USING (serial, sequence, index)
    )
    SELECT serial, place, name, data, (
        SELECT min(box.serial) FROM sandboxes AS box
        WHERE box.id = logged.grader AND box.serial > logged.serial
            AND box.labels['{GRADES}'] IS NOT NULL
    ) AS grader_serial
    FROM logged {WITHIN_PAGE}"""
_LATE_NOTES = f"""
    FROM (
        SELECT serial, {WHOLE} AS place, printf('%020d.%020d', sequence, index) AS name,
            data::VARCHAR AS data
        FROM events
        WHERE kind = 'noted' AND accepted AND {_OF_JOB} AND (serial, place, name) > ($2, $3, $4)
        ORDER BY serial, name LIMIT $6
    ) {WITHIN_PAGE}"""

logger = logging.getLogger(__name__)

_encode = msgspec.json.Encoder().encode


@either
async def export_job(
    client: AsyncClient,
    job: str,
    path: str | os.PathLike[str],
    *,
    unfinished: bool = False,
    progress: Progress = lambda _: None,
) -> int:
    """Write a job's trajectories to a `.jsonl` or `.parquet` file, and return how many there are.

    Rollouts that still run, were lost or were abandoned are left out unless `unfinished` is true,
    and a warning says how many. Graders and rollout workers are always left out. The file is
    written atomically.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".jsonl", ".parquet"):
        raise InvalidRequest(
            f"cannot tell the format of {os.fspath(path)}. End its name in .jsonl or .parquet."
        )
    with replacing(path) as file:
        if suffix == ".jsonl":
            return await _JsonLinesWriter(client, file).write_job(job, unfinished, progress)
        # Beside the file, since the system's temporary folder may be small, or in memory.
        with tempfile.TemporaryDirectory(
            prefix=".dsec-", dir=Path.cwd() / Path(path).parent
        ) as folder:
            with (source := Path(folder, "lines")).open("wb") as lines_file:
                lines = _JsonLinesWriter(client, lines_file, parquet.MAX_RECORD_BYTES)
                count = await lines.write_job(job, unfinished, progress)
            progress("writing Parquet")
            await parquet.convert(source, lines.longest, file)
        return count


class _JsonLinesWriter:
    """Streams trajectories to a file as JSON Lines. `limit` bounds a line's size."""

    def __init__(self, client: AsyncClient, file: BinaryIO, limit: int | None = None) -> None:
        self._client, self._file, self._limit = client, file, limit
        self._size = 0
        self.longest = 0

    async def write_job(self, job: str, unfinished: bool, progress: Progress) -> int:
        count = left_out = after = 0
        while page := await self._client.sql(_SANDBOXES, [job, after, PAGE_SANDBOXES]):
            wanted = [each for each in page if unfinished or each["finished"]]
            await self._write_records(job, wanted)
            count, left_out = count + len(wanted), left_out + len(page) - len(wanted)
            after = page[-1]["serial"]
            progress(f"trajectories written: {count:,}")
        warning = (
            f"unfinished rollouts left out: {left_out:,}. They still run, never started, or were "
            "lost or abandoned. To have them too, give `--unfinished` or `unfinished=True`."
        )
        if not count:
            has = f"has no finished rollouts; {warning}" if left_out else "has had no sandboxes"
            raise NotFound(f"job {job} {has}")
        if left_out:
            logger.warning(warning)
        return count

    async def _write_records(self, job: str, sandboxes: list[dict[str, Any]]) -> None:
        if not (serials := [each["serial"] for each in sandboxes]):
            return
        client, span = self._client, (job, serials[0], serials[-1])
        forks = [each["serial"] for each in sandboxes if each["forked_from"]]
        lineages = await Lineages.read(client, forks)
        rewards, late_notes = _Rewards(client, *span), Pager(client, _LATE_NOTES, *span)
        changes, steps = changes_between(client, *span), _steps(client, serials)
        step = await anext(steps, None)
        for sandbox in sandboxes:
            self._size, separator, serial = 0, b"", sandbox["serial"]
            head = {"version": VERSION} | sandbox | {"lineage": lineages.of(serial)}
            self._write(_encode(head)[:-1] + b',"rewards":')
            await write_json(client, await rewards.of(serial), self._write)
            self._write(b',"start_rewards":')
            await write_json(client, await rewards.of(serial, 0), self._write)
            self._write(b',"steps":[')
            late = [
                msgspec.json.decode(row["data"], type=Noted) for row in await late_notes.at(serial)
            ]
            unseen = {note.call: note for note in late}
            while step is not None and step.serial == serial:
                self._write(separator)
                unseen.pop(step.id, None)  # sent just as the sandbox ended, and again after that
                record = _record(step, await rewards.of(serial, step.step))
                record["changes"] = await changes_of_step(changes, step)
                await write_json(client, record, self._write)
                step, separator = await anext(steps, None), b","
            for note in unseen.values():
                self._write(separator + _encode(_late_record(note)))
                separator = b","
            self._write(b"]}\n")
            self._check_size(sandbox["sandbox_id"])

    def _write(self, data: bytes) -> None:
        self._size += self._file.write(data)

    def _check_size(self, id: str) -> None:
        self.longest = max(self.longest, self._size)
        if self._limit is not None and self._size > self._limit:
            raise InvalidRequest(
                f"the trajectory of {id} has {self._size:,} bytes, and a row of Parquet may have "
                f"{self._limit:,}. Export the job as .jsonl."
            )


class _Rewards:
    """Reads the latest reward of each name, with its grader's output."""

    def __init__(self, client: AsyncClient, job: str, first: int, last: int) -> None:
        self._client, self._events = client, Pager(client, _REWARDS, job, first, last)
        self._tests_steps: dict[int, Step | None] = {}

    async def of(self, serial: int, step: int = WHOLE) -> list[dict[str, Any]]:
        """The rewards of a step or of the sandbox, oldest first. Ask for them in order."""
        records = []
        for row in await self._events.at(serial, step):
            reward, grader = msgspec.json.decode(row["data"], type=Graded), row["grader_serial"]
            records.append(reward_record(reward, grader and await self._tests_step(grader)))
        return sorted(records, key=itemgetter("at"))

    async def _tests_step(self, grader: int) -> Step | None:
        """A grader's command. Those of the next rewards are read along with it."""
        if grader not in self._tests_steps:
            coming = filter(None, (row["grader_serial"] for row in self._events.page))
            serials = sorted({grader, *islice(coming, MAX_SERIALS - 1)})
            self._tests_steps = dict.fromkeys(serials)
            async for step in _steps(self._client, serials):
                if step.id == TESTS_STEP:
                    self._tests_steps[step.serial] = step
        return self._tests_steps[grader]


async def _steps(client: AsyncClient, serials: list[int]) -> AsyncIterator[Step]:
    limit = 100
    for start in range(0, len(serials), MAX_SERIALS):
        some = tuple(serials[start : start + MAX_SERIALS])
        after, more = (some[0], 0), True
        while more:
            call = ReadSteps(serials=some, after=after, limit=limit)
            page = await connection_of(client).call(subjects.STEPS, call, Steps, resend=5)
            for step in page.steps:
                yield step
            if more := page.more:
                after = page.steps[-1].serial, page.steps[-1].step
                # The projector reads as many as are asked for, however few of them fit in a page.
                limit = min(2 * len(page.steps), MAX_STEPS)


def _record(step: Step, rewards: list[dict[str, Any]]) -> dict[str, Any]:
    """Flatten a step. Every kind of step has every field, so that the file has one schema."""
    action = step.action
    run = action if isinstance(action, Run) else None
    result = step.result or Ending(outcome="", duration=0)
    command = run.command if run else None
    no_output = Payload(0) if run and step.result else None
    return {
        "step": step.step,
        "kind": action.kind,
        "id": step.id,
        "started_at": datetime.fromtimestamp(step.started_at, UTC),
        "duration": step.result and result.duration,
        "command": readable(shlex.join(command) if isinstance(command, tuple) else command),
        "cwd": readable(run.cwd if run else None),
        "shell": run and run.shell,
        "background": bool(run and run.background),
        "path": readable(getattr(action, "path", None)),
        "process": getattr(action, "process", None),
        "outcome": result.outcome or None,
        "exit_code": result.exit_code,
        "truncated": result.stdout_cut is not None or result.stderr_cut is not None,
        "error_code": result.problem and result.problem.code,
        "error_message": result.problem and result.problem.message,
        "input": text_of(step, run.stdin if run else getattr(action, "content", None)),
        "stdout": text_of(step, result.stdout or no_output),
        "stderr": text_of(step, result.stderr or no_output),
        "files": _files(step, run.files if run else {}),
        "outputs": _files(step, result.files),
        "labels": run.labels if run else {},
        "rewards": rewards,
        "note": action.data if isinstance(action, Note) else None,
    }


def _late_record(note: Noted) -> dict[str, Any]:
    """A note that came after the end, as a step without a number."""
    step = Step(
        project=note.project,
        sandbox_id=note.id,
        serial=0,
        node="",
        step=0,
        id=note.call,
        started_at=note.at,
        action=Note(data=note.data),
        result=Ending(outcome="done", duration=0),
    )
    return _record(step, []) | {"step": None, "changes": []}


def _files(step: Step, files: dict[str, Payload]) -> list[dict[str, object]]:
    return [
        {"path": readable(path), "content": text_of(step, each)} for path, each in files.items()
    ]
