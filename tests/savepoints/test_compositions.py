"""Savepoints of a whole composition: its members and its volumes, as of one instant."""

from contextlib import ExitStack

import pytest

import dsec
from dsec_replay import replay
from tests.cluster import Cluster
from tests.hosts import Deployment
from tests.system.test_composition_forks import COUNT, ECHO, PAIR, VOLUMES, service, text, until

SERVICES = {
    "db": service(
        command="chmod 750 /data; echo started >>/starts; exec httpd -f -p 80 -h /data",
        healthcheck="wget -qO- http://127.0.0.1/rows 2>&1 | grep -v refused",
    ),
    "seed": service(command="echo seeded >>/data/rows", depends_on={"db": "started"}),
    "agent": service(workdir="/work", command="sleep 900", depends_on={"seed": "completed"}),
}
ROWS = "wget -qO- http://db/rows"


@pytest.fixture
def keep():
    with ExitStack() as stack:
        yield lambda apps: [stack.enter_context(each) for each in apps]


@pytest.fixture
def app(client):
    with client.create_composition(SERVICES, volumes=VOLUMES, savepoints=True) as made:
        yield made


def changed(changes):
    return {(each.service or each.volume, each.path): each.kind for each in changes}


def test_a_step_has_the_changes_of_every_service_and_volume(cluster, client, app):
    app["db"].start("until test -e /data/go; do sleep .01; done; touch /saw /data/ack; sleep 99")
    step = (
        app["agent"]
        .run("echo mine >>/data/rows; touch note /data/go; until test -e /data/ack; do :; done")
        .step
    )
    expected = {
        ("agent", "/work/note"): "added",
        ("db", "/saw"): "added",
        ("data", "/go"): "added",
        ("data", "/ack"): "added",
        ("data", "/rows"): "modified",
    }
    for _ in "running", "ended":
        assert changed(app.diff(step, service="agent")) == changed(app.diff()) == expected
        assert app.diff()[-2].diff.endswith(" seeded\n+mine\n")
        app.stop()
    query = "select * from file_changes where sandbox_id = ? and step = ?"
    rows = client.sql(query, [app["agent"].id, step])
    assert {(r["in_service"] or r["in_volume"], r["path"]): r["kind"] for r in rows} == expected
    listed = cluster.dsec("diff", app.id, "--step", str(step), "--service", "agent", "--names")
    assert {"added db:/saw", "modified volume data:/rows"} < set(listed.stdout.splitlines())


@pytest.mark.slow
def test_a_replay_repeats_a_rewind(client, app):
    step = app["agent"].run("echo one >>/data/rows").step
    app["db"].run("rm /data/rows")
    app.rewind(step, service="agent")
    app["agent"].run(ROWS)
    app.stop()
    found = replay(client, app.id)
    assert found.differences == []
    assert "the volume data were not compared where a main process" in found.notes[0]


def test_a_replay_compares_the_files_that_no_service_can_have_written(client):
    noisy = "while :; do mktemp -u | tee -a /log >/data/log; sleep 0.01; done"
    services = {
        "db": service(command=noisy),
        "agent": service(command="tail -f /dev/null", volumes={"/data": "data", "/own": "own"}),
    }
    with client.create_composition(services, volumes=VOLUMES | {"own": {}}, savepoints=True) as app:
        app["agent"].run("sleep 0.1")  # in which its main process may still be starting
        app["agent"].run("echo same | tee /same >/data/same")
        app["db"].run("sleep 0.05; echo same >/same")
        step = app["agent"].run("mktemp -u | tee /name >/own/name").step
        app.diff()
    found = replay(client, app.id, keep_going=True)
    differences = [(each.service, each.step, each.paths) for each in found.differences]
    assert differences == [("agent", step, ["agent:/name", "volume own:/name"])]
    (note,) = found.notes
    assert note.startswith("changes to the files of db, the volume data were not compared")


@pytest.mark.slow
def test_they_go_on_after_a_restart_of_the_agent():
    with (
        Cluster() as cluster,
        dsec.Client(cluster.url) as client,
        client.create_composition(SERVICES, volumes=VOLUMES, savepoints=True) as app,
    ):
        first = app["agent"].run("echo one >>/data/rows").step
        app.diff(app["db"].run("touch /before").step, service="db")
        cluster.kill("node")
        second = app["agent"].run("touch /data/after").step
        assert changed(app.diff(second, service="agent")) == {("data", "/after"): "added"}
        app.rewind(first, service="agent")
        assert text(app["agent"], f"{ROWS}; ls /data") == "seeded\none\nrows"
        assert changed(app.diff()) == {("data", "/rows"): "modified", ("db", "/starts"): "modified"}


@pytest.mark.slow
def test_a_fork_starts_on_another_node_from_the_history_alone(monkeypatch):
    async def forgotten(connection, id):
        raise dsec.NotFound(id)

    with Deployment(servers=1) as deployment:
        client = deployment.client
        with client.create_composition(SERVICES, volumes=VOLUMES, savepoints=True) as app:
            step = app["agent"].run("echo kept >/data/rows").step
        deployment.add_node("second")
        client.drain_node(app["db"].info().node)
        with monkeypatch.context() as patch:
            patch.setattr(dsec.creation, "get_composition", forgotten)
            past = client.get_composition(app.id, from_history=True)
        with past.fork(1, at=step, service="agent")[0] as fork:
            assert (fork["db"].info().node, text(fork["agent"], ROWS)) == ("second", "kept")


def test_forks_and_grades_of_a_step_also_after_the_end(cluster, client, app, keep):
    good = app["agent"].run("echo good >>/data/rows; cd /tmp; X=1", shell="sh").step
    bad = app["agent"].run("rm /data/rows; touch late").step
    test = f"{ROWS} | grep good"
    assert app.grade(test, service="agent", at=bad).reward == 0
    app.stop()
    assert app.grade(test, service="agent", at=good).reward == 1
    (fork,) = keep(app.fork(1, at=good, service="agent"))
    assert text(fork["agent"], f"{ROWS}; ls; stat -c %a /data") == "seeded\ngood\n750"
    assert fork["agent"].run("echo $PWD $X", shell="sh").text == "/tmp 1\n"
    assert text(fork["db"], "wc -l </starts") == "2"
    assert fork.diff() == []
    query = "select forked_from, forked_at_step from sandboxes where id = ?"
    assert [*client.sql(query, [fork["agent"].id])[0].values()] == [app["agent"].id, good]

    id = cluster.dsec("fork", app.id, "--at", "0", "--service", "db").stdout.strip()
    (first,) = keep([client.get_composition(id)])
    assert text(first["agent"], ROWS) == "seeded"


@pytest.mark.slow
def test_a_grade_of_a_step_is_reviewed_and_keeps_what_a_start_would_undo(cluster, client):
    services = {
        "agent": service(workdir="/data"),
        "web": service(command="mkdir -p /www; echo old >/www/page; exec httpd -f -h /www"),
    }
    with client.create_composition(services, volumes=VOLUMES, savepoints=True) as app:
        app["web"].write("/www/page", "new")
        step = app["agent"].run("echo fixed >code; echo cheat >conftest.py").step
        app["agent"].run("rm code")
    test = "grep fixed code && test ! -e conftest.py && wget -qO- web/page | grep new"
    first, again = (app.grade(test, service="agent", at=step, id="once") for _ in range(2))
    assert (first.reward, again.grader) == (1, first.grader)
    assert "/data/conftest.py" in first.dropped
    later = cluster.dsec("grade", app.id, "--service=agent", f"--at={step + 1}", "cat", "code")
    assert float(later.stdout) == 0
    assert app.grade(
        "test ! -e code && wget -qO- web/page | grep old", service="agent", at=0
    ).reward
    query = "select call_step from rewards where sandbox_id = ? order by 1"
    assert [row["call_step"] for row in client.sql(query, [app["agent"].id])] == [0, step, step + 1]


def test_a_rewind_restores_all_and_starts_the_servers_again(cluster, app):
    one = app["agent"].run("echo one >>/data/rows; echo 1 >note").step
    app["db"].run("rm /data/rows; touch /stray; chmod 700 /data")
    left = app["db"].start("while :; do touch /data/noise; sleep .01; done")
    two = app["agent"].run("echo two >/data/rows; echo 2 >note").step

    app.rewind(one, service="agent")
    assert left.wait().exit_code != 0
    assert text(app["agent"], f"{ROWS}; cat note; ls /data") == "seeded\none\n1\nrows"
    assert text(app["db"], "test ! -e /stray; wc -l </starts") == "2"
    assert app["db"].info().main.health == "healthy"
    cluster.dsec("rewind", app.id, str(two), "--service", "agent")
    assert text(app["agent"], f"{ROWS}; cat note; ls /stray 2>/dev/null || :") == "two\n2"

    app["seed"].stop()
    with pytest.raises(dsec.InvalidRequest, match="seed has been stopped"):
        app.rewind(one, service="agent")


def test_all_files_and_volumes_are_of_one_instant(client, keep):
    """The two count in lockstep, so copies made at different times would disagree."""
    with client.create_composition(PAIR, volumes=VOLUMES, savepoints=True) as app:
        app["one"].start(COUNT)
        app["two"].start(ECHO)
        until(lambda: app["two"].run("test $(cat /c) -gt 2").exit_code == 0)
        step = app["one"].run("seq 500 | sed s,^,/root/, | xargs touch").step
    (fork,) = keep(app.fork(1, at=step, service="one"))
    a, b, ack = map(int, text(fork["one"], "cat /a /data/b /data/ack").split())
    assert a >= b >= int(text(fork["two"], "cat /c")) >= ack >= a - 1


MAPPER = """
import mmap, sys
file = open("/data/pages", "r+b")
mapped = mmap.mmap(file.fileno(), 0)
for line in sys.stdin:
    mapped[int(line) << 20] += 1
    print(flush=True)
"""


def test_pages_written_through_a_mapping_are_kept_without_the_whole_file(client, keep):
    services = {"agent": service(), "db": service(image="python")}
    with client.create_composition(services, volumes=VOLUMES, savepoints=True) as app:
        app["agent"].run("head -c 16777216 /dev/urandom >/data/pages")
        mapper, steps = app["db"].start(["python3", "-c", MAPPER]), {}
        lines = iter(mapper.output())
        for page in 3, 3, 9:
            mapper.write(f"{page}\n")
            next(lines)
            result = app["agent"].run("md5sum /data/pages")
            steps[result.step] = result.text.strip()
    query = "select stored_bytes from savepoints where sandbox_id in (?, ?) order by 1 desc"
    first, *later = client.sql(query, [each.id for each in (app["agent"], app["db"])])
    assert first["stored_bytes"] > 16 << 20
    assert sum(row["stored_bytes"] for row in later) < 1 << 20
    step = sorted(steps)[1]
    (fork,) = keep(app.fork(1, at=step, service="agent"))
    assert text(fork["agent"], "md5sum /data/pages") == steps[step]


def test_what_cannot_be_exact_is_refused(client):
    with pytest.raises(dsec.InvalidRequest, match="two needs `savepoints` too"):
        client.create_composition(PAIR | {"one": service(savepoints=True)}, volumes=VOLUMES)
    with pytest.raises(dsec.InvalidRequest, match="not one of the composition's own"):
        client.create_composition(PAIR, savepoints=True)
    services = {
        "one": service(secrets={"TOKEN": "correct-horse-battery"}),
        "two": service(volumes={"/data": "data", "/part": "data/part"}),
    }
    with client.create_composition(services, volumes=VOLUMES, savepoints=True) as app:
        step = app["one"].run("echo $TOKEN >/data/token; rm -r /data/part").step
        assert "correct-horse" not in repr(app.diff(step, service="one"))
        with pytest.raises(dsec.InvalidRequest, match="whose step it is, one of: one, two"):
            app.fork(1, at=step)
        with pytest.raises(dsec.InvalidRequest, match="runs in a copy"):
            app.grade("true", service="one", at=step, live=True)
        with pytest.raises(dsec.InvalidRequest, match="mounted at /part"):
            app.rewind(0, service="one")
        app["one"].stop()
        with pytest.raises(dsec.InvalidRequest, match="secret TOKEN was not kept"):
            app.fork(1, at=0, service="two")
        with pytest.raises(dsec.NotFound, match="saved with the service one"):
            app["two"].diff(app["two"].run("true").step)


def test_a_process_stands_for_its_end_and_a_server_that_others_used_for_its_start(client):
    with client.create_composition(PAIR, volumes=VOLUMES, savepoints=True) as app:
        server = app["one"].start("sleep 1000")
        job = app["two"].start("read _; echo >/data/done")
        job.write("\n")
        job.wait()
        server.kill()
        for service_name, process, files in ("one", server, ""), ("two", job, "done\n"):
            app.rewind(process.step, service=service_name)
            assert app["one"].run("ls /data").text == files
