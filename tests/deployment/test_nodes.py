"""Hosts that join as nodes, through the command line."""

import asyncio
import json
import platform
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

import dsec
from dsec_cluster import join_token, nats_server
from dsec_cluster.address import Address
from dsec_cluster.home import Home
from dsec_layers.store import FolderStore
from tests.cluster import Cluster, until
from tests.hosts import Deployment
from tests.s3_server import BUCKET, SECRET, S3Server

ROLLOUT = """
import dsec
with dsec.Client() as client, client.create("busybox") as box:
    print(box.run("echo in").text)
"""


def refusal(host, *arguments):
    done = host.dsec("node", *arguments, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    return done.stderr


def test_a_node_works_with_none_of_the_clusters_passwords(joined):
    with joined.client.create("busybox") as box:
        box.write("/f", b"kept")
        with box.fork(1)[0] as fork:
            assert (fork.info().node, fork.read("/f")) == ("w1", b"kept")
    theirs = Home(joined.control[0].home).read_secrets()
    own = Home(joined.worker.home).read_secrets().node_password
    home = joined.worker.home
    for file in (*home.glob("*.*"), *home.glob("run/*.json"), *home.glob("tls/*")):
        for password in (theirs.platform_password, theirs.project_password, "PRIVATE KEY"):
            assert password not in file.read_text()
    (added,) = joined.client.sql(
        "from events where kind = 'node_added' and (data ->> 'node') = 'w1'"
    )
    assert own not in str(added)
    assert "$2b$" not in str(added)
    (node,) = joined.worker.json("status")["nodes"]
    assert (node["state"], node["capacity"]["architecture"]) == ("up", platform.machine())


@pytest.mark.slow
def test_a_join_that_cannot_work_says_why_and_writes_no_secret(joined, tmp_path):
    control, host = joined.control[0], joined.add_host("spare")
    token = control.dsec("node", "add", "spare").stdout
    FolderStore(tmp_path)
    assert "is not the cluster's" in refusal(host, "join", token, "--store", tmp_path)
    assert "joined already, as node w1" in refusal(joined.worker, "join", token)
    password = Home(joined.worker.home).read_secrets().node_password
    twin = replace(join_token.parse(token), node="w1", password=password)
    assert "another host has joined as node w1" in refusal(host, "join", twin.token())
    joined.client.remove_node("spare")
    assert "it was revoked" in refusal(host, "join", token)
    assert not [*host.home.glob("*.json"), *host.home.glob("*.toml")]


@pytest.mark.slow
def test_a_host_that_keeps_its_sandboxes_says_that_it_will_be_back(joined):
    with joined.client.create("busybox") as box:
        joined.worker.dsec("down", "--keep-sandboxes")
        said = "select data ->> 'node' as node from events where kind = 'node_restarting'"
        assert {"node": "w1"} in joined.client.sql(f"{said} and accepted")
        joined.worker.up()
        assert box.run("true").exit_code == 0
    idle = joined.client.create("busybox", idle_timeout=0.5)
    assert until(lambda: idle.info().end_reason) == "idle_timeout"


@pytest.mark.slow
def test_a_drain_outlasts_down_and_up_which_end_sandboxes_in_order(joined):
    client, worker = joined.client, joined.worker
    box = client.create("busybox")
    assert client.drain_node("w1").sandboxes == 1
    worker.down()
    assert box.info().end_reason == "drained"
    assert client.sql(
        "from events where kind = 'stopped' and accepted and sandbox_id = ?", [box.id]
    )
    assert [(each.state, each.draining) for each in client.list_nodes()] == [("down", True)]
    worker.up()
    assert client.sql("select state from nodes where name = 'w1'") == [{"state": "draining"}]
    with pytest.raises(dsec.Unavailable, match="1 node: draining"):
        client.create("busybox", start_timeout=0.5)
    client.undrain_node("w1")
    box = client.create("busybox")
    assert (
        "draining" in joined.control[0].dsec("node", "drain", "w1", "--wait", "--timeout", 0).stdout
    )
    assert box.info().end_reason == "drained"
    client.undrain_node("w1")


@pytest.mark.slow
def test_with_three_servers_workers_get_past_a_dead_one_and_a_removed_node_is_cut_off():
    with Deployment(runs=["control"]) as deployment:
        client, worker = deployment.client, deployment.add_node("w1")
        first = Home(worker.home).load().sandbox_bus_url.partition(",")[0]
        (dead,) = (host for host in deployment.control if f"//{host.address}:" in first)
        alive = next(host for host in deployment.control if host is not dead)

        rollouts = client.rollouts("job")
        for name in ("before", "after"):
            rollouts.submit(name, ["python3", "-c", ROLLOUT])
            (rollout,) = rollouts.results()
            assert rollout.result.text == "in\n\n"
            rollouts.acknowledge(name)
            dead.down()

        box = client.create("busybox")
        assert "still holds" in refusal(alive, "rm", "w1")
        alive.dsec("node", "rm", "w1", "--force")
        until(lambda: box.info().end_reason == "lost")
        assert alive.json("node", "ls") == []
        assert "revoked" in json.loads(worker.dsec("status", "--json").stdout)["problem"]
        worker.down()
        assert "revoked" in worker.dsec("up", "-d", check=False).stderr


@pytest.mark.slow
def test_a_node_joins_a_single_host_with_its_own_keys_to_s3(tmp_path):
    with S3Server(tmp_path) as s3, ExitStack() as stack:
        control, worker = Cluster("--store", f"s3://{BUCKET}/one"), Cluster()
        control.env |= s3.environ()
        stack.enter_context(control)
        stack.callback(worker.close)
        token = control.dsec("node", "add", "w1").stdout
        assert SECRET not in repr(join_token.parse(token))
        worker.env = {name: value for name, value in worker.env.items() if "AWS_" not in name}
        assert "needs AWS_ACCESS_KEY_ID" in refusal(worker, "join", token)
        worker.env |= s3.environ()
        other = f"s3://{BUCKET}/other"
        assert "is not the cluster's" in refusal(worker, "join", token, "--store", other)
        worker.dsec("node", "join", token)
        control.dsec("node", "drain", "local")
        with dsec.Client(control.url) as client, client.create("busybox") as box:
            assert (box.run("echo hi").text, box.info().node) == ("hi\n", "w1")


@pytest.mark.slow
def test_calls_reach_a_node_by_every_server_through_reloads_and_restarts():
    with Deployment(runs=["control"]) as deployment:
        client, worker = deployment.client, deployment.add_node("w1")
        admin, urls = deployment.control[0], deployment.control[0].url.partition("?")[0].split(",")

        def reach(box):
            for url in urls:
                with deployment.connect(url, patience=30) as alone:
                    assert alone.get(box.id).run("echo on").text == "on\n"

        box = client.create("busybox")
        admin.dsec("node", "add", "w2")
        client.remove_node("w2")
        reach(box)
        for host in deployment.control:
            host.kill("nats")
            with deployment.switch.visit():
                asyncio.run(nats_server.wait_until_reachable([Address(host.address, 4222)]))
            reach(box)

        worker.down()
        client.remove_node("w1")
        (worker.home / "secrets.json").unlink()
        worker.dsec("node", "join", admin.dsec("node", "add", "w1").stdout)
        reach(client.create("busybox"))
