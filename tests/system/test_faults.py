"""Clusters whose parts are killed, frozen or misdirected."""

import asyncio
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import dsec
from dsec_nodes.agent import node_agent
from dsec_nodes.serve import serve as serve_node
from dsec_services import serve
from tests.cluster import Cluster, frozen
from tests.faults.conftest import slow
from tests.remains import journaled, remains
from tests.waiting import until

NODE = "nodes/local"


@pytest.fixture(scope="module")
def separate():
    with Cluster("--separate") as cluster:
        yield cluster


@pytest.fixture
def client(separate):
    with dsec.Client(separate.url) as connected:
        yield connected


@pytest.mark.parametrize(
    "role", [*(each if each == "placement" else slow(each) for each in serve.ROLES), "node", "nats"]
)
def test_a_burst_goes_through_a_crash_with_nothing_twice_and_nothing_left(separate, client, role):
    victim, made, enough = separate.pid(role), [], threading.Event()

    def rollouts():
        while not enough.is_set():
            with client.create("busybox", job=role) as sandbox:
                assert sandbox.run("echo x >>/f; cat /f").text == "x\n"
            made.append(sandbox.id)

    def past(count):
        until(lambda: len(made) > count or any(each.done() for each in running), 90)

    with client.create("busybox") as bystander, ThreadPoolExecutor(4) as threads:
        running = [threads.submit(rollouts) for _ in range(4)]
        try:
            past(4)
            os.kill(victim, signal.SIGKILL)
            past(len(made) + 12)
        finally:
            enough.set()
        for each in running:
            with suppress(dsec.OutcomeUnknown if role == "node" else ()):
                each.result()
        assert bystander.run("true").exit_code == 0

    rows = client.sql(
        """select s.id, s.end_reason, count(*) as starts from sandboxes s join events e
        on e.sandbox_id = s.id and e.kind = 'started' and e.accepted where job = ? group by all""",
        [role],
    )
    assert {(row["end_reason"], row["starts"]) for row in rows} == {("stopped", 1)}
    assert set(made) <= {row["id"] for row in rows}
    assert client.status().held.sandboxes == 0
    until(lambda: not remains(separate.home / NODE))


def test_a_deleted_projection_is_rebuilt_with_the_same_rows(separate, client):
    def tables():
        views = ("events", "sandboxes", "commands")
        return [client.sql(f"select * from {view} order by all") for view in views]

    with client.create("busybox", labels={"a": "b"}) as sandbox:
        sandbox.run("echo hello; exit 3")
    before, projector = tables(), separate.pid("projector")
    os.kill(projector, signal.SIGSTOP)
    for path in (separate.home / "projection").glob("*.duckdb*"):
        path.unlink()
    os.kill(projector, signal.SIGKILL)
    events, *others = tables()
    assert all(before)
    assert [events[: len(before[0])], *others] == before  # metering may have added an event
    assert list((separate.home / "projection").glob("*.duckdb"))


@pytest.fixture(scope="module")
def quota_of_two():
    with Cluster("--separate", "--max-sandboxes", 2, "--node-silence", 5) as cluster:
        yield cluster


@pytest.fixture
def small(quota_of_two):
    yield quota_of_two
    with dsec.Client(quota_of_two.url) as client:  # or the next test would wait for quota
        for sandbox in client.list():
            sandbox.stop()


def test_sandboxes_stopped_while_the_agent_is_away_free_their_quota(small):
    with dsec.Client(small.url) as client, ThreadPoolExecutor() as threads:
        both = client.create_many(2, "busybox")
        assert len(remains(small.home / NODE)) >= 8
        assert len(journaled(small.home / NODE)) == 2
        with pytest.raises(dsec.Unavailable, match="quota is in use"):
            client.create("busybox", start_timeout=0.2)
        os.kill(pid := small.pid("node"), signal.SIGSTOP)
        stops = [threads.submit(each.stop) for each in both]
        until(lambda: len(client.list(state="stopping")) == 2)
        os.kill(pid, signal.SIGKILL)
        assert [each.result().end_reason for each in stops] == ["stopped"] * 2
        until(lambda: not remains(small.home / NODE))
        for each in client.create_many(2, "busybox"):
            each.stop()


def test_a_silent_node_is_lost_and_on_its_return_cleans_up_and_takes_work(small):
    with dsec.Client(small.url) as client:
        sandbox = client.create("busybox")
        with frozen(small.pid("node")):
            assert until(lambda: sandbox.info().end_reason) == "lost"
            assert [node.state for node in client.status().nodes] == ["lost"]
        until(lambda: not remains(small.home / NODE))
        with pytest.raises(dsec.SandboxLost, match="silent"):
            sandbox.run("true")
        with client.create("busybox") as fresh:
            assert fresh.run("true").exit_code == 0


@pytest.mark.slow
def test_an_agent_that_restarts_while_placement_is_away_keeps_its_sandboxes(small):
    placement, node = small.pid("placement"), small.pid("node")
    with dsec.Client(small.url) as client, client.create("busybox") as sandbox:
        timer = client.create("busybox")
        with frozen(placement):
            os.kill(node, signal.SIGKILL)
            timer.renew(8)  # well past the silence that loses a node
            assert until(lambda: timer.info().end_reason) == "lifetime"
        assert sandbox.run("true").exit_code == 0


async def test_an_agent_that_is_pointed_at_another_log_destroys_nothing(small, nats_url, tmp_path):
    settings = serve.Settings(tmp_path / "store", tmp_path / "checkpoint")
    node = node_agent.Settings("local", small.home / "nodes" / "local", small.home / "store")
    with dsec.Client(small.url) as client, client.create("busybox") as sandbox:
        sandbox.write("/kept", "yes")
        other = asyncio.create_task(serve.serve(nats_url, serve.ROLES, settings, lambda: None))
        supervisor, reclaim, own = map(small.pid, ("supervisor", "reclaim", "node"))
        with frozen(reclaim):  # until the next agent serves, which may take longer than the silence
            with frozen(supervisor):
                os.kill(own, signal.SIGKILL)
                subprocess.run(["flock", "--wait", "30", node.folder / "lock", "true"], check=True)
                with pytest.raises(ExceptionGroup) as caught:
                    await serve_node(nats_url, node, lambda: None)
            other.cancel()
            await asyncio.wait([other])
            assert caught.group_contains(dsec.Conflict, match="They were left running")
            assert sandbox.read("/kept") == b"yes"
