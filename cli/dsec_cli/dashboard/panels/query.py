"""The result of a user's own query."""

import msgspec

from dsec_cli.dashboard.source import Source
from dsec_events.api.control_calls import Sql

MAX_ROWS = 1000
MAX_CHARACTERS = 2000
MAX_LINKS = 5000
"""How many different cells are looked up as ids."""

_IDS = "SELECT DISTINCT id FROM sandboxes WHERE id IN (SELECT unnest(?::JSON::VARCHAR[]))"


async def result(source: Source, call: Sql) -> object:
    """Run a query. Cells are sent as text, as JavaScript rounds large integers.

    `ids` has the cells that name a sandbox, whatever their columns are called.
    """
    found = await source.sql(call.query, *call.parameters, exact=True)
    shown = found[:MAX_ROWS]
    texts = [name for name, kind in found.columns.items() if kind == "VARCHAR"]
    words = {row[name]: None for row in shown for name in texts if 0 < len(row[name] or "") <= 64}
    candidates = msgspec.json.encode([*words][:MAX_LINKS]).decode()
    return {
        "columns": [*found.columns.items()],
        "rows": [[_cell(value) for value in row.values()] for row in shown],
        "count": len(found),
        "ids": [row["id"] for row in await source.sql(_IDS, candidates)] if words else [],
    }


def _cell(value: object) -> str | None:
    match value:
        case None:
            return None
        case bytes():
            text = value.decode(errors="backslashreplace")
        case bool() | dict() | list():
            text = msgspec.json.encode(value).decode()
        case _:
            text = str(value)
    return text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]}…"
