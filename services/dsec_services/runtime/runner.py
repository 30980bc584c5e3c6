"""Does the services' I/O: reads and appends to the log, subscribes, and keeps the clock."""

import asyncio
import functools
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Sequence
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any, NoReturn

from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from dsec_events.api import subjects, wire
from dsec_events.log import checkpoint
from dsec_events.log.appender import Appender
from dsec_events.log.archive import Archive
from dsec_events.log.node_validation import events_of
from dsec_events.log.stream import EVENTS, TRAJECTORIES, Record, Stream
from dsec_events.model.errors import Error, InvalidRequest, Unavailable
from dsec_events.model.events import Event
from dsec_events.model.state import State
from dsec_events.telemetry import metrics
from dsec_events.transport.bus import Bus
from dsec_services.runtime import event_metrics
from dsec_services.runtime.barrier import Barrier
from dsec_services.runtime.checkpointer import Checkpointer
from dsec_services.runtime.failover import FailoverDetector, LeaderHeartbeat
from dsec_services.runtime.fair_queue import FairQueue
from dsec_services.runtime.roles import Roles, RoleSlot
from dsec_services.runtime.service import (
    AsyncTask,
    CatchUpThen,
    Effect,
    Handler,
    Incoming,
    Outputs,
    Send,
    Service,
)
from dsec_services.runtime.watermark import Watermark

TICK_SECONDS = 0.25
MAX_TIMED_CALLS = 100_000
"""With more than this unanswered, the oldest is left out of the metrics."""

TURN_SECONDS = 0.005
"""How long to answer calls before reading the connection, so other projects' calls arrive."""

_CLIENT_PREFIXES = ("api.", "scoped.", "direct.")
_READ_ONLY = frozenset(
    (
        *(subjects.GET, subjects.LIST, subjects.JOB_GET, subjects.JOB_LIST, subjects.STATUS),
        *(subjects.IMAGE_LIST, subjects.IMAGE_INSPECT, subjects.IMAGE_DOWNLOAD),
        *(subjects.PROJECT_GET, subjects.PROJECT_LIST, subjects.NODE_GET, subjects.NODE_LIST),
    )
)


class Runner:
    """Runs services until it is cancelled, or other processes have taken all of their roles."""

    def __init__(
        self,
        bus: Bus,
        checkpoint_path: Path,
        roles: Sequence[str],
        make: Callable[[State, str], Service],
        *,
        standby: bool = False,
        host: str = "",
        archive: Archive | None = None,
    ) -> None:
        self._bus = bus
        self._checkpoint_path = checkpoint_path
        self._role_names = roles
        self._make = make
        self._standby = standby
        self._host = host
        self._stream = Stream(bus, EVENTS, archive)
        self._appender = Appender(bus, EVENTS)
        self._barrier = Barrier(bus, self._flush)
        self._tasks = asyncio.TaskGroup()
        self._spawned: set[asyncio.Task[None]] = set()
        self._sends: deque[Send] = deque()
        self._subscriptions: dict[RoleSlot, dict[str, Subscription]] = {}
        self._subscribing = asyncio.Lock()
        self._served = asyncio.Event()
        self._calls: FairQueue[tuple[RoleSlot, Handler, Msg]] = FairQueue()
        self._has_calls = asyncio.Event()
        self._has_read = asyncio.Event()
        self._position = 0
        self._unanswered: OrderedDict[str, tuple[str, float]] = OrderedDict()
        """By reply subject: each call's subject and arrival time, for the metrics."""

    async def run(self, ready: Callable[[], None]) -> None:
        await self._stream.ensure()
        await Stream(self._bus, TRAJECTORIES).ensure()
        state, position = await checkpoint.resume(self._checkpoint_path, self._stream)
        self._position, self._event_metrics = position, event_metrics.EventMetrics(state)
        make = functools.partial(self._make, state)
        remake = make if self._standby else None
        self._watermark = watermark = Watermark(self._checkpoint_path.with_suffix(".mark"), state)
        services = map(make, self._role_names)
        observe = self._event_metrics.note
        self._roles = Roles(state, services, self._emit, observe, remake, watermark.loss)
        self._failover = FailoverDetector(state, self._roles, self._host)
        self._checkpointer = Checkpointer(self._checkpoint_path, state)
        with (
            closing(watermark),
            self._stream.reporting_lag(lambda: self._position),
            metrics.SANDBOXES.reading(self._event_metrics.sandboxes),
            metrics.NODES.reading(self._event_metrics.nodes),
        ):
            await watermark.open(self._stream)
            await self._follow(state, ready)

    async def _follow(self, state: State, ready: Callable[[], None]) -> None:
        roles, position = self._roles, self._position
        end = await self._stream.end_with_retry()
        async with self._tasks, aclosing(self._stream.follow(position)) as records:
            self._spawn(self._appender.run)
            self._spawn(self._barrier.run)
            self._spawn(self._tick)
            self._spawn(self._answer_calls)
            self._spawn(self._end_batches)
            self._spawn(self._checkpointer.run)
            self._spawn(functools.partial(self._announce, ready))
            if self._standby:
                await self._bus.subscribe(
                    subjects.leader_heartbeat(), self._receive_leader_heartbeat
                )
            elif position == end:
                roles.claim(wire.new_id(), time.time())
            async for record in records:
                self._read(state, record)
                if record.sequence == end and not self._standby:
                    roles.claim(wire.new_id(), time.time())
                await self._sync_roles()
                await self._flush()
                if not roles.slots:
                    break
                if self._failover.served:
                    self._served.set()
            for task in self._spawned:
                task.cancel()

    async def _announce(self, ready: Callable[[], None]) -> None:
        await self._served.wait()
        await self._stream.end_with_retry()  # a round trip: the server now has our subscriptions
        ready()

    async def _receive_leader_heartbeat(self, message: Msg) -> None:
        self._failover.receive(wire.decode_reply(message.data, LeaderHeartbeat))
        if self._failover.served:
            self._served.set()

    def _read(self, state: State, record: Record) -> None:
        batch = events_of(record)
        self._roles.read(batch, time.time())
        self._position = record.sequence
        self._watermark.note(record)
        self._checkpointer.note(record)
        self._barrier.note(record.sequence)
        self._has_read.set()

    async def _end_batches(self) -> NoReturn:
        """Runs only when the reader has to wait, so a burst of messages is one batch."""
        while True:
            await self._has_read.wait()
            self._has_read.clear()
            self._roles.end_batch(time.time())
            await self._flush()

    async def _sync_roles(self) -> None:
        """Listen on the routes of the services that hold their roles, and on no others."""
        for slot in self._roles.slots:
            if slot.holds_role and slot not in self._subscriptions:
                self._event_metrics.counting |= slot.service.role == event_metrics.ROLE
                self._subscriptions[slot] = {}
                await self._sync_subscriptions(slot)
        for slot in [slot for slot in self._subscriptions if not slot.holds_role]:
            self._event_metrics.counting &= slot.service.role != event_metrics.ROLE
            await self._sync_subscriptions(slot)
            del self._subscriptions[slot]

    async def _sync_subscriptions(self, slot: RoleSlot) -> None:
        async with self._subscribing:
            routes = slot.service.routes() if slot.holds_role else {}
            subscriptions = self._subscriptions.get(slot, {})
            for subject in [each for each in subscriptions if each not in routes]:
                await subscriptions.pop(subject).unsubscribe()
            for subject, handler in routes.items():
                if subject not in subscriptions:
                    receive = functools.partial(self._receive, slot, handler)
                    subscriptions[subject] = await self._bus.subscribe(subject, receive)

    async def _receive(self, slot: RoleSlot, handler: Handler, message: Msg) -> None:
        if message.subject.startswith(_CLIENT_PREFIXES):
            if message.reply:
                self._unanswered[message.reply] = message.subject, time.monotonic()
                if len(self._unanswered) > MAX_TIMED_CALLS:
                    self._unanswered.popitem(last=False)
            try:
                project = subjects.project_of(message.subject)
                self._calls.put(project, (slot, handler, message), len(message.data))
                self._has_calls.set()
                return
            except Unavailable as refusal:
                head, _ = wire.split(message.data)
                self._roles.refuse(slot, Incoming(message.subject, message.reply, head), refusal)
        elif not self._appender.congested:  # else drop it to bound the backlog: senders retry
            self._deliver(slot, handler, message, time.time())
        await self._flush()

    async def _answer_calls(self) -> NoReturn:
        while True:
            await self._has_calls.wait()
            now, until = time.time(), time.monotonic() + TURN_SECONDS
            while self._calls and time.monotonic() < until:
                slot, handler, call = self._calls.pop()
                if self._appender.congested and call.subject.split(".", 2)[2] not in _READ_ONLY:
                    handler = _refuse
                self._deliver(slot, handler, call, now)
            if not self._calls:
                self._has_calls.clear()
            await self._flush()
            await asyncio.sleep(0)

    def _deliver(self, slot: RoleSlot, handler: Handler, message: Msg, now: float) -> None:
        head, body = wire.split(message.data)
        incoming = Incoming(message.subject, message.reply, head, body, self._appender.refusal)
        self._roles.deliver(slot, handler, incoming, now)

    async def _tick(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            # While congested we drop heartbeats, and that silence is not the nodes'.
            if self._stream.caught_up and not self._appender.congested:
                self._roles.tick(time.time())
                if self._standby:
                    self._failover.tick(wire.new_id(), time.time())
            if (
                self._standby and self._stream.connected
            ):  # a holder that is only slow keeps its role
                self._sends.extend(self._failover.heartbeats())
            for slot in list(self._subscriptions):
                await self._sync_subscriptions(slot)
            await self._flush()

    async def _run_task(self, slot: RoleSlot, task: AsyncTask[Any]) -> None:
        outcome, now = await task.outcome(), time.time()
        self._roles.execute(slot, task.then(outcome, now), now)
        await self._flush()

    def _emit(self, slot: RoleSlot, output: Effect) -> None:
        if isinstance(output, Event):
            self._appender.append(output)
        elif isinstance(output, AsyncTask):
            self._spawn(functools.partial(self._run_task, slot, output))
        elif isinstance(output, CatchUpThen):
            self._barrier.add(lambda: self._roles.execute(slot, output.then(), time.time()))
        elif output.subject:
            self._sends.append(output)

    async def _flush(self) -> None:
        while self._sends:
            send = self._sends.popleft()
            try:
                data = wire.encode(send.message)
                await self._bus.publish(send.subject, data, send.reply)
            except InvalidRequest as error:
                data = wire.encode(Error(f"no reply: {error}"))
                await self._bus.publish(send.subject, data)
            if call := self._unanswered.pop(send.subject, None):
                metrics.record_call(call[0], data, began=call[1])

    def _spawn(self, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Start a task that is cancelled when the runner ends."""
        task = self._tasks.create_task(job())
        self._spawned.add(task)
        task.add_done_callback(self._spawned.discard)


def _refuse(call: Incoming, now: float) -> Outputs:
    call.check_backpressure()
    return ()
