"""Compositions start, fork and stop whole while the platform's processes are killed."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import dsec
from tests.cluster import Cluster
from tests.faults.restarts import agent_away
from tests.remains import bridges, remains
from tests.system.test_guests import DATA, SHOP, TICK, growing, guest_of, web
from tests.waiting import until

VOLUMES = {"data": {"size_mb": 16}}
MEMBER = {"image": "busybox", "networks": "net"}
SERVICES = {
    "db": MEMBER
    | {
        "volumes": {"/data": "data"},
        "command": "echo start >>/data/log; exec httpd -f -h /data",
        "healthcheck": "wget -qO- 127.0.0.1/log",
    },
    "seed": MEMBER
    | {
        "volumes": {"/data": "data"},
        "command": "echo seed >>/data/log",
        "depends_on": {"db": "healthy"},
    },
    "agent": MEMBER | {"command": "sleep 900", "depends_on": {"seed": "completed"}},
}


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as own:
        yield own


def log_of(app):
    return app["agent"].run("wget -qO- db/log", timeout=60).text.split()


def leftovers(cluster, client):
    (node,) = (cluster.home / "nodes").iterdir()
    files = [*remains(node), *node.glob("volumes/*")]
    return [*client.list(), *bridges(cluster), *files, *range(client.status().held.sandboxes)]


def test_compositions_go_through_crashes_whole_and_leave_nothing(cluster, client, form):
    rounds, is_over = itertools.count(1), threading.Event()
    done = [0]

    def work():
        while not is_over.is_set():
            try:
                with client.create_composition(SERVICES, volumes=VOLUMES) as app:
                    assert log_of(app) == ["start", "seed"]
                    with app.fork(1)[0] as fork:
                        assert log_of(fork) == ["start", "seed", "start"]
                done[0] = next(rounds)
            except dsec.OutcomeUnknown:  # a step was starting as the agent died
                pass

    roles = form.pick(short=["node", "placement"], long=["node", "node", "placement", "nats"] * 8)
    chance = random.Random(0)
    with client.create_composition(SERVICES, volumes=VOLUMES) as resident:
        with ThreadPoolExecutor() as pool:
            workers = [pool.submit(work) for _ in range(3)]
            try:
                for role in [*roles, None]:
                    goal = done[0] + chance.randint(1, 3)
                    until(lambda g=goal: done[0] >= g or any(w.done() for w in workers), 120)
                    if role:
                        cluster.kill(role)
            finally:
                is_over.set()
            for worker in workers:
                worker.result()
        assert log_of(resident) == ["start", "seed"]
        assert leftovers(cluster, client)
    until(lambda: not leftovers(cluster, client))


def test_a_failed_start_leaves_nothing_though_the_agent_dies(cluster, client):
    failing = "until [ -e /go ]; do sleep 0.02; done; sleep 0.2; echo no schema; exit 3"
    services = SERVICES | {"seed": SERVICES["seed"] | {"command": failing}}
    with ThreadPoolExecutor() as pool:
        creating = pool.submit(client.create_composition, services, volumes=VOLUMES, id="app")
        until(lambda: any(it.service == "seed" and it.main.ready for it in running(client)))
        client.get("app-seed").write("/go", "")
        with agent_away(cluster):
            pass
        with pytest.raises(dsec.InvalidRequest, match=r"(?s)seed.*no schema"):
            creating.result()
    until(lambda: not leftovers(cluster, client))


def running(client):
    return [each for each in client.list_info() if each.main]


def test_a_guest_keeps_its_places_through_a_restart_of_the_agent(cluster, client):
    with client.create_composition(SHOP, volumes=VOLUMES) as app:
        app["db"].start(TICK.format("left"))
        until(lambda: growing(app["db"]) == {"worker", "left"})
        with guest_of(client, app.id, web=web("new"), worker=MEMBER | DATA) as guest:
            with agent_away(cluster):
                pass
            assert guest["worker"].run("wget -qO- web", timeout=20).text == "new\n"
            assert not growing(guest["worker"])
        until(lambda: growing(app["db"]) == {"worker", "left"})
        assert app["db"].run("wget -qO- web", timeout=20).text == "old\n"
    until(lambda: not leftovers(cluster, client))


@pytest.mark.slow
def test_stand_ins_and_files_that_are_set_aside_outlast_restarts_of_the_agent(cluster, client):
    more = {"stand_ins": ["web"], "set_aside": {"data": ["mine"]}}
    with client.create_composition(SHOP, volumes=VOLUMES) as app:
        app["db"].run("cd /data; mkdir __pycache__; touch mine __pycache__/old.pyc")
        with guest_of(client, app.id, web=web("new"), worker=MEMBER | DATA, **more) as guest:
            for answer in ("new\n", "old\n"):
                with agent_away(cluster):
                    pass
                seen = guest["worker"].run("wget -qO- web; ls /data | grep -v worker", timeout=20)
                assert seen.text == answer
                guest["web"].stop()
        assert app["db"].run("cd /data; ls mine __pycache__/old.pyc").exit_code == 0
    until(lambda: not leftovers(cluster, client))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_host_runs_on_wherever_its_guest_is_when_the_agent_dies(cluster, client, seed):
    def visit():
        while not is_over.is_set():
            with guest_of(client, app.id, web=web("new"), worker=MEMBER | DATA):
                pass

    is_over = threading.Event()
    with client.create_composition(SHOP, volumes=VOLUMES) as app, ThreadPoolExecutor() as pool:
        app["db"].start(TICK.format("left"))
        visiting = pool.submit(visit)
        is_over.wait(random.Random(seed).random())
        with agent_away(cluster):
            is_over.set()
        with suppress(dsec.OutcomeUnknown):  # a main process was starting as the agent died
            visiting.result()
        until(lambda: growing(app["db"]) == {"worker", "left"})
        assert app["db"].run("wget -qO- web", timeout=20).text == "old\n"
    until(lambda: not leftovers(cluster, client))
