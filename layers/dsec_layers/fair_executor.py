"""Runs slow work on layers in threads, so that no project and no job holds up the others."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

YIELD_SECONDS = 0.001


class FairExecutor:
    """A pool of threads that projects share fairly.

    A project's first job may take any free thread. Its further ones, up to `per_project`, start
    only while half of the threads are free, so a new project seldom waits. A free thread
    goes to the project that has the fewest, and among equals to the one that has waited longest.
    """

    def __init__(self, threads: int, per_project: int, name: str = "") -> None:
        # Threads of its own: in the loop's pool, quick calls to the store would wait behind these.
        self._pool = ThreadPoolExecutor(threads, name)
        self._threads = threads
        self._per_project = per_project
        self._running: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}

    async def run(self, project: str, work: Callable[[], T]) -> T:
        """Run `work` in a thread. Once started, it keeps its slot to the end, even if cancelled."""
        loop = asyncio.get_running_loop()
        slot: asyncio.Future[None] = loop.create_future()
        self._waiting.setdefault(project, deque()).append(slot)
        self._dispatch()
        try:
            await slot
            job = loop.run_in_executor(self._pool, work)
        except BaseException:
            if not slot.cancelled():
                self._release(project)
            raise
        job.add_done_callback(lambda _: self._release(project))
        return await asyncio.shield(job)

    async def close(self) -> None:
        """Cancel the jobs that wait, and return once those under way have ended."""
        for queue in self._waiting.values():
            for slot in queue:
                slot.cancel()
        await asyncio.to_thread(self._pool.shutdown)

    def _release(self, project: str) -> None:
        self._running -= Counter([project])
        self._dispatch()

    def _dispatch(self) -> None:
        while self._waiting:
            project = min(self._waiting, key=self._running.__getitem__)
            own, total = self._running[project], self._running.total()
            if own >= self._per_project or total >= (self._threads // 2 if own else self._threads):
                return
            queue = self._waiting.pop(project)
            if not (slot := queue.popleft()).cancelled():
                slot.set_result(None)
                self._running[project] += 1
            if queue:
                self._waiting[project] = queue  # behind the other projects


class Yielding:
    """A callback for CPU-bound threads that regularly gives up the GIL, so the event loop runs.

    Without it, other threads wait 5 ms for the GIL after each of their system calls.
    """

    def __init__(self, check: Callable[[], None] = lambda: None) -> None:
        """`check` is called each time that it does so, and may raise to end the work."""
        self._check = check
        self._due = time.monotonic() + YIELD_SECONDS

    def __call__(self) -> None:
        if time.monotonic() >= self._due:
            self._check()
            time.sleep(1e-6)
            self._due = time.monotonic() + YIELD_SECONDS
