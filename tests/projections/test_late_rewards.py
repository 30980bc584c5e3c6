"""Rewards that the fold no longer holds are decided from the projection."""

import json

import pytest

import dsec
from dsec_events.api import subjects, wire
from dsec_events.fold import expiry
from dsec_events.model import events as ev
from dsec_events.model.decoding import decode_events
from tests.projections.cluster import exited, step
from tests.services.world import World

QUERIES = subjects.served(subjects.SQL, "default")


class WorldWithProjector:
    """The services of a `World`, with a real projector on a copy of their log."""

    def __init__(self, world, cluster):
        self.world, self._cluster, self._copied = world, cluster, 0

    async def reward(self, **fields):
        answer = await self._ask(subjects.REWARD, {"id": "a", "grader": "g"} | fields)
        return answer.get("error", {}).get("code")

    async def call(self, subject, request, kind):
        """As a client's connection does."""
        if subject == subjects.HISTORY:
            return wire.decode_reply(await self._query(subject, wire.encode(request)), kind)
        return wire.decode_reply(wire.encode(await self._ask(subject, request)), kind)

    async def _ask(self, subject, fields):
        answer = self.world.ask(subject, **fields)
        await self.answer_queries()
        return answer()

    async def answer_queries(self):
        world = self.world
        for query in world.heard.pop(QUERIES, []):
            world.deliver(
                world.reply_to[QUERIES], json.loads(await self._query(subjects.SQL, query))
            )
            world.settle()

    async def _query(self, subject, query):
        for batch in self.world.log[self._copied :]:
            await self._cluster.append(*decode_events(batch))
        self._copied = len(self.world.log)
        served = subjects.served(subject, "default")
        return await self._cluster.bus.exchange(served, query, patience=60)


async def test_a_handle_rewards_a_sandbox_that_has_been_forgotten(cluster, tmp_path):
    world = World(tmp_path / "store")
    world.add_node()
    combined = WorldWithProjector(world, cluster)
    world.create("b")
    world.create("a")
    world.stop("a")
    world.now += 2 * expiry.REMEMBER_SECONDS
    world.restart()
    world.create("c")
    assert await combined.reward(reward=1) == "not_found"
    async with cluster.projector():
        await dsec.AsyncSandbox(combined, "a", None).record_reward(0.5)
        with pytest.raises(dsec.NotFound):
            await dsec.AsyncSandbox(combined, "never", None).record_reward(0.5)
    assert [(each.serial, each.reward) for each in world.events(ev.Graded)] == [(2, 0.5)]


async def test_a_forgotten_sandboxs_steps_take_rewards_apart_from_its_own(cluster, tmp_path):
    world = World(tmp_path / "store")
    world.add_node()
    combined = WorldWithProjector(world, cluster)
    world.create("a")
    world.stop("a")
    world.now += 2 * expiry.REMEMBER_SECONDS
    world.restart()
    world.create("b")
    given = [(1, 0.25), (None, 0.5), (1, 0.75), (2, 1)]
    await cluster.append(step(1, result=exited()), step(2, result=exited()))
    async with cluster.projector():
        for number, value in given[:-1]:
            await dsec.AsyncSandbox(combined, "a", None).record_reward(value, step=number)
        assert await combined.reward(reward=1, step=1, serial=99) == "not_found"
        assert await combined.reward(reward=1, step=0, serial=99) == "not_found"
        assert await combined.reward(reward=1, step=3, serial=1) == "not_found"
        assert await combined.reward(reward=1, step=1, serial=1, id="b") == "not_found"
    assert await combined.reward(reward=1, step=2, serial=1) is None  # with no projector
    assert [(each.step, each.reward) for each in world.events(ev.Graded)] == given


async def test_the_projector_counts_the_steps_if_their_node_does_not(cluster, tmp_path):
    world = World(tmp_path / "store")
    node = world.add_node()
    combined = WorldWithProjector(world, cluster)
    world.create("a")
    counts = subjects.served(subjects.node_call(node.name, "count_steps"), "default")
    await cluster.append(step(1, result=exited()), step(2, result=exited()))

    def reward(number, from_node):
        answer = world.ask(subjects.REWARD, id="a", grader="g", reward=1, step=number)
        world.deliver(world.reply_to[counts], from_node)
        world.settle()
        return answer

    assert "error" not in reward(1, {"steps": 1})()
    answer = reward(2, {"error": {"code": "invalid_request", "message": "no such call"}})
    async with cluster.projector():
        await combined.answer_queries()
    assert "error" not in answer()
    assert [each.step for each in world.events(ev.Graded)] == [1, 2]


async def test_a_forgotten_sandboxs_rewards_stand_through_a_restart(cluster, tmp_path):
    world = World(tmp_path / "store")
    world.add_node()
    combined = WorldWithProjector(world, cluster)
    world.create("a")
    assert await combined.reward(reward=0.1) is None
    world.stop("a")
    world.now += 2 * expiry.REMEMBER_SECONDS
    world.restart()
    world.create("b")
    world.create("a")  # another sandbox, with the serial 3
    async with cluster.projector():
        assert await combined.reward(reward=1, serial=1) == "conflict"
        assert await combined.reward(reward=0.1, serial=1) is None
        assert await combined.reward(reward=0, serial=1, grader="late") is None
        world.restart()
        assert await combined.reward(reward=1, serial=1, grader="late") == "conflict"
        assert await combined.reward(reward=1, serial=2) == "not_found"
        assert await combined.reward(reward=1) is None
    given = [(each.serial, each.grader, each.reward) for each in world.events(ev.Graded)]
    assert given == [(1, "g", 0.1), (1, "late", 0), (3, "g", 1)]
