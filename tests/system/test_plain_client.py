"""What a program can do with nothing but a NATS client and JSON."""

import json

import nats
import pytest


@pytest.fixture
async def bus(cluster):
    connected = await nats.connect(cluster.url)
    yield connected
    await connected.close()


async def ask(bus, verb, request):
    data = request if isinstance(request, bytes) else json.dumps(request).encode()
    return json.loads((await bus.request(f"dsec.sandbox.{verb}", data, timeout=60)).data)


async def test_it_creates_and_stops_a_sandbox(bus):
    made = await ask(bus, "create", {"image": "busybox"})
    assert (made["state"], made["node"]) == ("running", "local")
    assert await ask(bus, "get", {"id": made["id"]}) == made
    assert (await ask(bus, "stop", {"id": made["id"]}))["state"] == "ended"


@pytest.mark.parametrize(
    ("sent", "code", "words"),
    [
        (b"{not json", "invalid_request", "JSON"),
        ({}, "invalid_request", "`image`"),
        ({"image": "busybox", "memory": 64}, "invalid_request", "`memory`"),
        ({"image": "busybx"}, "not_found", "Did you mean busybox?"),
        ({"image": "busybox", "memory_mb": 1 << 40}, "invalid_request", "no node can ever hold"),
    ],
)
async def test_a_mistake_gets_a_clear_error(bus, sent, code, words):
    error = (await ask(bus, "create", sent))["error"]
    assert error["code"] == code
    assert words in error["message"]


async def test_a_listener_that_has_just_joined_hears_a_whole_group(bus):
    unheard = await ask(bus, "create", {"image": "busybox"})
    started = await bus.subscribe("dsec.events.started")
    group = await ask(bus, "create", {"image": "busybox", "count": 16})
    heard = {json.loads((await started.next_msg(10)).data)["id"] for _ in range(16)}
    for each in (unheard, group):
        await ask(bus, "stop", {"id": each["id"]})
    assert heard == {member["id"] for member in group["sandboxes"]}
