"""A guest composition, whose members replace those of its host for as long as it lives."""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

import dsec
from dsec import creation
from dsec_events.api import wire
from tests.waiting import until

VOLUMES = {"data": {"size_mb": 16}}
MEMBER = {"image": "busybox", "networks": "net"}
DATA = {"volumes": {"/data": "data"}}
TICK = "while :; do echo >>/data/{}; sleep 0.01; done"


def web(answer, **options):
    return MEMBER | {"command": f"echo {answer} >/tmp/index.html; exec httpd -f -h /tmp"} | options


SHOP = {
    "web": web("old", networks={"net": {"aliases": ["www"]}}),
    "worker": MEMBER | DATA | {"command": TICK.format("worker")},
    "db": MEMBER | DATA | {"command": "exec nc -ll -p 80 -e sh -c 'cat; echo >>/data/closed'"},
}
HOLD = "while :; do nc {} 80 -e sh -c 'echo; cat >/up'; done"
"""It keeps a connection open, and silent."""


@pytest.fixture
def app(client):
    with client.create_composition(SHOP, volumes=VOLUMES) as app:
        yield app


@contextmanager
def guest_of(client, host, volumes=None, stand_ins=(), set_aside=None, **services):
    more = {"guest_of": host, "stand_ins": stand_ins, "set_aside": set_aside or {}}
    request = creation.parse_composition(services, volumes or {}, wire.new_id(), **more)
    sending = creation.send_composition(client._inner._connection, request)
    with client.get_composition(client._portal.wait(sending).id) as guest:
        yield guest


def text(sandbox, command):
    result = sandbox.run(command, timeout=20)
    assert result.exit_code == 0, result
    return result.text.strip()


def growing(sandbox):
    """The files in /data that something is writing to."""
    sizes = "stat -c '%n %s' *"
    before, after = text(sandbox, f"cd /data; {sizes}; sleep 0.1; echo; {sizes}").split("\n\n")
    return {line.split()[0] for line in {*after.splitlines()} - {*before.splitlines()}}


def test_members_have_the_addresses_names_and_volumes_of_the_frozen_originals(client, app):
    address = app["web"].info().addresses["net"]
    names = f"{address} web www {app['web'].id}"
    ask = f"for each in {names}; do wget -qO- $each; done; nslookup web. | grep -c ^Name"
    worker = {"image": "busybox"} | DATA
    with guest_of(client, app.id, web=web("new"), worker=worker) as guest:
        assert guest["web"].info().addresses == {"net": address}
        assert text(guest["worker"], ask).split() == [*["new"] * 4, "1"]
        assert not growing(guest["worker"])
        text(guest["worker"], "echo hello | nc db 80 >/data/from-guest")
    assert text(app["db"], ask).split() == [*["old"] * 4, "1"]
    assert app["db"].read("/data/from-guest") == b"hello\n"
    until(lambda: "worker" in growing(app["db"]))


@pytest.mark.parametrize("place", [{"networks": "net"}, {"network_of": "db"}])
def test_both_ends_of_an_originals_connections_are_reset(client, place):
    holder = {"image": "busybox", "command": HOLD.format("db"), "depends_on": {"db": "started"}}
    services = {"db": SHOP["db"], "web": holder | place}
    with client.create_composition(services, volumes=VOLUMES) as app:
        text(app["web"], "until [ -s /up ]; do :; done")
        with guest_of(client, app.id, web={"image": "busybox"} | place | DATA) as guest:
            text(guest["web"], "until [ -s /data/closed ]; do :; done")
            assert text(guest["web"], "echo hello | nc db 80") == "hello"
        text(app["db"], "until netstat -tn | grep -q ESTABLISHED; do :; done")


def test_a_member_that_replaces_a_namespaces_owner_stays_beside_its_live_members(client):
    beside = {"image": "busybox", "network_of": "agent", "command": web("live")["command"]}
    services = {"agent": MEMBER, "web": beside, "db": SHOP["db"]}
    ask = "wget -qO- localhost; echo hello | nc db 80"
    with client.create_composition(services, volumes=VOLUMES) as app:
        with guest_of(client, app.id, agent=MEMBER) as guest:
            assert text(guest["agent"], ask).split() == ["live", "hello"]
        restarted = beside | {"command": web("new")["command"]}
        with guest_of(client, app.id, agent=MEMBER, web=restarted) as guest:
            assert text(guest["agent"], ask).split() == ["new", "hello"]
        assert text(app["agent"], ask).split() == ["live", "hello"]


def test_in_a_live_member_only_the_main_process_and_its_check_run(client):
    check = {"test": "echo >>/data/check", "interval": 0.02}
    worker = SHOP["worker"] | {"healthcheck": check, "restart": "always"}
    worker["command"] = f"echo $$ >/pid; {worker['command']}"
    fussy = web("old", healthcheck={"test": "wget -qO- 127.0.0.1", "interval": 0.02, "retries": 1})
    with client.create_composition({"worker": worker, "web": fussy}, volumes=VOLUMES) as app:
        live, everything = app["worker"], {"worker", "check", "daemon", "shell"}
        text(live, f"setsid sh -c '{TICK.format('daemon')}' >/dev/null 2>&1 &")
        live.shell().run(f"({TICK.format('shell')}) >/dev/null 2>&1 &")
        text(live, "kill -9 $(cat /pid)")  # so the main process is not the oldest
        until(lambda: growing(live) == everything)
        with ThreadPoolExecutor() as pool:
            with guest_of(client, app.id, web=MEMBER | DATA) as guest:
                calls = [
                    pool.submit(live.run, "cat /data/tested", timeout=5),
                    pool.submit(app["web"].read, "/tmp/index.html"),
                ]
                until(lambda: (found := growing(guest["web"])) >= {"worker", "check"} and found)
                assert growing(guest["web"]) <= {"worker", "check"}
                text(guest["web"], "echo yes >/data/tested")
                assert not wait(calls, timeout=0).done
            assert (calls[0].result().text, calls[1].result()) == ("yes\n", b"old\n")
        until(lambda: growing(live) == everything)
        assert "unhealthy" not in str(client.history(app["web"].id).events)


@pytest.mark.slow
def test_the_time_for_which_a_command_is_frozen_is_not_its_own(client, app):
    process = app["db"].start("until [ -e /data/go ]; do sleep 0.01; done", timeout=1)
    with guest_of(client, app.id, worker=MEMBER | DATA) as guest:
        text(guest["worker"], "sleep 1.1; touch /data/go")
    assert process.wait().exit_code == 0


def test_guests_take_turns_and_a_fork_waits_for_them(client, app):
    def visit(name):
        with guest_of(client, app.id, worker=MEMBER | DATA) as guest:
            text(guest["worker"], f"mkdir /data/busy && sleep 0.1 && mv /data/busy /data/{name}")

    with ThreadPoolExecutor() as pool:
        with guest_of(client, app.id, VOLUMES, worker=MEMBER | DATA) as first:
            waiting = [pool.submit(visit, "one"), pool.submit(visit, "two")]
            forking = pool.submit(app.fork, 1)
            assert text(first["worker"], "sleep 0.1; ls /data") == ""  # its own hides the host's
            assert not wait([*waiting, forking], timeout=0).done
        with forking.result()[0] as fork:
            assert "busy" not in text(fork["db"], "ls /data")
        assert [each.result() for each in waiting] == [None, None]
    text(app["db"], "ls /data/one /data/two")


def test_the_originals_return_after_a_failed_start_and_stay_paused_if_their_host_is(client, app):
    failing = guest_of(client, app.id, web=MEMBER | {"command": "exit 3"})
    with pytest.raises(dsec.InvalidRequest, match="exited with code 3"), failing:
        pass
    assert text(app["db"], "wget -qO- web") == "old"
    with guest_of(client, app.id, worker=MEMBER):
        app.pause()
    used = app["worker"].stats().cpu_seconds
    time.sleep(0.1)
    assert app["worker"].info().state == "paused"
    assert app["worker"].stats().cpu_seconds == used
    until(lambda: "worker" in growing(app["db"]))


def test_a_guest_ends_with_its_host(client, app):
    app["db"].start("sleep 900")
    with guest_of(client, app.id, web=MEMBER | DATA) as guest:
        app.stop()
        until(lambda: guest["web"].info().state == "ended")
        with pytest.raises(dsec.SandboxEnded, match="a guest of has ended"):
            guest["web"].run("true")


@pytest.mark.slow
def test_an_abandoned_guest_ends_although_calls_wait_for_it(client, app):
    with guest_of(client, app.id, web=web("new", idle_timeout=1)) as guest:
        assert text(app["db"], "wget -qO- web") == "old"
        until(lambda: guest["web"].info().end_reason == "idle_timeout")


@pytest.mark.slow
def test_a_guests_replay_runs_without_its_host(cluster, client, app):
    beside = {"image": "busybox", "network_of": "db"} | DATA
    with guest_of(client, app.id, worker=beside) as guest:
        text(guest["worker"], "echo 42 >/data/answer; cat /data/answer")
    replayed = cluster.dsec("replay", guest.id)
    assert "was a guest of" in replayed.stdout + replayed.stderr


def test_a_job_has_the_volumes_of_its_own_compositions_only(client):
    with dsec.Client(client.create_project("with-hosts")) as owner:
        one, two = (dsec.Client(owner.issue_credential(job, job=job)) for job in ("one", "two"))
    with one, two, one.create_composition({"db": SHOP["db"]}, volumes=VOLUMES) as app:
        app["db"].write("/data/answer", "42")
        with guest_of(one, app.id, db=MEMBER | DATA) as guest:
            assert guest["db"].read("/data/answer") == b"42"
        for other in (two, client):
            with pytest.raises(dsec.NotFound, match="no composition"):
                guest_of(other, app.id, db=MEMBER | DATA).__enter__()


@pytest.mark.slow
def test_savepoints_go_on_after_a_guest_with_what_it_wrote(client):
    services = {name: SHOP[name] for name in ("web", "db")}
    with client.create_composition(services, volumes=VOLUMES, savepoints=True) as app:
        before = app["db"].run("touch /data/before").step
        with guest_of(client, app.id, web=MEMBER | DATA) as guest:
            text(guest["web"], "touch /data/during")
        assert [each.path for each in app.diff(before, service="db")] == ["/before"]
        after = app["db"].run("true").step
        assert [each.path for each in app.diff(after, service="db")] == ["/during"]
        app.rewind(before, service="db")
        assert text(app["db"], "ls /data; wget -qO- web").split() == ["before", "old"]


def test_a_guest_needs_a_host_that_has_its_services(client, app):
    def refusal(host, name):
        with pytest.raises(dsec.Error) as caught, guest_of(client, host, **{name: MEMBER}):
            pass
        return str(caught.value)

    assert "no composition nobody" in refusal("nobody", "web")
    assert "has no service spy" in refusal(app.id, "spy")
    with guest_of(client, app.id, web=MEMBER) as guest:
        assert "is a guest" in refusal(guest.id, "web")


@pytest.mark.parametrize(
    "bad",
    [{"set_aside": {"data": [path]}} for path in ("/etc", "..", "a/../..", "")]
    + [{"stand_ins": ["web"]}, {"stand_ins": ["db"]}],
)
def test_a_guest_sets_nothing_aside_outside_a_volume_and_is_more_than_stand_ins(bad):
    with pytest.raises(dsec.InvalidRequest, match=next(iter(bad))):
        creation.parse_composition({"web": MEMBER}, {}, "guest", guest_of="host", **bad)
