"""Reads rows about a job's sandboxes and steps from SQL, in order and a page at a time."""

from collections import deque
from typing import Any

from dsec import AsyncClient

PAGE_BYTES = 4 << 20
PAGE_ROWS = 10_000
WHOLE = -1
"""The place of a row about a sandbox, and not about one of its steps."""

WITHIN_PAGE = f"""
    QUALIFY sum(strlen(data)) OVER (ORDER BY serial, place, name) - strlen(data) < {PAGE_BYTES}
    ORDER BY serial, place, name"""


class Pager:
    """Reads one query's rows about a job's sandboxes, between two serials.

    A row has its key (`serial`, `place`, `name`) and its `data`, as text. `place` is a step's
    number, or `WHOLE`. The query takes the job, the key to continue after, the last serial and a
    limit, and ends in `WITHIN_PAGE`.
    """

    def __init__(
        self, client: AsyncClient, query: str, job: str | None, first: int, last: int
    ) -> None:
        self._client, self._query, self._job, self._last = client, query, job, last
        self.page = deque[dict[str, Any]]()
        self._after: tuple[int, int, str] | None = first, WHOLE, ""

    async def at(self, serial: int, step: int = WHOLE) -> list[dict[str, Any]]:
        """The rows of a step, or of the sandbox itself. Ask for them in order."""
        found = []
        while self.page or (self._after and await self._read_page(self._after)):
            if (place := (self.page[0]["serial"], self.page[0]["place"])) > (serial, step):
                break
            row = self.page.popleft()
            if place == (serial, step):
                found.append(row)
        return found

    async def _read_page(self, after: tuple[int, int, str]) -> bool:
        arguments: list[str | int | None] = [self._job, *after, self._last, PAGE_ROWS]
        self.page.extend(rows := await self._client.sql(self._query, arguments))
        size = sum(len(row["data"].encode()) for row in rows)
        last = rows[-1] if len(rows) == PAGE_ROWS or size >= PAGE_BYTES else None
        self._after = (last["serial"], last["place"], last["name"]) if last else None
        return bool(rows)
