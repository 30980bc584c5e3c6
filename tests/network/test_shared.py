"""Members of a composition that share one network namespace."""

import os
from contextlib import suppress
from pathlib import Path

import pytest

import dsec
from tests.compose.projects import write
from tests.faults.restarts import agent_away, kill_proxies
from tests.network.test_private import output
from tests.network.test_sandboxes import blocked, fetch
from tests.network.world import CDN
from tests.system.test_guests import guest_of
from tests.waiting import until


def server(text, **options):
    return {
        "image": "busybox",
        "command": f"mkdir -p /www; echo {text} >/www/index.html; exec httpd -f -h /www",
        "healthcheck": "wget -qO- 127.0.0.1",
        **options,
    }


def services(network="none"):
    """`agent` owns the namespace, and yet waits for `db`, which joins it."""
    own = {"networks": "lan", "hostname": "desk", "extra_hosts": {"api.test": "127.0.0.1"}}
    waits = {"command": "sleep 600", "depends_on": {"db": "healthy"}}
    return {
        "agent": {"image": "busybox", "network": network, **own, **waits},
        "db": server("db", network_of="agent", network=network),
        "peer": server("peer", networks="lan"),
    }


def namespace(sandbox):
    return output(sandbox, "readlink /proc/self/ns/net").decode().strip()


def holders(namespace):
    """The processes that are in a namespace, or have it open."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if namespace in map(os.readlink, [process / "ns/net", *(process / "fd").iterdir()]):
                found.append(process.name)
    return found


def test_they_meet_on_localhost_and_have_one_place_on_the_network(client, cluster):
    with client.create_composition(services()) as app:
        agent, db, peer = app["agent"], app["db"], app["peer"]
        assert namespace(agent) == namespace(db) != namespace(peer)
        assert (fetch(agent, "localhost"), fetch(db, "api.test")) == ("db", "db")
        assert (fetch(peer, "agent"), fetch(db, "peer")) == ("db", "peer")
        assert (fetch(peer, "db"), fetch(db, CDN)) == ("no such name", "no route")
        assert output(db, "hostname; cat /etc/hosts") == output(agent, "hostname; cat /etc/hosts")
        assert "httpd" not in agent.run("ps").text
        assert agent.run("test -e /www").exit_code == 1
        for each in (agent, db):
            assert each.run("ip link set eth0 down").exit_code != 0
        app.pause()
        assert fetch(agent, "localhost") == "db"
        with pytest.raises(dsec.InvalidRequest, match="cannot share the network of agent"):
            db.fork(1)
    assert "in the network namespace of agent" in cluster.dsec("history", db.id).stdout


def test_each_can_ping_and_only_the_owner_has_raw_sockets(client):
    both = {"a": {"image": "python"}, "b": {"image": "python", "network_of": "a"}}
    opening = "from socket import *; socket(AF_INET, {}, IPPROTO_ICMP)"
    with client.create_composition(both) as app:
        codes = [
            app[name].run(["python3", "-c", opening.format(kind)]).exit_code
            for kind in ("SOCK_DGRAM", "SOCK_RAW")
            for name in both
        ]
    assert codes == [0, 0, 0, 1]


def test_they_have_one_policy_which_forks_keep_and_graders_lose(client):
    with client.create_composition(services(["pypi.test"])) as app:
        agent, db = app["agent"], app["db"]
        assert (fetch(db, "pypi.test"), fetch(db, "npm.test")) == ("pypi.test", "no such name")
        until(lambda: "dns npm.test" in blocked(client, agent))
        with pytest.raises(dsec.InvalidRequest, match="shares the network of the service agent"):
            db.set_network("open")
        agent.set_network(["npm.test"])
        with app.fork(1)[0] as fork:
            assert namespace(fork["agent"]) == namespace(fork["db"]) != namespace(db)
            for each in (db, fork["db"]):
                assert fetch(each, "npm.test") == "npm.test"
                assert fetch(each, "pypi.test") == "no such name"
        offline = "wget -qO- localhost | grep -x db && ! wget -qO- npm.test"
        assert [app.grade(offline, service=name).reward for name in ("agent", "db")] == [1, 1]
        assert app.grade("wget -qO- pypi.test", service="db", network="open").reward == 1
        assert app.grade("wget -qO- pypi.test", service="agent", network="open").reward == 1
        assert (fetch(db, "pypi.test"), fetch(db, "npm.test")) == ("no such name", "npm.test")


def test_a_replay_shares_a_namespace_too(client, cluster):
    with client.create_composition(services()) as app:
        assert fetch(app["agent"], "localhost") == "db"
    cluster.dsec("replay", app.id)


def test_a_copy_does_not_take_a_client_for_the_server_that_it_called(client):
    call = "wget -qO- localhost >>/seen"
    seed = {"image": "busybox", "command": call, "depends_on": {"db": "healthy"}}
    with client.create_composition(
        {"db": server("db"), "seed": seed | {"network_of": "db"}}
    ) as app:
        until(lambda: app["seed"].info().main.state == "exited")
        with app.fork(1)[0] as fork:
            assert fork["seed"].info().main.state == "exited"
            assert fork["seed"].read("/seen") == b"db\n"


def test_a_copy_starts_a_server_again_that_was_told_to_quit(client):
    once = {"image": "busybox", "command": ["nc", "-l", "-p", "80"], "network_of": "agent"}
    with client.create_composition({"agent": {"image": "busybox"}, "db": once}) as app:
        output(app["agent"], "nc 127.0.0.1 80 </dev/null")
        assert app["db"].process("main").wait().exit_code == 0
        with app.fork(1)[0] as fork:
            assert fork["db"].info().main.state == "running"


def test_it_outlasts_the_agent_and_its_proxy_and_goes_with_its_last_member(client, cluster):
    with client.create_composition(services(["pypi.test"])) as app:
        agent, db = app["agent"], app["db"]
        shared = namespace(db)
        with agent_away(cluster):
            pass
        assert (fetch(agent, "localhost"), fetch(db, "pypi.test")) == ("db", "pypi.test")
        assert kill_proxies(cluster)
        assert (fetch(db, "pypi.test"), fetch(db, "peer")) == ("pypi.test", "peer")
        agent.set_network("none")
        assert fetch(db, "pypi.test") == "no such name"
        assert holders(shared)
    until(lambda: not holders(shared))


@pytest.mark.slow
def test_a_guests_policy_holds_through_a_restart_of_the_agent_and_ends_with_it(cluster, client):
    with client.create_composition(services(["pypi.test"])) as app:
        with guest_of(client, app.id, agent={"image": "busybox"}) as guest:
            with agent_away(cluster):
                pass
            assert fetch(guest["agent"], "localhost") == "db"
            assert fetch(guest["agent"], "pypi.test") == "no such name"
        assert fetch(app["db"], "pypi.test") == "pypi.test"


def test_once_the_owner_has_stopped_the_others_have_only_localhost(client):
    tool = {"image": "busybox", "network_of": "agent", "network": "open"}
    with client.create_composition(services("open") | {"tool": tool}) as app:
        app["agent"].stop()
        with app.fork(1)[0] as fork:
            for each in (app["tool"], fork["tool"]):
                assert (fetch(each, "127.0.0.1"), fetch(each, CDN)) == ("db", "no route")
                assert fetch(each, "peer") == "no such name"


def test_an_owner_that_cannot_start_fails_those_that_wait_for_it(client):
    failing = services()
    failing["agent"] |= {"volumes": {"/bin/sh/below": "data"}}
    with pytest.raises(dsec.InvalidRequest, match="service agent"):
        client.create_composition(failing, volumes={"data": {"size_mb": 16}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network_of": "nobody"}, "nobody, which is not one of the services"),
        ({"network_of": "db"}, "which shares that of agent"),
        ({"network_of": "agent", "networks": "lan"}, "its own `networks`"),
        ({"network_of": "agent", "hostname": "mine"}, "its own `hostname`"),
        ({"network_of": "agent", "network": "open"}, "the same `network`"),
    ],
)
def test_what_cannot_be_shared_is_refused(client, options, message):
    with pytest.raises(dsec.InvalidRequest, match=message):
        client.create_composition(services() | {"odd": {"image": "busybox", **options}})


def test_a_lone_sandbox_shares_with_nobody(client):
    with pytest.raises(dsec.InvalidRequest, match="only a composition's service"):
        client.create("busybox", network_of="db")


def test_a_compose_file_shares_through_a_chain_and_keeps_the_owners_lack_of_a_way_out(
    client, tmp_path
):
    compose = """
        services:
          a: {image: busybox, network_mode: "service:b"}
          b: {image: busybox, network_mode: "service:c", scale: 2}
          c: {image: busybox, network_mode: none}
          d: {image: busybox, network_mode: "service:e"}
          e: {image: busybox, scale: 2}
    """
    with client.compose(write(tmp_path, compose), network="open") as app:
        found = {name: namespace(app[name]) for name in app}
        assert found["a"] == found["b-1"] == found["b-2"] == found["c"] != found["d"]
        assert found["d"] == found["e-1"] != found["e-2"]
        assert (fetch(app["a"], CDN), fetch(app["d"], CDN)) == ("no route", CDN)
