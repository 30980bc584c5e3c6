"""Keeps the DuckDB file up with the log, and serves the calls that read it.

It does not listen to the log, which would wake it for every message. It reads what is new in
rounds: one every few seconds, and one at once when a call needs it.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from typing import NoReturn

import duckdb
from tenacity import before_sleep_log, retry, retry_if_exception_type, stop_after_delay, wait_fixed

from dsec_events import checkpoint
from dsec_events.bus import Bus
from dsec_events.errors import Unavailable
from dsec_events.events import UnreadableLog
from dsec_events.log import EVENTS, TRAJECTORIES, Record, Stream
from dsec_events.state import State
from dsec_projections import rows
from dsec_projections.calls import Calls
from dsec_projections.database import Database, Position
from dsec_projections.payloads import OpenBlob, Payloads
from dsec_projections.pool import Pool
from dsec_projections.segments import Extracts

logger = logging.getLogger(__name__)

ROUND_SECONDS = 5.0
BATCH_BYTES = 8 << 20
"""A transaction takes no more of a stream once it has this much."""
CATCH_UP_SECONDS = 30.0
CHECKPOINT_SECONDS = 300.0
MEMORY_PATIENCE_SECONDS = 60.0


async def serve(
    url: str, folder: Path, ready: Callable[[], None], open_blob: OpenBlob | None = None
) -> None:
    """Project the log into `folder` until cancelled. `ready` is called once calls are heard.

    Large payloads are served only if there is an `open_blob` to read the store with.
    """
    async with AsyncExitStack() as stack:
        bus = await Bus.connect(url, name="dsec projector")
        stack.push_async_callback(bus.close)
        events, steps = Stream(bus, EVENTS), Stream(bus, TRAJECTORIES)
        await events.ensure()
        await steps.ensure()
        database = await Database.open(folder / "projection.duckdb", [events, steps])
        stack.callback(database.close)
        stack.enter_context(events.showing_lag(lambda: database.positions[EVENTS].sequence))
        stack.enter_context(steps.showing_lag(lambda: database.positions[TRAJECTORIES].sequence))
        projector = Projector(database, events, steps, folder / "projection.checkpoint")
        extracts = await asyncio.to_thread(Extracts, database, folder / "segments")
        pool = Pool()
        stack.push_async_callback(pool.close)

        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        tasks.create_task(pool.reap())
        await Calls(bus, database, extracts, pool, projector.catch_up, tasks).listen()
        if open_blob is not None:
            await Payloads(bus, database, open_blob, projector.catch_up, tasks).listen()
        ready()
        await projector.run()


class Projector:
    def __init__(self, database: Database, events: Stream, steps: Stream, saved: Path) -> None:
        self._database = database
        self._events, self._steps = events, steps
        self._state = State()
        self._folded = 0
        self._saved = saved
        self._saved_at = time.monotonic()
        self._wanted = asyncio.Event()
        self._next_round = asyncio.Event()

    async def catch_up(self) -> None:
        """Return once the tables hold all that the log had acknowledged before this call."""
        self._wanted.set()
        try:
            # A round that is under way may have looked for the log's end before this call.
            async with asyncio.timeout(CATCH_UP_SECONDS):
                await self._next_round.wait()
        except TimeoutError:
            raise Unavailable(
                f"the projection did not catch up with the log in {CATCH_UP_SECONDS:g} s: it has "
                f"reached message {self._folded} of {EVENTS}, and may be rebuilding. Try again."
            ) from None

    async def run(self) -> NoReturn:
        state, sequence = await checkpoint.load(self._saved, self._events)
        if sequence <= self._database.positions[EVENTS].sequence:
            self._state, self._folded = state, sequence
        del state  # one that is ahead of the tables is of no use, and may be large
        while True:
            this_round, self._next_round = self._next_round, asyncio.Event()
            self._wanted.clear()
            await self._round()
            this_round.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(ROUND_SECONDS):
                    await self._wanted.wait()

    @retry(
        retry=retry_if_exception_type(Unavailable),
        wait=wait_fixed(0.5),
        before_sleep=before_sleep_log(logger, logging.WARNING),
    )
    async def _round(self) -> None:
        # Steps first: then no step is in the tables before its sandbox is, once the round is over.
        after = self._database.positions[TRAJECTORIES].sequence
        async with aclosing(self._news(self._steps, after)) as batches:
            async for batch in batches:
                await self._commit(
                    await asyncio.to_thread(rows.of_steps, batch), self._steps, batch
                )
        async with aclosing(self._news(self._events, self._folded)) as batches:
            async for batch in batches:
                await self._project_events(batch)

    async def _news(self, stream: Stream, after: int) -> AsyncGenerator[list[Record], None]:
        """Yield, in batches, what the stream now holds past `after`."""
        end = await stream.end()
        if end == after:
            return
        if not await self._database.positions[stream.name].is_in(stream):
            raise UnreadableLog(
                f"the stream {stream.name} no longer holds what was projected from it. Restart "
                "the projector: it will keep the old projection, and build one of this log."
            )
        batch: list[Record] = []
        size = 0
        async with aclosing(stream.follow(after)) as records:
            async for record in records:
                batch.append(record)
                size += len(record.data)
                if record.sequence == end:
                    break
                if size >= BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        yield batch

    async def _project_events(self, batch: list[Record]) -> None:
        stored = self._database.positions[EVENTS].sequence
        changed = await asyncio.to_thread(rows.of_events, self._state, batch, stored)
        self._folded = batch[-1].sequence
        if self._folded > stored:
            await self._commit(changed, self._events, batch)
        # Only after the commit: a checkpoint that is ahead of the tables cannot be resumed from.
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            await asyncio.to_thread(checkpoint.save, self._saved, self._state, batch[-1])
            self._saved_at = time.monotonic()

    # Histories and the writing of segments share DuckDB's memory, and soon give it back.
    @retry(
        retry=retry_if_exception_type(duckdb.OutOfMemoryException),
        wait=wait_fixed(0.5),
        stop=stop_after_delay(MEMORY_PATIENCE_SECONDS),
        before_sleep=before_sleep_log(logger, logging.WARNING),
        reraise=True,
    )
    async def _commit(self, changed: rows.Rows, stream: Stream, batch: list[Record]) -> None:
        await self._database.commit(changed, stream.name, Position.of(batch[-1]), self._state.log)
