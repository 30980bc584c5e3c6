"""Lets a service decide on all that the log had when it was asked, without appending an event.

A process cannot tell from what it has read that it is behind, or has lost its role. Nor can it ask
for the stream's end, as a new leader answers before it has caught up. So it appends a message with
no events, and waits until it has read that.
"""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NoReturn

from dsec_events.api import subjects
from dsec_events.log import jetstream
from dsec_events.log.stream import EVENTS, PATIENCE_SECONDS
from dsec_events.model.errors import Unavailable
from dsec_events.transport.bus import Bus

logger = logging.getLogger(__name__)

MAX_WAITING = 100_000
"""Past this, and if the append fails, decisions are dropped. Their callers send again."""


class Barrier:
    """All decisions that arrive while one message is under way share the next."""

    def __init__(self, bus: Bus, flush: Callable[[], Awaitable[None]]) -> None:
        self._bus, self._flush = bus, flush
        self._waiting: deque[Callable[[], None]] = deque(maxlen=MAX_WAITING)
        self._position = 0
        self._has_waiting, self._has_read = asyncio.Event(), asyncio.Event()

    def add(self, decide: Callable[[], None]) -> None:
        self._waiting.append(decide)
        self._has_waiting.set()

    def note(self, sequence: int) -> None:
        """The process has folded the log up to this message."""
        self._position = sequence
        self._has_read.set()

    async def run(self) -> NoReturn:
        while True:
            await self._has_waiting.wait()
            self._has_waiting.clear()
            batch = [*self._waiting]
            self._waiting.clear()
            try:
                end = await self._append()
            except Unavailable as error:
                logger.warning("cannot tell whether this process is behind the log: %s", error)
                continue
            while self._position < end:
                self._has_read.clear()
                await self._has_read.wait()
            for decide in batch:
                decide()
            await self._flush()

    async def _append(self) -> int:
        """Its white space is random, as readers tell one log from another by a message's hash."""
        blank = f"{secrets.randbits(64):b}\n".replace("0", " ").replace("1", "\t").encode()
        reply = await self._bus.exchange(subjects.stream(EVENTS), blank, patience=PATIENCE_SECONDS)
        return int(jetstream.decode("an append", reply)["seq"])
