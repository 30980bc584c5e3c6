import re
from contextlib import contextmanager

import pytest

from tests.faults.burst import PATIENCE
from tests.hosts import Deployment
from tests.waiting import until

LOG_LINES = 40
_CHATTER = re.compile("new consumer leader|Reloaded:|Trapped")


@contextmanager
def unit(**options):
    """Three control hosts and two nodes, with the default settings."""
    with Deployment(runs=["control"], patience=PATIENCE, **options) as deployment:
        deployment.nodes = [deployment.add_node(f"node-{number}") for number in (1, 2)]
        yield deployment


@contextmanager
def in_turn(deployment):
    """Give a test a whole deployment, whatever the one before did to it."""
    client = deployment.client
    until(lambda: all(node.state == "up" for node in client.status().nodes), PATIENCE)
    for sandbox in client.list():
        sandbox.stop()
    logs = {log: log.stat().st_size for host in deployment.hosts for log in host.logs()}
    yield deployment
    for host in deployment.hosts:
        host.reconnect()
        for log in host.logs():  # pytest shows this if the test has failed
            news = log.read_bytes()[logs.get(log, 0) :].decode(errors="replace").splitlines()
            for line in [each for each in news if not _CHATTER.search(each)][-LOG_LINES:]:
                print(f"{host.name} {log.stem}: {line}")
        if not host.serves:
            host.up()


@pytest.fixture(scope="package")
def shared():
    with unit() as deployment:
        yield deployment


@pytest.fixture
def deployment(shared):
    with in_turn(shared):
        yield shared
