"""Tests wait for a condition, never for a time."""

import asyncio
import time


def until(condition, seconds=30):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return value


async def eventually(condition, seconds=30):
    """`until`, for a test that shares its event loop with what it waits for."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        await asyncio.sleep(0.01)
    return value
