"""A real cluster in a temporary home, driven through the real command line."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

import dsec
from dsec_cluster.home import Home
from dsec_cluster.pidfile import PidFile
from tests.command_servers import command_servers

DSEC = str(Path(sys.executable).with_name("dsec"))
ALL_BACKENDS = ("--microvm", "qemu")
"""Flags for a cluster that offers every backend, with or without KVM."""


def until(condition, seconds=30):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return value


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Cluster:
    """`with Cluster(*flags)` brings one up, and afterwards takes it down and removes its home."""

    def __init__(self, *flags, enter=()):
        """`enter` is a command that runs the rest of its line on the cluster's host."""
        self._command = [*enter, DSEC]
        self.home = Path(tempfile.mkdtemp(prefix="dsec-test-"))
        self.env = {**os.environ, "DSEC_HOME": str(self.home)}
        self.env.pop("DSEC_URL", None)
        self._flags = flags

    def __enter__(self):
        try:
            self.up(*self._flags)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def url(self):
        return (self.home / "url").read_text().strip()

    def dsec(self, *args, check=True, input=None, text=True, env=None):
        """Run a command to its end. With `check`, any exit code but 0 fails the test."""
        done = subprocess.run(
            [*self._command, *map(str, args)],
            env=self.env | (env or {}),
            capture_output=True,
            text=text,
            timeout=170,
            **({"stdin": subprocess.DEVNULL} if input is None else {"input": input}),
        )
        assert not check or done.returncode == 0, f"dsec {args}: {done.returncode}, {done.stderr}"
        return done

    def json(self, *args):
        return json.loads(self.dsec(*args, "--json").stdout)

    def spawn(self, *args, env=None, **options):
        command = [*self._command, *map(str, args)]
        return subprocess.Popen(command, env=self.env | (env or {}), **options)

    def up(self, *flags):
        try:
            return self.dsec("up", "--detach", *flags)
        except AssertionError as error:  # the home is about to be removed
            for log in self.home.glob("logs/*.log"):
                error.add_note(f"{log.name}:\n{log.read_text(errors='replace')[-3000:]}")
            raise

    def down(self):
        return self.dsec("down")

    def pid(self, role):
        """The pid of `supervisor`, `nats`, `services` or any one role, once it has a process."""

        def find():
            roster = PidFile.read(Home(self.home))
            everyone = [roster.supervisor, *roster.processes] if roster else []
            return next((p.pid for p in everyone if role in (p.role, *p.serves) and p.alive), None)

        return until(find)

    def kill(self, role):
        """SIGKILL a role's process, and return its pid once it is dead. It will be restarted."""
        handle = os.pidfd_open(pid := self.pid(role))
        try:
            signal.pidfd_send_signal(handle, signal.SIGKILL)
            assert select.select([handle], [], [], 30)[0], f"{role} outlived SIGKILL"
        finally:
            os.close(handle)
        return pid

    def log(self, process):
        return (self.home / "logs" / f"{process}.log").read_text(errors="replace")

    def close(self):
        self.down()
        shutil.rmtree(self.home)


@pytest.fixture(scope="session")
def cluster():
    """The cluster that tests share. One that kills or reconfigures parts makes its own."""
    with command_servers() as servers, Cluster(*ALL_BACKENDS) as shared:
        shared.env |= servers.env
        yield shared


@pytest.fixture
def client(cluster):
    with dsec.Client(cluster.url) as connected:
        yield connected
