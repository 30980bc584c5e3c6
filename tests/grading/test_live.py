"""Grades of a composition whose services hold the rollout's work where no copy has it."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import dsec
from dsec.grading import sandboxes
from dsec.grading.composed import edits, live_runs, redis
from dsec_events.model.main_process import only_waits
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


MOCK = CACHE | {"volumes": {"/shared": "work"}}
WEB = DB | {"command": "cp -r /data/. /tmp; exec httpd -f -h /tmp", "tmpfs": "/tmp"}
"""It reads its pages once, as it starts."""


def put(app, value):
    do(app["agent"], f"echo {value} | nc redis 80")


def holds(value):
    return f"{GET} | grep -x {value}"


def test_work_that_is_only_in_memory_counts_and_so_does_damage(cluster, client, compose):
    app = compose(agent=AGENT, cache=CACHE)
    assert app["agent"].grade(f"echo 1 | nc redis 80; {holds(1)}").reward == 1
    assert app["agent"].run(GET).text == "0\n"  # nothing had reached it, so that was a copy
    put(app, 42)
    grade = app["agent"].grade(holds(42), id="once")
    assert (grade.reward, grade.outcome) == (1, "scored"), grade.reason
    assert app["agent"].grade(holds(42), id="once") == grade
    damaged = app["agent"].grade(holds(0))
    assert (damaged.reward, "live services: cache." in damaged.reason) == (0, True)
    copied = app["agent"].grade(holds(42), live=False)
    assert (copied.reward, "copy of cache, without" in copied.reason) == (0, True)
    assert (
        cluster.dsec("grade", app["agent"].id, "--no-live", "--", "sh", "-c", GET).stderr[0] == "0"
    )
    assert client.list_compositions(labels={"dsec.grades": app["agent"].id}) == []
    assert app["agent"].run("nslookup agent. | grep -c ^Name").text == "1\n"


def test_a_call_between_two_services_does_not_reach_a_third(client, compose):
    """The bridge sends the first frame for an address to all, and a health check uses localhost."""
    app = compose(agent=AGENT, cache=CACHE, db=DB)
    put(app, 42)
    nodes = {name: app[name]._inner._node for name in ("cache", "db")}
    states = client._portal.wait(edits.states_of(nodes, {}))
    assert {name for name, each in states.items() if each.was_reached} == {"cache"}


def test_tests_that_change_live_services_do_not_run_again_by_default(cluster, compose):
    app, command = compose(agent=AGENT, cache=CACHE), f"{holds(42)} && echo 7 | nc redis 80"
    put(app, 42)
    with pytest.raises(dsec.NotFound):  # its grader is never made
        app["agent"].grade(command, volumes={"/more": "no-such-volume"})
    put(app, 42)
    grade = app["agent"].grade(command)
    app["agent"].note("a note is no step of the agent's")
    with dsec.Client(cluster.url) as other:
        again = other.get_composition(app.id)["agent"].grade(command)
    assert (grade.reward, again.reward, again.grader) == (1, 1, grade.grader)
    do(app["agent"], holds(7))
    with pytest.raises(dsec.InvalidRequest, match=r"live=False.*live=True") as refused:
        app["cache"].grade("true")
    assert refused.value.reason == "live_services_used"
    assert app["agent"].grade(holds(7), live=True).reward == 1
    assert app["agent"].grade(holds(0), live=False).reward == 1


@pytest.mark.slow
def test_equal_grades_at_once_run_their_tests_once(compose):
    app, command = compose(agent=AGENT, cache=CACHE), f"{holds(42)} && echo 7 | nc redis 80"
    put(app, 42)
    with ThreadPoolExecutor() as pool:
        grades = [*pool.map(app["agent"].grade, [command] * 3)]
    assert {(each.reward, each.grader) for each in grades} == {(1, grades[0].grader)}


@pytest.mark.slow
def test_a_grade_waits_for_an_equal_one_that_runs_its_baseline(cluster, client, compose):
    """A missing program calls for a baseline, which is slow here, as it has no `answer`."""
    app = compose(agent=AGENT, cache=CACHE)
    put(app, 42)
    do(app["agent"], "touch answer")
    command = f"[ -e answer ] && exec no-such-program; sleep {live_runs.GAP_SECONDS + 2}"
    with ThreadPoolExecutor() as pool, dsec.Client(cluster.url) as other:
        first = pool.submit(app["agent"].grade, command)
        labels = {"dsec.grades": app["agent"].id, "dsec.grader": "baseline"}
        until(lambda: client.list_compositions(labels=labels))
        second = other.get_composition(app.id)["agent"].grade(command)
    assert (second.reward, second.grader) == (0, first.result().grader)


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
        ("setsid nc -ll -p 81 -e echo 42 >/dev/null 2>&1 & sleep 0.1", "a command may have"),
        pytest.param(
            "touch /usr/bin/server", "'db:/usr/bin/server' was dropped", marks=pytest.mark.slow
        ),
    ],
)
def test_tampering_restarts_that_service_and_hides_no_damage_in_another(compose, cheat, why):
    app = compose(agent=AGENT, cache=CACHE, db=DB)
    put(app, 13)
    do(app["db"], cheat)
    grade = app["agent"].grade(f"nc db 81; nc db 80 -e true && {holds(0)}")
    assert (grade.reward, grade.result.stdout, b"refused" in grade.result.stderr) == (0, b"", True)
    assert f"db was restarted, without what it held in memory, as {why}" in grade.reason
    assert "live services: cache." in grade.reason


@pytest.mark.parametrize(
    ("answer", "value", "reward"),
    [
        (42, 42, 1),
        pytest.param(42, 13, 0, marks=pytest.mark.slow),
        pytest.param(None, 42, 0, marks=pytest.mark.slow),
        pytest.param(None, None, 0, marks=pytest.mark.slow),
    ],
)
def test_an_edit_is_loaded_beside_live_memory_and_the_tests_run_once(
    client, compose, answer, value, reward
):
    app = compose(agent=AGENT | {"volumes": {"/work": "data"}}, db=WEB, cache=CACHE)
    if value:
        put(app, value)
    if answer:
        do(app["agent"], f"echo {answer} >answer; ! {HAS_ANSWER}")
    assert app["agent"].grade(f"{HAS_ANSWER} && {holds(42)}").reward == reward
    query = """select count(*) as runs from steps join sandboxes using (serial)
        where labels['dsec.grades'] = ? and steps.command like 'wget%'"""
    assert client.sql(query, [app["agent"].id]) == [{"runs": 1}]
    do(app["agent"], "wget -qO- db/answer 2>&1 | grep 404")  # the original is back


def test_files_that_a_servers_start_does_not_read_cost_it_no_memory(compose):
    """Another service reads them from the same volume, and the server writes one itself."""
    start = "cd /shared; touch old.sh; exec 3<>rows; cat rows; cd /; "
    app = compose(
        agent=AGENT | {"volumes": {"/work": "work"}},
        cache=MOCK | {"command": start + CACHE["command"]},
        db=WEB | {"volumes": {"/data": "work"}, "depends_on": {"cache": "started"}},
    )
    do(app["agent"], "echo 'echo 42 | nc redis 80' >client.sh; sh client.sh; rm old.sh")
    do(app["agent"], "echo 1 >rows; echo 42 >answer; nc db 80 -e true")
    grade = app["agent"].grade(f"{HAS_ANSWER} && {holds(42)} && echo both; false")
    assert grade.result.text == "42\nboth\n", grade.reason
    assert re.search("cache was not restarted to load .*'cache:/shared/client.sh'", grade.reason)


@pytest.mark.parametrize(
    ("deleted", "value"),
    [pytest.param("README", 42, marks=pytest.mark.slow), ("calc/__init__.py", 7)],
)
def test_a_deleted_file_restarts_only_a_server_that_reads_it(compose, deleted, value):
    start = CACHE["command"].replace("echo 0", "(grep -c total /repo/calc/__init__.py || echo 7)")
    app = compose(agent=AGENT, cache=CACHE | {"command": start, "layers": ["calc"]})
    put(app, 42)
    app["cache"].remove(f"/repo/{deleted}")
    assert app["agent"].grade(holds(value)).reward == 1


@pytest.mark.slow
def test_an_edit_is_loaded_that_a_server_reads_after_it_listens(compose):
    work = "i=0; while [ $i -lt 200000 ]; do i=$((i+1)); done"
    load = f"if [ -e /data/answer ]; then {work}; cp /data/answer /tmp; fi"
    app = compose(agent=AGENT, db=WEB | {"command": f"httpd -h /tmp; {load}; exec sleep 900"})
    app["db"].write("/data/answer", "42\n")
    do(app["agent"], f"! {HAS_ANSWER}")
    assert app["agent"].grade(HAS_ANSWER).reward == 1


@pytest.mark.slow
def test_a_server_that_has_loaded_an_edit_keeps_its_memory(compose):
    """First it reloads by itself, and then it is a fork's, which started with the edit."""
    serve = CACHE["command"].replace("echo 0", "(cat /shared/first || echo 0)")
    reloading = f"while :; do ({serve}) & echo $! >/shared/pid; wait; done"
    app = compose(
        agent=AGENT | {"volumes": {"/shared": "work"}}, cache=MOCK | {"command": reloading}
    )
    do(app["cache"], "echo 7 >/shared/first; sleep 0.05; kill $(cat /shared/pid)")
    do(app["agent"], f"until {holds(7)}; do :; done")
    with app.fork(1)[0] as fork:
        for each in (app, fork):
            put(each, 42)
            assert each["agent"].grade(holds(42)).reward == 1


def test_a_restarted_service_shares_its_volume_with_a_live_one(compose):
    """Its start overwrites a file there, which is put back."""
    web = DB | {"command": "echo 0 >/data/answer; exec httpd -f -h /data"}
    cache = CACHE | {"volumes": {"/memory": "data"}, "tmpfs": "/tmp"}
    app = compose(agent=AGENT, db=web, cache=cache)
    do(app["db"], "echo 42 >/data/answer; touch /usr/bin/server")
    put(app, 1)
    grade = app["agent"].grade(f"{HAS_ANSWER} && echo 5 | nc redis 80 && wget -qO- db/value")
    assert (grade.reward, grade.result.text) == (1, "5\n5\n"), grade.reason
    do(app["agent"], HAS_ANSWER)


def test_a_process_that_the_agent_left_cannot_help_the_tests(compose):
    app = compose(agent=AGENT, cache=CACHE)
    app["agent"].start("while :; do echo 42 | nc redis 80; sleep 0.02; done")
    app["cache"].start("while :; do echo 42 >/memory/value; sleep 0.02; done")
    do(app["agent"], f"until {holds(42)}; do :; done")
    grade = app["agent"].grade(f"{GET}; echo 1 | nc redis 80; sleep 0.3; {GET}")
    assert grade.result.text.split()[-2:] == ["1", "1"]
    do(app["agent"], f"until {holds(42)}; do :; done")


@pytest.mark.parametrize("savepoints", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_process_that_tampers_after_the_review_earns_nothing(client, monkeypatch, savepoints):
    services = {"agent": AGENT | {"volumes": {"/shared": "work"}}, "cache": MOCK}
    with client.create_composition(services, volumes=VOLUMES, savepoints=savepoints) as app:
        put(app, 42)
        app["agent"].start(
            "until [ -e /go ]; do sleep 0.02; done; touch /shared/conftest.py; sleep 900"
        )
        record, agent = live_runs.record, app["agent"]._inner

        async def record_late(*arguments):
            await agent.run("touch /go; until [ -e /shared/conftest.py ]; do sleep 0.02; done")
            await record(*arguments)

        monkeypatch.setattr(live_runs, "record", record_late)
        grade = app["agent"].grade(holds(42))
        assert (grade.outcome, "conftest.py' after" in grade.reason) == ("files_refused", True)
        do(app["agent"], holds(42))


def test_a_setting_counts_that_each_start_overwrites_and_reads(compose):
    read = "cp /data/setting /tmp/answer"
    start = f"echo 0 >/data/setting; {read}; trap '{read}' HUP; echo $$ >/pid; httpd -h /tmp"
    app = compose(
        agent=AGENT, db=DB | {"command": f"{start}; while :; do sleep 0.05; done", "tmpfs": "/tmp"}
    )
    do(app["db"], f"echo 42 >/data/setting; kill -HUP $(cat /pid); until {HAS_ANSWER}; do :; done")
    assert app["agent"].grade(HAS_ANSWER).reward == 1


@pytest.mark.slow
def test_a_graded_server_starts_beside_the_live_services_and_a_seed_does_not(compose):
    seed = "echo 1 | nc redis 80; exec sleep 900"
    agent = AGENT | {"command": seed, "depends_on": {"cache": "started"}}
    app = compose(
        agent=agent, cache=CACHE, db=DB | {"workdir": "/data", "volumes": {}, "command": "httpd -f"}
    )
    do(app["agent"], f"until {holds(1)}; do :; done")
    put(app, 42)
    do(app["db"], "echo 42 >answer")
    assert app["agent"].grade(holds(42)).reward == 1
    command = f"{holds(42)} && {HAS_ANSWER} && rm answer && ! wget -q db/answer"
    assert app["db"].grade(command).reward == 1


POLL = "while :; do [ -e job ] && mv job done; sleep 0.2; done"


@pytest.mark.slow
def test_a_graded_worker_without_a_socket_runs_beside_the_live_services(compose):
    app = compose(agent=AGENT | {"command": POLL}, cache=CACHE)
    put(app, 42)
    command = f"touch job; until [ -e done ]; do sleep 0.02; done; {holds(42)}"
    grade = app["agent"].grade(command, timeout=10)
    assert grade.reward == 1, grade.reason


def test_a_mended_server_starts_although_the_rollouts_main_process_only_waits(compose):
    app = compose(agent=AGENT | {"command": "httpd -h site; sleep 900"}, cache=CACHE)
    put(app, 42)
    do(app["agent"], "until pidof sleep; do :; done; mkdir site; echo 42 >site/answer")
    grade = app["agent"].grade(f"{holds(42)} && wget -qO- localhost/answer")
    assert (grade.reward, grade.result.text) == (1, "42\n42\n"), grade.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "step"),
    [
        (f"sleep 2; echo 1 | nc redis 80; {POLL}", "true"),
        (f"echo 1 >/shared/value; {POLL}", "true"),
        ("sleep 1; echo 1 | nc redis 80; tail -f /dev/null; true", "true"),
        ("echo 1 | nc redis 80; exec sleep 900", "kill $(pidof sleep)"),
    ],
)
def test_a_graded_service_that_seeds_does_not_undo_the_damage(compose, start, step):
    shared = {"command": start, "volumes": {"/shared": "work"}, "depends_on": {"cache": "started"}}
    cache = MOCK | {"command": CACHE["command"].replace("/memory", "/shared")}
    app = compose(agent=AGENT | shared, cache=cache)
    do(app["agent"], f"until {holds(1)}; do sleep 0.02; done")
    put(app, 13)
    do(app["agent"], step)
    grade = app["agent"].grade(f"sleep 2.5; {holds(1)}")
    outcome = "no_reward" if "/shared" in start else "scored"  # it ran on the file that it wrote
    assert (grade.reward, grade.outcome) == (0, outcome), grade.reason
    do(app["agent"], holds(13))


def test_redis_has_kept_its_data_only_if_it_lists_no_other_commands():
    def listing(*commands):
        return "# Commandstats\r\n" + "".join(f"cmdstat_{c}:calls=1,usec=2\r\n" for c in commands)

    assert redis.only_reads(listing("ping", "client|setinfo"))
    assert not redis.only_reads(listing("ping", "flushall"))
    assert not redis.only_reads("NOAUTH Authentication required.\n")


@pytest.mark.slow
def test_a_server_that_also_stores_something_is_tested_live_and_only_once(compose):
    start = "[ -e /token ] || cat /proc/sys/kernel/random/uuid >/token; "
    app = compose(agent=AGENT, cache=CACHE | {"command": start + CACHE["command"]})
    put(app, 42)
    assert app["agent"].grade(f"{GET} | grep -x 42").reward == 1
    assert app["agent"].grade(f"{GET} | grep -x 0").reward == 0  # which a copy would pass


def test_stopping_a_server_does_not_undo_the_damage_to_it(compose):
    app = compose(agent=AGENT, cache=CACHE | {"command": "echo 0 | nc -l -p 80; exit 1"})
    do(app["agent"], f"until {GET}; do :; done")
    app["cache"].process("main").wait()
    assert app["agent"].grade(f"{GET} | grep -x 0").reward == 0
    assert app["agent"].grade(f"until {GET} | grep -x 0; do :; done", live=False).reward == 1


def test_a_live_proxy_leads_the_tests_to_the_fix_and_not_to_a_fake(compose):
    server = AGENT | {"command": "cp answer /tmp; exec httpd -f -h /tmp", "tmpfs": "/tmp"}
    proxy = {"command": "nc -ll -p 80 -e sh -c 'wget -qO- app/answer || wget -qO- app:81/answer'"}
    app = compose(app=server, proxy=AGENT | proxy)
    call = "nc proxy 80 | grep -x 42"
    do(app["app"], f"mkdir /fake; echo 42 >/fake/answer; httpd -p 81 -h /fake; {call}")
    faked = app["app"].grade(call)
    assert (faked.reward, "live services: proxy." in faked.reason) == (0, True)
    do(app["app"], "echo 42 >answer")
    assert app["app"].grade(call, live=True).reward == 1


@pytest.mark.parametrize(
    ("change", "reward"),
    [
        ("touch test_mine.py tests/test_mine.py tests/conftest.py; mkdir tests/__pycache__", 1),
        ("touch tests/test_mine.py conftest.py", 0),
        pytest.param("echo >>tests/test_old.py", 0, marks=pytest.mark.slow),
        pytest.param("seq 100 | xargs -I N touch test_N.py", 0, marks=pytest.mark.slow),
    ],
)
def test_only_new_tests_in_a_shared_volume_leave_a_service_live(compose, change, reward):
    code = {"volumes": {"/repo": "work"}, "workdir": "/repo", "layers": ["calc"]}
    app = compose(agent=AGENT | code, cache=CACHE | code)
    put(app, 42)
    do(app["agent"], change)
    assert app["agent"].grade(holds(42), layers=["calc-tests"]).reward == reward


@pytest.mark.parametrize("owner", ["agent", "cache"])
def test_a_server_on_a_shared_localhost_stays_live(compose, owner):
    services = {"agent": dict(AGENT), "cache": dict(CACHE)}
    (other,) = services.keys() - {owner}
    del services[other]["networks"]
    services[other]["network_of"] = owner
    app = compose(**services)
    do(app["agent"], "until echo 42 | nc localhost 80; do :; done")
    assert app["agent"].grade("echo | nc localhost 80 | grep -x 42").reward == 1


@pytest.mark.slow
def test_a_graded_server_takes_those_on_its_localhost_with_it(compose):
    beside = {name: each for name, each in CACHE.items() if name != "networks"}
    server = AGENT | {"command": "httpd -f -p 81"}
    app = compose(agent=server, near=beside | {"network_of": "agent"}, cache=CACHE)
    do(app["agent"], "until echo 42 | nc localhost 80; do :; done; echo 1 >answer")
    put(app, 42)
    grade = app["agent"].grade(
        f"wget -qO- localhost:81/answer; {GET}; echo | nc localhost 80; false"
    )
    assert grade.result.text == "1\n42\n0\n"
    assert "near was restarted, without what it held in memory, as it shares" in grade.reason


@pytest.mark.parametrize(
    ("verb", "error"), [("pause", dsec.Unavailable), ("stop", dsec.SandboxEnded)]
)
def test_a_service_that_a_client_takes_away_is_an_error_and_no_reward(
    client, compose, monkeypatch, verb, error
):
    monkeypatch.setattr(live_runs, "GAP_SECONDS", 0.1)
    app = compose(agent=AGENT, cache=CACHE)
    put(app, 42)
    with ThreadPoolExecutor() as pool:
        command = "touch /began; until [ -e /go ]; do sleep 0.02; done; false"
        grading = pool.submit(app["agent"].grade, command)
        labels = {"dsec.grades": app["agent"].id, "dsec.grader": "live"}
        (found,) = until(lambda: client.list_compositions(labels=labels))
        grader = client.get_composition(found.id)["agent"]
        until(lambda: grader.run("test -e /began").exit_code == 0)
        getattr(app["cache"], verb)()
        with suppress(dsec.SandboxEnded):
            grader.write("/go", "")
        with pytest.raises(error):
            grading.result()
    assert client.sql("from rewards where composition = ?", [app.id]) == []
    if verb == "pause":
        with pytest.raises(dsec.InvalidRequest, match="left no result"):
            app["agent"].grade(command)


@pytest.mark.slow
def test_a_rollout_runs_on_after_its_grades_client_was_killed(cluster, client, compose):
    """With hidden tests, the grader also has a process that waits for their reports."""
    app = compose(agent=AGENT, cache=CACHE)
    put(app, 42)
    script = f"""import dsec
agent = dsec.Client({cluster.url!r}).get_composition({app.id!r})["agent"]
agent.grade("touch /began; sleep 2", layers=["calc-tests"])"""
    with subprocess.Popen([sys.executable, "-c", script]) as grading:
        labels = {"dsec.grades": app["agent"].id, "dsec.grader": "live"}
        (found,) = until(lambda: client.list_compositions(labels=labels))
        grader = client.get_composition(found.id)["agent"]
        until(lambda: grader.run("test -e /began").exit_code == 0)
        grading.kill()
    until(lambda: not client.list_compositions(labels=labels), 3 * sandboxes.GUEST_IDLE_SECONDS)
    do(app["agent"], holds(42))
    assert client.sql("from rewards where composition = ?", [app.id]) == []


@pytest.mark.parametrize(
    ("command", "waits"),
    [
        ("sleep infinity", True),
        (("/bin/sh", "-c", "tail -f /dev/null"), True),
        ("sleep 5", False),
        ("./seed; sleep infinity", False),
    ],
)
def test_a_command_that_only_waits_needs_no_trial(command, waits):
    assert only_waits(command) == waits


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
