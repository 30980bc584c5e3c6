"""The node's cache of warm interpreters."""

import asyncio
import os
from collections import Counter

import pytest

from dsec_nodes.function.preload import Checkpoint, Checkpoints, checkpoints
from dsec_nodes.function.preload.checkpoints import ROTATION


async def make():
    await asyncio.sleep(0)
    return Checkpoint()


async def test_calls_take_turns_among_checkpoints_that_are_replaced(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_CALLS", 3)
    cache = Checkpoints()
    taken = await asyncio.gather(*(cache.get("a", "key", make) for _ in range(6 * ROTATION)))
    assert [*Counter(taken).values()] == [3] * 2 * ROTATION
    assert all(len(set(taken[at : at + ROTATION])) == ROTATION for at in range(5 * ROTATION))
    assert await cache.get("b", "key", make) not in taken


async def test_what_must_run_cold_is_tried_once():
    tries = []

    async def refuse():
        tries.append(await make())

    cache = Checkpoints()
    assert await asyncio.gather(*(cache.get("a", "key", refuse) for _ in range(3))) == [None] * 3
    assert len(tries) == 1


async def test_a_full_cache_shortens_rotations_and_does_not_make_each_anew(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 3 * checkpoints.MIN_BYTES)
    cache = Checkpoints()

    async def taken():
        return {await cache.get("a", key, make) for key in "xyz" * ROTATION}

    await taken()
    assert len(await taken() | await taken()) == 3


async def test_a_failure_is_not_kept():
    async def fail():
        raise KeyError

    cache = Checkpoints()
    with pytest.raises(KeyError):
        await cache.get("a", "key", fail)
    assert await cache.get("a", "key", make)


async def test_a_call_does_not_wait_for_ever_for_another_sandbox(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_WAIT_SECONDS", 0)
    cache = Checkpoints()
    paused = asyncio.create_task(cache.get("a", "key", asyncio.Event().wait))
    await asyncio.sleep(0)
    assert await cache.get("a", "key", make) is None
    assert not paused.done()
    paused.cancel()


async def test_the_largest_project_loses_its_least_recently_used(monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_BYTES", 3 * checkpoints.MIN_BYTES)
    monkeypatch.setattr(checkpoints, "ROTATION", 1)
    cache = Checkpoints()
    made = {key: await cache.get(*key, make) for key in ("b1", "a1", "a2", "a1", "a3")}
    kept = [key for key in ("b1", "a1", "a3", "a2") if await cache.get(*key, make) is made[key]]
    assert kept == ["b1", "a1", "a3"]


async def test_an_unused_checkpoint_is_closed_once_its_last_call_has_ended(monkeypatch):
    monkeypatch.setattr(checkpoints, "UNUSED_SECONDS", 0)
    cache = Checkpoints()
    in_use = await cache.get("a", "key", make)
    path = f"/proc/self/fd/{in_use.fd}"
    cache.drain()
    assert os.path.exists(path)
    del in_use
    assert not os.path.exists(path)
