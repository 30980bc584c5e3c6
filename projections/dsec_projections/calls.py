"""Answers `dsec.query.sql` and `dsec.query.history`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Struct
from nats.aio.msg import Msg

from dsec_events import subjects, wire
from dsec_events.bus import Bus
from dsec_events.errors import Error, InvalidRequest, Unavailable
from dsec_events.requests import History, Recall, Sql, Table
from dsec_projections import history, query
from dsec_projections.database import Database

logger = logging.getLogger(__name__)

RUNNING = 2
"""How many queries run at once. As many histories are read beside them."""
WAITING = 1024
"""How many calls may be unanswered. One more is refused."""

_Answer = Callable[[str, bytes], Awaitable[object]]


class _Callers(Struct):
    """The reply subjects of those who sent one and the same call."""

    served: set[str] = set()
    waiting: set[str] = set()


class Calls:
    """Clients resend a call until it is answered, so equal calls share their work.

    One that arrives while its equal runs cannot take that answer, which may be too old for it.
    All such latecomers share the next run.
    """

    def __init__(
        self,
        bus: Bus,
        database: Database,
        catch_up: Callable[[], Awaitable[None]],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self._bus = bus
        self._database = database
        self._catch_up = catch_up
        self._tasks = tasks
        self._open: dict[tuple[str, bytes], _Callers] = {}
        self._unanswered = 0
        self._queries = asyncio.Semaphore(RUNNING)
        self._histories = asyncio.Semaphore(RUNNING)

    async def listen(self) -> None:
        for call, answer in ((subjects.SQL, self._sql), (subjects.HISTORY, self._history)):
            await self._bus.subscribe(subjects.served(call), partial(self._on_call, answer))

    async def _on_call(self, answer: _Answer, message: Msg) -> None:
        call = message.subject, message.data
        callers = self._open.get(call) or _Callers()
        if not message.reply or message.reply in callers.served or message.reply in callers.waiting:
            return
        if self._unanswered >= WAITING:
            busy = Unavailable(f"{WAITING} queries are waiting already. Try again later.")
            await self._bus.publish(message.reply, wire.encode(busy))
            return
        self._unanswered += 1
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
            self._unanswered -= len(callers.served)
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

    async def _sql(self, project: str, data: bytes) -> Table:
        call = wire.decode_call(data, Sql)
        await self._catch_up()
        async with self._queries:
            try:
                async with asyncio.timeout(query.SECONDS):
                    return await self._database.run(partial(query.select, call))
            except TimeoutError:
                raise InvalidRequest(
                    f"the query was stopped at its time limit of {query.SECONDS:g} s. "
                    "Narrow it with WHERE."
                ) from None

    async def _history(self, project: str, data: bytes) -> History:
        call = wire.decode_call(data, Recall)
        await self._catch_up()
        async with self._histories:
            return await self._database.run(partial(history.recall, project, call))
