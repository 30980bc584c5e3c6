"""`NodeClient`, over a real bus on which the test answers for intake and for the node."""

import pytest

import dsec
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec_events.api import node_calls, subjects, wire
from dsec_events.api.control_calls import SandboxInfo

LOST = {
    **dict.fromkeys(SandboxInfo.__struct_fields__),
    **dict.fromkeys(("cpus", "memory_mb", "disk_mb", "pids", "requested_at", "started_at"), 1),
    **dict.fromkeys(("id", "node", "image", "backend", "qos"), "any"),
    "recoveries": 0,
    "layers": [],
    "labels": {},
    "annotations": {},
    "addresses": {},
    "network": "none",
    "state": "ended",
    "end_reason": "lost",
    "problem": dsec.SandboxLost("node n was silent").problem(),
}


async def test_a_node_that_returns_is_not_asked_about_a_sandbox_that_was_lost(nats_url):
    """Until it learns of the loss, such a node answers as if nothing had happened."""
    connection, call = (
        Connection(nats_url, patience=30),
        node_calls.Stat(sandbox="box", path="/", wait=0),
    )
    bus = await connection.bus()

    async def answer(name, reply):
        async def respond(message):
            await bus.publish(message.reply, wire.encode(reply))

        await bus.subscribe(subjects.public(name), respond)

    try:
        told, untold = NodeClient(connection, "box", "n"), NodeClient(connection, "box", "n")
        await answer(subjects.GET, LOST)
        with pytest.raises(dsec.SandboxLost, match="was silent"):
            await told.call(call, node_calls.Listing)

        await answer(subjects.node_call("n", call.verb), node_calls.Listing([]))
        assert (await untold.call(call, node_calls.Listing))[0] == node_calls.Listing([])
        with pytest.raises(dsec.SandboxLost, match="was silent"):
            await told.call(call, node_calls.Listing)
    finally:
        await connection.close()
