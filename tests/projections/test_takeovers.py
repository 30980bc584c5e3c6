"""Which node's steps count for a sandbox that has been recovered."""

import shutil

import pytest
from msgspec.structs import replace

from dsec_events.api import subjects, wire
from dsec_events.api.assignments import AttemptRef
from dsec_events.api.recovery_calls import ReadTrajectory, TrajectoryPage
from dsec_events.log.stream import TRAJECTORIES
from dsec_events.model import events as ev
from dsec_events.model.errors import Unauthorized
from dsec_events.model.recovery import Takeover
from tests.projections.cluster import CAPACITY, admission, exited, start, step

STEPS = "select step, node, outcome from steps order by step"


async def report(cluster, node, record):
    message = wire.encode(replace(record, node=node))
    await cluster.bus.exchange(subjects.stream(TRAJECTORIES, node), message, patience=60)


async def read_as(cluster, node):
    call = ReadTrajectory(AttemptRef("default", "a", 1, 2))
    return await cluster.bus.call(subjects.trajectory(node), call, TrajectoryPage, patience=60)


async def test_the_old_node_counts_until_the_takeover_however_the_log_is_read(cluster):
    takeover = Takeover(project="default", sandbox_id="a", serial=1, node="", attempt=2)
    expected = [[1, "n1", "exited"], [2, "n1", None], [3, "n2", "exited"]]
    await cluster.append(*admission("a", recover=True), *start("a"))
    async with cluster.projector():
        await cluster.append(
            ev.NodeJoined(node="n2", capacity=CAPACITY, writer="node:n2/1", n=1),
            ev.Recovering("default", "a", "n1", 1, "it was silent"),
            ev.Placed("default", "a", "n2", 2),
        )
        await report(cluster, "stranger", takeover)
        await report(cluster, "n1", step(1, result=exited()))
        await cluster.rows(STEPS)
        await report(cluster, "n2", step(2, result=exited()))
        await report(cluster, "n1", step(2))
        await report(cluster, "n2", takeover)
        await report(cluster, "n1", replace(takeover, attempt=1))
        await report(cluster, "n1", step(2, result=exited()))
        await report(cluster, "n1", step(3, result=exited()))
        await report(cluster, "n2", step(3, result=exited()))
        assert await cluster.rows(STEPS) == expected
        assert [each.step for each in (await read_as(cluster, "n2")).steps] == [1, 2, 3]
        for node in "n1", "stranger":
            with pytest.raises(Unauthorized, match="has not taken sandbox a over"):
                await read_as(cluster, node)
    shutil.rmtree(cluster.folder)
    async with cluster.projector():
        assert await cluster.rows(STEPS) == expected
