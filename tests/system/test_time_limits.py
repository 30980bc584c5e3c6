"""Time limits under load, through pauses, and across an agent's restart."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

import dsec
from benchmarks import verdicts
from tests.cluster import Cluster, frozen, until
from tests.neighbours import CORES, SPIN, busy_neighbour, compute
from tests.remains import cgroups


async def judge_beside(client, cluster, kinds, neighbours):
    busy = client.create_many(neighbours, "busybox")
    try:
        for sandbox in busy:
            sandbox.start(SPIN)
        async with dsec.AsyncClient(cluster.url) as judge:
            assert not await verdicts.mistakes(judge, kinds)
    finally:
        for sandbox in busy:
            sandbox.stop()


async def test_mixed_calls_beside_busy_sandboxes_get_their_verdicts(client, cluster):
    kinds = [*verdicts.SOLUTIONS, *["right", "wrong", "sleeping"] * 4]
    await judge_beside(client, cluster, kinds, neighbours=min(2 * len(CORES), 16))


@pytest.mark.slow
async def test_a_thousand_calls_beside_sixty_busy_sandboxes(client, cluster):
    await judge_beside(client, cluster, verdicts.mixture(1000), neighbours=60)


async def test_stopping_a_function_ends_its_call_in_the_queue(cluster):
    async with dsec.AsyncClient(cluster.url) as client:
        boxes = await client.create_many(8, "busybox", backend="function", cpus=len(CORES))
        calls = [asyncio.create_task(box.run(SPIN)) for box in boxes]
        while not any([await box.steps() for box in boxes]):
            await asyncio.sleep(0.05)
        for box in reversed(boxes):
            await box.stop()
        endings = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(ending) for ending in endings} == {dsec.SandboxEnded}


def test_a_pause_is_not_counted(client):
    with client.create("busybox") as box, client.create("busybox") as other:
        waiting = box.start("until [ -e /go ]; do sleep 0.01; done", timeout=1.5)
        box.pause()
        other.run("sleep 1.6")
        box.write("/go", "")
        assert waiting.wait().outcome == "exited"


def is_running(cluster, argv):
    for cgroup in cgroups(cluster.home / "nodes/local"):
        for members in cgroup.rglob("cgroup.procs"):
            for pid in members.read_text().split():
                with suppress(OSError):
                    if Path(f"/proc/{pid}/cmdline").read_bytes() == argv:
                        return True
    return False


def outcome(process):
    try:
        return process.wait().outcome
    except dsec.Unavailable as error:
        return error.reason


def test_an_agent_s_absence_gives_no_wrong_verdict():
    with Cluster() as cluster, dsec.Client(cluster.url) as client:
        late, starved = client.create_many(2, "busybox")
        overdue = late.start(["sleep", "1"], timeout=0.5)
        with frozen(agent := cluster.pid("node")):
            until(lambda: not is_running(cluster, b"sleep\x001\x00"))
        assert outcome(overdue) == "timed_out"

        with busy_neighbour(client):
            honest = starved.start(compute(0.1), timeout=0.4)
            loop = late.start(SPIN, cpu_timeout=0.05)
            endless = client.create("busybox").start("sleep 600", timeout=1)
            os.kill(agent, signal.SIGKILL)
            assert outcome(honest) in ("exited", "void")
            assert (outcome(loop), outcome(endless)) == ("timed_out", "timed_out")
