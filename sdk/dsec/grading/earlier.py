"""Reads from the history a grade that has already been recorded."""

from typing import NamedTuple

import msgspec

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec.grading.outcome import NOT_STARTED, Grade, grade_of
from dsec.grading.run import STEP
from dsec.recorded import recorded_result
from dsec.result import Result
from dsec_events.api import subjects
from dsec_events.api.control_calls import History
from dsec_events.model.events import Explanation


class Earlier(NamedTuple):
    grade: Grade
    arguments: str
    """The digest of its call's arguments, if the history has that."""


async def earlier_grade(connection: Connection, sandbox: str, prefix: str) -> Earlier | None:
    """Return the sandbox's first grade from a grader whose id has this prefix."""
    history = await connection.call(subjects.HISTORY, paging.events_only(sandbox), History)
    for event in history.events:
        if event.kind == "graded" and event.accepted and event.data["grader"].startswith(prefix):
            grader, outcome = event.data["grader"], event.data["outcome"]
            logged = event.data.get("explanation") or {"reason": "See the grader's history."}
            explanation = msgspec.convert(logged, Explanation)
            has_run = outcome != "files_refused" and not explanation.reason.startswith(NOT_STARTED)
            result = await _result(connection, grader) if has_run else None
            grade = grade_of(event.data["reward"], outcome, grader, result, explanation)
            return Earlier(grade, explanation.arguments)
    return None


async def _result(connection: Connection, grader: str) -> Result:
    (step,) = (each for each in (await paging.history(connection, grader)).steps if each.id == STEP)
    return await recorded_result(connection, step)
