"""The real command, and a real browser that can reach nothing but loopback."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import pytest

from tests.cluster import DSEC

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
]


@contextmanager
def dashboard(cluster, **env):
    """Run `dsec dashboard`, and give its link."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [DSEC, "dashboard"], env=cluster.env | env, text=True, **pipes
    ) as process:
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


# For one module only: while Playwright runs, its event loop keeps asynchronous tests from starting.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture
def page(browser):
    """A test fails if its page logs anything, opens a dialog, or asks a second origin."""
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    noise, origins = [], set()
    with browser.new_context() as context:
        opened = context.new_page()
        opened.on("console", lambda message: noise.append(message.text))
        opened.on("pageerror", lambda error: noise.append(error.stack))
        opened.on("dialog", lambda dialog: (noise.append(dialog.message), dialog.dismiss()))
        context.on("request", lambda request: origins.add(request.url.split("/")[2]))
        yield opened
    assert noise == []
    assert len(origins) == 1
