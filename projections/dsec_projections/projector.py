"""Keeps the DuckDB file up to date with the log, and serves the calls that read it.

It does not listen to the log, which would wake it for every message. It reads what is new in
rounds: one every few seconds, and one at once when a call needs it.
"""

import asyncio
import functools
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

from dsec_events.log import checkpoint
from dsec_events.log.archive import Archive
from dsec_events.log.stream import EVENTS, TRAJECTORIES, Record, Stream
from dsec_events.model.decoding import UnreadableLog
from dsec_events.model.errors import Unavailable
from dsec_events.model.recovery import holds_takeovers
from dsec_events.model.state import State
from dsec_events.transport.bus import Bus
from dsec_projections import damage, rows
from dsec_projections.archiver import Archiver, Retention
from dsec_projections.calls import QueryServer
from dsec_projections.database import Database, Position
from dsec_projections.election import Election
from dsec_projections.payloads import OpenBlob, PayloadServer
from dsec_projections.pool import Pool
from dsec_projections.segments import ParquetCache

logger = logging.getLogger(__name__)

ROUND_SECONDS = 5.0
BATCH_BYTES = 32 << 20
"""The size of one transaction in the first round. Later rounds use a quarter of it, as a batch
takes many times its size in memory and only a rebuild needs the speed."""
CATCH_UP_SECONDS = 30.0
CHECKPOINT_SECONDS = 300.0
SLOW_START_SECONDS = 10.0
"""A start that took this long ends with a checkpoint, so that the next need not do it again."""
OUT_OF_MEMORY_RETRY_SECONDS = 60.0

_FILE = "projection.duckdb"
_REBUILD_PAUSE_SECONDS = 0.5


async def serve(
    url: str,
    folder: Path,
    ready: Callable[[], None],
    open_blob: OpenBlob | None = None,
    archive: Archive | None = None,
    retention: Retention | None = None,
    host: str = "",
) -> None:
    """Project the log into `folder` until cancelled. `ready` is called once it accepts calls.

    Large payloads are served only if there is an `open_blob` to read the store with. With a
    `retention`, this process also moves old messages to the `archive`. With several control hosts,
    one elected projector answers, and reports its `host`. A damaged file is rebuilt.
    """
    announce = functools.cache(ready)  # once
    while True:
        try:
            await _serve(url, folder, announce, open_blob, archive, retention, host)
        except* damage.Damaged as found:
            damage.move_aside(folder / _FILE, found.exceptions[0])
            await asyncio.sleep(_REBUILD_PAUSE_SECONDS)


async def _serve(
    url: str,
    folder: Path,
    ready: Callable[[], None],
    open_blob: OpenBlob | None,
    archive: Archive | None,
    retention: Retention | None,
    host: str,
) -> None:
    async with AsyncExitStack() as stack:
        bus = await Bus.connect(url, name="dsec projector")
        stack.push_async_callback(bus.close)
        events, steps = Stream(bus, EVENTS, archive), Stream(bus, TRAJECTORIES, archive)
        await events.ensure()
        await steps.ensure()
        database = await Database.open(folder / _FILE, [events, steps])
        stack.callback(database.close)
        stack.enter_context(events.reporting_lag(lambda: database.positions[EVENTS].sequence))
        stack.enter_context(steps.reporting_lag(lambda: database.positions[TRAJECTORIES].sequence))
        projector = Projector(database, events, steps, folder / "projection.checkpoint")
        cache = await ParquetCache.open(database, folder / "segments")
        pool = Pool()
        stack.push_async_callback(pool.close)

        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        tasks.create_task(pool.reap())
        tasks.create_task(cache.write_ahead())
        if retention is not None:
            for stream in (events, steps):
                tasks.create_task(Archiver(stream, retention, projector.checkpoint).run(bus))
        queries = QueryServer(bus, database, cache, pool, projector.catch_up, tasks)
        election = Election(host)
        if bus.clustered:  # an export can be finished only where it began
            tasks.create_task(election.run(bus, lambda: projector.keeps_up or queries.exporting))
        await queries.listen(election.is_leader)
        if open_blob is not None:
            payloads = PayloadServer(bus, database, open_blob, projector.catch_up, tasks)
            await payloads.listen(election.is_leader)
        await events.end_with_retry()  # a round trip: the server now has our subscriptions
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
        text = f"it has read {self.stream} to message {self.reached:,} of {self.end:,}"
        if not self.after < self.reached < self.end:
            return text
        pace = (time.monotonic() - self.began) / (self.reached - self.after)
        text += f", and needs about {math.ceil(pace * (self.end - self.reached))} s for the rest"
        return text if self.stream != EVENTS else f"{text}; then it reads {TRAJECTORIES}"


class Projector:
    def __init__(
        self, database: Database, events: Stream, steps: Stream, checkpoint_path: Path
    ) -> None:
        self._database = database
        self._events, self._steps = events, steps
        self._state = State()
        self._folded = 0
        self._serving = False
        """Whether the first round is over. No call reads the tables until then, so a live sandbox's
        row is written once at its end, and not for each batch that changes it."""
        self._committing: asyncio.Task[None] | None = None
        self._progress: _Progress | None = None
        self._checkpoint_path = checkpoint_path
        self._unsaved: Record | None = None
        self._saved_at = time.monotonic()
        self._checkpoint_wanted = False
        self._round_wanted = asyncio.Event()
        self._next_round = asyncio.Event()
        self._caught_up_at = -math.inf

    @property
    def keeps_up(self) -> bool:
        return time.monotonic() - self._caught_up_at < ROUND_SECONDS + CATCH_UP_SECONDS / 2

    async def catch_up(self) -> None:
        """Return once the tables hold all that the log had acknowledged before this call."""
        self._round_wanted.set()
        try:
            # A round that is under way may have looked for the log's end before this call.
            async with asyncio.timeout(CATCH_UP_SECONDS):
                await self._next_round.wait()
        except TimeoutError:
            raise Unavailable(
                f"the projection did not catch up with the log in {CATCH_UP_SECONDS:g} s: "
                f"{self._progress or 'it has not reached the log yet'}. Try again later."
            ) from None

    async def checkpoint(self) -> bytes:
        """A checkpoint of the log as it is now, or an older one if none can be saved."""
        self._checkpoint_wanted = True
        await self.catch_up()
        return await asyncio.to_thread(self._checkpoint_path.read_bytes)

    async def run(self) -> NoReturn:
        stored = self._database.positions[EVENTS].sequence  # a checkpoint past it is of no use
        self._state, self._folded = await checkpoint.resume(
            self._checkpoint_path, self._events, stored
        )
        while True:
            this_round, self._next_round = self._next_round, asyncio.Event()
            self._round_wanted.clear()
            checkpoint_wanted, self._checkpoint_wanted = self._checkpoint_wanted, False
            await self._round()
            if checkpoint_wanted:
                await self._save_checkpoint()
            self._caught_up_at = time.monotonic()
            this_round.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(ROUND_SECONDS):
                    await self._round_wanted.wait()

    @retry(
        retry=retry_if_exception_type(Unavailable),
        wait=wait_fixed(0.5),
        before_sleep=before_sleep_log(logger, logging.WARNING),
    )
    async def _round(self) -> None:
        # Read the steps' end first but project them last, so each finds its sandbox's row and node.
        last_step = await self._steps.end()
        await self._project(self._events, self._folded, await self._events.end(), self._fold)
        if not self._serving:
            live = await asyncio.to_thread(rows.of_live, self._state)
            await self._commit(live, EVENTS, self._database.positions[EVENTS])
            self._serving = True
            if time.monotonic() - self._saved_at >= SLOW_START_SECONDS:
                await self._save_checkpoint()
        after = self._database.positions[TRAJECTORIES].sequence
        await self._project(self._steps, after, last_step, rows.of_steps)

    async def _project(
        self, stream: Stream, after: int, end: int, rows_of: Callable[[list[Record]], rows.Rows]
    ) -> None:
        """Commit each batch while the next is read and folded: DuckDB needs no GIL."""
        try:
            async with aclosing(self._batches(stream, after, end)) as batches:
                async for batch in batches:
                    changed = await asyncio.to_thread(rows_of, batch)
                    await self._wait_for_commit()
                    if batch[-1].sequence > self._database.positions[stream.name].sequence:
                        commit = self._commit(changed, stream.name, Position.of(batch[-1]))
                        self._committing = asyncio.create_task(commit)
                    if self._unsaved and time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
                        await self._save_checkpoint()
        finally:
            await self._wait_for_commit()

    async def _wait_for_commit(self) -> None:
        if committing := self._committing:
            self._committing = None
            await committing

    def _fold(self, batch: list[Record]) -> rows.Rows:
        stored = self._database.positions[EVENTS].sequence
        changed = rows.of_events(self._state, batch, stored, live=self._serving)
        self._folded, self._unsaved = batch[-1].sequence, batch[-1]
        return changed

    async def _save_checkpoint(self) -> None:
        await (
            self._wait_for_commit()
        )  # a checkpoint that is ahead of the tables cannot be resumed from
        if self._unsaved is not None:
            # Retry after a failure: a full log gets no more events until it is archived.
            if await asyncio.to_thread(
                checkpoint.save, self._checkpoint_path, self._state, self._unsaved
            ):
                self._unsaved = None
            self._saved_at = time.monotonic()

    async def _batches(
        self, stream: Stream, after: int, end: int
    ) -> AsyncGenerator[list[Record], None]:
        """Yield, in batches, what the stream holds past `after`, up to `end`."""
        if end == after:
            return
        if not await self._database.positions[stream.name].is_in(stream):
            raise UnreadableLog(
                f"the stream {stream.name} no longer holds what was projected from it. Restart "
                "the projector: it will keep the old projection, and build one of this log."
            )
        if end < after:  # reported by a new leader that is still behind
            return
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
                is_full = size >= (BATCH_BYTES // 4 if self._serving else BATCH_BYTES)
                if is_full or holds_takeovers(record.data):  # which decide on all that follows
                    yield batch
                    batch, size = [], 0
        yield batch

    # Histories and the writing of segments share DuckDB's memory, and soon give it back.
    @retry(
        retry=retry_if_exception_type(duckdb.OutOfMemoryException),
        wait=wait_fixed(0.5),
        stop=stop_after_delay(OUT_OF_MEMORY_RETRY_SECONDS),
        before_sleep=before_sleep_log(logger, logging.WARNING),
        reraise=True,
    )
    async def _commit(self, changed: rows.Rows, stream: str, position: Position) -> None:
        await self._database.commit(changed, stream, position, self._state.log)
