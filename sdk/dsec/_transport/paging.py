"""Fetch every page of a paginated reply."""

from msgspec.structs import replace

from dsec._transport.connection import Connection
from dsec_events.api import subjects
from dsec_events.api.control_calls import GetHistory, History, List, Page, SandboxInfo


async def sandboxes(connection: Connection, request: List) -> list[SandboxInfo]:
    found: list[SandboxInfo] = []
    after: int | None = 0
    while after is not None:
        page = await connection.call(subjects.LIST, replace(request, after=after), Page)
        found += page.sandboxes
        after = page.after
    return found


def events_only(id: str, max_serial: int | None = None) -> GetHistory:
    """Return a request for a history without its steps."""
    return GetHistory(id=id, after_step=1 << 62, max_serial=max_serial)


async def history(connection: Connection, id: str) -> History:
    found = await connection.call(subjects.HISTORY, GetHistory(id=id), History)
    while found.more:
        request = GetHistory(id=id, after_step=found.steps[-1].step)
        page = await connection.call(subjects.HISTORY, request, History)
        found = replace(page, steps=found.steps + page.steps)
    return found
