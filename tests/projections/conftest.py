import asyncio

import pytest

from dsec_events.log.stream import EVENTS, TRAJECTORIES, Stream
from dsec_events.transport.bus import Bus
from tests.projections.cluster import Cluster, initial_events


@pytest.fixture
async def cluster(nats_url, tmp_path):
    """A log with one node in it, and no projector yet."""
    bus = await Bus.connect(nats_url)
    cluster = Cluster(bus, nats_url, tmp_path / "projector")
    for name in (EVENTS, TRAJECTORIES):
        await Stream(bus, name).ensure()
    appending = [asyncio.create_task(each.run()) for each in cluster.appenders.values()]
    await cluster.append(*initial_events())
    yield cluster
    for task in appending:
        task.cancel()
    await asyncio.wait(appending)
    await bus.close()
