"""Serves the calls `dsec.query.*`, but for `.payload`."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from duckdb import DuckDBPyConnection as Cursor
from msgspec import Raw, Struct
from nats.aio.msg import Msg

from dsec_events.api import follow, subjects, wire
from dsec_events.api.control_calls import Call, GetHistory, ReadParquet, SandboxRef, Sql
from dsec_events.api.follow import FollowJob, JobUpdates
from dsec_events.api.past_calls import ReadState, ReadSteps
from dsec_events.api.recovery_calls import ReadTrajectory
from dsec_events.api.savepoint_calls import ReadSavepoints
from dsec_events.log.stream import EVENTS, TRAJECTORIES
from dsec_events.model.errors import Error, InvalidRequest, Unavailable
from dsec_events.telemetry import metrics
from dsec_events.transport.bus import Bus
from dsec_projections import catalog, following, history, past, trajectories
from dsec_projections.cancels import CancelToken, CancelTokens
from dsec_projections.database import Database
from dsec_projections.exports import SILENCE_SECONDS, Export, SendPart
from dsec_projections.pool import PROCESSES, Pool
from dsec_projections.recovery import read_trajectory
from dsec_projections.savepoints import read_savepoints
from dsec_projections.segments import ParquetCache
from dsec_projections.worker import QueryTask

logger = logging.getLogger(__name__)

MAX_RUNNING = 2
"""How many SQL queries one project runs at once. It may also read this many histories."""
MAX_EXPORTING = 1
"""How many of those queries may be exports, which can take minutes. The total is twice that."""
MAX_FINISHED = 32
"""How many finished exports keep their last part, of up to 2 MiB."""
MAX_WAITING = 1024
"""How many of one project's calls may be unanswered. One more is refused."""
MAX_ALL_WAITING = 4 * MAX_WAITING

C = TypeVar("C")
_Handler = Callable[[str, bytes], Awaitable[object]]


class _Callers(Struct):
    """The reply subjects of identical calls: `served` by this run, or `waiting` for the next."""

    served: set[str] = set()
    waiting: set[str] = set()


class _QuerySlots:
    """Concurrency limits. A project takes its own slot first, so none fills the shared queue."""

    def __init__(self, own: int = MAX_RUNNING, shared: int = PROCESSES) -> None:
        self._shared = asyncio.Semaphore(shared)
        self._own = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(own))

    @asynccontextmanager
    async def take(self, project: str) -> AsyncIterator[None]:
        async with self._own[project], self._shared:
            yield


class QueryServer:
    """Answers queries.

    Clients resend a call until it is answered, so identical calls share a run. A call that arrives
    during such a run cannot take its answer, which may be stale. All those late calls share the
    next run.
    """

    def __init__(
        self,
        bus: Bus,
        database: Database,
        cache: ParquetCache,
        pool: Pool,
        catch_up: Callable[[], Awaitable[None]],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._bus = bus
        self._database = database
        self._cache = cache
        self._pool = pool
        self._catch_up = catch_up
        self._tasks = tasks
        self._in_progress: dict[tuple[str, bytes], _Callers] = {}
        self._unanswered: Counter[str] = Counter()
        self._queries = _QuerySlots()
        self._histories = _QuerySlots()
        self._exporting = _QuerySlots(MAX_EXPORTING, 2 * MAX_EXPORTING)
        self._exports: dict[tuple[str, str], Export] = {}
        self._finished = deque[asyncio.Event]()
        self._cancel_tokens = CancelTokens()

    @property
    def exporting(self) -> bool:
        return bool(self._exports)

    async def listen(self, is_active: Callable[[], bool] = lambda: True) -> None:
        """Subscribe. Unless `is_active`, only cancels are handled, as their query may be here."""

        async def on_call(handler: _Handler, message: Msg) -> None:
            if is_active():
                await self._on_call(handler, message)

        handlers: dict[str, _Handler] = {
            subjects.SQL: self._sql,
            subjects.PARQUET: self._parquet,
            subjects.HISTORY: partial(self._read_tables, GetHistory, history.read_history),
            subjects.STEPS: partial(self._read_tables, ReadSteps, trajectories.read_steps),
            subjects.SAVEPOINTS: self._savepoints,
            subjects.STATE: partial(self._read_tables, ReadState, past.read_state),
            subjects.FOLLOW: self._follow,
        }
        for call, handler in handlers.items():
            await self._bus.subscribe(subjects.served(call), partial(on_call, handler))
        for_node = partial(self._read_tables, ReadTrajectory, read_trajectory)
        await self._bus.subscribe(subjects.trajectory(), partial(on_call, for_node))
        await self._bus.subscribe(subjects.served(subjects.CANCEL), self._on_cancel)

    async def _on_cancel(self, message: Msg) -> None:
        """Cancel a query. This never waits for a slot, since it is what frees one."""
        reply: object = Call()
        try:
            id = wire.decode_call(message.data, SandboxRef).id
            self._cancel_tokens.of(subjects.project_of(message.subject), id).cancel()
        except Error as error:
            reply = error
        if message.reply:
            await self._bus.publish(message.reply, wire.encode(reply))

    async def _on_call(self, handler: _Handler, message: Msg) -> None:
        call = message.subject, message.data
        callers = self._in_progress.get(call) or _Callers()
        if not message.reply or message.reply in callers.served or message.reply in callers.waiting:
            return
        project = subjects.project_of(message.subject)
        if self._unanswered[project] >= MAX_WAITING or self._unanswered.total() >= MAX_ALL_WAITING:
            busy = Unavailable("too many queries are waiting already. Try again later.")
            metrics.record_call(message.subject, wire.encode(busy), time.monotonic())
            await self._bus.publish(message.reply, wire.encode(busy))
            return
        self._unanswered[project] += 1
        callers.waiting.add(message.reply)
        if call not in self._in_progress:
            self._in_progress[call] = callers
            self._tasks.create_task(self._serve(handler, *call))

    async def _serve(self, handler: _Handler, subject: str, data: bytes) -> None:
        callers = self._in_progress[subject, data]
        while callers.waiting:
            callers.served, callers.waiting = callers.waiting, set()
            began = time.monotonic()
            reply = await self._reply(handler(subjects.project_of(subject), data), subject)
            for inbox in callers.served:
                metrics.record_call(subject, reply, began)
                await self._bus.publish(inbox, reply)
            self._unanswered[subjects.project_of(subject)] -= len(callers.served)
        del self._in_progress[subject, data]

    async def _reply(self, answer: Awaitable[object], subject: str) -> bytes:
        try:
            reply = wire.encode(await answer)
        except Error as error:
            return wire.encode(error)
        except Exception as error:  # one call's failure must not stop the projector
            logger.exception("could not answer a call on %s", subject)
            return wire.encode(Error(f"the projector could not answer: {error!r:.1000}"))
        if len(reply) > self._bus.nats.max_payload:
            return wire.encode(
                InvalidRequest(
                    f"the answer has {len(reply)} bytes, and the bus carries at most "
                    f"{self._bus.nats.max_payload}. Ask for a part of it, in SQL with LIMIT."
                )
            )
        return reply

    async def _sql(self, project: str, data: bytes) -> Raw:
        call = wire.decode_call(data, Sql)
        return await self._run(project, call, self._cancel_tokens.of(project, call.id))

    async def _run(
        self, project: str, call: Sql, token: CancelToken, send_part: SendPart | None = None
    ) -> Raw:
        await self._catch_up()
        files = self._cache.of(project)
        tables = catalog.tables_behind(call.query)
        async with self._queries.take(project), files.pin(tables) as segments, token.guard():
            task = QueryTask(call, segments, parquet=send_part is not None)
            return Raw(await self._pool.run(files.folder, task, send_part))

    async def _parquet(self, project: str, data: bytes) -> Raw:
        call = wire.decode_call(data, ReadParquet)
        if (export := self._exports.get((project, call.id))) is None:
            if call.offset:
                raise Unavailable(
                    "the export is gone: the projector restarted, or it was not read for "
                    f"{SILENCE_SECONDS:g} s. Start it again."
                )
            export = self._exports[project, call.id] = Export()
            token = self._cancel_tokens.of(project, call.id)
            self._tasks.create_task(self._export(project, call, token, export))
        return Raw(await export.read(call.offset))

    async def _export(
        self, project: str, call: ReadParquet, token: CancelToken, export: Export
    ) -> None:
        async with self._exporting.take(project):
            writing = self._run(project, call, token, export.send_part)
            export.finish(await self._reply(writing, subjects.PARQUET))
        # Its last answer may be lost, and asked for again.
        self._finished.append(evicted := asyncio.Event())
        if len(self._finished) > MAX_FINISHED:
            self._finished.popleft().set()
        with suppress(TimeoutError):
            await asyncio.wait_for(evicted.wait(), SILENCE_SECONDS)
        del self._exports[project, call.id]

    async def _follow(self, project: str, data: bytes) -> JobUpdates:
        """Wait for a job's next updates. A follower holds a slot only while it reads."""
        call = wire.decode_call(data, FollowJob)
        deadline, after = time.monotonic() + call.wait, None
        while True:
            await self._catch_up()
            stored = self._database.positions
            covered = stored[EVENTS].sequence
            if after is None or covered > after.event[0]:
                await self._catch_up()  # with the steps that came before those events
            end = following.end_of_log(stored[EVENTS].sequence, stored[TRAJECTORIES].sequence)
            after = after or following.start_of(call, end)
            found = JobUpdates(updates=[], position=str(end), more=False)
            if after != end:
                async with self._histories.take(project):
                    read = partial(following.read_updates, project, call, after, end, covered)
                    found = await self._database.run(read)
            if found.updates or time.monotonic() >= deadline:
                return found
            after = follow.Cursor.parse(found.position)
            # Until a moment that all followers share, so that one round serves them all.
            await asyncio.sleep(-time.monotonic() % following.POLL_SECONDS)

    async def _savepoints(self, project: str, data: bytes) -> object:
        """Answer at once if nothing that the log may have since could change the answer."""
        call = wire.decode_call(data, ReadSavepoints)
        if call.step is not None and call.max_serial is not None:
            async with self._histories.take(project):
                found = await self._database.run(partial(read_savepoints, project, call))
            if any(e.serial == call.max_serial and e.moment != "start" for e in found.savepoints):
                return found
        return await self._read_tables(ReadSavepoints, read_savepoints, project, data)

    async def _read_tables(
        self, kind: type[C], read: Callable[[str, C, Cursor], object], project: str, data: bytes
    ) -> object:
        call = wire.decode_call(data, kind)
        await self._catch_up()
        async with self._histories.take(project):
            return await self._database.run(partial(read, project, call))
