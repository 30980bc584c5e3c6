"""The pools of warm containers, on real containers."""

import asyncio
import os
import signal
from dataclasses import replace

import pytest

from dsec_events.model.errors import InvalidRequest, SandboxEnded, Unavailable
from dsec_nodes import function
from dsec_nodes.function.pool import SPARE
from dsec_nodes.function.slot import Slot
from dsec_nodes.guest import Program
from tests.waiting import eventually


@pytest.fixture
async def functions(backend, tmp_path):
    functions = function.FunctionBackend(tmp_path / "functions", backend)
    yield functions
    await functions.close()
    assert not await backend.recover()


def warm(functions):
    return [each for pool in functions._pools.values() for each in pool.warm]


async def call(sandbox, script):
    async with sandbox.invoke() as visit:
        return (await visit.init.spawn(1, Program(script), wait=20)).stdout.data


async def test_like_sandboxes_share_a_pool_that_refills_and_drains(
    backend, functions, start_params, monkeypatch
):
    first, second = [await functions.start(start_params(env={"N": n})) for n in "12"]
    ready = await eventually(lambda: len(warm(functions)) == SPARE + 1 and warm(functions))
    for sandbox in (first, second):
        assert await call(sandbox, "ls /mark; touch /mark; echo ran") == b"ran\n"
    await eventually(lambda: len(warm(functions)) == SPARE + 1)
    assert {each.container for each in warm(functions)} == {each.container for each in ready}
    assert warm(functions) != ready

    monkeypatch.setattr(function.backend, "UNUSED_SECONDS", 0)
    await eventually(lambda: not functions._pools)
    assert not await backend.recover()
    assert await call(first, "echo again") == b"again\n"


async def test_calls_at_once_have_ids_of_their_own(functions, start_params):
    sandboxes = [await functions.start(start_params()) for _ in range(4)]
    together = asyncio.Barrier(len(sandboxes))

    async def ids(sandbox):
        async with sandbox.invoke() as visit:
            await together.wait()
            program = Program("cat /proc/self/uid_map")
            return (await visit.init.spawn(1, program, wait=20)).stdout.data

    assert len(set(await asyncio.gather(*map(ids, sandboxes)))) == len(sandboxes)


async def test_a_queued_call_holds_no_container(functions, start_params, monkeypatch):
    monkeypatch.setattr(function.queue, "CALLS_PER_CORE", 0)
    sandbox = await functions.start(start_params())
    queued = asyncio.create_task(call(sandbox, "true"))
    [pool] = functions._pools.values()
    await eventually(lambda: pool.queue._waiting)
    assert not pool._borrowed
    await sandbox.destroy()
    with pytest.raises(SandboxEnded):
        await queued


async def test_a_full_node_makes_containers_only_for_calls(functions, start_params, monkeypatch):
    monkeypatch.setattr(function.backend, "MAX_NODE_WARM", 0)
    sandbox = await functions.start(start_params())
    assert [await call(sandbox, "echo a") for _ in range(3)] == [b"a\n"] * 3
    await eventually(lambda: not functions._pools)


async def test_a_project_leaves_capacity_for_the_containers_of_others(
    functions, start_params, monkeypatch
):
    monkeypatch.setattr(function.backend, "MAX_NODE_WARM", 4)
    for project, pids in (("greedy", 61), ("greedy", 62), ("greedy", 63), ("other", 64)):
        await functions.start(replace(start_params(pids=pids), project=project))
    await eventually(lambda: not any(pool._work for pool in functions._pools.values()))
    owners = [key[0] for key, pool in functions._pools.items() for _ in pool.warm]
    assert owners == ["greedy", "greedy", "other"]


async def test_a_warm_container_that_died_waiting_is_passed_over(functions, start_params):
    sandbox = await functions.start(start_params())
    await eventually(lambda: len(warm(functions)) == SPARE + 1)
    for each in (doomed := warm(functions)):
        os.kill(int(each.container._init_pids()[0]), signal.SIGKILL)
    await eventually(lambda: all(each.init.closed for each in doomed))
    assert await call(sandbox, "echo alive") == b"alive\n"


async def test_a_bad_layer_fails_the_start(functions, start_params, tmp_path):
    (tmp_path / "bad").write_bytes(bytes(8192))
    with pytest.raises(InvalidRequest, match="EROFS"):
        await functions.start(start_params(layers=[tmp_path / "bad"]))
    assert not await functions.recover()


async def test_a_record_that_was_cut_anywhere_is_found_and_removed(
    functions, start_params, tmp_path
):
    await functions.start(start_params())
    [record] = (tmp_path / "functions").iterdir()
    whole = record.read_bytes()
    for length in range(len(whole)):
        record.write_bytes(whole[:length])
        [found] = (await functions.recover()).values()
        with pytest.raises(Unavailable, match="damaged"):
            await found.thaw()
        await found.destroy()
        assert not record.exists()


async def test_a_slot_renews_its_cgroups_and_ends_at_a_trace(backend, start_params):
    slot = await asyncio.to_thread(Slot, start_params(memory_mb=32), backend)
    await asyncio.to_thread(slot.start)
    await slot.connect()

    async def outcome(script):
        return (await slot.init.spawn(1, Program(script), wait=60)).exit.outcome

    try:
        descriptors = set()
        for _ in range(3):
            assert slot.container.usage().peak_memory_mb == 0
            assert await outcome("sleep 900 & exec tail /dev/zero") == "out_of_memory"
            assert slot.container.usage().peak_memory_mb > 16
            assert await slot.renew()
            keeper = min(slot.container._init_pids(), key=int)
            descriptors.add(len(set(os.listdir(f"/proc/{keeper}/fd"))))
        assert max(descriptors) - min(descriptors) <= 1  # the init's pidfd comes and goes
        assert await outcome("nc 127.0.0.1 9") == "exited"
        assert not await slot.renew()
    finally:
        slot.init.close()
        await asyncio.to_thread(slot.destroy)
    assert not await backend.recover()


async def test_a_slot_whose_init_owes_a_reply_is_not_renewed(functions, start_params):
    sandbox = await functions.start(start_params())
    async with sandbox.invoke() as visit:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(visit.init.spawn(1, Program("sleep 900"), wait=60), 0.01)
    await eventually(lambda: visit.init.closed)
    assert await call(sandbox, "echo next") == b"next\n"


async def test_a_start_fails_at_once_if_the_launcher_dies_beside_a_slot(backend, start_params):
    first, second = [await asyncio.to_thread(Slot, start_params(), backend) for _ in range(2)]
    try:
        await asyncio.to_thread(first.start)
        await first.connect()
        launcher = backend.parts(start_params())[-1].pid
        os.kill(launcher, signal.SIGSTOP)
        os.waitid(os.P_PID, launcher, os.WSTOPPED)
        await asyncio.to_thread(second.start)
        os.kill(launcher, signal.SIGKILL)
        with pytest.raises(Unavailable, match="launcher was killed"):
            await asyncio.wait_for(second.connect(), 10)
        assert await first.renew()
    finally:
        for slot in (first, second):
            slot.init.close()
            await asyncio.to_thread(slot.destroy)
