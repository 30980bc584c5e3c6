"""Grades in which the start of a restarted service calls one that stays live."""

import asyncio
from functools import partial

import pytest

from dsec.grading import sandboxes
from dsec.grading.composed import start
from tests.grading.conftest import do
from tests.grading.test_compositions import AGENT
from tests.grading.test_live import CACHE, GET, MOCK, holds, put

SEED = "until echo 1 | nc redis 80; do :; done"
SERVER = AGENT | {"command": f"{SEED}; exec httpd -f"}


def seeded(compose, **services):
    app = compose(**{"cache": CACHE} | services)
    do(app["agent"], f"until {holds(1)}; do sleep 0.02; done")
    return app


def test_a_seed_in_a_servers_start_hides_neither_damage_nor_work(compose):
    app = seeded(compose, agent=SERVER)
    put(app, 13)
    grade = app["agent"].grade(f"nc localhost 80 -e true && {GET} && {holds(1)}")
    assert (grade.reward, grade.outcome, grade.result.text) == (0, "scored", "13\n"), grade.reason
    assert "The start of agent called a copy of cache" in grade.reason
    do(app["agent"], holds(13))


@pytest.mark.slow
def test_a_seed_reaches_no_live_service_through_another(compose):
    """The store keeps its value in a volume, of which its stand-in needs a copy."""
    api = AGENT | {"command": "nc -ll -p 80 -e sh -c 'read new; echo $new | nc redis 80'"}
    server = AGENT | {"command": "until echo 1 | nc api 80 | grep 1; do :; done; exec httpd -f"}
    cache = MOCK | {"command": CACHE["command"].replace("/memory", "/shared")}
    app = seeded(compose, agent=server, api=api, cache=cache)
    put(app, 42)
    assert app["agent"].grade(f"echo | nc api 80 | grep -x 42 && {holds(42)}").reward == 1


@pytest.mark.slow
def test_a_graded_worker_runs_although_its_start_seeds(compose):
    work = "while :; do [ -e job ] && mv job done; sleep 0.2; done"
    app = seeded(compose, agent=AGENT | {"command": f"{SEED}; {work}"})
    put(app, 42)
    command = f"touch job; until [ -e done ]; do sleep 0.02; done; {holds(42)}"
    grade = app["agent"].grade(command, timeout=5)
    assert grade.reward == 1, grade.reason


@pytest.mark.slow
def test_a_seed_that_fails_on_seeded_data_still_starts(compose):
    start = f"until {GET}; do :; done; {holds(0)} && echo 1 | nc redis 80 && exec httpd -f"
    server = AGENT | {"command": start, "healthcheck": "nc localhost 80 -e true"}
    app = seeded(compose, agent=server)
    put(app, 42)
    grade = app["agent"].grade(holds(42))
    assert grade.reward == 1, grade.reason


@pytest.mark.slow
def test_a_start_that_fails_only_beside_the_live_services_is_not_blamed_on_the_files(compose):
    """The original holds a lock in the volume that it shares with a live service."""
    start = """import fcntl, socket, time
fcntl.flock(lock := open("/shared/lock", "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
server = socket.create_server(("", 80)); time.sleep(900)"""
    server = {"image": "python", "command": ["python3", "-c", start]}
    server["healthcheck"] = "grep -q :0050 /proc/net/tcp"
    app = compose(agent=AGENT | server | {"volumes": {"/shared": "work"}}, cache=MOCK)
    do(app["cache"], "true")
    grade = app["agent"].grade("true", id="once")
    assert (grade.outcome, "beside the live" in grade.reason) == ("no_reward", True), grade.reason
    assert app["agent"].grade("true", id="once") == grade


@pytest.mark.slow
@pytest.mark.parametrize(
    ("then", "restart", "value", "verdict"),
    [
        ("exit 1", "no", 42, (0, "no_reward")),
        ("exit 1", "always", 1, (0, "no_reward")),
        ("exec nc redis 81 -e cat", "no", 42, (1, "scored")),
    ],
)
def test_a_service_gets_a_verdict_only_if_it_survives_the_switch(
    compose, then, restart, value, verdict
):
    """The second passes only because its restart has seeded the live service."""
    cache = CACHE | {"command": f"nc -ll -p 81 -e cat & {CACHE['command']}"}
    start = f"{SEED}; httpd; nc redis 81 -e cat; until {GET}; do :; done; {then}"
    app = seeded(compose, agent=AGENT | {"command": start, "restart": restart}, cache=cache)
    put(app, 42)
    grade = app["agent"].grade(f"sleep 3; nc localhost 80 -e true && {holds(value)} && pidof cat")
    assert (grade.reward, grade.outcome) == verdict, grade.reason


@pytest.mark.slow
def test_a_connection_that_the_agent_adds_to_a_start_puts_no_failure_in_doubt(compose):
    cache = CACHE | {"command": f"nc -ll -p 81 -e cat & {CACHE['command']}"}
    server = AGENT | {"command": f"until {GET}; do :; done; sh extra & exec httpd -f"}
    app = compose(agent=server, cache=cache)
    do(app["agent"], f"echo 'nc redis 81 -e cat' >extra; until {GET}; do :; done")
    grade = app["agent"].grade("false")
    assert (grade.outcome, "against the live cache" in grade.reason) == ("scored", True), (
        grade.reason
    )


@pytest.mark.slow
def test_a_seed_of_a_service_on_the_graders_localhost_earns_nothing(compose):
    """No copy can stand in for that service."""
    agent = {"image": "busybox", "workdir": "/work", "network_of": "cache"}
    app = seeded(compose, agent=agent, web=SERVER)
    put(app, 13)
    do(app["web"], "touch /usr/bin/server")
    grade = app["agent"].grade(holds(1))
    assert (grade.reward, grade.outcome) == (0, "no_reward"), grade.reason


@pytest.mark.slow
def test_a_guest_outlives_its_short_idle_timeout_while_its_client_works(compose, monkeypatch):
    async def review_slowly(*_):
        await asyncio.sleep(6)

    monkeypatch.setattr(sandboxes, "GUEST_IDLE_SECONDS", 1.0)
    monkeypatch.setattr(start, "_review_again", review_slowly)
    app = compose(agent=AGENT, cache=CACHE)
    put(app, 42)
    assert app["agent"].grade(holds(42)).reward == 1


@pytest.mark.slow
def test_a_failure_at_a_step_is_no_verdict_if_a_server_may_have_held_the_work(client):
    with client.create_composition({"agent": AGENT, "cache": CACHE}, savepoints=True) as app:
        step = app["agent"].run("until echo 42 | nc redis 80; do :; done; touch done").step
    grade = partial(app["agent"].grade, holds(42))
    doubted = grade(at=step)
    assert (doubted.outcome, "copy of cache, without" in doubted.reason) == ("no_reward", True)
    assert [each.outcome for each in (grade(at=0), grade(at=step, live=False))] == ["scored"] * 2
    assert app["agent"].grade("test -e done", at=step).reward == 1


@pytest.mark.slow
def test_a_seed_that_waits_behind_its_server_hides_no_damage(compose):
    app = seeded(compose, agent=AGENT | {"command": f"(sleep 2; {SEED}) & exec httpd -f"})
    put(app, 13)
    grade = app["agent"].grade(f"sleep 3; {holds(1)}")
    assert (grade.reward, grade.outcome) == (0, "scored"), grade.reason


@pytest.mark.slow
def test_a_seed_through_a_shared_localhost_earns_nothing(compose):
    seed = "until echo 1 | nc localhost 80; do :; done; exec sleep 900"
    worker = {"image": "busybox", "network_of": "cache", "command": seed}
    app = seeded(compose, agent=AGENT, worker=worker)
    put(app, 13)
    do(app["worker"], "touch /usr/bin/server")
    grade = app["agent"].grade(holds(1))
    assert (grade.reward, grade.outcome) == (0, "no_reward"), grade.reason
