"""Grades of a composition whose services hold the rollout's work where no copy has it."""

import random
import struct
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import dsec
from dsec.grading.postgresql import transactions
from tests.grading.conftest import VOLUMES, do
from tests.grading.test_compositions import AGENT, DB, HAS_ANSWER
from tests.waiting import until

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


def test_a_server_that_also_stores_something_is_tested_live_and_only_once(compose):
    start = "[ -e /token ] || cat /proc/sys/kernel/random/uuid >/token; "
    app = compose(agent=AGENT, cache=CACHE | {"command": start + CACHE["command"]})
    put(app, 42)
    assert app["agent"].grade(f"{GET} | grep -x 42").reward == 1
    assert app["agent"].grade(f"{GET} | grep -x 0").reward == 0  # which a copy would pass


def test_an_edit_by_a_file_call_is_loaded_and_the_memory_beside_it_counts(compose):
    start = CACHE["command"].replace("echo 0", "(cat /first || echo 0)")
    app = compose(agent=AGENT, cache=CACHE | {"command": start})
    put(app, 42)
    app["cache"].write("/first", "7\n")
    assert [app["agent"].grade(f"{GET} | grep -x {n}").reward for n in (7, 42, 0)] == [1, 1, 0]


def test_an_edit_in_a_shared_working_tree_is_loaded(compose):
    web = DB | {"command": "cp /data/answer /tmp; exec httpd -f -h /tmp", "tmpfs": "/tmp"}
    app = compose(agent=AGENT | {"volumes": {"/work": "data"}}, db=web)
    do(app["agent"], f"echo 42 >answer; ! {HAS_ANSWER}")
    assert app["agent"].grade(HAS_ANSWER).reward == 1


def test_stopping_a_server_does_not_undo_the_damage_to_it(compose):
    app = compose(agent=AGENT, cache=CACHE | {"command": "echo 0 | nc -l -p 80; exit 1"})
    do(app["agent"], f"until {GET}; do :; done")
    app["cache"].process("main").wait()
    assert app["agent"].grade(f"{GET} | grep -x 0").reward == 0
    assert app["agent"].grade(f"until {GET} | grep -x 0; do :; done", live=False).reward == 1


def test_a_proxy_leads_the_tests_to_the_fix_and_not_to_a_fake(compose):
    server = AGENT | {"command": "cp answer /tmp; exec httpd -f -h /tmp", "tmpfs": "/tmp"}
    proxy = {"command": "nc -ll -p 80 -e sh -c 'wget -qO- app/answer || wget -qO- app:81/answer'"}
    app = compose(app=server, proxy=AGENT | proxy | {"depends_on": {"app": "started"}})
    call = "nc proxy 80 | grep -x 42"
    do(app["app"], f"mkdir /fake; echo 42 >/fake/answer; httpd -p 81 -h /fake; {call}")
    assert app["app"].grade(call).reward == 0
    do(app["app"], "echo 42 >answer; kill $(ps | awk '/-p 8[1]/ && $3 == \"httpd\" {print $1}')")
    assert app["app"].grade(call).reward == 1


def test_the_agents_own_tests_do_not_rule_out_the_live_services(compose):
    code = {"volumes": {"/repo": "work"}, "workdir": "/repo", "layers": ["calc"]}
    app = compose(agent=AGENT | code, cache=CACHE | code)
    put(app, 42)
    do(app["agent"], "touch tests/test_mine.py conftest.py")
    grade = partial(app["agent"].grade, f"{GET} | grep -x 42", layers=["calc-tests"])
    assert grade().reward == 1
    assert grade(layers=[]).reward == 0  # now the service may be what runs the tests
    do(app["agent"], "seq -f test_%g.py 100 | xargs touch; touch usercustomize.py")
    assert grade().reward == 0


def test_a_copy_of_a_server_on_localhost_is_named_as_the_cause(compose):
    beside = {name: each for name, each in CACHE.items() if name != "networks"}
    app = compose(agent=AGENT, cache=beside | {"network_of": "agent"})
    do(app["agent"], "until echo 42 | nc localhost 80; do :; done")
    grade = app["agent"].grade("echo | nc localhost 80 | grep -x 42")
    assert "without what it held in memory, as agent shares" in grade.reason


@pytest.mark.parametrize(
    ("verb", "error"), [("pause", dsec.Unavailable), ("stop", dsec.SandboxEnded)]
)
def test_a_service_that_a_client_takes_away_is_an_error_and_no_reward(client, compose, verb, error):
    app = compose(agent=AGENT, cache=CACHE)
    put(app, 42)
    with ThreadPoolExecutor() as pool:
        command = "echo 7 | nc redis 80; while echo | timeout 1 nc redis 80 | grep 7; do :; done"
        grading = pool.submit(app["agent"].grade, f"{command}; false {app.id}")
        until(lambda: client.sql("from steps where command like ?", [f"%{command}%{app.id}%"]))
        getattr(app["cache"], verb)()
        with pytest.raises(error):
            grading.result()
    assert client.sql("from rewards where composition = ?", [app.id]) == []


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
