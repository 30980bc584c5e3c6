"""The real command."""

import signal
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def dashboard(cluster, **env):
    """Run `dsec dashboard`, and give its link."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with cluster.spawn("dashboard", env=env, text=True, **pipes) as process:
        try:
            link = process.stdout.readline().strip()
            assert link, process.stderr.read()
            yield link
        finally:
            process.send_signal(signal.SIGTERM)
        errors = process.communicate(timeout=30)[1]
        assert "Traceback" not in errors, errors
        assert process.returncode == 128 + signal.SIGTERM


@pytest.fixture(scope="session")
def link(cluster):
    with dashboard(cluster) as printed:
        yield printed
