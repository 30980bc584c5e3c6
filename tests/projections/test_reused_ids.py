"""The dashboard's panels, on a log in which a later sandbox has taken a rollout's id."""

from contextlib import aclosing

from dsec_cli.dashboard.panels import PANELS
from dsec_cli.dashboard.panels.view import View
from dsec_cli.dashboard.source import Source
from dsec_events.api import subjects
from dsec_events.api.savepoint_calls import ReadSavepoints, Savepoints
from dsec_events.fold.expiry import REMEMBER_SECONDS
from dsec_events.model.savepoints import Savepoint
from dsec_events.model.steps import FORKED_AT_STEP, FORKED_FROM
from tests.projections.cluster import START, exited, life, step


def rollout(serial, job):
    where = {"project": "default", "sandbox_id": "a", "serial": serial, "node": "n1"}
    saved = Savepoint(**where, step=1, number=1, at=START)
    return [*life("a", job=job), step(1, job, exited(), serial=serial), saved]


async def test_a_link_with_a_serial_leads_to_the_earlier_sandbox(cluster):
    ancestry = {FORKED_FROM: "a", FORKED_AT_STEP: "1"}
    await cluster.append(*rollout(1, "old"), *life("fork", labels=ancestry))
    cluster.now += 2 * REMEMBER_SECONDS
    await cluster.append(*life("b"), *rollout(4, "new"))
    async with (
        cluster.projector(),
        cluster.client(),
        aclosing(Source(lambda: cluster.url)) as source,
    ):
        for given, serial, job in ((None, 4, "new"), (1, 1, "old"), (3, 1, "old")):
            view = View(id="a", serial=given)
            assert (await PANELS["sandbox"](source, view))["spec"]["job"] == job
            rows = (await PANELS["steps"](source, view))["rows"]
            assert [row["title"] for row in rows if "title" in row] == [job]
            call = ReadSavepoints(id="a", max_serial=given)
            [saved] = (await source.call(subjects.SAVEPOINTS, call, Savepoints)).savepoints
            assert saved.serial == serial

        for other_serial, shared in ((1, 1), (4, 0)):
            view = View(id="fork", other="a", other_serial=other_serial)
            assert (await PANELS["comparison"](source, view))["shared"] == shared
        query = "SELECT ancestor_serial FROM lineage WHERE sandbox_id = 'fork' ORDER BY depth"
        assert await cluster.rows(query) == [[2], [1]]
