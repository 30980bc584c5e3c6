"""A token bucket."""

import asyncio
import time


class RateLimit:
    """Allows `burst` at once, and `per_second` in the long run. Spending may run into debt."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second = per_second
        self._burst_seconds = burst / per_second
        self._empty_at = float("-inf")
        self._queue = asyncio.Lock()

    def spend(self, amount: float) -> None:
        full_since = time.monotonic() - self._burst_seconds
        self._empty_at = max(self._empty_at, full_since) + amount / self._per_second

    async def wait(self) -> None:
        """Return once there is no debt, in the order of the calls."""
        async with self._queue:
            while (seconds := self._empty_at - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(seconds)
