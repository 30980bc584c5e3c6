"""Sandboxes with `recover`, on two real nodes that die, stall and return."""

import asyncio
import itertools
import random
import shutil
import threading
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
            too_deep=create(),
            keyed=create(secrets={"TOKEN": SECRET}),
            cut_off=create(),
        )
    it.busy.shell().run("mkdir /w; cd /w; export STATE=kept; rm /etc/passwd")
    it.busy.run("echo once >>/w/lines; echo said", id="answered")
    it.quiet.write("/w/lines", "once")
    it.server = it.busy.start("sleep 1000")
    it.secretive.run("echo $TOKEN >/token", env={"TOKEN": SECRET, "API_KEY": SECRET})
    it.secretive.set_network("none")
    until(lambda: it.finished.info().main.state == "exited")
    it.serving.run("true")  # which saves what its main process has written
    it.too_deep.run(f"mkdir -p {'/d' * 250}")
    refused = node_calls.Run(
        sandbox=it.keyed.id, command=("true",), shell="s", env={"API_KEY": KEY}
    )
    with pytest.raises(dsec.InvalidRequest):  # which leaves no step, but a key that is masked
        it.keyed._portal.wait(it.keyed._inner._node.begin(refused))
    for name in "12":
        it.keyed.run(f"echo $API_KEY | tee /{name}", env={"API_KEY": KEY + name}, id=name)
    it.cut_off.start("sleep 1000", env={"API_KEY": KEY}, lossless=True)  # so it has no savepoint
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
    assert box.grade("grep once /w/lines", paths=["/w"], report=False).reward == 1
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


def test_a_read_that_was_under_way_does_not_look_like_a_missing_file(unit, crashed):
    box = unit.client.get(crashed.finished.id)
    pull = node_calls.Pull(sandbox=box.id, pipe="opened-on-the-lost-node", offset=1 << 20)
    with pytest.raises(dsec.Unavailable, match="no longer has that read"):
        box._portal.wait(box._inner._node.call(pull, node_calls.PipeChunk))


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
    with pytest.raises(dsec.SandboxLost, match=r"after step 1 were not kept.*200 levels"):
        unit.client.get(crashed.too_deep.id).run("true")


def test_the_handle_that_sent_keys_in_env_brings_them_back(unit, crashed):
    box, other = crashed.keyed, unit.client.get(crashed.keyed.id)
    with pytest.raises(dsec.Conflict, match=r"API_KEY_3.*the handle that sent them") as error:
        other.run("cat /1")
    assert error.value.reason == "no_secrets"
    assert box.run("cat /1 /2; echo $TOKEN $API_KEY").text == f"{KEY}1\n{KEY}2\n{SECRET}\n"
    again = other.run("echo $API_KEY | tee /2", env={"API_KEY": KEY + "2"}, id="2")
    assert (again.step, again.text) == (2, f"{KEY}2\n")
    assert KEY not in repr([box.steps(), box.diff(), unit.client.sql("from savepoints")])


def test_a_key_stays_masked_though_its_only_command_was_cut_off(crashed):
    box = crashed.cut_off
    box.write("/file", KEY)
    assert box.run(f"cat /file; echo {KEY}").text == f"{KEY}{KEY}\n"
    assert box.info().recoveries == 1
    assert KEY not in repr([box.steps(), box.diff()])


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

        async def ask(call):
            subject = subjects.public(subjects.node_call(host.name, call.verb))
            reply = await bus.exchange(subject, wire.encode(call), patience=60, resend=60)
            with pytest.raises(dsec.SandboxEnded):
                wire.decode_reply(wire.split(reply)[0], node_calls.StepState)

        with frozen(host.pid("node")):
            asking = asyncio.gather(
                ask(node_calls.Run(sandbox=box.id, command="touch /stray")),
                ask(node_calls.Note(sandbox=box.id, data="stray")),
                ask(node_calls.Wait(sandbox=box.id, id=process.id, wait=60)),
            )
            await asyncio.to_thread(move)
        try:
            await asking
        finally:
            await bus.close()

    def move():
        unit.control[0].kill("intake")  # so that only the handle has the secret
        other.reconnect()
        other.up()
        assert box.run("echo $TOKEN", id="moved").text == f"{SECRET}\n"

    with unit.switch.visit():
        asyncio.run(ask_the_old_node())
    until(lambda: not remains(host.node))
    with pytest.raises(dsec.OutcomeUnknown):
        process.wait()
    assert box.run("ls /late /stray 2>&-").text == ""
    steps = [("run", "interrupted"), ("recover", "done"), ("run", "exited"), ("run", "exited")]
    assert story(box) == steps
    until(lambda: (info := paused.info()).recoveries == 1 and info.state == "paused")
    assert paused.read("/file") == b"before the pause"


def restart(host):
    host.crash()
    host.reconnect()
    host.up()


def stall(host, client):
    with frozen(host.pid("node")):
        until(lambda: any(n.name == host.name and n.state == "lost" for n in client.status().nodes))


@pytest.mark.slow
def test_it_can_go_on_with_many_files_on_its_own_node_and_a_new_projection_agrees(unit):
    client, host = unit.client, unit.nodes[1]
    with only_on(client, host), client.create("busybox", recover=True) as box:
        for name in "ab":  # together more than one savepoint takes
            box.run(f"yes | head -c 300000000 >/{name}")
        for count, fault in enumerate([restart, lambda host: stall(host, client)], start=1):
            process = box.start("sleep 1000")
            fault(host)
            with pytest.raises(dsec.OutcomeUnknown):
                process.wait()
            assert box.run("cat /a /b | wc -c").text == "600000000\n"
            assert (box.info().node, box.info().recoveries) == (host.name, count)
    everything = "select * from steps left join savepoints using (serial, step) order by all"
    before = client.sql(everything)
    with frozen(unit.control[0].pid("supervisor")):
        unit.control[0].kill("projector")
        shutil.rmtree(unit.control[0].home / "projection")
    assert client.sql(everything) == before


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_through_faults_at_any_moment_each_answered_command_ran_once(unit, seed):
    client, rng, done = unit.client, random.Random(seed), threading.Event()

    def roll_out(box):
        answered = []
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            with suppress(dsec.OutcomeUnknown):
                box.run(f"echo {number} >>/lines; sleep 0.0{number % 5}")
                answered.append(number)
        return answered

    boxes = client.create_many(6, "busybox", recover=True)
    with ThreadPoolExecutor(len(boxes)) as threads:
        rollouts = threads.map(roll_out, boxes)
        try:
            for fault in rng.sample([restart, restart, lambda host: stall(host, client)], 3):
                fault(rng.choice(unit.nodes))
                until(lambda: all(box.info().node for box in boxes))
                rng.choice(unit.nodes).kill("node")
                until(lambda: all(box.info().state == "running" for box in boxes))
                for box in boxes:
                    box.read("/etc/passwd")
        finally:
            done.set()
    assert sum(box.info().recoveries for box in boxes) > 0
    for box, answered in zip(boxes, rollouts, strict=True):
        lines = [*map(int, box.read("/lines").split())]
        assert lines == sorted(set(lines))
        assert set(lines) >= set(answered)
        box.stop()
        steps = box.steps()
        assert [step.step for step in steps] == [*range(1, len(steps) + 1)]
        assert [step.result.outcome for step in steps].count("exited") == len(answered)
