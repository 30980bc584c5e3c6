"""The sandboxes that a fork descends from, as exports list them."""

from collections.abc import Iterable, Mapping
from typing import Any

from dsec import AsyncClient
from dsec._transport.paging import events_only
from dsec_events.api import subjects
from dsec_events.api.control_calls import History
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_events.model.steps import FORKED_AT_STEP, FORKED_FROM
from dsec_replay.clients import connection_of

# The view `lineage` would work out the ancestors of all sandboxes.
_PARENTS = """
    WITH RECURSIVE links AS MATERIALIZED (
        SELECT serial AS fork, parent_id AS id, parent_serial AS serial, parent_step AS step
        FROM forks
    ), line AS (
        FROM links WHERE fork IN (SELECT unnest($1::BIGINT[]))
        UNION
        SELECT links.* FROM links JOIN line ON links.fork = line.serial
    )
    FROM line"""


class Lineages:
    """Knows the ancestors of some sandboxes, whatever their jobs."""

    def __init__(self, rows: Iterable[dict[str, Any]]) -> None:
        self._parents = {
            row["fork"]: {"sandbox_id": row["id"], "serial": row["serial"], "step": row["step"]}
            for row in rows
        }

    @classmethod
    async def read(cls, client: AsyncClient, forks: list[int]) -> "Lineages":
        return cls(await client.sql(_PARENTS, [str(forks)]) if forks else ())

    def of(self, serial: int) -> list[dict[str, Any]]:
        """The parent first. Each has the `step` at which the sandbox before it was forked."""
        found = []
        while parent := self._parents.get(serial):
            found.append(parent)
            serial = parent["serial"]
        return found


async def lineage_in_job(
    client: AsyncClient, labels: Mapping[str, str], serial: int
) -> list[dict[str, Any]]:
    """Read a lineage without SQL. An ancestor that cannot be read is last, with no serial."""
    found: list[dict[str, Any]] = []
    while parent := labels.get(FORKED_FROM):
        step = labels.get(FORKED_AT_STEP, "")
        at = int(step) if step.isdecimal() else None
        found.append({"sandbox_id": parent, "serial": None, "step": at})
        try:
            its = await connection_of(client).call(subjects.HISTORY, events_only(parent), History)
        except (NotFound, InvalidRequest):
            break
        if its.serial is None or its.serial >= serial:  # a later sandbox has taken the id
            break
        found[-1]["serial"] = serial = its.serial
        labels = its.events[0].data["spec"]["labels"]
    return found
