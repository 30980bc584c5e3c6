"""A client that has nothing but NATS and JSON."""

import base64
import json

import nats
import pytest


@pytest.fixture
async def ask(cluster, box):
    connection = await nats.connect(cluster.url)
    node = box.info().node

    async def ask(verb, **arguments):
        call = json.dumps({"sandbox": box.id, **arguments}).encode()
        return json.loads((await connection.request(f"dsec.node.{node}.{verb}", call, 10)).data)

    yield ask
    await connection.close()


async def test_it_runs_a_command(ask):
    reply = await ask("run", command="tr a-z A-Z", input=base64.b64encode(b"hi").decode())
    assert (reply["step"], reply["result"]["exit_code"]) == (1, 0)
    assert base64.b64decode(reply["result"]["stdout"]["data"]) == b"HI"


async def test_its_mistakes_are_named(ask):
    assert "colour" in (await ask("run", command="true", colour=1))["error"]["message"]
    assert "dance" in (await ask("dance"))["error"]["message"]
    assert (await ask("run", command="true", sandbox="other"))["error"]["code"] == "sandbox_ended"
