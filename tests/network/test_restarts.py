"""Networked commands while the agent, the whole host's dsec, or an egress proxy goes and comes."""

import os
import signal
from functools import partial

import pytest

import dsec
from dsec_events.api.wire import new_id
from dsec_nodes.network.limits import DESCRIPTORS_PER_SANDBOX
from tests.cli.host import assert_nothing_left
from tests.cluster import Cluster
from tests.faults.restarts import agent_away, host_down, kill_proxies, proxies, proxies_stalled
from tests.network.conftest import NETWORK_CONFIG
from tests.network.test_sandboxes import blocked, fetch, talk
from tests.network.world import CDN, ECHO, OTHER
from tests.system.test_monitoring import Scrape
from tests.waiting import until

# It streams to the echo server from before the agent goes until after it is back. In between,
# once the test has published a name, it tries the policy and the operator's new settings.
# The stream begins with a word: one random byte in 256 is that of a TLS hello, and would be cut.
THROUGHOUT = """
mkfifo /in; nc pypi.test {echo} </in >/echoed & echoing=$!
(echo noise; while [ ! -e /back ]; do head -c 20000 /dev/urandom; sleep 0.02; done) |
    tee /sent >/in &
until [ -s /echoed ]; do sleep 0.02; done; touch /began
until nslookup -type=a {mark}.pypi.test >/dev/null 2>&1; do sleep 0.05; done
wget -qO- http://files.pypi.test/
wget -qO- http://npm.test/ 2>&1 | grep -o 'bad address'
nc {cdn} 22; nc {cdn} 22
until ! wget -qO /dev/null http://{other}/ 2>/dev/null; do sleep 0.05; done
wget -qO /dev/null http://{mark}.pypi.test/
wait $echoing; (echo hello; cat /sent; echo bye) | cmp - /echoed && echo whole
"""

ABSENCES = {
    "killed": lambda cluster, _: agent_away(cluster),
    "terminated": lambda cluster, _: agent_away(cluster, signal.SIGTERM),
    "upgraded": lambda cluster, world: host_down(cluster, world.on_node),
}


def check_a_command_goes_on_through(absence, create, client, world, network_config):
    sandbox, mark = create("open"), new_id()
    sandbox.set_network([f"pypi.test:{ECHO}", "*.pypi.test:80", OTHER])
    process = sandbox.start(THROUGHOUT.format(echo=ECHO, cdn=CDN, other=OTHER, mark=mark))
    until(lambda: sandbox.run("test -e /began").exit_code == 0)
    with absence:
        network_config.write_text(f'[network]\ndeny = ["{OTHER}"]\n{NETWORK_CONFIG}')
        world.publish(f"{mark}.pypi.test")
        until(lambda: f"http {mark}.pypi.test" in world.heard())
    sandbox.write("/back", "")
    result = process.wait()
    assert (result.exit_code, result.stdout) == (0, b"files.pypi.test\nbad address\nwhole\n")
    until(lambda: {"dns npm.test", f"{OTHER}:80"} <= blocked(client, sandbox).keys())
    assert blocked(client, sandbox)[f"{CDN}:22 (files.pypi.test)"] == 2
    sandbox.set_network(["npm.test"])
    assert (fetch(sandbox, "npm.test"), fetch(sandbox, "pypi.test")) == ("npm.test", "no such name")


@pytest.mark.parametrize("how", ABSENCES)
def test_a_command_and_its_network_go_on_without_the_agent(
    how, create, cluster, client, world, network_config
):
    check_a_command_goes_on_through(
        ABSENCES[how](cluster, world), create, client, world, network_config
    )


def test_a_worker_keeps_its_connection_to_the_bus(client, cluster):
    rollouts = client.rollouts(new_id())
    # A plain client, which would not connect again as the SDK does.
    rollouts.submit(
        "r",
        """login=${DSEC_URL#*//}; login=${login%@*}
        (printf 'CONNECT {"user":"%s","pass":"%s"}\\r\\n' ${login%:*} ${login#*:}
         until [ -e /back ]; do sleep 0.02; done; printf 'PING\\r\\n'
         until grep -q PONG /heard; do sleep 0.02; done) | nc 169.254.42.22 4222 >/heard
        grep -o PONG /heard""",
        image="busybox",
    )
    [worker] = client.list(job=rollouts.job)
    until(lambda: "+OK" in worker.run("cat /heard").text)
    cluster.kill("node")
    worker.write("/back", "")
    assert [(each.outcome, each.result.text) for each in rollouts.results()] == [
        ("exited", "PONG\n")
    ]
    rollouts.close()


def test_a_dead_proxy_voids_the_commands_that_it_carried_and_is_replaced(create, cluster):
    sandbox, closed, offline = create("open"), create("open"), create("none")
    sandbox.set_network(["pypi.test"])
    closed.set_network("none")
    talking, unharmed = talk(sandbox, "pypi.test"), offline.start("cat")
    waiting = sandbox.start("cat")
    assert kill_proxies(cluster) == 1
    assert (fetch(sandbox, "pypi.test"), fetch(sandbox, OTHER)) == ("pypi.test", "refused")
    assert fetch(closed, CDN) == "refused"
    with pytest.raises(dsec.Unavailable, match="cut the sandbox's network"):
        talking.wait()
    unharmed.write("", close=True)
    assert unharmed.wait().exit_code == 0

    cluster.kill("node")  # the next agent must know of it too
    waiting.write("", close=True)
    with pytest.raises(dsec.Unavailable, match="cut the sandbox's network"):
        waiting.wait()


def test_a_sandbox_that_no_proxy_carries_is_taken_over(create, cluster):
    """That is also how an agent finds those of a release that carried the traffic itself."""
    sandbox, closed = create("open"), create("open")
    sandbox.set_network(["pypi.test"])
    closed.set_network("none")
    talking = talk(sandbox, "pypi.test")
    with agent_away(cluster):
        kill_proxies(cluster)
    with pytest.raises(dsec.Unavailable, match="cut the sandbox's network"):
        talking.wait()
    assert (fetch(sandbox, "pypi.test"), fetch(sandbox, OTHER)) == ("pypi.test", "refused")
    assert fetch(closed, CDN) == "refused"


def test_a_command_that_ends_while_its_proxy_stands_still_is_void(create, cluster):
    sandbox = create("open")
    talking = talk(sandbox, "pypi.test")
    with proxies_stalled(cluster), pytest.raises(dsec.Unavailable, match="stopped answering"):
        sandbox.run(f"wget -qO- http://{CDN}/", timeout=4)
    until(lambda: sandbox.read("/pypi.test"))
    talking.write("on\n", close=True)
    assert talking.wait().exit_code == 0


def test_a_new_proxy_that_cannot_read_the_settings_voids_what_it_denies(
    create, cluster, network_config
):
    sandbox = create("open")
    network_config.write_text("[network")
    kill_proxies(cluster)
    with pytest.raises(dsec.Unavailable, match="fix the node's settings"):
        fetch(sandbox, CDN)
    network_config.write_text(NETWORK_CONFIG)
    sandbox.set_network("open")
    assert fetch(sandbox, CDN) == CDN


def test_denials_just_before_a_stop_are_logged(create, client):
    sandbox = create([])
    sandbox.run(f"nc {OTHER} 22")
    sandbox.stop()
    until(lambda: blocked(client, sandbox) == {f"{OTHER}:22": 1})


@pytest.mark.slow
def test_proxies_come_and_go_with_the_sandboxes(world):
    room_for_two = ["prlimit", f"--nofile={2 * DESCRIPTORS_PER_SANDBOX + 100}"]
    cluster = Cluster()
    world.on_node(cluster.__enter__)
    try:
        with world.visit(), dsec.Client(cluster.url) as client:
            create = partial(client.create, "busybox", network="open")
            client.create("busybox").run("true")
            assert proxies(cluster) == {}
            old = create()
            talking, before = talk(old, "pypi.test"), proxies(cluster)

            # Another limit makes another installation, as an upgrade does.
            with host_down(cluster, world.on_node):
                shown = cluster.dsec("status", check=False)
                assert (shown.returncode, "proxy-local-1" in shown.stdout) == (1, True)
                cluster._command[:0] = room_for_two
            new = [create() for _ in range(3)]
            now = proxies(cluster)
            assert (len(now), now["proxy-local-1"]) == (3, before["proxy-local-1"])
            shown = {each["role"]: each["pid"] for each in cluster.json("status")["processes"]}
            assert now.items() <= shown.items()
            talking.write("on\n", close=True)
            assert (talking.wait().exit_code, old.read("/pypi.test")) == (0, b"hello\non\nbye\n")

            for sandbox in (old, *new):
                sandbox.stop()
            until(lambda: list(proxies(cluster)) == ["proxy-local-2"])
            kept = create()
            kill_proxies(cluster)
            assert fetch(kept, CDN) == CDN
            scrape = Scrape(cluster)
            [name] = proxies(cluster)
            assert scrape("dsec_restarts_total", child="proxy") == 1
            assert scrape("dsec_up", child=name) == 1
            assert scrape("process_open_fds", process=name) > 4
            [last] = proxies(cluster).values()
        for role in ("supervisor", "node", "nats"):
            cluster.kill(role)
        (cluster.home / "bus" / "jetstream").rename(cluster.home / "lost")
        (cluster.home / "bus" / "jetstream").touch()  # so no agent runs again to let go of it
        world.on_node(cluster.down)
        assert not is_running(last)
        assert list(cluster.home.glob("nodes/*/proxies/*")) == []
        assert_nothing_left(cluster)
    finally:
        world.on_node(cluster.close)


def test_a_node_that_is_served_alone_has_a_network(client, cluster, world):
    command = ("serve", "node", "--node-name", "second")
    with world.on_node(cluster.spawn, *command) as alone:
        try:
            until(lambda: len([n for n in client.status().nodes if n.state == "up"]) == 2)
            cluster.dsec("node", "drain", "local")
            with client.create("busybox", network="open") as sandbox:
                assert (sandbox.info().node, fetch(sandbox, CDN)) == ("second", CDN)
                pid = proxies(cluster)["proxy-second-1"]
        finally:
            cluster.dsec("node", "drain", "second")
            cluster.dsec("node", "undrain", "local")
            alone.terminate()
    assert not is_running(pid)


def is_running(pid):
    return os.path.exists(f"/proc/{pid}/exe")
