"""A node that returns from an outage, in which the cluster may have given it up."""

import asyncio
import time

import pytest

import dsec
from dsec_events.api import node_calls, subjects, wire
from dsec_events.transport.bus import Bus
from dsec_nodes.agent.outages import OUTAGE_SECONDS
from tests.cluster import Cluster, frozen
from tests.waiting import until


@pytest.fixture(scope="module")
def client_and_cluster():
    with (
        Cluster("--separate", "--node-silence", "5") as cluster,
        dsec.Client(cluster.url) as client,
    ):
        yield client, cluster


async def test_it_runs_no_step_in_a_sandbox_that_the_log_has_lost(client_and_cluster):
    client, cluster = client_and_cluster
    sandbox, bus = client.create("busybox"), await Bus.connect(cluster.url)
    subject = subjects.public(subjects.node_call("local", "run"))
    call = wire.encode(node_calls.Run(sandbox=sandbox.id, id="late", command="echo ran"))
    with frozen(cluster.pid("placement")):  # so that the call is sure to be ahead of its answer
        with frozen(cluster.pid("node")):
            assert await asyncio.to_thread(until, lambda: sandbox.info().end_reason) == "lost"
            reply = asyncio.create_task(bus.exchange(subject, call, patience=60, resend=60))
            await asyncio.sleep(0.1)
        await asyncio.wait([reply], timeout=2)
    head, _ = wire.split(await reply)
    await bus.close()
    with pytest.raises(dsec.SandboxEnded):
        wire.decode_reply(head, node_calls.StepState)


@pytest.mark.slow
def test_commands_go_on_when_the_bus_returns_without_placement(client_and_cluster):
    client, cluster = client_and_cluster
    with client.create("busybox") as sandbox, frozen(cluster.pid("placement")):
        with frozen(cluster.pid("reclaim")), frozen(cluster.pid("nats")):
            time.sleep(OUTAGE_SECONDS + 1)
        assert sandbox.run("echo ran").text == "ran\n"
