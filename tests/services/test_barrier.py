"""A decision that waits until its process has read all that the log had."""

import asyncio
from unittest.mock import AsyncMock

from dsec_events.api import subjects
from dsec_events.log.stream import EVENTS, Stream
from dsec_events.model.decoding import decode_events
from dsec_events.transport.bus import Bus
from dsec_services.runtime.barrier import Barrier
from tests.waiting import eventually


async def test_decisions_share_a_message_and_wait_until_it_has_been_read(nats_url):
    bus, decided = await Bus.connect(nats_url), []
    stream, barrier = Stream(bus, EVENTS), Barrier(bus, AsyncMock())
    await stream.ensure()
    await bus.exchange(subjects.stream(EVENTS), b"\n", patience=5)  # which the process has not read
    for name in "ab":
        barrier.add(lambda name=name: decided.append(name))
    running = asyncio.create_task(barrier.run())
    try:
        while await stream.end() < 2:
            pass
        barrier.note(1)
        assert (await stream.end(), decided) == (2, [])
        barrier.note(2)
        await eventually(lambda: decided == ["a", "b"])
        barrier.add(lambda: None)
        while await stream.end() < 3:
            pass
        first, second = await stream.message(2), await stream.message(3)
        assert first != second  # or a checkpoint would fit another log that has one there
        assert decode_events(first) == decode_events(second) == []
    finally:
        running.cancel()
        await bus.close()
