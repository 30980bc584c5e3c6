"""Bringing clusters up and down, and killing their parts."""

import os
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import pytest

import dsec
from dsec_cli.app import app
from dsec_cluster import logs, roles
from dsec_cluster.address import Address
from dsec_cluster.config import Config, Secrets
from dsec_cluster.home import Home
from dsec_cluster.pidfile import PidFile, Process
from dsec_cluster.settings import Settings
from dsec_events.api.wire import new_id
from dsec_services.serve import ROLES
from tests.cli.host import assert_nothing_left, running
from tests.cluster import DSEC, Cluster, until


def sleeper(sandbox):
    """Start a process that the host can recognise."""
    mark = new_id()
    sandbox.start(["sh", "-c", "sleep 600; true", mark])
    until(lambda: running(mark))
    return mark


def test_every_service_can_be_run():
    assert set(roles.SERVICES) == set(ROLES)


def test_a_second_up_succeeds_and_changes_nothing(cluster):
    before = cluster.json("status")
    said = cluster.up("--max-sandboxes", 1).stderr
    assert "already running" in said
    assert "unchanged" in said
    after = cluster.json("status")
    assert [p["role"] for p in after["processes"]] == [
        "nats",
        "services",
        "grading",
        "node",
        "projector",
    ]
    assert (after["processes"], after["quota"]) == (before["processes"], before["quota"])


def test_dead_parts_come_back_and_sandboxes_live_through_it():
    with Cluster() as cluster, dsec.Client(cluster.url) as client:
        sandbox = client.create("busybox")
        sandbox.write("/kept", "yes")
        killed = {role: cluster.kill(role) for role in ("projector", "node", "services", "nats")}
        assert sandbox.read("/kept") == b"yes"
        assert client.sql("select id from sandboxes") == [{"id": sandbox.id}]
        now = {p["role"]: p["pid"] for p in cluster.json("status")["processes"]}
        assert all(now[role] != pid for role, pid in killed.items())
        assert "nats ended: Killed" in cluster.log("supervisor")


@pytest.mark.slow
def test_ctrl_c_is_a_down_and_the_home_remembers(idle):
    with idle.spawn("up", "--max-sandboxes", 3, stderr=subprocess.PIPE, text=True) as up:
        try:
            assert "up at nats://127.0.0.1:" in up.stderr.readline()
            url = idle.url
            with dsec.Client(url) as client:
                mark = sleeper(sandbox := client.create("busybox"))
        finally:
            up.send_signal(signal.SIGINT)
        assert up.wait(60) == 0
    assert_nothing_left(idle)
    assert running(mark) == []

    idle.up()
    assert idle.url == url
    assert idle.json("status")["quota"]["sandboxes"] == 3
    kinds = [event["kind"] for event in idle.json("history", sandbox.id)["events"]]
    assert kinds[-2:] == ["stop_requested", "stopped"]


@pytest.mark.slow
def test_a_killed_supervisors_orphans_are_taken_over_by_up_and_ended_by_down():
    with Cluster() as cluster:
        with dsec.Client(cluster.url) as client:
            mark = sleeper(sandbox := client.create("busybox"))
            orphans = {process["pid"] for process in cluster.json("status")["processes"]}
            cluster.kill("supervisor")
            cluster.up()
            assert not orphans & set(running(cluster.home))
            assert running(mark)
            assert sandbox.run("echo alive").text == "alive\n"

        for role in ("supervisor", "node", "nats"):
            cluster.kill(role)
        cluster.down()
        assert_nothing_left(cluster)
        assert running(mark) == []
        assert "no cluster is running" in cluster.down().stderr
        cluster.up()
        assert cluster.json("history", sandbox.id)["events"][-1]["kind"] == "stopped"


@pytest.mark.slow
def test_serve_takes_a_role_from_the_supervisor_and_gives_it_back():
    with Cluster("--separate") as cluster, dsec.Client(cluster.url) as client:

        def supervised():
            return [process["role"] for process in cluster.json("status")["processes"]]

        assert supervised() == ["nats", *roles.SERVICES, "grading", "node", "projector"]
        taken = ("placement", "node")
        with cluster.spawn(
            "serve", *taken, "--node-name", "second", stderr=subprocess.PIPE, text=True
        ) as alone:
            try:
                assert any("serving placement" in line for line in alone.stderr)
                assert set(roles.ROLES) - set(supervised()) == {"placement", "cache"}
                assert {node.name for node in client.status().nodes} == {"local", "second"}
                client.create("busybox").stop()
            finally:
                alone.terminate()
            assert alone.wait(30) == 0
        assert cluster.pid("placement") != alone.pid


def test_a_part_that_cannot_start_fails_up_with_its_reason(idle):
    (idle.home / "bus").mkdir()
    (idle.home / "bus" / "jetstream").write_text("not a folder")
    done = idle.dsec("up", "--detach", check=False)
    assert done.returncode == 1
    assert "nats could not start" in done.stderr
    assert "not a directory" in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert_nothing_left(idle)


def test_a_home_of_another_layout_is_left_alone(idle):
    (idle.home / "secrets.json").write_text('{"format": 2}')
    assert "has layout 2" in idle.dsec("up", "--detach", check=False).stderr
    assert os.listdir(idle.home) == ["secrets.json"]


def test_a_taken_port_is_given_up_and_a_reused_pid_is_left_alone(idle):
    home = Home(idle.home)
    home.make()
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        subprocess.Popen(["sleep", "600"]) as other,
    ):
        try:
            port = taken.getsockname()[1]
            last = Address("127.0.0.1", port)
            home.save(Config(settings=Settings(), secrets=Secrets(), listen=last, here=last), port)
            long_gone = Process("nats", other.pid, "another boot/1")
            PidFile(long_gone, True, [long_gone]).write(home)
            idle.up()
            assert urlsplit(idle.url).port != port
            assert other.poll() is None
        finally:
            other.kill()


def test_without_root_up_says_what_to_type(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DSEC_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    monkeypatch.setattr("sys.argv", ["/opt/dsec", "up", "-d"])
    with pytest.raises(SystemExit, match="1"):
        app(["up", "-d"])
    assert f"sudo DSEC_HOME={tmp_path}/home {DSEC} up -d" in capsys.readouterr().err
    assert not (tmp_path / "home").exists()


def test_a_log_is_trimmed_under_its_writer(tmp_path):
    path = tmp_path / "node.log"
    with path.open("ab", buffering=0) as log:
        log.write(b"x" * logs.MAX_BYTES)
        logs.trim(path)
        assert path.stat().st_size == logs.MAX_BYTES
        log.write(b"end")
        logs.trim(path)
        log.write(b"next")
    assert path.read_bytes() == b"next"
    assert (tmp_path / "node.log.1").read_bytes() == b"x" * (logs.MAX_BYTES - 3) + b"end"
