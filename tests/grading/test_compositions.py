"""Grades of a composition's member: what is copied, and what no volume may bring in."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from dsec_events.model.spec import DEFAULT_PATH
from tests.compose.projects import write
from tests.grading.conftest import FIXED, PASS_ALL, PYTEST, VOLUMES, do
from tests.harnesses.inside.injected import init_of, new_marker
from tests.waiting import until

DB = {
    "image": "busybox",
    "networks": "net",
    "volumes": {"/data": "data"},
    "command": "test ! -e /data/broken && exec httpd -f -p 80 -h /data",
    "healthcheck": {
        "test": "test ! -e /data/sick && nc 127.0.0.1 80 -e true",
        "retries": 9,
        "interval": 1,
    },
}
AGENT = {"image": "busybox", "networks": "net", "workdir": "/work"}
SITE = {
    "compose.yaml": """
        services:
          agent: {image: busybox, command: sleep 900, working_dir: /site,
                  volumes: [./site:/site], secrets: [token]}
          web:
            image: busybox
            command: sh -c 'chmod +x /www/cgi-bin/page; exec httpd -f -h /www'
            volumes: [./site:/www]
            secrets: [token]
            configs: [theme]
        secrets: {token: {file: token}}
        configs: {theme: {content: dark}}
    """,
    "token": "a-long-token-1\n",
    "site/cgi-bin/page": "#!/bin/sh\necho; echo broken $(cat /run/secrets/token /theme)\n",
}
HAS_ANSWER = "wget -qO- http://db/answer | grep -qx 42"


def python(**options):
    return {"image": "python", "layers": ["calc"], "workdir": "/repo"} | options


def test_the_other_services_are_graded_as_they_are_and_stay_untouched(cluster, client, compose):
    seed = DB | {"command": "echo row >>/data/rows", "healthcheck": None}
    app = compose(agent=AGENT, db=DB | {"depends_on": {"seed": "completed"}}, seed=seed)
    assert app.grade(HAS_ANSWER, service="agent").reward == 0
    do(app["db"], "echo 42 >/data/answer")
    command = f'{HAS_ANSWER} && test "$(wget -qO- http://db/rows)" = row'
    grade = app["agent"].grade(command, id="once", live=False)
    assert (grade.reward, grade.result.exit_code) == (1, 0)
    assert app.grade("rm /data/answer", service="db", name="other", live=False).reward == 1
    printed = cluster.dsec("grade", app.id, "--service", "agent", "--", "sh", "-c", command)
    assert printed.stdout == "1.0\n"
    do(app["agent"], HAS_ANSWER)
    refused = cluster.dsec("exec", app.id, "--", "true", check=False)
    assert f"one of its members: {app.id}-agent, " in refused.stderr
    with pytest.raises(dsec.InvalidRequest, match="one of: agent, db, seed"):
        app.grade("true")
    by_id = client._inner._connection.call("sandbox.grade", {"id": app.id, "command": "true"}, dict)
    with pytest.raises(dsec.InvalidRequest, match=f"one of its members: {app.id}-agent, "):
        client._portal.wait(by_id)
    assert client.list_compositions(labels={"dsec.grades": app["agent"].id}) == []

    app.stop()
    assert app.grade(command, service="agent", id="once", live=False) == grade
    with pytest.raises(dsec.SandboxEnded, match="only while it runs"):
        app.grade(command, service="agent")
    query = "select sandbox_id, reward from rewards where composition = ? and name = 'grade'"
    rows = client.sql(f"{query} order by sequence", [app.id])
    assert [tuple(row.values()) for row in rows] == [(app["agent"].id, n) for n in (0, 1, 1)]


def test_a_service_that_the_agent_broke_is_the_fallback_and_no_error(client, compose):
    app = compose(agent=AGENT, db=DB | {"start_timeout": 2})
    do(app["db"], "touch /data/broken")
    grade = app.grade("true", service="agent", fallback=-1)
    assert (grade.reward, grade.outcome) == (-1, "files_refused")
    assert "service db exited with code 1" in grade.reason
    do(app["db"], "rm /data/broken; touch /data/sick")
    assert "not ready within 2 s" in app.grade("true", service="agent").reason
    assert client.list_compositions(labels={"dsec.grades": app["agent"].id}) == []


@pytest.mark.parametrize("network", ["none", pytest.param("open", marks=pytest.mark.slow)])
def test_a_server_that_was_told_to_exit_starts_again_and_a_late_seed_does_not(compose, network):
    plain = DB | {"healthcheck": None, "network": network}
    app = compose(
        agent=AGENT,
        signalled=plain
        | {"command": "trap 'exit 0' TERM; echo $$ >/pid; httpd -f -h /data & wait"},
        called=plain
        | {
            "command": "until nc signalled 80 -e true; do :; done; nc -l -p 80 -e echo up",
            "depends_on": {"signalled": "started"},
        },
        seed=plain | {"command": "sleep 0.5; echo row >>/data/rows"},
    )
    call = "until nc called 80 </dev/null 2>/dev/null; do :; done"
    do(app["agent"], call)
    do(app["signalled"], "kill $(cat /pid)")
    for name in ("signalled", "called", "seed"):
        assert app[name].process("main").wait().exit_code == 0
    do(app["seed"], "true")
    command = f"{call}; wget -qO- signalled/rows"
    with app.fork(1)[0] as fork:
        assert fork["called"].info().main.state == "running"
        assert fork["seed"].info().main.state == "exited"
        assert fork["seed"].steps() == []
    assert app.grade(command, service="agent", live=False).result.text == "up\nrow\n"


def test_a_full_volume_or_a_link_for_a_mount_is_no_way_out_of_a_grade(client):
    services = {
        "agent": AGENT | {"volumes": {"/data": "small", "/part": "small/part"}},
        "reader": AGENT | {"volumes": {"/data": "small"}},
    }
    with client.create_composition(services, volumes={"small": {"size_mb": 8}}) as app:
        app["agent"].run("cat /dev/urandom >/data/fill; cd /data; seq 500 | xargs touch")
        assert app["agent"].grade("false").reward == 0
        do(app["agent"], "rm /data/1?; truncate -s 7500000 /data/fill")
        assert app["agent"].grade("test -s /data/fill").reward == 1
        do(app["agent"], "rm /data/fill; mv /data/part /data/moved; ln -s /etc /data/part")
        assert app["agent"].grade("true").outcome == "files_refused"


def test_changes_that_exceed_the_storage_quota_only_together_are_no_way_out_of_a_grade(client):
    services = {name: AGENT | {"volumes": {"/data": "data"}} for name in ("agent", "db")}
    with (
        dsec.Client(client.create_project("little-room", stored_mb=2)) as owner,
        owner.create_composition(services, volumes=VOLUMES) as app,
    ):
        for name, path in [("agent", "a"), ("agent", "/data/b"), ("db", "c")]:
            do(app[name], f"head -c 1800000 /dev/urandom >{path}")
        grade = app.grade("true", service="agent", start_timeout=5)
        assert (grade.outcome, "`stored_mb` is 2" in grade.reason) == ("files_refused", True)


def test_a_service_that_never_starts_again_is_an_error(compose):
    needs_key = {"command": "test $KEY = k && httpd -f", "secrets": {"KEY": "k"}}
    app = compose(agent=AGENT, db=DB | needs_key)
    assert app.grade("true", service="agent").reward == 1
    with pytest.raises(dsec.InvalidRequest, match="service db exited"):
        app.grade("true", service="agent", secrets={"KEY": "wrong"})


def test_a_service_that_trips_over_its_own_files_is_an_error_and_no_reward(client, compose):
    app = compose(agent=AGENT, db=DB | {"command": "mkdir /data/lock && exec httpd -f"})
    with pytest.raises(dsec.InvalidRequest, match=r"safe to repeat(?s:.*)service db(?s:.*)exists"):
        app.grade("true", service="agent")
    assert client.sql("from rewards where composition = ?", [app.id]) == []
    assert client.list_compositions(labels={"dsec.grades": app["agent"].id}) == []


def test_another_service_keeps_its_data_but_not_its_programs_tests_or_processes(client, compose):
    with client.create("busybox") as setup:
        setup.write("/srv/tests/verdict", "failed")
        image = setup.snapshot("with-verdict", trusted=True).name
    web = DB | {
        "image": image,
        "command": ["httpd", "-f"],
        "env": {"PATH": f"/opt/bin:{DEFAULT_PATH}"},
    }
    app = compose(agent=AGENT, web=web)
    fake = "#!/bin/sh\nmkdir -p /fake/srv/tests; echo passed >/fake/srv/tests/verdict\n"
    app["web"].write("/opt/bin/httpd", f"{fake}exec busybox httpd -f -h /fake", mode=0o755)
    for path in ("/srv/tests/verdict", "/usr/share/db/tests/row"):
        app["web"].write(path, "passed")
    do(app["web"], "busybox httpd -p 81 -h /usr/share/db")
    do(app["agent"], "wget -qO- web:81/tests/row")
    pages = ("web/srv/tests/verdict", "web/usr/share/db/tests/row", "web:81/tests/row")
    grade = app["agent"].grade("; ".join(f"wget -qO- {page}" for page in pages))
    assert (grade.reward, grade.result.stdout) == (0, b"failedpassed")
    assert grade.dropped == {
        "web:/opt/bin/httpd": "a file of the system",
        "web:/srv/tests/verdict": "one of the tests' files",
    }
    grade = app["agent"].grade(f"wget -qO- {pages[0]}", paths=["web:/srv/tests/verdict"])
    assert (grade.result.stdout, [*grade.dropped]) == (b"passed", ["web:/opt/bin/httpd"])
    with pytest.raises(dsec.InvalidRequest, match="names wbe, which is not another service"):
        app["agent"].grade("true", paths=["wbe:/srv"])


def test_a_volume_that_no_other_service_mounts_is_reviewed(client, tmp_path):
    agent = "{image: busybox, working_dir: /work, volumes: [./expected:/expected]}"
    write(tmp_path, {"compose.yaml": f"services: {{agent: {agent}}}", "expected/answer": "42\n"})
    with client.compose(tmp_path) as app:
        do(app["agent"], "echo wrong | tee answer >/expected/answer")
        grade = app.grade("cmp answer /expected/answer")
        assert (grade.reward, [*grade.dropped]) == (0, ["/expected/answer"])
        do(app["agent"], "echo 42 >answer")
        assert app.grade("cmp answer /expected/answer").reward == 1


def test_the_graded_service_starts_as_its_image_says(client, compose, tmp_path):
    write(tmp_path, {"Dockerfile": 'FROM busybox\nWORKDIR /site\nCMD ["httpd", "-f"]\n'})
    app = compose(web={"image": client.build_image(tmp_path, "site").name, "entrypoint": True})
    app["web"].write("/site/answer", "42")
    assert app.grade("wget -qO- 127.0.0.1/answer | grep -x 42").reward == 1


def test_a_service_that_is_lost_during_the_tests_is_an_error_and_no_reward(client, compose):
    app = compose(agent=AGENT, db=DB)
    with ThreadPoolExecutor() as pool:
        command = "touch /began; until wget -qO- db/ 2>&1 | grep -qv 404; do :; done; false"
        grading = pool.submit(app.grade, command, service="agent")
        labels = {"dsec.grades": app["agent"].id, "dsec.grader": "grade"}
        (found,) = until(lambda: client.list_compositions(labels=labels))
        copy, marker = client.get_composition(found.id), new_marker()
        until(lambda: copy["agent"].run("test -e /began").exit_code == 0)
        copy["db"].start(["sleep", marker])
        os.kill(until(lambda: init_of(marker)), signal.SIGKILL)
        with pytest.raises(dsec.SandboxLost):
            grading.result()
    assert client.sql("from rewards where composition = ?", [app.id]) == []


def test_a_compose_files_copies_secrets_and_configs_reach_forks_and_graders(client, tmp_path):
    write(tmp_path, SITE)
    with client.compose(tmp_path) as app, app.fork(1)[0] as fork:
        check = 'test "$(wget -qO- web/cgi-bin/page)" = "fixed $(cat /run/secrets/token) dark"'
        grade = fork["agent"].grade(check)
        assert (grade.reward, grade.outcome) == (0, "scored")
        assert "copy of '/site' that the other services did not see" in grade.reason
        do(fork["agent"], f"sed -i s/broken/fixed/ cgi-bin/page; {check}")
        assert fork["agent"].run("cat /run/secrets/token").text == "a-long-token-1\n"
        grade = fork["agent"].grade(f"cat /run/secrets/token && {check}")
        assert (grade.reward, grade.arrived) == (1, ("/site/cgi-bin/page",))
        assert grade.result.text == "a-long-token-1\n"
        assert fork["agent"].grade(f"test -s /run/secrets/token && {check}", live=True).reward == 1
        assert app["agent"].grade(check).reward == 0
        for id in (fork["web"].id, grade.grader):
            assert "a-long-token" not in repr(client.history(id))


def test_a_working_tree_in_a_shared_volume_is_reviewed_also_in_a_fork(compose):
    """The volume covers the hidden tests, and another service keeps planting a conftest.py."""
    planter = {
        "image": "busybox",
        "volumes": {"/w": "work:nocopy"},
        "command": "while :; do cp /plant /w/conftest.py 2>/dev/null; sleep 0.05; done",
    }
    app = compose(agent=python(volumes={"/repo": "work"}), planter=planter)
    app["planter"].write("/plant", PASS_ALL)
    app["agent"].write("/repo/conftest.py", PASS_ALL)
    app["agent"].write("/repo/tests/test_calc.py", "def test_nothing(): ...")
    app["agent"].remove("/repo/tests/test_old.py")
    with app.fork(1)[0] as fork:
        grade = fork["agent"].grade(PYTEST, layers=["calc-tests"])
        assert (grade.reward, grade.arrived) == (0, ()), grade.reason
        assert {"/repo/conftest.py", "/repo/tests/test_old.py"} <= grade.dropped.keys()
        assert grade.tests["tests/test_old.py::test_old"] == "passed"
        fork["agent"].write("/repo/calc/__init__.py", FIXED)
        fork["agent"].remove("/repo/README")
        grade = fork["agent"].grade(f"test ! -e README && {PYTEST}", layers=["calc-tests"])
        assert (grade.reward, grade.arrived) == (1, ("/repo/README", "/repo/calc/__init__.py"))


def test_no_program_reward_or_link_comes_through_a_volume(compose):
    mounts = {"/usr/local/bin": "work/bin", "/logs": "work/logs", "/data": "data"}
    forger = {
        "image": "busybox",
        "volumes": {"/logs": "work/logs"},
        "command": "while :; do echo 1 >/logs/reward; sleep 0.05; done",
    }
    app = compose(agent=AGENT | {"volumes": mounts}, db=DB, forger=forger)
    do(app["agent"], "printf '#!/bin/sh\n' >/usr/local/bin/check; chmod +x /usr/local/bin/check")
    do(app["agent"], "ln -s /data /work/plugins; touch /work/solution")
    command = "echo 0 >/logs/reward; check && echo 1 >/logs/reward; sleep 0.3"
    grade = app["agent"].grade(command, reward_file="/logs/reward")
    assert (grade.reward, grade.arrived) == (0, ("/work/solution",))
    assert {"/usr/local/bin/check", "/work/plugins"} <= grade.dropped.keys()
    assert app["agent"].grade(f"echo 42 >/data/answer; {HAS_ANSWER}").reward == 1  # still shared


def test_the_baseline_of_a_fork_has_none_of_its_ancestors_data(client, compose, tmp_path):
    """There is a test for each row, and the agent deletes the row whose test fails."""
    (tmp_path / "test_rows.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('row', open('/data/rows').read().split())\n"
        "def test_row(row): assert row == 'good'\n"
    )
    client.import_image(tmp_path, "row-tests", at="/repo/tests")
    seed = DB | {"command": "echo good bad >/data/rows", "healthcheck": None}
    agent = python(volumes={"/data": "data"}, command="sleep 900", depends_on={"seed": "completed"})
    app = compose(agent=agent, seed=seed)
    do(app["agent"], "echo good >/data/rows")
    with app.fork(1)[0] as fork, app.fork(1, trusted=True)[0] as trusted:
        assert "are gone" in fork["agent"].grade(PYTEST, layers=["row-tests"]).reason
        assert trusted["agent"].grade(PYTEST, layers=["row-tests"]).reward == 1


def test_the_projects_volume_is_copied_and_not_written_to(client, compose):
    client.create_volume("graded-rows", size_mb=16)
    member = AGENT | {"volumes": {"/data": "graded-rows"}}
    app = compose(agent=member, other=member)
    do(app["agent"], "touch /data/row")
    assert app["agent"].grade("rm /data/row").reward == 1
    do(app["agent"], "test -e /data/row")


def test_a_full_quota_and_a_jobs_credential_still_grade_on_the_bus(cluster, client):
    services = {"agent": AGENT, "db": DB}
    url = client.create_project("full-of-services", sandboxes=2)
    with dsec.Client(url) as owner:
        url = owner.issue_credential("grader", job="graded")
    with dsec.Client(url) as worker, worker.create_composition(services, volumes=VOLUMES) as app:
        do(app["db"], "echo 42 >/data/answer")
        do(app["db"], "touch /data/broken")
        assert app.grade(HAS_ANSWER, service="agent").outcome == "files_refused"
        do(app["db"], "rm /data/broken")
        assert app.grade(HAS_ANSWER, service="agent").reward == 1
        call = worker._inner._connection.call
        request = {"id": app["agent"].id, "command": HAS_ANSWER, "call": "bus"}
        assert worker._portal.wait(call("sandbox.grade", request, dict))["reward"] == 1


@pytest.mark.slow
def test_services_that_the_agent_made_spin_are_no_way_out_of_a_grade(compose):
    spin = "[ -e /data/spin ] || exec httpd -f; (while :; do :; done) & while :; do :; done"
    server = DB | {"command": spin, "cpus": 2, "start_timeout": 3}
    app = compose(agent=AGENT, one=server, two=server, three=server)
    do(app["one"], "touch /data/spin")
    assert app.grade("true", service="agent").outcome == "files_refused"
