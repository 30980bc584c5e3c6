"""A grade that has already been given, read back from the history."""

from typing import NamedTuple

import msgspec

from dsec import listing
from dsec.connection import Connection
from dsec.grading.grader import STEP
from dsec.grading.outcome import Grade, grade_of
from dsec.result import Result, result_of
from dsec_events import subjects
from dsec_events.events import Explanation
from dsec_events.requests import History, Part, ReadPayload
from dsec_events.steps import Payload, Step


class Earlier(NamedTuple):
    grade: Grade
    arguments: str
    """The digest of its call's arguments, if the history has that."""


async def earlier_grade(connection: Connection, sandbox: str, prefix: str) -> Earlier | None:
    """The sandbox's first grade from a grader whose id has this prefix."""
    history = await connection.call(subjects.HISTORY, listing.events_only(sandbox), History)
    for event in history.events:
        if event.kind == "graded" and event.accepted and event.data["grader"].startswith(prefix):
            grader, outcome = event.data["grader"], event.data["outcome"]
            said = event.data.get("explanation") or {"reason": "See the grader's history."}
            explanation = msgspec.convert(said, Explanation)
            result = None if outcome == "files_refused" else await _result(connection, grader)
            grade = grade_of(event.data["reward"], outcome, grader, result, explanation)
            return Earlier(grade, explanation.arguments)
    return None


async def _result(connection: Connection, grader: str) -> Result:
    (step,) = (
        each for each in (await listing.history(connection, grader)).steps if each.id == STEP
    )
    assert step.result is not None
    stdout = await _content(connection, step, step.result.stdout)
    stderr = await _content(connection, step, step.result.stderr)
    return result_of(step.result, step.step, step.id, stdout, stderr)


async def _content(connection: Connection, step: Step, payload: Payload | None) -> bytes:
    if payload is None or payload.blob is None:
        return payload.data if payload else b""
    content, more = bytearray(), True
    while more:
        asked = ReadPayload(
            id=step.sandbox_id,
            serial=step.serial,
            step=step.step,
            blob=payload.blob,
            offset=len(content),
        )
        part, data = await connection.call_for_body(subjects.PAYLOAD, asked, Part)
        content, more = content + data, part.more
    return bytes(content)
