"""The standing questions about a cluster's use. Each is a query in `sections/`."""

import asyncio
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from msgspec import Struct

from dsec import queries
from dsec.connection import Connection
from dsec_events.errors import InvalidRequest

SECTIONS = (
    "summary",
    "capacity",
    "overcommit",
    "latency",
    "lifetimes",
    "bursts",
    "fanout",
    "images",
    "failures",
    "waste",
)

Moment = datetime | timedelta | float
"""A time (local, if it has no zone), so long ago, or seconds since the Unix epoch."""

_FOLDER = Path(__file__).with_name("sections")


class Report(Struct, frozen=True, kw_only=True):
    """Rows by section. A column's name ends in its unit; a `_share` is from 0 to 1."""

    since: datetime | None
    until: datetime | None
    job: str | None
    sections: dict[str, list[dict[str, Any]]]


def query_of(section: str) -> str:
    """A section's SQL. Its parameters are `since`, `until` and `job`, and any may be NULL."""
    if section not in SECTIONS:
        raise InvalidRequest(f"a report has no section {section!r}. Use {', '.join(SECTIONS)}.")
    scope, query = ((_FOLDER / f"{name}.sql").read_text("utf-8") for name in ("scope", section))
    return f"{scope}FROM (\n{query})"


async def make(
    connection: Connection,
    sections: Iterable[str],
    since: Moment | None,
    until: Moment | None,
    job: str | None,
) -> Report:
    texts = {name: query_of(name) for name in sections}
    since, until = _in_utc("since", since), _in_utc("until", until)
    if since and until and since >= until:
        raise InvalidRequest(f"since ({since}) must be before until ({until})")
    parameters = [*(each.isoformat() if each else None for each in (since, until)), job]
    found = await asyncio.gather(
        *(queries.select(connection, text, parameters) for text in texts.values())
    )
    return Report(since=since, until=until, job=job, sections=dict(zip(texts, found, strict=True)))


def _in_utc(name: str, moment: Moment | None) -> datetime | None:
    try:
        match moment:
            case None:
                return None
            case datetime():
                return moment.astimezone(UTC)
            case timedelta():
                return datetime.now(UTC) - moment
            case _:
                return datetime.fromtimestamp(moment, UTC)
    except (TypeError, ValueError, OverflowError, OSError):
        raise InvalidRequest(
            f"{name} takes a datetime, a timedelta for so long ago, or seconds since the Unix "
            f"epoch, within the years 1 to 9999, and got {moment!r:.100}"
        ) from None
