"""What the platform's own failures look like from a client."""

import asyncio
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import dsec
from dsec._transport.node_client import NodeClient
from tests.cluster import ALL_BACKENDS, Cluster, until
from tests.contract.probes import await_file, monitor_of, when
from tests.harnesses.inside.injected import init_of


@pytest.fixture(scope="module")
def cluster():
    with Cluster(*ALL_BACKENDS) as own:
        yield own


@pytest.mark.parametrize("role", ["node", "nats"])
def test_commands_go_on_through_a_crash(cluster, client, box, role):
    before = box.run("cat /proc/sys/kernel/random/uuid", id="before")
    box.shell().run("v=kept")
    data = random.Random(5).randbytes(3 << 20)
    reader = box.start(f"{when('/go')}; cat", stdin=data, max_output=4 << 20)
    with ThreadPoolExecutor() as threads:
        script = f"echo a; touch /began; {when('/go')}; echo x >>/c; echo b"
        in_flight = threads.submit(box.run, script)
        await_file(box, "/began")
        cluster.kill(role)
        box.write("/go", "")
        assert in_flight.result().text == "a\nb\n"
    assert box.read("/c") == b"x\n"
    assert reader.wait().stdout == data
    assert box.run("cat /proc/sys/kernel/random/uuid", id="before") == before
    last = box.shell().run("echo $v")
    assert last.text == "kept\n"
    steps = client.history(box.id).steps
    assert [step.step for step in steps] == list(range(1, last.step + 1))
    assert {step.result.outcome for step in steps} == {"exited", "done"}


def test_each_command_runs_once_while_the_agent_is_killed(cluster, box):
    done = []

    def append(worker):
        while not killed.done():
            word = f"{worker}-{len(done)}"
            assert box.run(f"echo {word} | tee -a /c").text == f"{word}\n"
            done.append(word)

    with ThreadPoolExecutor(9) as threads:
        killed = threads.submit(lambda: until(lambda: len(done) > 50) and cluster.kill("node"))
        list(threads.map(append, range(8)))
    killed.result()
    assert sorted(box.read("/c").decode().split()) == sorted(done)


@pytest.mark.slow
def test_transfers_go_on_through_an_agent_restart(cluster, box, monkeypatch):
    data = random.Random(6).randbytes(12 << 20)
    send, pending = NodeClient.call, {"put", "pull", "output"}

    async def call_after_a_crash(node, call, *rest):
        if call.verb in pending and getattr(call, "offset", getattr(call, "stdout", 0)) > 6 << 20:
            pending.remove(call.verb)
            await asyncio.to_thread(cluster.kill, "node")
        return await send(node, call, *rest)

    monkeypatch.setattr(NodeClient, "call", call_after_a_crash)
    box.write("/f", data)
    assert box.read("/f") == data
    assert b"".join(box.start(["cat", "/f"], lossless=True).stream()) == data
    assert not pending


def error_codes(client, id):
    query = "select error_code from commands where sandbox_id = ? and error_code is not null"
    return [row["error_code"] for row in client.sql(query, [id])]


def test_a_dead_init_is_a_lost_sandbox(cluster, client, box, backend):
    marker = str(random.SystemRandom().randrange(10**8, 10**9))
    process = box.start(["sleep", marker])
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(process.wait)
        victim = until(lambda: init_of(marker) if backend == "container" else monitor_of(cluster))
        os.kill(victim, signal.SIGKILL)
        assert isinstance(waiting.exception(), dsec.SandboxLost)
    with pytest.raises(dsec.SandboxLost) as lost:
        box.run("true")
    assert "init" in lost.value.reason
    kinds = [event.kind for event in client.history(box.id).events if event.accepted]
    assert (kinds[-1], kinds.count("lost")) == ("lost", 1)
    assert until(lambda: error_codes(client, box.id)) == ["sandbox_lost"]


@pytest.mark.slow
def test_a_call_on_a_silent_node_ends_in_a_lost_sandbox(backend):
    with Cluster("--node-silence", "3", *ALL_BACKENDS) as own, dsec.Client(own.url) as client:
        process = client.create("busybox", backend=backend).start("sleep 600")
        os.kill(node := own.pid("node"), signal.SIGSTOP)
        try:
            with pytest.raises(dsec.SandboxLost, match="node"):
                process.wait()
        finally:
            os.kill(node, signal.SIGCONT)
        id = client.list(state="ended")[0].id
        assert until(lambda: error_codes(client, id)) == ["sandbox_lost"]
