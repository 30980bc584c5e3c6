"""Answers `dsec.query.sql` and `dsec.query.history`."""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from msgspec import Raw, Struct
from nats.aio.msg import Msg

from dsec_events import subjects, wire
from dsec_events.bus import Bus
from dsec_events.errors import Error, InvalidRequest, Unavailable
from dsec_events.requests import History, Recall, Sql
from dsec_projections import catalog, history
from dsec_projections.database import Database
from dsec_projections.pool import PROCESSES, Pool
from dsec_projections.segments import Extracts
from dsec_projections.worker import Job

logger = logging.getLogger(__name__)

RUNNING = 2
"""How many queries one project runs at once. As many of its histories are read beside them."""
WAITING = 1024
"""How many of one project's calls may be unanswered. One more is refused."""
WAITING_IN_ALL = 4 * WAITING

_Answer = Callable[[str, bytes], Awaitable[object]]


class _Callers(Struct):
    """The reply subjects of those who sent one and the same call."""

    served: set[str] = set()
    waiting: set[str] = set()


class _Turns:
    """A project queues for its own turns first, so others wait behind few of its calls."""

    def __init__(self) -> None:
        self._shared = asyncio.Semaphore(PROCESSES)
        self._own = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(RUNNING))

    @asynccontextmanager
    async def take(self, project: str) -> AsyncIterator[None]:
        async with self._own[project], self._shared:
            yield


class Calls:
    """Clients resend a call until it is answered, so equal calls share their work.

    One that arrives while its equal runs cannot take that answer, which may be too old for it.
    All such latecomers share the next run.
    """

    def __init__(
        self,
        bus: Bus,
        database: Database,
        extracts: Extracts,
        pool: Pool,
        catch_up: Callable[[], Awaitable[None]],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._bus = bus
        self._database = database
        self._extracts = extracts
        self._pool = pool
        self._catch_up = catch_up
        self._tasks = tasks
        self._open: dict[tuple[str, bytes], _Callers] = {}
        self._unanswered: Counter[str] = Counter()
        self._queries = _Turns()
        self._histories = _Turns()

    async def listen(self) -> None:
        for call, answer in ((subjects.SQL, self._sql), (subjects.HISTORY, self._history)):
            await self._bus.subscribe(subjects.served(call), partial(self._on_call, answer))

    async def _on_call(self, answer: _Answer, message: Msg) -> None:
        call = message.subject, message.data
        callers = self._open.get(call) or _Callers()
        if not message.reply or message.reply in callers.served or message.reply in callers.waiting:
            return
        project = subjects.project_of(message.subject)
        if self._unanswered[project] >= WAITING or self._unanswered.total() >= WAITING_IN_ALL:
            busy = Unavailable("too many queries are waiting already. Try again later.")
            await self._bus.publish(message.reply, wire.encode(busy))
            return
        self._unanswered[project] += 1
        callers.waiting.add(message.reply)
        if call not in self._open:
            self._open[call] = callers
            self._tasks.create_task(self._serve(answer, *call))

    async def _serve(self, answer: _Answer, subject: str, data: bytes) -> None:
        callers = self._open[subject, data]
        while callers.waiting:
            callers.served, callers.waiting = callers.waiting, set()
            reply = await self._reply(answer, subject, data)
            for inbox in callers.served:
                await self._bus.publish(inbox, reply)
            self._unanswered[subjects.project_of(subject)] -= len(callers.served)
        del self._open[subject, data]

    async def _reply(self, answer: _Answer, subject: str, data: bytes) -> bytes:
        try:
            reply = wire.encode(await answer(subjects.project_of(subject), data))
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
        await self._catch_up()
        extract = self._extracts.of(project)
        tables = catalog.tables_behind(call.query)
        async with self._queries.take(project), extract.lend(tables) as segments:
            return Raw(await self._pool.run(extract.folder, Job(call, segments)))

    async def _history(self, project: str, data: bytes) -> History:
        call = wire.decode_call(data, Recall)
        await self._catch_up()
        async with self._histories.take(project):
            return await self._database.run(partial(history.recall, project, call))
