"""Slow work for projects, shared out so that no one project can take all of it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dsec_events.errors import Unavailable

T = TypeVar("T")

MAX_RUNNING, MAX_PROJECT_RUNNING = 4, 2
MAX_JOBS, MAX_PROJECT_JOBS = 1024, 256
"""How many may be running, or waiting for their turn."""


class Turns:
    def __init__(self) -> None:
        # Threads of its own: in the loop's pool, quick calls to the store would wait behind these.
        self._threads = ThreadPoolExecutor(MAX_RUNNING)
        self._shares: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_PROJECT_RUNNING)
        )

    async def run(self, project: str, work: Callable[[], T]) -> T:
        async with self._shares[project]:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)


def require_room(project: str, busy: list[str], jobs: str) -> None:
    """`busy` has the project of each job that is under way."""
    if busy.count(project) >= MAX_PROJECT_JOBS:
        raise Unavailable(f"this project has {MAX_PROJECT_JOBS} {jobs} under way. Try again later.")
    if len(busy) >= MAX_JOBS:
        raise Unavailable(f"{MAX_JOBS} {jobs} are under way. Try again later.")
