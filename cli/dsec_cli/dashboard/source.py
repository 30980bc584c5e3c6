"""The dashboard's single connection to the cluster, and the cache that its tabs share."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from dsec import queries
from dsec._transport.connection import Connection
from dsec._transport.discovery import cluster_url
from dsec.rows import Rows
from dsec_events.model.errors import Unavailable

T = TypeVar("T")

PATIENCE_SECONDS = 65.0
"""Longer than the projector takes to catch up and run a query, so that ours never overlap."""
MAX_WAITING = 16
"""How many queries may wait for the one that runs."""
MAX_CACHED = 64
"""How many results are cached."""
MIN_TTL_SECONDS = 1.0
TTL_FACTOR = 5
"""A result is reused for this many times as long as it took, so large tables are seldom read."""
MAX_TTL_SECONDS = 20.0


class _Queue:
    """Lets one caller in at a time, and refuses those that would wait behind too many."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._callers = 0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if self._callers > MAX_WAITING:
            raise Unavailable(f"{MAX_WAITING} queries are waiting already. Try again later.")
        self._callers += 1
        try:
            async with self._lock:
                yield
        finally:
            self._callers -= 1


class Source:
    """Runs one query at a time, which leaves the project's other slot to its other clients."""

    def __init__(self, url: Callable[[], str] = cluster_url) -> None:
        self._url = url
        self._connection: Connection | None = None
        self._queries, self._reads = _Queue(), _Queue()

    async def call(self, name: str, request: object, kind: type[T]) -> T:
        """Read from the history. These calls have a queue apart from that of the queries."""
        return (await self.call_for_body(name, request, kind))[0]

    async def call_for_body(
        self, name: str, request: object, kind: type[T]
    ) -> tuple[T, memoryview]:
        async with self._reads.turn():
            return await (await self.connect()).call_for_body(name, request, kind)

    async def sql(self, query: str, *parameters: str | float | None, exact: bool = False) -> Rows:
        async with self._queries.turn():
            return await queries.select(await self.connect(), query, parameters, exact=exact)

    async def aclose(self) -> None:
        if self._connection is not None:
            await self._connection.close()

    async def connect(self) -> Connection:
        """Return the connection. If it is down, raise at once, where a client would wait."""
        url = self._url()  # a cluster may come back with another port or password
        if self._connection is None or self._connection.url != url:
            old, self._connection = self._connection, Connection(url, PATIENCE_SECONDS)
            if old is not None:
                await old.close()
        connection = self._connection
        if (await connection.bus()).nats.is_reconnecting:
            raise Unavailable("the connection to the cluster is down. Still trying.")
        return connection


@dataclass
class _Entry:
    task: asyncio.Future[object]
    expires_at: float = float("inf")


class ResultCache:
    """A cache by which tabs share a result, both while it is computed and afterwards."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._entries: dict[Hashable, _Entry] = {}

    async def get(self, key: Hashable, compute: Callable[[], Awaitable[object]]) -> object:
        """Return the cached result, or compute it. The work outlives a cancelled caller."""
        entry = self._entries.pop(key, None)
        if entry is None or entry.expires_at <= self._clock():
            entry = self._begin(compute)
        self._entries[key] = entry
        if len(self._entries) > MAX_CACHED:
            del self._entries[next(iter(self._entries))]
        await asyncio.wait([entry.task])
        return entry.task.result()

    def _begin(self, compute: Callable[[], Awaitable[object]]) -> _Entry:
        began, entry = self._clock(), _Entry(asyncio.ensure_future(compute()))

        def set_expiry(task: asyncio.Future[object]) -> None:
            now, failed = self._clock(), task.cancelled() or task.exception()
            ttl = max(MIN_TTL_SECONDS, min(TTL_FACTOR * (now - began), MAX_TTL_SECONDS))
            entry.expires_at = now if failed else now + ttl

        entry.task.add_done_callback(set_expiry)
        return entry
