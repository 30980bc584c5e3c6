"""One sandbox's events and steps, read back from the tables."""

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from dsec_events.api.control_calls import GetHistory, History, RecordedEvent
from dsec_events.model.errors import NotFound
from dsec_events.model.steps import Step

PAGE_STEPS = 2000
PAGE_BYTES = 2 << 20
"""A page of steps ends before it grows past this, unless it would be empty."""
GRADE_BYTES = 3 << 20
"""The newest grades come with their details, up to this total. SQL has the details of all."""

_LATEST = """
    SELECT serial, request_serial FROM stored.sandboxes
    WHERE owner = ? AND id = ? AND serial <= coalesce(?, serial) ORDER BY serial DESC LIMIT 1"""
# Not one scan with OR: each half skips, by its own column's ranges, most of the table.
_EVENTS = """
    SELECT sequence, index, "at", kind, writer, set_aside, data
    FROM (FROM stored.events WHERE serial = ? UNION ALL FROM stored.events WHERE group_serial = ?)
    WHERE owner = ? ORDER BY sequence, index"""
_STEPS = "SELECT record FROM stored.steps WHERE serial = ? AND step > ? ORDER BY step LIMIT ?"


def read_history(project: str, call: GetHistory, cursor: Cursor) -> History:
    cursor.execute("BEGIN TRANSACTION READ ONLY")
    latest = cursor.execute(_LATEST, [project, call.id, call.max_serial]).fetchone()
    if latest is None:
        raise NotFound(f"no sandbox has had the id {call.id}")
    found = cursor.execute(_EVENTS, [*latest, project]).fetchall()
    events = [
        RecordedEvent(
            sequence=sequence,
            index=index,
            at=at,
            kind=kind,
            writer=writer,
            accepted=set_aside is None,
            set_aside=set_aside,
            data=msgspec.json.decode(data),
        )
        for sequence, index, at, kind, writer, set_aside, data in found
    ]

    size = 0
    for event, (*_, data) in zip(events[::-1], found[::-1], strict=True):
        if event.kind == "graded" and (size := size + len(data)) > GRADE_BYTES:
            event.data["explanation"] = event.data["metadata"] = None

    steps, more = read_step_page(cursor, latest[0], call.after_step, PAGE_STEPS)
    return History(id=call.id, events=events, steps=steps, more=more, serial=latest[0])


def read_step_page(cursor: Cursor, serial: int, after: int, limit: int) -> tuple[list[Step], bool]:
    """One page of a sandbox's steps, and whether more remain."""
    return fetch_step_page(cursor.execute(_STEPS, [serial, after, limit + 1]), limit)


def fetch_step_page(cursor: Cursor, limit: int) -> tuple[list[Step], bool]:
    """Decode one page of the step records that `cursor` has selected, and say if more remain."""
    steps: list[Step] = []
    size = 0
    while row := cursor.fetchone():
        record = row[0].encode()
        size += len(record)
        if len(steps) == limit or (steps and size > PAGE_BYTES):
            return steps, True
        steps.append(msgspec.json.decode(record, type=Step))
    return steps, False
