"""Hosts die, or their packets are dropped, in mid-burst."""

import time

import pytest

import dsec
from dsec_cli.cluster.settings import Settings
from tests.faults.audit import audit
from tests.faults.burst import PATIENCE, Burst
from tests.hosts import Host
from tests.remains import remains
from tests.waiting import until

pytestmark = pytest.mark.slow

SILENCE_SECONDS = Settings().reclaim.node_silence_seconds


def last_for(seconds):
    """The length of a fault, which is no wait for anything."""
    time.sleep(seconds)


def is_lost(deployment, host):
    nodes = deployment.client.status().nodes
    return any(node.name == host.name and node.state in ("down", "lost") for node in nodes)


@pytest.mark.parametrize("fault", [Host.crash, Host.cut_off], ids=["crashed", "cut_off"])
def test_the_host_of_the_leader_is_lost_and_comes_back(deployment, fault):
    with Burst(deployment.client) as burst:
        host = deployment.leader()
        fault(host)
        long_enough = time.monotonic() + 1.5 * SILENCE_SECONDS
        burst.advance()
        for _ in range(6):  # a client tries the servers in a random order
            with deployment.connect(patience=PATIENCE) as newcomer:
                assert newcomer.sql("select count(*) n from sandboxes")[0]["n"]
        deployment.nodes[0].kill("node")
        burst.advance()
        until(lambda: time.monotonic() > long_enough, PATIENCE)
        host.reconnect()
        host.up()
        deployment.leader()
        burst.advance()
    audit(deployment, burst, excused=dsec.OutcomeUnknown)


def test_a_node_keeps_its_sandboxes_when_its_own_server_falls_silent(deployment):
    node = deployment.nodes[0]
    with Burst(deployment.client) as burst:
        host = deployment.server_of(node)
        host.cut_off()
        until(lambda: deployment.server_of(node) not in (host, None), PATIENCE)
        burst.advance()
        host.reconnect()
    audit(deployment, burst)


@pytest.mark.parametrize("fault", [Host.crash, Host.cut_off], ids=["crashed", "cut_off"])
def test_a_minute_without_the_bus(deployment, fault):
    with Burst(deployment.client) as burst:
        for host in deployment.control:
            fault(host)
        last_for(60)
        for host in deployment.control:
            host.reconnect()
        for host in deployment.control:
            host.up()
        burst.advance()
    audit(deployment, burst)


def test_a_node_that_is_cut_off_briefly_loses_nothing(deployment):
    node = deployment.nodes[0]
    with Burst(deployment.client) as burst:
        node.cut_off()
        last_for(SILENCE_SECONDS / 2)  # and long enough for both ends to drop the connection
        node.reconnect()
        burst.advance()
    audit(deployment, burst)


def test_a_node_that_is_cut_off_for_long_destroys_its_lost_sandboxes_and_takes_work(deployment):
    client, node = deployment.client, deployment.nodes[0]
    with Burst(client) as burst:
        node.cut_off()
        until(lambda: is_lost(deployment, node), PATIENCE)
        burst.advance()
        assert remains(node.node)
        node.reconnect()
        until(lambda: not is_lost(deployment, node), PATIENCE)
        burst.advance()
    audit(deployment, burst, lost=[node.name])
    with Burst(client) as burst:
        assert node.name in burst.residents
    audit(deployment, burst)


def test_a_host_takes_only_its_own_sandboxes_with_it(deployment):
    node = deployment.nodes[1]
    with Burst(deployment.client) as burst:
        node.crash()
        until(lambda: is_lost(deployment, node), PATIENCE)
        burst.advance()
        node.reconnect()
        node.up()
        burst.advance()
    audit(deployment, burst, lost=[node.name])


def test_a_node_that_joined_while_a_server_was_away_is_reached_through_it(deployment):
    absent = deployment.control[2]
    absent.down()
    late = deployment.add_node("late")
    try:
        with Burst(deployment.client) as burst:
            absent.up()
            with deployment.connect(deployment.url_of(absent), patience=PATIENCE) as client:
                burst.append(client.get(burst.residents[late.name][0].id))
        audit(deployment, burst)
    finally:
        deployment.remove_node(late)
