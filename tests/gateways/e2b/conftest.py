"""E2B's real SDK, pointed at a gateway. Without these variables it would call E2B's cloud."""

import json
import os
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest
from e2b import Sandbox, Template

from tests.gateways.gateway import OPENER, gateway

JOB = "e2b-tests"


def point_at(process, monkeypatch):
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        monkeypatch.delenv(name)
    for name in [name for name in process.variables if name.startswith("E2B_")]:
        monkeypatch.setenv(name, process.variables[name])
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1,localhost")


def http(method, path, body=None, headers=None):
    """The status and the bytes of the gateway's answer."""
    url = path if "://" in path else os.environ["E2B_API_URL"] + path
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        answer = OPENER.open(request, timeout=60)
    except urllib.error.HTTPError as error:
        answer = error
    with answer:
        return answer.status, answer.read()


def headers_of(sandbox):
    return dict(sandbox.connection_config.sandbox_headers)


@pytest.fixture(scope="session")
def shared_gateway(cluster):
    with gateway(cluster, "--job", JOB, image=None, stderr=subprocess.PIPE) as process:
        yield process
        process.terminate()
        assert "Traceback" not in (errors := process.stderr.read().decode()), errors


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    """A test that is not `pointed` at a gateway can call nothing."""
    monkeypatch.delenv("E2B_API_KEY", raising=False)


@pytest.fixture
def pointed(shared_gateway, monkeypatch):
    point_at(shared_gateway, monkeypatch)


@pytest.fixture(scope="session")
def small(shared_gateway):
    """The name of a template that has the user `user`, as E2B's all have."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        point_at(shared_gateway, monkeypatch)
        return Template.build(Template().from_image("busybox"), "small", memory_mb=128).name


@pytest.fixture
def create(small, pointed):
    with ExitStack() as stack:
        yield lambda template=small, **options: stack.enter_context(
            Sandbox.create(template, **options)
        )


@pytest.fixture
def sandbox(create):
    return create(allow_internet_access=False)
