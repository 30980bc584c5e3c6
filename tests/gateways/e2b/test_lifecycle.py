import json
import time
from datetime import UTC, datetime, timedelta

import e2b
import pytest
from e2b import Sandbox, SandboxQuery, SandboxState

from dsec_events.api.wire import new_id
from tests.cluster import until
from tests.gateways.e2b.conftest import JOB, http

KEY = "sk-" + "a1" * 20


def seconds_left(sandbox):
    return sandbox.get_info().end_at.timestamp() - time.time()


def test_a_sandbox_has_e2bs_defaults_and_its_run_is_in_the_record(create, client):
    metadata = {"task": "it's 1", "long": "x" * 2000, "dsec.grades": "a", "note": f"key {KEY}"}
    sandbox = create(metadata=metadata, envs={"API_KEY": KEY, "PLAIN": "p"})
    info, own = sandbox.get_info(), client.get(sandbox.sandbox_id).info()
    assert (info.template_id, info.state, info.memory_mb) == ("small", SandboxState.RUNNING, 128)
    assert info.metadata == metadata | {"note": "key [secret API_KEY]"}
    assert 240 < seconds_left(sandbox) <= 300
    assert (own.network, own.job) == ("open", JOB)
    assert own.labels == {"dsec.gateway": "e2b", "dsec.e2b.template": "small", "task": "it's 1"}
    result = sandbox.commands.run("echo $(whoami) $USER $PWD $API_KEY $PLAIN $E2B_SANDBOX_ID")
    assert result.stdout.split() == ["user", "user", "/home/user", KEY, "p", sandbox.sandbox_id]
    assert (sandbox.is_running(), sandbox.kill()) == (True, True)
    assert (sandbox.is_running(), sandbox.kill()) == (False, False)
    assert KEY not in repr(client.history(sandbox.sandbox_id))
    rows = client.sql(
        "select labels['task'] as task, exit_code from commands join sandboxes using (serial)"
        " where sandbox_id = ?",
        [sandbox.sandbox_id],
    )
    assert list(rows) == [{"task": "it's 1", "exit_code": 0}]
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)
    with pytest.raises(e2b.SandboxNotRunningException):
        sandbox.files.exists("/")


def test_connecting_only_extends_a_timeout_and_a_sandbox_ends_at_it(sandbox):
    Sandbox.connect(sandbox.sandbox_id, timeout=10)
    assert seconds_left(sandbox) > 240
    Sandbox.connect(sandbox.sandbox_id, timeout=1000)
    assert 900 < seconds_left(sandbox) <= 1000
    waiting = sandbox.commands.run("sleep 100", background=True)
    sandbox.set_timeout(0)
    with pytest.raises(e2b.SandboxNotRunningException):
        waiting.wait()
    until(lambda: not sandbox.is_running())


def test_a_paused_sandbox_keeps_its_processes_and_takes_no_call_until_it_is_resumed(
    sandbox, client
):
    started = sandbox.commands.run("sleep 100", background=True)
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    with pytest.raises(e2b.SandboxNotRunningException, match="paused"):
        started.wait()
    assert client.get(sandbox.sandbox_id).info().deadline > time.time() + 1e7
    with pytest.raises(e2b.SandboxNotRunningException, match="paused"):
        sandbox.commands.run("true")
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert [each.pid for each in sandbox.connect(timeout=50).commands.list()] == [started.pid]
    assert 0 < seconds_left(sandbox) <= 50


def test_a_timeout_can_pause_and_a_call_can_resume(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    assert 240 < seconds_left(sandbox) <= 300
    sandbox.set_timeout(0)
    until(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.commands.run("echo back").stdout == "back\n"
    assert (sandbox.get_info().state, seconds_left(sandbox) > 240) == (SandboxState.RUNNING, True)


def test_a_list_has_filters_and_pages_and_only_the_gateways_own_sandboxes(create, client):
    def listed(order=None, **query):
        pages = Sandbox.list(SandboxQuery(metadata=group, **query), limit=2, order=order)
        found = []
        while pages.has_next:
            found.append([each.sandbox_id for each in pages.next_items()])
        return found

    group = {"a &%41=": f"ü +{new_id()}"}
    a, b, c = (create(metadata=group, allow_internet_access=False).sandbox_id for _ in range(3))
    create(metadata={"a &%41=": "other"}, allow_internet_access=False)
    with client.get(a).fork(1)[0] as copy:
        Sandbox.pause(b)
        assert (listed(), listed("asc")) == ([[c, b], [a]], [[a, b], [c]])
        assert listed(state=[SandboxState.PAUSED], template="small") == [[b]]
        assert listed(template="other") == [[]]
        assert listed(started_after=datetime.now(UTC) + timedelta(days=1)) == [[]]
        assert (Sandbox.kill(copy.id), copy.info().state) == (False, "running")


def test_an_image_serves_as_a_template_also_when_the_metadata_names_it(create):
    for sandbox in create("busybox"), create("base", metadata={"platform/image": "busybox"}):
        assert sandbox.commands.run("whoami").stdout == "root\n"
    [sample] = sandbox.get_metrics()
    assert 0 < sample.mem_used < sample.mem_total
    with pytest.raises(e2b.SandboxException, match=r"404.*is no image"):
        create("base", metadata={"image": "absent"})
    with pytest.raises(e2b.SandboxException, match=r"404.*'absent:v1' not found"):
        create("absent:v1")


def test_the_same_idempotency_key_gives_the_same_sandbox(create):
    key = new_id().lower().replace("_", "-")
    assert create(idempotency_key=key).sandbox_id == create(idempotency_key=key).sandbox_id


def test_network_rules_become_the_policy(create, client):
    sandbox = create(network={"allow_out": ["*.example.org"], "deny_out": [e2b.ALL_TRAFFIC]})
    own = client.get(sandbox.sandbox_id)
    assert own.info().network == ("*.example.org",)
    sandbox.update_network({"deny_out": ["203.0.113.0/24"], "allow_out": ["203.0.113.0/25"]})
    assert own.steps()[0].action.network == ("*", "!203.0.113.128/25")
    assert sandbox.get_info().network["deny_out"] == ["203.0.113.0/24"]


def test_snapshots_and_forks_have_the_files_and_the_settings(create, sandbox):
    sandbox.files.write("kept", "yes")
    snapshot = sandbox.create_snapshot()
    assert sandbox.list_snapshots().next_items() == [snapshot]
    with sandbox.fork(count=1)[0] as fork:
        for copy in fork, create(snapshot.snapshot_id):
            assert copy.commands.run("whoami; cat kept").stdout == "user\nyes"
            assert copy.get_info().memory_mb == 128
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]


def test_what_is_malformed_or_cannot_be_honoured_is_refused(create, sandbox, shared_gateway):
    for refused in (
        lambda: create(network={"egress_proxy": {"address": "proxy.example:1080"}}),
        lambda: sandbox.pause(mode="filesystem"),
        lambda: sandbox.create_snapshot(mode="full"),
        lambda: e2b.Volume.list(),
    ):
        with pytest.raises(Exception, match="501: dsec's gateway does not support"):
            refused()
    key = {"X-API-Key": shared_gateway.variables["E2B_API_KEY"]}
    for body in (
        b"{",
        {},
        {"templateID": "small", "timeout": -1},
        {"templateID": "small", "envVars": {"a=b": ""}},
        {"templateID": "small", "network": {"allowOut": ["@dsec"]}},
    ):
        status, answer = http("POST", "/sandboxes", body, key)
        assert (status, json.loads(answer)["code"]) == (400, 400)
    for query in ("limit=0", "state=x", "metadata=x", "nextToken=x", "startedAfter=x"):
        assert http("GET", f"/v2/sandboxes?{query}", None, key)[0] == 400
    assert http("GET", "/sandboxes/%3E.%FF", None, key)[0] == 404
