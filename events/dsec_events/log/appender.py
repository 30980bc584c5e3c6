"""Appending to a stream: in batches, in order, and at least once."""

import asyncio
import time
from collections import deque
from typing import NoReturn

from dsec_events.api import subjects, wire
from dsec_events.log.stream import PATIENCE_SECONDS, retry_forever
from dsec_events.model.errors import Problem, Unavailable
from dsec_events.model.events import Event
from dsec_events.telemetry import metrics
from dsec_events.transport.backpressure import OVERLOADED, Backpressure
from dsec_events.transport.bus import Bus

BATCH_BYTES = 512 << 10
"""A batch grows no further once it is this large."""
BACKLOG_BYTES = 64 << 20
"""Past this much that is not yet acknowledged, a writer refuses new work."""

_POLL_SECONDS = 0.25


class _Batch:
    def __init__(self) -> None:
        self.lines = bytearray()
        self.acknowledged = asyncio.Event()


class Appender:
    """Appends records to a stream. While one batch is in flight, it gathers the next."""

    def __init__(self, bus: Bus, stream: str, node: str | None = None) -> None:
        self._bus = bus
        self._stream = stream
        self._subject = subjects.stream(stream, node)
        self._batches: deque[_Batch] = deque()
        self._newest: asyncio.Event | None = None
        self._backlog = 0
        self._has_batches = asyncio.Event()
        self._backpressure = Backpressure()

    @property
    def refusal(self) -> Problem | None:
        """Why new work must be refused now, if it must. Events that end work are still appended."""
        if (shortage := self._backpressure.shortage) or self._backlog <= BACKLOG_BYTES:
            return shortage
        why = f"the stream {self._stream} does not take messages as fast as they come"
        return Unavailable(why, reason=OVERLOADED).problem()

    @property
    def congested(self) -> bool:
        """Whether the backlog is so large that only unavoidable events should be appended."""
        return self._backlog > 2 * BACKLOG_BYTES

    def append(self, record: object) -> asyncio.Event:
        """Queue a record as one line. The returned event is set once the stream has stored it."""
        line = wire.encode(record) + b"\n"
        if not self._batches or len(self._batches[-1].lines) + len(line) > BATCH_BYTES:
            self._batches.append(_Batch())
        batch = self._batches[-1]
        batch.lines += line
        self._backlog += len(line)
        self._has_batches.set()
        self._newest = batch.acknowledged
        return batch.acknowledged

    async def flush(self) -> None:
        """Wait until the stream has stored all that has been queued so far."""
        if self._newest is not None:
            await self._newest.wait()

    async def run(self) -> NoReturn:
        """Send the batches in order. One is sent again unchanged until it is acknowledged."""
        notices = await self._bus.subscribe(subjects.BACKPRESSURE, self._backpressure.receive)
        try:
            with metrics.LOG_BACKLOG.reading(lambda: {(self._stream,): self._backlog}):
                await self._keep_sending()
        finally:
            if not self._bus.nats.is_closed:
                await notices.unsubscribe()

    async def _keep_sending(self) -> NoReturn:
        while True:
            await self._has_batches.wait()
            while self._batches:
                # Polled, because a notice can expire without any message.
                while self._backpressure.is_full(self._stream):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                batch = self._batches.popleft()
                data, began = bytes(batch.lines), time.monotonic()
                try:
                    await self._send(data)  # the usual case does not pay for setting up retries
                except Unavailable:
                    await retry_forever()(self._send, data)
                metrics.APPEND_SECONDS.observe(time.monotonic() - began, self._stream)
                self._backlog -= len(data)
                batch.acknowledged.set()
            self._has_batches.clear()

    async def _send(self, data: bytes) -> None:
        reply = await self._bus.exchange(self._subject, data, patience=PATIENCE_SECONDS)
        if b'"error"' in reply:
            raise Unavailable(f"JetStream refused an append to {self._subject}: {reply.decode()}")


class Writer:
    """Stamps events with a writer's name and a counter, by which the fold detects repeats."""

    def __init__(self, role: str) -> None:
        self.name = f"{role}/{wire.new_id()[:8]}"
        self._counter = 0

    def stamp(self, event: Event, now: float) -> Event:
        """Stamp an event. One that is resent after a restart keeps its time."""
        self._counter += 1
        event.writer, event.n = self.name, self._counter
        event.at = event.at or round(now * 1e6) / 1e6  # `round(now, 6)` takes five times as long
        return event
