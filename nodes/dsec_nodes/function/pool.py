"""A pool of warm containers. Each serves one call, and its slot then creates the next."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from typing import TypeVar

from dsec_events.model.errors import Error, Unavailable
from dsec_nodes.backend import StartParams
from dsec_nodes.function.queue import CallQueue
from dsec_nodes.function.slot import Slot
from dsec_nodes.guest import InitError

logger = logging.getLogger(__name__)

T = TypeVar("T")

SPARE = 2
"""Containers beyond those that calls need, so that one is ready while another is created."""
MAX_WARM = 64
"""Warm containers in one pool."""
UNUSED_SECONDS = 30.0
_KEY_FIELDS = ("cpus", "memory_mb", "disk_mb", "pids", "protect", "hide", "qos")
"""The fields of a spec that a container depends on. The others come with each command."""


def pool_key(params: StartParams) -> tuple[object, ...]:
    """Equal for sandboxes whose calls can use the same containers. It starts with the project."""
    shape = (getattr(params.spec, name) for name in _KEY_FIELDS)
    return (params.project, params.layers, params.revisions, params.folders, *shape)


class Pool:
    """The warm containers of one image and size. It grows with concurrency, and shrinks if idle."""

    def __init__(
        self,
        new_slot: Callable[[], Slot],
        threads: Executor,
        has_capacity: Callable[[], bool],
        queue: CallQueue,
    ) -> None:
        self.queue = queue
        """Where its calls wait for a CPU, together with those of other pools."""
        self.warm: deque[Slot] = deque()
        """The oldest first. Calls take the newest, so that those not needed grow old."""
        self._new_slot = new_slot
        self._threads = threads
        self._has_capacity = has_capacity
        self._waiting: deque[asyncio.Future[Slot]] = deque()
        self._creating = 0
        self._borrowed = 0
        self._work: set[asyncio.Task[None]] = set()
        self._closed = False

    @property
    def empty(self) -> bool:
        return not (self.warm or self._work or self._borrowed or self._waiting)

    async def verify(self) -> None:
        """Wait until the pool has created a container, or raise the reason why it cannot."""
        if not (self.warm or self._borrowed):
            self._offer(await self._take())

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[Slot]:
        warm = await self._take()
        self._borrowed += 1
        try:
            yield warm
        finally:
            self._borrowed -= 1
            self._recycle(warm)

    def drain(self, before: float) -> None:
        """Destroy the containers that have been idle since `before`."""
        while self.warm and self.warm[0].ready_at <= before:
            self._start(self.warm.popleft(), create=False)

    async def close(self) -> None:
        self._closed = True
        self.drain(time.monotonic())
        while self._work:
            await asyncio.wait(self._work)

    async def _take(self) -> Slot:
        while self.warm and self.warm[-1].init.closed:  # as by the host's out-of-memory killer
            self._recycle(self.warm.pop())
        if self.warm:
            warm = self.warm.pop()
            self._fill()
            return warm
        waiter: asyncio.Future[Slot] = asyncio.get_running_loop().create_future()
        self._waiting.append(waiter)
        self._fill()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter in self._waiting:
                self._waiting.remove(waiter)
            elif not waiter.cancelled() and waiter.exception() is None:
                self._offer(waiter.result())
            raise

    def _fill(self) -> None:
        spare = SPARE if self._has_capacity() else 0
        for _ in range(len(self._waiting) + spare - len(self.warm) - self._creating):
            self._start(None, create=True)

    def _recycle(self, used: Slot) -> None:
        surplus = len(self.warm) + self._creating - len(self._waiting)
        has_capacity = surplus < MAX_WARM and self._has_capacity()
        self._start(used, create=not self._closed and (surplus < 0 or has_capacity))

    def _start(self, used: Slot | None, *, create: bool) -> None:
        self._creating += create
        task = asyncio.create_task(self._replace(used, create=create))
        self._work.add(task)
        task.add_done_callback(self._work.discard)

    async def _replace(self, used: Slot | None, *, create: bool) -> None:
        """Destroy the `used` slot's container, if any. With `create`, put a new one in the pool."""
        try:
            if create:
                self._offer(await self._make(used))
            elif used is not None:
                await self._destroy(used)
        except (OSError, Error, InitError) as error:
            logger.warning("could not replace a warm container: %s", error)
            if not isinstance(error, Error):
                error = Unavailable(f"the node cannot create a container for the call: {error}")
            if create and (waiter := self._next()):
                waiter.set_exception(error)
        finally:
            self._creating -= create

    async def _make(self, used: Slot | None) -> Slot:
        if used is not None and await used.renew():
            return used
        slot = used or await self._in_thread(self._new_slot)
        slot.init.close()
        try:
            await self._in_thread(slot.start)
            await slot.connect()
        except (OSError, Error, InitError):
            await self._destroy(slot)
            raise
        return slot

    async def _destroy(self, slot: Slot) -> None:
        slot.init.close()
        await self._in_thread(slot.destroy)

    def _offer(self, warm: Slot) -> None:
        """Give a container to the first waiting call, or else keep it warm, or else destroy it."""
        if waiter := self._next():
            waiter.set_result(warm)
        elif self._closed or not self._has_capacity():
            self._start(warm, create=False)
        else:
            warm.ready_at = time.monotonic()
            self.warm.append(warm)

    def _next(self) -> asyncio.Future[Slot] | None:
        while self._waiting:
            if not (waiter := self._waiting.popleft()).done():
                return waiter
        return None

    def _in_thread(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work)
