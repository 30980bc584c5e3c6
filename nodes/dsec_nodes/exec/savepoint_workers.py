"""The threads that take savepoints, and how a sandbox that is ending stops waiting for them.

Nothing interrupts a thread that waits for a hung store. So it is abandoned: its caller gets an
error, and the thread gets one from its next check, if the store ever answers.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar

from dsec_events.log.appender import Appender
from dsec_events.model.errors import Unavailable
from dsec_layers.fair_executor import FairExecutor

T = TypeVar("T")

MAX_SECONDS = 120.0
"""For one savepoint, and for all those that a sandbox's end waits for."""
HUNG_SECONDS = 15.0
"""The store counts as hung once none of a node's savepoints has got any further for this long."""
MIN_BYTES_PER_SECOND = 4 << 20
_POLL_SECONDS = 0.5


class SavepointWorkers:
    """What the savepoints of all of a node's sandboxes share."""

    def __init__(self, log: Appender) -> None:
        self.log = log
        """Its own, so that a long list of changes holds up no step's record."""
        self.quick = ThreadPoolExecutor(8, "savepoint")
        self.slow = FairExecutor(4, 2, "slow-savepoint")
        self.is_closing = False
        self.progress_at = 0.0

    def note_progress(self, to_store: int = 0) -> None:
        """A thread has got further. It is silent while it stores those bytes."""
        self.progress_at = max(self.progress_at, time.monotonic() + to_store / MIN_BYTES_PER_SECOND)

    async def close(self) -> None:
        """Abort the savepoints under way, and return once their sandboxes run again."""
        self.is_closing = True
        await self.slow.close()
        await asyncio.to_thread(self.quick.shutdown)


class Waiter:
    """Waits for the threads of one sandbox or one composition, which has one at a time."""

    def __init__(self, workers: SavepointWorkers, let_go: Callable[[], Awaitable[None]]) -> None:
        """`let_go` drops all that an abandoned thread could still change."""
        self._workers, self._let_go = workers, let_go
        self._timeout: asyncio.Timeout | None = None
        self._began = 0.0
        self._abandoned = 0
        self._refusals: list[str] = []

    async def wait_for(self, start: Callable[[], Awaitable[T]]) -> T:
        if self._refusals:
            raise Unavailable(self._refusals[0])
        self._began = time.monotonic()
        try:
            async with asyncio.timeout(None) as timeout:
                self._timeout = timeout
                return await start()
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            self._timeout = None
        self._abandoned += 1
        refusal = Unavailable(self._refusals[0])
        await self._let_go()
        raise refusal

    def checker(self) -> Callable[[], None]:
        """Return a check for the present thread, which raises once that has been abandoned."""
        abandoned = self._abandoned

        def check() -> None:
            if abandoned != self._abandoned:
                raise Unavailable("this savepoint has been given up")
            self._workers.note_progress()

        return check

    async def limit(self) -> NoReturn:
        """While this runs, a wait fails if the store hangs, and so do all that follow."""
        waited, why = 0.0, None
        while why is None:
            await asyncio.sleep(_POLL_SECONDS)
            if self._timeout is None:
                continue
            waited += _POLL_SECONDS
            if time.monotonic() > max(self._began, self._workers.progress_at) + HUNG_SECONDS:
                why = f"the store did not answer for {HUNG_SECONDS:g} s, and a stop could not wait"
            elif waited > MAX_SECONDS:
                why = f"a stop had waited {MAX_SECONDS:g} s for the store"
        self._refusals.append(why)
        try:
            if self._timeout is not None and not self._timeout.expired():
                self._timeout.reschedule(0)
            while True:
                await asyncio.Future()
        finally:
            self._refusals.remove(why)
