"""A guest composition, whose members replace those of its host for as long as it lives."""

from contextlib import contextmanager

import pytest
from msgspec.structs import replace

import dsec
from dsec import creation
from dsec_events.api import wire
from tests.cluster import Cluster
from tests.waiting import until

VOLUMES = {"data": {"size_mb": 16}}
MEMBER = {"image": "busybox", "networks": "net"}
TICK = "while :; do echo >>/data/{}; sleep 0.01; done"


def web(answer, **options):
    return MEMBER | {"command": f"echo {answer} >/tmp/index.html; exec httpd -f -h /tmp"} | options


SHOP = {
    "web": web("old", networks={"net": {"aliases": ["www"]}}),
    "worker": MEMBER | {"command": TICK.format("worker"), "volumes": {"/data": "data"}},
    "db": MEMBER
    | {
        "command": ["nc", "-ll", "-p", "80", "-e", "sh", "-c", "touch /lock; cat; rm /lock"],
        "volumes": {"/data": "data"},
    },
}
"""The database holds a lock for as long as a client is connected."""


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as own:
        yield own


@pytest.fixture
def app(client):
    with client.create_composition(SHOP, volumes=VOLUMES) as app:
        yield app


@contextmanager
def guest_of(client, host, volumes=None, **services):
    request = creation.parse_composition(services, volumes or {}, wire.new_id())
    sending = creation.send_composition(client._inner._connection, replace(request, guest_of=host))
    with client.get_composition(client._portal.wait(sending).id) as guest:
        yield guest


def text(sandbox, command):
    result = sandbox.run(command, timeout=20)
    assert result.exit_code == 0, result
    return result.text.strip()


def grows(sandbox, file):
    before, after = text(sandbox, f"wc -c <{file}; sleep 0.1; wc -c <{file}").split()
    return before != after


def test_members_have_the_addresses_names_and_volumes_of_the_frozen_originals(client, app):
    address = app["web"].info().addresses["net"]
    names = f"{address} web www {app['web'].id}"
    ask = f"for each in {names}; do wget -qO- $each; done; nslookup web. | grep -c ^Name"
    worker = {"image": "busybox", "volumes": {"/data": "data"}}
    with guest_of(client, app.id, web=web("new"), worker=worker) as guest:
        assert guest["web"].info().addresses == {"net": address}
        assert text(guest["worker"], ask).split() == [*["new"] * 4, "1"]
        assert not grows(guest["worker"], "/data/worker")
        text(guest["worker"], "echo hello | nc db 80 >/data/from-guest")
    assert text(app["db"], ask).split() == [*["old"] * 4, "1"]
    assert app["db"].read("/data/from-guest") == b"hello\n"
    until(lambda: grows(app["db"], "/data/worker"))


def test_a_volume_of_the_guests_own_hides_its_hosts(client, app):
    with guest_of(client, app.id, VOLUMES, worker=SHOP["worker"] | {"command": "true"}) as guest:
        assert text(guest["worker"], "ls /data") == ""


def test_both_ends_of_an_originals_connections_are_reset(client):
    db = SHOP["db"] | {"command": [*SHOP["db"]["command"][:-1], "cat; echo >>/data/closed"]}
    holder = MEMBER | {"command": "while :; do nc db 80 -e sh -c 'echo; cat >/up'; done"}
    holder["depends_on"] = {"db": "started"}
    with client.create_composition({"db": db, "web": holder}, volumes=VOLUMES) as app:
        text(app["web"], "until [ -s /up ]; do :; done")
        with guest_of(client, app.id, web=MEMBER | {"volumes": {"/data": "data"}}) as guest:
            text(guest["web"], "until [ -s /data/closed ]; do :; done")
        text(app["db"], "until netstat -tn | grep -q ESTABLISHED; do :; done")


def test_a_guest_needs_a_host_that_has_its_services(client, app):
    def refusal(host, name):
        with pytest.raises(dsec.Error) as caught, guest_of(client, host, **{name: MEMBER}):
            pass
        return str(caught.value)

    assert "no composition nobody" in refusal("nobody", "web")
    assert "has no service spy" in refusal(app.id, "spy")
    with guest_of(client, app.id, web=MEMBER) as guest:
        assert "is a guest" in refusal(guest.id, "web")
