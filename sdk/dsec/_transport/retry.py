"""The client's retry policies.

`Bus.exchange` resends a message that gets no answer. Every retry above that level is defined here.
"""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from dsec_events.model.errors import UploadLost

T = TypeVar("T")

UPLOAD_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class Backoff:
    """Exponential backoff: delays double from the first to the longest."""

    first_seconds: float
    longest_seconds: float
    jitter: bool = False
    """Shorten each delay by up to half, so that clients do not all retry at once."""


REFUSED = Backoff(0.05, 2.0, jitter=True)
"""For a call that the control plane refuses as it is overloaded or short of space."""
NODE_UNAVAILABLE = Backoff(0.005, 0.5)
"""For a call on a sandbox that has not started, or whose node is silent or busy."""
QUOTA_FULL = Backoff(0.25, 8.0)
"""For a grade's snapshot, while other grades' files fill the project's storage."""
STILL_QUEUED = Backoff(0.05, 1.0)
"""For polling whether a create is waiting for quota or a node."""
GUESTS_TURN = Backoff(0.02, 0.5, jitter=True)
"""For a guest of a composition that has another."""
NOT_GRADED = Backoff(0.05, 1.0)
"""For polling whether an equal grade, whose tests had the live services, has its result."""
NOT_LISTENING = Backoff(0.02, 0.5)
"""For polling whether a server in a composition's copy has opened its ports."""


class Retries:
    """The delays between one operation's attempts, for `patience` seconds from now."""

    __slots__ = ("_backoff", "_deadline", "_seconds")

    def __init__(self, backoff: Backoff, patience: float = math.inf) -> None:
        self._backoff = backoff
        self._deadline = time.monotonic() + patience
        self._seconds = backoff.first_seconds

    def extend(self, patience: float) -> None:
        """Allow this many seconds from now, as the wait so far was no failure."""
        self._deadline = time.monotonic() + patience

    async def wait(self) -> bool:
        """Sleep until the next try is due. Return False at once if the patience is spent."""
        if (left := self._deadline - time.monotonic()) <= 0:
            return False
        seconds = self._seconds
        self._seconds = min(2 * seconds, self._backoff.longest_seconds)
        if self._backoff.jitter:
            seconds = random.uniform(seconds / 2, seconds)
        await asyncio.sleep(min(seconds, left))
        return True


async def retry_uploads(send: Callable[[], Awaitable[T]]) -> T:
    """Send a step's input again if the node's agent restarted, or the bus dropped a chunk."""
    for _ in range(UPLOAD_ATTEMPTS - 1):
        try:
            return await send()
        except UploadLost:
            continue
    return await send()
