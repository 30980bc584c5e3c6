"""Sandboxes with `recover`, on two real nodes that die, stall and return."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

import dsec
from dsec_events.api import node_calls, subjects, wire
from dsec_events.transport.bus import Bus
from dsec_replay import replay
from tests.cluster import frozen
from tests.faults.conftest import slow
from tests.hosts import Deployment
from tests.remains import remains
from tests.waiting import until

SECRET = "correct-horse-battery"
KEY = "sk-ant-api03-" + "k3Y9" * 12
SERVER = "echo >>/starts; sleep 0.3; touch /dev/shm/up; exec sleep 1000"


@pytest.fixture(scope="module")
def unit():
    settings = "[reclaim]\nnode_silence_seconds = 4"
    with Deployment(servers=1, runs=["control"], settings=settings) as deployment:
        deployment.nodes = [deployment.add_node(name) for name in ("one", "two")]
        yield deployment


@contextmanager
def only_on(client, host):
    others = [node.name for node in client.status().nodes if node.name != host.name]
    for name in others:
        client.drain_node(name)
    yield
    for name in others:
        client.undrain_node(name)


def story(sandbox):
    return [(step.action.kind, step.result and step.result.outcome) for step in sandbox.steps()]


@pytest.fixture(scope="module")
def crashed(unit):
    """Rollouts in every state, whose host has just died."""
    client, host = unit.client, unit.nodes[0]

    def create(**options):
        return client.create("busybox", recover=True, **options)

    with only_on(client, host):
        it = SimpleNamespace(
            busy=create(),
            quiet=create(),
            secretive=create(secrets={"TOKEN": SECRET}, network=["example.org"]),
            serving=create(command=SERVER, healthcheck={"test": "test -e /dev/shm/up"}),
            finished=create(command="echo >>/starts"),
            too_large=create(),
            keyed=create(),
        )
    it.busy.shell().run("mkdir /w; cd /w; export STATE=kept; rm /etc/passwd")
    it.busy.run("echo once >>/w/lines; echo said", id="answered")
    it.quiet.write("/w/lines", "once")
    it.server = it.busy.start("sleep 1000")
    it.secretive.run("echo $TOKEN >/token")
    it.secretive.set_network("none")
    until(lambda: it.finished.info().main.state == "exited")
    it.serving.run("true")  # which saves what its main process has written
    it.too_large.run("fallocate -l 600M /huge; cat /huge >/dev/null")
    it.keyed.run("echo $API_KEY >/key", env={"API_KEY": KEY})
    with ThreadPoolExecutor() as threads:
        it.command = "echo under way >>/w/lines; sleep 1000"
        it.under_way = threads.submit(it.busy.run, it.command, id="under-way")
        until(lambda: b"under way" in it.busy.read("/w/lines"))
        host.crash()
        yield it


def test_a_rollout_goes_on_and_no_command_runs_twice(unit, crashed):
    box = crashed.busy
    assert box.shell().run("echo $STATE; cat lines /etc/passwd 2>&-").text == "kept\nonce\n"
    for call in (
        crashed.under_way.result,
        crashed.server.wait,
        lambda: box.run(crashed.command, id="under-way"),
    ):
        with pytest.raises(dsec.OutcomeUnknown, match=r"was under way when .* lost its node"):
            call()
    again = box.run("echo once >>/w/lines; echo said", id="answered")
    assert (again.step, again.text) == (2, "said\n")
    assert unit.control[0].dsec("exec", box.id, "--", "cat", "/w/lines").stdout == "once\n"
    assert (box.info().node, box.info().recoveries) == ("two", 1)
    assert box.steps()[4].action == dsec.actions.Recover(to=3, interrupted=(3, 4))
    assert [step.step for step in box.steps()] == [1, 2, 3, 4, 5, 6, 7]
    assert box.diff(5) == []
    assert {change.path for change in box.diff()} == {"/etc/passwd", "/w/lines"}
    box.rewind(1)
    assert box.run("ls /w").text == ""


def test_the_history_and_sql_show_the_recovery(unit, crashed):
    (box := crashed.busy).run("true")
    box.stop()
    history = unit.control[0].dsec("history", box.id).stdout
    assert "from the loss of one: node one was silent for 4 s" in history
    assert "to step 3. Not kept: processes, nor the end of step 3, 4" in history
    query = "select recoveries, node, end_reason from sandboxes where id = ?"
    assert unit.client.sql(query, [box.id]) == [
        {"recoveries": 1, "node": "two", "end_reason": "stopped"}
    ]


@pytest.mark.parametrize("name", ["quiet", slow("busy")])  # a replay keeps the gaps in a command
def test_a_replay_repeats_the_recovery(unit, crashed, name):
    with unit.client.get(getattr(crashed, name).id) as box, suppress(dsec.SandboxEnded):
        box.run("cat /w/lines")
    assert ("recover", "done") in story(box)
    assert replay(unit.client, box.id).diverged_at is None


def test_secrets_and_the_network_policy_come_back(unit, crashed):
    box = unit.client.get(crashed.secretive.id)  # a handle that never had the values
    assert box.run("cat /token; echo $TOKEN").text == f"{SECRET}\n" * 2
    assert SECRET not in str(box.steps())
    with box.fork(1)[0] as fork:
        assert fork.info().network == "none"


def test_a_main_process_is_ready_again_before_the_next_step_unless_it_had_exited(unit, crashed):
    serving, finished = (unit.client.get(each.id) for each in (crashed.serving, crashed.finished))
    assert serving.run("test -e /dev/shm/up && wc -l </starts").text == "2\n"
    assert finished.run("wc -l </starts").text == "1\n"
    assert until(lambda: finished.info().main.state == "exited")


def test_it_is_lost_rather_than_go_on_without_what_an_answered_step_wrote(unit, crashed):
    with pytest.raises(dsec.SandboxLost, match=r"after step 1 were not kept.*512 MiB"):
        unit.client.get(crashed.too_large.id).run("true")
    with pytest.raises(dsec.SandboxLost, match="'/key' held a key"):
        unit.client.get(crashed.keyed.id).run("true")


def test_a_node_that_returns_can_neither_run_nor_record_nor_answer(unit, crashed):
    client, (other, host) = unit.client, unit.nodes
    for sandbox in client.list():
        sandbox.stop()
    with only_on(client, host):
        box = client.create("busybox", recover=True, secrets={"TOKEN": SECRET})
        paused = client.create("busybox", recover=True)
    paused.write("/file", "before the pause")
    paused.pause()
    process = box.start("sleep 1; echo ended >/late")

    async def ask_the_old_node():
        bus = await Bus.connect(unit.control[0].url, ca=unit.control[0].home / "tls" / "ca.pem")
        subject = subjects.public(subjects.node_call(host.name, "run"))
        call = wire.encode(node_calls.Run(sandbox=box.id, id="stray", command="touch /stray"))
        with frozen(host.pid("node")):
            reply = asyncio.create_task(bus.exchange(subject, call, patience=60, resend=60))
            await asyncio.to_thread(move)
        try:
            return wire.split(await reply)[0]
        finally:
            await bus.close()

    def move():
        unit.control[0].kill("intake")  # so that only the handle has the secret
        other.reconnect()
        other.up()
        assert box.run("echo $TOKEN", id="moved").text == f"{SECRET}\n"

    with unit.switch.visit(), pytest.raises(dsec.SandboxEnded):
        wire.decode_reply(asyncio.run(ask_the_old_node()), node_calls.StepState)
    until(lambda: not remains(host.node))
    with pytest.raises(dsec.OutcomeUnknown):
        process.wait()
    assert box.run("ls /late /stray 2>&-").text == ""
    steps = [("run", "interrupted"), ("recover", "done"), ("run", "exited"), ("run", "exited")]
    assert story(box) == steps
    until(lambda: (info := paused.info()).recoveries == 1 and info.state == "paused")
    assert paused.read("/file") == b"before the pause"
