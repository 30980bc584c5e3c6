"""The files that each step changed, in sandboxes with savepoints."""

from contextlib import suppress
from typing import Any

import msgspec

from dsec import AsyncClient, savepoints
from dsec._transport.node_client import NodeClient
from dsec.wording import place
from dsec_events.api import savepoint_diffs
from dsec_events.model.errors import NotFound, Unauthorized
from dsec_events.model.steps import Step
from dsec_replay.clients import connection_of, either
from dsec_replay.jsonwriter import readable
from dsec_replay.paging import WITHIN_PAGE, Pager
from dsec_replay.recording import Recording

_CHANGES = f"""
    FROM (
        SELECT DISTINCT
            serial, step AS place,
            json_array(path, kind, size, in_service, in_volume)::VARCHAR AS name, name AS data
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
    return [
        {"path": readable(place(path, service, volume)), "kind": kind, "size": size}
        for path, kind, size, service, volume in found
    ]


@either
async def read_changes(client: AsyncClient, recording: Recording) -> list[dict[str, Any]]:
    """All changes of one sandbox, each with its `step`."""
    found: list[dict[str, Any]] = []
    if recording.steps and recording.spec.savepoints:
        serial = recording.steps[0].serial
        changes = changes_between(client, recording.spec.job, serial, serial)
        try:
            for step in recording.steps:
                found += [
                    {"step": step.step} | each for each in await changes_of_step(changes, step)
                ]
        except Unauthorized:  # a job's credential has no SQL
            return await _from_savepoints(client, recording)
    return found


async def _from_savepoints(client: AsyncClient, recording: Recording) -> list[dict[str, Any]]:
    connection, found = connection_of(client), list[dict[str, Any]]()
    node = NodeClient(connection, recording.id, None)
    with suppress(NotFound):  # they have expired
        for step in recording.steps:
            records = await savepoints.records(connection, node, step.step)
            for each in await savepoints.read_changes(connection, savepoint_diffs.of_step(records)):
                path = readable(place(each.path, each.service, each.volume))
                found.append(
                    {"step": step.step, "path": path, "kind": each.kind, "size": each.size}
                )
    return found
