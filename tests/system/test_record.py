"""The record stays right through restarts, outages and shutdowns."""

import asyncio
import json
import time

import pytest

import dsec
from dsec_events.api import subjects
from dsec_events.transport.bus import Bus
from dsec_nodes.agent.outages import OUTAGE_SECONDS
from tests.cluster import Cluster, frozen
from tests.waiting import until


async def test_a_refused_call_without_a_reply_subject_is_logged_with_its_id(cluster):
    bus = await Bus.connect(cluster.url)
    call = {"id": "fired-and-forgotten", "image": "busybox", "memroy_mb": 1, "secrets": {"K": "pw"}}
    await bus.publish(subjects.public(subjects.CREATE), json.dumps(call).encode())
    await bus.close()
    await asyncio.to_thread(until, lambda: "fired-and-forgotten" in cluster.log("services"))
    (line,) = (each for each in cluster.log("services").splitlines() if "fired-and" in each)
    assert "memroy_mb" in line
    assert "pw" not in line


@pytest.mark.slow
def test_an_outage_is_not_idle_time_and_a_shutdown_is_no_clients_stop():
    timeout = OUTAGE_SECONDS + 2
    with Cluster() as own:
        with dsec.Client(own.url) as client:
            kept = client.create("busybox")
            idle = client.create("busybox", idle_timeout=timeout)
            with frozen(own.pid("nats")):
                time.sleep(timeout + 2)  # the outage
            back_at = time.time()
            assert until(lambda: idle.info().ended_at) - back_at > timeout / 2
            assert idle.info().end_reason == "idle_timeout"
        own.down()
        own.up()
        with dsec.Client(own.url) as client:
            assert client.get(kept.id).info().end_reason == "shutdown"
        assert "the cluster was shut down" in own.dsec("history", kept.id).stdout


async def test_a_node_logs_a_refused_call_without_a_reply_subject(cluster):
    bus = await Bus.connect(cluster.url)
    call = {"sandbox": "any", "id": "unheard-step", "comand": "true"}
    await bus.publish(
        subjects.public(subjects.node_call("local", "run")), json.dumps(call).encode()
    )
    await bus.close()
    await asyncio.to_thread(until, lambda: "(any, unheard-step)" in cluster.log("node"))


@pytest.mark.parametrize("field", ["command", "comand"], ids=["no such sandbox", "unknown field"])
async def test_a_failed_grade_without_a_reply_subject_is_logged(cluster, field):
    bus, id = await Bus.connect(cluster.url), f"unheard-{field}"
    call = {"id": id, field: "true"}
    await bus.publish(subjects.public(subjects.GRADE), json.dumps(call).encode())
    await bus.close()
    await asyncio.to_thread(until, lambda: f"({id})" in cluster.log("grading"))


DAMAGEABLE = (
    *("url", "run/*.json", "run/nats.conf", "checkpoints/*", "projection/*.*"),
    *("projection/segments/*/*", "nodes/*/node.json", "nodes/*/outbox.jsonl", "nodes/*/meters.*"),
)


@pytest.mark.parametrize("content", [b"", pytest.param(b'{"\xff":"\xff', marks=pytest.mark.slow)])
@pytest.mark.slow
def test_damaged_files_that_can_be_made_again_cost_no_sandbox(content):
    with Cluster() as own:
        with dsec.Client(own.url) as client:
            client.create("busybox", id="kept").write("/note", "still here")
            assert client.sql("select id from sandboxes") == [{"id": "kept"}]
        own.dsec("down", "--keep-sandboxes")
        for path in (each for pattern in DAMAGEABLE for each in own.home.glob(pattern)):
            path.write_bytes(content)
        own.up()
        with dsec.Client(own.url) as client:
            assert client.get("kept").read("/note") == b"still here"
            assert client.sql("select id from sandboxes") == [{"id": "kept"}]
            log = json.loads((own.home / "nodes/local/node.json").read_text())["log"]
            assert log == client.status().log
