"""Keeps the DuckDB file up with the log, and serves the calls that read it.

It does not listen to the log, which would wake it for every message. It reads what is new in
rounds: one every few seconds, and one at once when a call needs it.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from pathlib import Path
from typing import NoReturn

import duckdb
from msgspec import Struct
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
BATCH_BYTES = 32 << 20
"""A transaction takes no more of a stream once it has this much."""
CATCH_UP_SECONDS = 30.0
CHECKPOINT_SECONDS = 300.0
SLOW_START_SECONDS = 10.0
"""A start that took this long ends with a checkpoint, so that the next need not do it again."""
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
        extracts = await Extracts.open(database, folder / "segments")
        pool = Pool()
        stack.push_async_callback(pool.close)

        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        tasks.create_task(pool.reap())
        tasks.create_task(extracts.write_ahead())
        await Calls(bus, database, extracts, pool, projector.catch_up, tasks).listen()
        if open_blob is not None:
            await Payloads(bus, database, open_blob, projector.catch_up, tasks).listen()
        ready()
        await projector.run()


class _Progress(Struct):
    """How far a round has read one stream."""

    stream: str
    after: int
    reached: int
    end: int
    began: float

    def __str__(self) -> str:
        words = f"it has read {self.stream} to message {self.reached:,} of {self.end:,}"
        if not self.after < self.reached < self.end:
            return words
        pace = (time.monotonic() - self.began) / (self.reached - self.after)
        words += f", and needs about {math.ceil(pace * (self.end - self.reached))} s for the rest"
        return words if self.stream == EVENTS else f"{words}; then it reads {EVENTS}"


class Projector:
    def __init__(self, database: Database, events: Stream, steps: Stream, saved: Path) -> None:
        self._database = database
        self._events, self._steps = events, steps
        self._state = State()
        self._folded = 0
        self._serving = False
        """Whether the first round is over. No call reads the tables until then, so a live sandbox's
        row is written once at its end, and not for each batch that changes it."""
        self._committing: asyncio.Task[None] | None = None
        self._progress: _Progress | None = None
        self._saved = saved
        self._unsaved: Record | None = None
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
                f"the projection did not catch up with the log in {CATCH_UP_SECONDS:g} s: "
                f"{self._progress or 'it has not reached the log yet'}. Try again later."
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
        await self._project(self._steps, after, rows.of_steps)
        await self._project(self._events, self._folded, self._fold)
        if not self._serving:
            live = await asyncio.to_thread(rows.of_live, self._state)
            await self._commit(live, EVENTS, self._database.positions[EVENTS])
            self._serving = True
            if time.monotonic() - self._saved_at >= SLOW_START_SECONDS:
                await self._save()

    async def _project(
        self, stream: Stream, after: int, rows_of: Callable[[list[Record]], rows.Rows]
    ) -> None:
        """Commit each batch while the next is read and folded: DuckDB needs no GIL."""
        try:
            async with aclosing(self._news(stream, after)) as batches:
                async for batch in batches:
                    changed = await asyncio.to_thread(rows_of, batch)
                    await self._committed()
                    if batch[-1].sequence > self._database.positions[stream.name].sequence:
                        commit = self._commit(changed, stream.name, Position.of(batch[-1]))
                        self._committing = asyncio.create_task(commit)
                    if self._unsaved and time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
                        await self._save()
        finally:
            await self._committed()

    async def _committed(self) -> None:
        if committing := self._committing:
            self._committing = None
            await committing

    def _fold(self, batch: list[Record]) -> rows.Rows:
        stored = self._database.positions[EVENTS].sequence
        changed = rows.of_events(self._state, batch, stored, live=self._serving)
        self._folded, self._unsaved = batch[-1].sequence, batch[-1]
        return changed

    async def _save(self) -> None:
        await self._committed()  # a checkpoint that is ahead of the tables cannot be resumed from
        if self._unsaved is not None:
            await asyncio.to_thread(checkpoint.save, self._saved, self._state, self._unsaved)
            self._unsaved, self._saved_at = None, time.monotonic()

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
        self._progress = progress = _Progress(stream.name, after, after, end, time.monotonic())
        batch: list[Record] = []
        size = 0
        async with aclosing(stream.follow(after)) as records:
            async for record in records:
                batch.append(record)
                progress.reached = record.sequence
                size += len(record.data)
                if record.sequence == end:
                    break
                if size >= BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        yield batch

    # Histories and the writing of segments share DuckDB's memory, and soon give it back.
    @retry(
        retry=retry_if_exception_type(duckdb.OutOfMemoryException),
        wait=wait_fixed(0.5),
        stop=stop_after_delay(MEMORY_PATIENCE_SECONDS),
        before_sleep=before_sleep_log(logger, logging.WARNING),
        reraise=True,
    )
    async def _commit(self, changed: rows.Rows, stream: str, position: Position) -> None:
        await self._database.commit(changed, stream, position, self._state.log)
