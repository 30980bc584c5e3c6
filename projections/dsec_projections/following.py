"""A page of one job's events and ended steps, from a position on.

Positions are places in the log, so they hold for any projector, also after a rebuild. The server
keeps nothing about a follower.
"""

import heapq
from collections.abc import Iterator
from itertools import takewhile
from operator import itemgetter
from typing import Any

import msgspec
from duckdb import DuckDBPyConnection

from dsec_events.api.control_calls import RecordedEvent
from dsec_events.api.follow import NOW, Cursor, FollowJob, JobUpdate, JobUpdates
from dsec_events.api.projects import WORKER_PREFIX
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.steps import Step
from dsec_projections.history import PAGE_BYTES

POLL_SECONDS = 0.05
"""How often the log is read while a follower waits."""

_PAST_ALL = 1 << 53
_MEMBERS = f"""
    SELECT sandbox.serial
    FROM stored.requests AS request
    JOIN stored.sandboxes AS sandbox ON sandbox.request_serial = request.serial
    WHERE request.owner = $project AND job = $job
        AND ($workers OR NOT starts_with(sandbox.id, '{WORKER_PREFIX}'))"""
_EVENTS = f"""
    SELECT sequence, index, "at", kind, writer, data FROM stored.events
    WHERE sequence BETWEEN $first AND $end AND [sequence, index] > $after
        AND owner = $project AND set_aside IS NULL
        AND coalesce(serial, group_serial) IN ({_MEMBERS})
    ORDER BY sequence, index LIMIT $limit"""
_STEPS = f"""
    SELECT settled, record FROM stored.steps
    WHERE settled BETWEEN $first AND $end AND [settled, serial, step] > $after
        AND owner = $project AND serial IN ({_MEMBERS})
    ORDER BY settled, serial, step LIMIT $limit"""

_Found = tuple[float, int, int, RecordedEvent | Step]
"""An event or a step, after its time, its size and its message's sequence."""


def end_of_log(events: int, steps: int) -> Cursor:
    """The position after these two messages."""
    return Cursor((events, _PAST_ALL), (steps, _PAST_ALL, 0))


def start_of(call: FollowJob, end: Cursor) -> Cursor:
    if call.after is None:
        return Cursor()
    after = end if call.after == NOW else Cursor.parse(call.after)
    if after.event[0] > end.event[0] or after.step[0] > end.step[0]:
        raise InvalidRequest(
            f"the position {after} is past the end of this log. It is another cluster's, or the "
            "log has lost its end: follow the job from its beginning."
        )
    return after


def read_updates(
    project: str,
    call: FollowJob,
    after: Cursor,
    end: Cursor,
    covered: int,
    database: DuckDBPyConnection,
) -> JobUpdates:
    """Merge the two streams by time, while each keeps its own order.

    The tables have every step that was logged before the message `covered` of `EVENTS`. A later
    event could overtake a step that they lack, so it waits, unless a step that they have is later.
    """

    def rows(query: str, start: tuple[int, ...], last: tuple[int, ...]) -> list[tuple[Any, ...]]:
        if start == last:
            return []
        job = {"project": project, "job": call.job, "workers": call.workers}
        span = {"first": start[0], "after": [*start], "end": last[0], "limit": call.limit + 1}
        return database.execute(query, job | span).fetchall()

    steps = [*_steps(rows(_STEPS, after.step, end.step))]
    latest = max((at for at, *_ in steps), default=0.0)
    events = takewhile(
        lambda found: found[2] <= covered or found[0] <= latest,
        _events(rows(_EVENTS, after.event, end.event)),
    )
    updates: list[JobUpdate] = []
    total = 0
    for _, size, sequence, found in heapq.merge(events, steps, key=itemgetter(0)):
        if len(updates) == call.limit or ((total := total + size) > PAGE_BYTES and updates):
            return JobUpdates(updates=updates, position=str(after), more=True)
        if isinstance(found, Step):
            after = Cursor(after.event, (sequence, found.serial, found.step))
            updates.append(JobUpdate(position=str(after), sandbox_id=found.sandbox_id, step=found))
        else:
            after = Cursor((found.sequence, found.index), after.step)
            updates.append(JobUpdate(position=str(after), sandbox_id=found.data["id"], event=found))
    reached = Cursor(max(after.event, (covered, _PAST_ALL)), end.step)
    return JobUpdates(updates=updates, position=str(reached), more=False)


def _events(rows: list[tuple[Any, ...]]) -> Iterator[_Found]:
    for sequence, index, at, kind, writer, data in rows:
        event = RecordedEvent(
            sequence=sequence,
            index=index,
            at=at,
            kind=kind,
            writer=writer,
            accepted=True,
            set_aside=None,
            data=msgspec.json.decode(encoded := data.encode()),
        )
        yield at, len(encoded), sequence, event


def _steps(rows: list[tuple[Any, ...]]) -> Iterator[_Found]:
    for settled, record in rows:
        step = msgspec.json.decode(encoded := record.encode(), type=Step)
        assert step.result is not None
        at = step.result.ended_at or step.started_at + step.result.duration
        yield at, len(encoded), settled, step
