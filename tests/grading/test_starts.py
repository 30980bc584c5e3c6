"""Grades of a composition whose main process writes its data anew at each start."""

import pytest

from dsec.grading.composed.rewrites import _is_from
from dsec_events.api.grading_calls import ListPorts, MainPorts
from dsec_events.api.node_calls import Entry
from tests.grading.conftest import do
from tests.grading.test_compositions import AGENT, DB, HAS_ANSWER
from tests.waiting import until

SERVE = "exec httpd -f -h /data"


@pytest.mark.parametrize(
    ("start", "volumes"),
    [
        ("echo 0 >/data/answer; touch /data/bug", {"/data": "data/part"}),
        pytest.param("rm -rf /data; mkdir /data; touch /data/bug", {}, marks=pytest.mark.slow),
        pytest.param(
            "cat /proc/sys/kernel/random/uuid >/data/answer; touch /data/bug",
            {"/data": "data"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_fix_counts_although_the_start_overwrites_it(compose, start, volumes):
    app = compose(agent=AGENT, db=DB | {"command": f"{start}; {SERVE}", "volumes": volumes})
    command = f"{HAS_ANSWER} && ! wget -qO- db/bug"
    do(app["db"], "echo 42 >/data/answer; rm /data/bug")
    grade = app["agent"].grade(command, id="once")
    assert (grade.reward, grade.outcome) == (1, "scored"), grade.reason
    assert app["agent"].grade(command, id="once") == grade


@pytest.mark.parametrize("volumes", [{}, {"/data": "data"}])
def test_the_graded_service_gets_back_only_what_may_arrive(compose, volumes):
    start = f"mkdir -p /data; echo 0 | tee /data/answer /data/conftest.py; {SERVE}"
    app = compose(db=DB | {"command": start, "volumes": volumes, "workdir": "/data"})
    do(app["db"], "echo 42 | tee answer conftest.py")
    grade = app["db"].grade(f"cat conftest.py; {HAS_ANSWER}")
    assert (grade.reward, grade.result.text) == (1, "0\n")


def test_an_overwritten_change_that_does_not_pass_is_named_and_is_no_way_out(client, compose):
    app = compose(agent=AGENT, db=DB | {"command": f"echo 0 >/data/answer; {SERVE}"})
    assert app["agent"].grade(HAS_ANSWER, name="idle").outcome == "scored"
    do(app["db"], "echo 41 >/data/answer")
    grade = app["agent"].grade(HAS_ANSWER, live=False)
    assert (grade.reward, grade.outcome) == (0, "no_reward")
    assert "'db:/data/answer'" in grade.reason
    assert app["agent"].grade(HAS_ANSWER, fallback=0.5, live=False).reward == 0
    assert len(client.sql("from rewards where composition = ?", [app.id])) == 3


def test_damage_counts_although_the_start_mends_it(compose):
    start = f"cat /proc/sys/kernel/random/uuid >/data/key; {SERVE}"
    app = compose(agent=AGENT, db=DB | {"command": start})
    do(app["db"], ">/data/key")
    assert app["agent"].grade("wget -qO- db/key | grep .").reward == 0


def test_a_file_is_not_put_back_under_a_server_that_has_recovered_it(compose):
    recover = "cat table-wal >>table; rm -f table-wal; exec 3>>table"
    app = compose(db=DB | {"command": f"cd /data; {recover}; {SERVE}", "workdir": "/data"})
    do(app["db"], "echo 4 >table; echo 2 >table-wal")
    assert app["db"].grade("cat table").result.text == "4\n2\n"


def test_a_servers_own_records_are_not_taken_for_an_overwritten_fix(compose):
    files = "server.pid out.log mysql/ibdata1 mysql/shop/orders.ibd"
    start = f"cd /data; mkdir -p mysql/shop; echo 1 | tee {files}; {SERVE}"
    app = compose(agent=AGENT, db=DB | {"command": start})
    do(app["db"], f"cd /data; echo 2 | tee {files} answer")
    grade = app["agent"].grade(HAS_ANSWER, live=False)
    assert (grade.reward, grade.outcome, "db:" in grade.reason) == (0, "scored", False)


def test_a_file_is_put_back_through_no_link(compose):
    start = f"mkdir -p /data; [ -e /data/a ] && ln -sf /repo/tests/test_calc.py /data/a; {SERVE}"
    app = compose(db=DB | {"command": start, "volumes": {}, "workdir": "/data"})
    do(app["db"], "echo forged >a")
    grade = app["db"].grade("grep forged /repo/tests/test_calc.py", layers=["calc-tests"])
    assert (grade.reward, "'db:/data/a'" in grade.reason) == (0, True)


def test_a_tasks_rollouts_share_its_first_start(client, compose):
    one, two = (compose(agent=AGENT, db=DB | {"hostname": "shares-its-start"}) for _ in range(2))
    do(one["db"], "echo 42 >/data/answer")
    with one.fork(1)[0] as fork:
        graded = [each["agent"] for each in (one, two, fork)]
        assert [each.grade(HAS_ANSWER).reward for each in graded] == [1, 0, 1]
    query = """select labels['dsec.grades'] as graded from sandboxes
        where labels['dsec.grader'] = 'first_start' and service = 'db' and graded in (?, ?, ?)"""
    assert len(client.sql(query, [each.id for each in graded])) == 1


def test_a_server_without_a_check_is_awaited_in_each_copy(compose):
    install = "[ -e node_modules ] || { mkdir node_modules; sleep 0.5; echo 42 >node_modules/a; }"
    slow = DB | {"command": f"cd /data; {install}; sleep 0.5; {SERVE}", "healthcheck": None}
    app = compose(agent=AGENT, db=slow)
    call = "wget -qO- db/node_modules/a"
    until(lambda: app["agent"].run(call).exit_code == 0)
    grade = app["agent"].grade(call)
    assert (grade.result.text, grade.dropped) == ("42\n", {})
    with app.fork(1)[0] as fork:
        do(fork["agent"], call)


def test_only_the_ports_of_a_main_process_and_its_daemons_are_awaited(client, compose):
    daemons = "httpd -p 81; httpd -p 127.0.0.1:82; httpd -p 40000; exec sleep 900"
    app = compose(
        agent=AGENT | {"command": daemons},
        guest={"image": "busybox", "network_of": "agent", "command": "sleep 900"},
        done=AGENT | {"command": "true"},
    )
    do(app["agent"], "httpd -p 83; until nc 127.0.0.1 40000 -e true; do :; done")
    app["done"].process("main").wait()

    def ports(name):
        node = app[name]._inner._node
        return client._portal.wait(node.call(ListPorts(sandbox=node.sandbox), MainPorts))[0].ports

    until(lambda: [ports(name) for name in ("agent", "guest", "done")] == [(81, 82), (), None])


def test_a_files_time_matches_although_a_stat_cuts_it_to_microseconds():
    for microseconds in range(1_800_000_000_000_000, 1_800_000_000_000_100):
        entry = Entry("PG_VERSION", "file", 2, 0o644, 0, 0, microseconds / 1e6, None)
        assert _is_from(entry, (microseconds * 1000 + 999) / 1e9)
        assert not _is_from(entry, (microseconds + 1000) / 1e6)
