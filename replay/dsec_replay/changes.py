"""The files that each step changed, in sandboxes with savepoints."""

from contextlib import suppress
from typing import Any

import msgspec

from dsec import AsyncClient
from dsec_events.model.errors import Unauthorized
from dsec_events.model.steps import Step
from dsec_replay.clients import either
from dsec_replay.jsonwriter import readable
from dsec_replay.paging import WITHIN_PAGE, Pager
from dsec_replay.recording import Recording

_CHANGES = f"""
    FROM (
        SELECT DISTINCT
            serial, step AS place, json_array(path, kind, size)::VARCHAR AS name, name AS data
        FROM file_changes
        WHERE serial BETWEEN $2 AND $5 AND (serial, place, name) > ($2, $3, $4)
            AND serial IN (SELECT serial FROM sandboxes WHERE job IS NOT DISTINCT FROM $1)
        ORDER BY serial, place, name LIMIT $6
    ) {WITHIN_PAGE}"""


def changes_between(client: AsyncClient, job: str | None, first: int, last: int) -> Pager:
    """The changes of a job's sandboxes between two serials, for `changes_of_step`."""
    return Pager(client, _CHANGES, job, first, last)


async def changes_of_step(changes: Pager, step: Step) -> list[dict[str, Any]]:
    """Each `path`, with its `kind` and `size`. Ask for the steps in order."""
    found = (msgspec.json.decode(row["data"]) for row in await changes.at(step.serial, step.step))
    return [{"path": readable(path), "kind": kind, "size": size} for path, kind, size in found]


@either
async def read_changes(client: AsyncClient, recording: Recording) -> list[dict[str, Any]]:
    """All changes of one sandbox, each with its `step`. A job's credential cannot read them."""
    found: list[dict[str, Any]] = []
    if recording.steps and recording.spec.savepoints:
        serial = recording.steps[0].serial
        changes = changes_between(client, recording.spec.job, serial, serial)
        with suppress(Unauthorized):
            for step in recording.steps:
                found += [
                    {"step": step.step} | each for each in await changes_of_step(changes, step)
                ]
    return found
