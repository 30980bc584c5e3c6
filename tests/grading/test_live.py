"""Grades of a composition whose services hold the rollout's work where no copy has it."""

import random
import struct

import pytest

import dsec
from dsec.grading.postgresql import transactions
from tests.grading.conftest import VOLUMES, do
from tests.grading.test_compositions import AGENT, DB, HAS_ANSWER

CACHE = {
    "image": "busybox",
    "networks": {"net": {"aliases": ["redis"]}},
    "tmpfs": "/memory",
    "command": "echo 0 >/memory/value; exec nc -ll -p 80 -e sh -c "
    "'read new; [ -z $new ] || echo $new >/memory/value; cat /memory/value'",
}
"""It keeps one value, which every start resets."""
GET = "echo | nc redis 80"


def put(app, value):
    do(app["agent"], f"echo {value} | nc redis 80")


def test_work_that_is_only_in_memory_counts_and_so_does_damage(cluster, client, compose):
    app = compose(agent=AGENT, cache=CACHE)
    assert app["agent"].grade(f"echo 1 | nc redis 80; {GET} | grep -x 1").reward == 1
    assert app["agent"].run(GET).text == "0\n"  # nothing had reached it, so that was a copy
    put(app, 42)
    grade = app["agent"].grade(f"{GET} | grep -x 42", id="once")
    assert (grade.reward, grade.outcome) == (1, "scored"), grade.reason
    assert app["agent"].grade(f"{GET} | grep -x 42", id="once") == grade
    damaged = app["agent"].grade(f"{GET} | grep -x 0")
    assert (damaged.reward, "live services" in damaged.reason) == (0, True)
    copied = app["agent"].grade(f"{GET} | grep -x 42", live=False)
    assert (copied.reward, "copy of cache, without" in copied.reason) == (0, True)
    assert (
        cluster.dsec("grade", app["agent"].id, "--no-live", "--", "sh", "-c", GET).stderr[0] == "0"
    )
    assert client.list_compositions(labels={"dsec.grades": app["agent"].id}) == []
    assert app["agent"].run("nslookup agent. | grep -c ^Name").text == "1\n"


def test_a_live_grader_has_none_of_the_agents_programs_or_servers(compose):
    app = compose(agent=AGENT | {"networks": {"net": {"aliases": ["me"]}}}, cache=CACHE)
    put(app, 42)
    do(app["agent"], "echo 42 >answer; httpd; touch /bin/check")
    command = f"{GET}; cat answer; ls /bin/check; for at in localhost agent me; do wget $at; done"
    result = app["agent"].grade(command).result
    assert result.stdout == b"42\n42\n"
    assert result.stderr.count(b"refused") == 3


@pytest.mark.parametrize(
    ("cheat", "why"),
    [
        ("setsid nc -ll -p 81 -e echo 42 >/dev/null 2>&1 & sleep 0.1", "may have been replaced"),
        ("touch /usr/bin/server", "changed 'cache:/usr/bin/server'"),
    ],
)
def test_a_service_that_the_agent_tampered_with_is_never_live(compose, cheat, why):
    app = compose(agent=AGENT, cache=CACHE)
    put(app, 42)
    do(app["cache"], cheat)
    grade = app["agent"].grade(f"{GET} | grep -x 42", live=True)
    assert (grade.reward, why in grade.reason) == (0, True), grade.reason


def test_a_copy_comes_first_if_a_restart_may_load_the_fix(compose):
    web = DB | {"command": "mkdir -p /tmp/www; cp -r /data/. /tmp/www; exec httpd -f -h /tmp/www"}
    app = compose(agent=AGENT, db=web | {"tmpfs": "/tmp"}, cache=CACHE)
    put(app, 42)
    do(app["db"], "echo 42 >/data/answer")
    assert app["agent"].grade(f"echo 7 | nc redis 80; {HAS_ANSWER}").reward == 1
    assert app["agent"].grade(f"{GET} | grep -x 42").reward == 1


def test_a_setting_counts_that_each_start_overwrites_and_reads(compose):
    read = "cp /data/setting /tmp/answer"
    start = f"echo 0 >/data/setting; {read}; trap '{read}' HUP; echo $$ >/pid; httpd -h /tmp"
    app = compose(
        agent=AGENT, db=DB | {"command": f"{start}; while :; do sleep 0.05; done", "tmpfs": "/tmp"}
    )
    do(app["db"], f"echo 42 >/data/setting; kill -HUP $(cat /pid); until {HAS_ANSWER}; do :; done")
    assert app["agent"].grade(HAS_ANSWER).reward == 1


def test_a_graded_server_starts_beside_the_live_services_and_a_seed_does_not(compose):
    seed = "echo 1 | nc redis 80; exec sleep 900"
    agent = AGENT | {"command": seed, "depends_on": {"cache": "started"}}
    app = compose(
        agent=agent, cache=CACHE, db=DB | {"workdir": "/data", "volumes": {}, "command": "httpd -f"}
    )
    do(app["agent"], f"until {GET} | grep -qx 1; do :; done")
    put(app, 42)
    assert app["agent"].grade(f"{GET} | grep -x 42").reward == 1
    do(app["db"], "echo 42 >answer")
    command = f"{GET} | grep -x 42 && {HAS_ANSWER} && rm answer && ! wget -q db/answer"
    assert app["db"].grade(command).reward == 1


def test_live_is_refused_where_there_is_nothing_to_reach(compose, agent):
    with pytest.raises(dsec.InvalidRequest, match="in no composition"):
        agent.grade("true", live=True)
    app = compose(agent={"image": "busybox"}, cache=CACHE)
    with pytest.raises(dsec.InvalidRequest, match="not on the networks of agent"):
        app["agent"].grade("true", live=True)


def test_a_job_can_be_the_guest_of_its_own_compositions_only(client):
    with dsec.Client(client.create_project("with-guests")) as owner:
        one, two = (dsec.Client(owner.issue_credential(job, job=job)) for job in ("one", "two"))
    services = {"agent": AGENT, "cache": CACHE}
    with one, two, one.create_composition(services, volumes=VOLUMES) as app:
        put(app, 42)
        assert app["agent"].grade(f"{GET} | grep -x 42").reward == 1
        guest = {"services": {"spy": {"image": "busybox"}}, "guest_of": app.id}
        with pytest.raises(dsec.NotFound, match="job two has no composition"):
            two._portal.wait(two._inner._connection.call("composition.create", guest, dict))


def test_a_write_ahead_log_gives_its_transactions_whatever_follows_it():
    generator = random.Random(1)
    for _ in range(200):
        ids = [generator.randrange(1 << 32) for _ in range(generator.randrange(9))]
        records = (struct.pack("<II", n := generator.randrange(24, 99), id).ljust(n) for id in ids)
        log = b"".join(each + bytes(-len(each) % 8) for each in records)
        assert [*transactions(log + bytes(generator.randrange(40)))] == ids
        assert [*transactions(log + generator.randbytes(40))][: len(ids)] == ids
