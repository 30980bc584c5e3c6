"""The units and the scope. Only a real systemd without sandboxes, or sandboxes without one."""

import shlex
import signal
import socket
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import pytest

import dsec
from dsec_cluster.systemd import units
from dsec_nodes.isolation import hierarchy
from tests.cluster import DSEC, Cluster, until
from tests.deployment.manager import running_systemd


@pytest.fixture
def idle():
    cluster = Cluster()
    yield cluster
    cluster.close()


def test_systemd_finds_no_fault_in_the_units(idle, tmp_path):
    home = {"DSEC_HOME": str(tmp_path / "100% of a home")}
    idle.dsec("units", tmp_path, "--name", "rl", env=home)
    verify = ["systemd-analyze", "verify", "--man=no", *sorted(tmp_path.glob("*.service"))]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert (len(verify), done.returncode, done.stdout + done.stderr) == (5, 0, "")
    assert (tmp_path / "rl.service").read_text() in idle.dsec("units", "--name=rl", env=home).stdout

    refused = idle.dsec("units", env={"DSEC_HOME": "/a\nExecStart=b"}, check=False)
    assert "systemd cannot take the path" in refused.stderr
    assert "a unit's name" in idle.dsec("units", "--name=../x", check=False).stderr


def test_the_units_command_says_when_it_is_ready_and_its_stop_keeps_sandboxes(idle, tmp_path):
    idle.dsec("units", tmp_path)
    unit = ConfigParser(interpolation=None)
    unit.read(tmp_path / "dsec.service")
    service = unit["Service"]
    env = idle.env | {"NOTIFY_SOCKET": str(tmp_path / "notify")}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(env["NOTIFY_SOCKET"])
        systemd.settimeout(120)
        with subprocess.Popen(shlex.split(service["ExecStart"]), env=env) as main:
            try:
                assert systemd.recv(100) == b"READY=1\n"
                with dsec.Client(idle.url) as client:
                    id = client.create("busybox").id
            finally:
                main.send_signal(signal.Signals[service["KillSignal"]])
    assert main.returncode == 0
    assert idle.dsec("status", check=False).returncode == 1
    idle.up()
    assert idle.dsec("exec", id, "--", "echo", "alive").stdout == "alive\n"


def test_on_cgroup_v2_the_other_units_cgroup_is_used(monkeypatch):
    locate = hierarchy.locate
    v2 = "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"
    monkeypatch.setattr(hierarchy, "locate", lambda membership, _: locate(membership, v2))
    monkeypatch.setenv("DSEC_CGROUP", "/system.slice/none.service")
    with pytest.raises(dsec.Unavailable, match=r"no cgroup /sys/fs/cgroup/system\.slice/none"):
        hierarchy.own_cgroups()


ENTER_SCOPE = """
import subprocess, sys, pathlib
from dsec_cluster import scope
scope.enter(pathlib.Path(sys.argv[1]))
print(pathlib.Path("/proc/self/cgroup").read_text().rpartition("0::")[2], end="")
subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
"""


def test_a_cluster_leaves_a_unit_that_an_oom_kill_would_stop(tmp_path):
    def start(home, unit, *options):
        command = ["systemd-run", "--scope", f"--unit={unit}", *options]
        return systemd.run(*command, sys.executable, "-c", ENTER_SCOPE, home).stdout.split("/")[2]

    with running_systemd(tmp_path) as systemd:
        scope = start("/one", "pane")
        assert scope.startswith("dsec-")
        shown = [systemd.show(scope, name) for name in ("Delegate", "TasksMax", "ActiveState")]
        assert shown == ["yes", "infinity", "active"]
        assert systemd.show(scope, "OOMPolicy") in ("continue", "")  # before 253, scopes had none
        until(lambda: systemd.show("pane.scope", "ActiveState") == "inactive")
        assert start("/one", "later") == scope, "it joins the sandboxes that were kept"
        assert start("/two", "own", "-p", "Delegate=yes") == "own.scope\n"


def test_the_sandboxes_unit_refuses_a_restart(tmp_path):
    holder = "dsec-sandboxes.service"
    (tmp_path / holder).write_text(units("dsec", Path(DSEC), [tmp_path])[holder])
    with running_systemd(tmp_path) as systemd:
        systemd.run("systemctl", "start", holder)
        pid = systemd.show(holder, "MainPID")
        assert "refused" in systemd.run("systemctl", "restart", holder, check=False).stderr
        assert systemd.show(holder, "MainPID") == pid != "0"
