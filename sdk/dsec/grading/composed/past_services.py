"""Brings back a composition's savepoint with no process in it, to be reviewed as a live one is."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from dsec import volumes
from dsec._transport.node_client import NodeClient
from dsec.grading import sandboxes
from dsec.grading.composed.copies import Around
from dsec.grading.graders import Graders
from dsec.members import Member, Members
from dsec.past_members import PastMembers
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.spec import GRADES

_IDLE = {"depends_on": {}, "network": "none", "savepoints": False, "lifetime": None}


@asynccontextmanager
async def holding(graders: Graders, node: NodeClient, step: int) -> AsyncIterator[Members]:
    """Yield the rollout's members, with sandboxes that hold their files of that time.

    No main process starts in those, or it could change the files before they are reviewed.
    """
    if graders.request.live:
        raise InvalidRequest(
            "a grade `at` a step runs in a copy, as the live services have gone on"
        )
    connection, options, spec = graders.connection, graders.options, graders.rollout.spec
    past = await PastMembers.at(connection, node, step, given=options, evictable=True)
    services = {
        name: past.as_service(name, layers, options, completed=True) | _IDLE
        for name, layers in past.layers.items()
    }
    around = Around(
        spec["member"]["service"], services, volumes.as_arguments(past.saved_volumes), {}
    )
    common = {
        "job": spec["job"],
        "labels": {GRADES: graders.graded, sandboxes.PURPOSE_LABEL: "files"},
        "idle_timeout": sandboxes.IDLE_SECONDS,
    }
    async with sandboxes.temporary(connection, common, around) as holder:
        for name, each in (await sandboxes.members_around(connection, holder)).items():
            past[name] = Member(each.node, past[name].resolved)
        yield past
