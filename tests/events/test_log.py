import asyncio
import importlib.metadata
import inspect
import json
import shutil
from contextlib import aclosing

import pytest
from nats.aio.client import Client
from packaging.requirements import Requirement

from dsec_events.api import subjects
from dsec_events.log.appender import BATCH_BYTES, Appender
from dsec_events.log.stream import EVENTS, Stream
from dsec_events.model.decoding import UnreadableLog
from dsec_events.transport.bus import Bus
from tests.waiting import eventually


@pytest.fixture
async def bus(nats_url):
    connected = await Bus.connect(nats_url)
    await Stream(connected, EVENTS).ensure()
    yield connected
    await connected.close()


@pytest.fixture
async def appender(bus):
    running = asyncio.create_task((appender := Appender(bus, EVENTS)).run())
    yield appender
    running.cancel()


async def read_until(records, last):
    numbers = []
    while last not in numbers:
        numbers += [json.loads(line)[0] for line in (await anext(records)).data.splitlines()]
    return numbers


async def test_more_than_one_pull_holds_is_batched_and_read_in_order(bus, appender):
    stream = Stream(bus, EVENTS)
    for n in range(2400):
        acknowledged = appender.append([n, "x" * 10_000])
    await acknowledged.wait()
    assert await stream.end() == pytest.approx(2400 * 10_000 / BATCH_BYTES, abs=3)
    async with aclosing(stream.follow(0)) as records:
        assert await read_until(records, 2399) == list(range(2400))


async def test_one_consumer_serves_many_full_pulls(bus):
    for n in range(1600):
        await bus.publish(subjects.stream(EVENTS), b"[%d]" % n)
    await bus.exchange(subjects.stream(EVENTS), b"[1600]", patience=60, resend=60)
    made = await bus.nats.subscribe(f"$JS.API.CONSUMER.CREATE.{EVENTS}")
    async with aclosing(Stream(bus, EVENTS).follow(0)) as records:
        assert await read_until(records, 1600) == list(range(1601))
    assert made.pending_msgs == 1


def test_nats_py_is_held_to_the_series_whose_private_methods_we_override():
    [ours] = [
        r for r in map(Requirement, importlib.metadata.requires("dsec")) if r.name == "nats-py"
    ]
    major, minor = map(int, importlib.metadata.version("nats-py").split(".")[:2])
    assert f"{major}.{minor}" in ours.specifier
    assert f"{major}.{minor + 1}" not in ours.specifier
    overrides = {k: v for k, v in vars(type(Bus("").nats)).items() if k.startswith("_process")}
    assert overrides
    for name, method in overrides.items():
        theirs = inspect.signature(getattr(Client, name))
        assert [*inspect.signature(method).parameters] == [*theirs.parameters]


async def test_nothing_is_lost_or_reordered_when_the_server_is_killed(bus, appender, nats_server):
    stream = Stream(bus, EVENTS)
    async with aclosing(stream.follow(0)) as records:
        await appender.append([0]).wait()
        assert await read_until(records, 0) == [0]
        assert stream.caught_up
        for n in range(1, 500):
            appender.append([n, "x" * 10_000])
        await asyncio.sleep(0)  # the first batch is on its way
        nats_server.kill()
        await eventually(lambda: not stream.caught_up)
        nats_server.start()
        assert list(dict.fromkeys(await read_until(records, 499))) == list(range(1, 500))


async def test_a_reader_stops_at_a_log_that_is_shorter_than_it_knows(bus):
    with pytest.raises(UnreadableLog, match="no longer has message 5"):
        await anext(Stream(bus, EVENTS).follow(5))


async def test_a_reader_stops_if_a_longer_log_replaces_its_own(bus, appender, nats_server):
    stream = Stream(bus, EVENTS)
    async with aclosing(stream.follow(0)) as records:
        await appender.append([0]).wait()
        await anext(records)
        nats_server.kill()
        await eventually(lambda: not bus.connected)
        shutil.rmtree(nats_server.folder / "store")
        nats_server.start()
        await stream.ensure()
        for _ in range(2):
            await bus.exchange(subjects.stream(EVENTS), b"[9]\n", patience=10)
        with pytest.raises(UnreadableLog, match="another log"):
            await anext(records)
