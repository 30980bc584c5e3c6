"""Records that a grade's tests use a rollout's live services, and finds the tests that have.

Tests can change those services, and an agent that goes on can see what they wrote. The record is
a snapshot step of no files, whose id names the grader. Its history says whether the tests began.
"""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec._transport.node_client import NodeClient
from dsec._transport.retry import NOT_GRADED, Retries
from dsec.concurrency import gather
from dsec.grading.composed.rewrites import Nodes
from dsec.grading.earlier import earlier_grade
from dsec.grading.outcome import Grade
from dsec.grading.run import STEP
from dsec.grading.sandboxes import ARGUMENTS_LABEL, IDLE_SECONDS, PURPOSE_LABEL
from dsec.snapshots import describe
from dsec_events.api import node_calls, subjects
from dsec_events.api.control_calls import History, List
from dsec_events.api.grades import GradeRequest
from dsec_events.model.errors import InvalidRequest, NotFound, Unavailable
from dsec_events.model.main_process import restarts_before
from dsec_events.model.spec import GRADES
from dsec_events.model.steps import Note, Snapshot, Step

USED = "live_services_used"
"""The reason of the error for a grade that earlier tests have made unreliable."""
GAP_SECONDS = 5.0
"""How long a grade that is under way may have neither its grader nor a baseline."""
_PREFIX = "live-grade "


class LiveRun(NamedTuple):
    key: str
    """It is equal for grades with the same arguments and hidden tests."""
    grader: str
    is_followed: bool
    """Whether the agent has taken a step since."""

    def refusal(self) -> InvalidRequest:
        then = "the agent has taken steps since" if self.is_followed else "left no result"
        return InvalidRequest(
            f"the tests in {self.grader} may have changed the live services, and {then}. Give "
            "`live=False` to each grade along the way, or `live=True` to grade them as they are",
            reason=USED,
        )


async def record(graded: NodeClient, key: str, grader: str) -> None:
    """Call this before the grader is created, as steps wait while it lives."""
    id = f"{_PREFIX}{key} {grader}"
    await graded.run_step(
        node_calls.Snapshot(sandbox=graded.sandbox, id=id, include=(), evictable=True)
    )


async def find(connection: Connection, nodes: Nodes) -> list[LiveRun]:
    """Return the runs whose tests began."""
    steps = [step for own in (await steps_of(connection, nodes)).values() for step in own]
    last = max((step.started_at for step in steps if is_agents(step)), default=0)
    runs: list[LiveRun] = []
    for step in steps:
        if isinstance(step.action, Snapshot) and step.id.startswith(_PREFIX):
            key, _, grader = step.id.removeprefix(_PREFIX).partition(" ")
            with suppress(NotFound):
                history = await paging.history(connection, grader)
                tests = (each for each in history.steps if each.id == STEP)
                runs += (LiveRun(key, grader, last > each.started_at) for each in tests)
    return runs


async def result(
    connection: Connection, run: LiveRun, request: GradeRequest, arguments: str
) -> Grade:
    """Wait for a run's grade, which may still need its baseline. Raise if there will be none.

    `arguments` is the digest of its arguments.
    """
    retries = Retries(NOT_GRADED, GAP_SECONDS)
    end = time.monotonic() + IDLE_SECONDS + 2 * request.timeout
    while not (found := await earlier_grade(connection, request.id, run.grader)):
        live = {GRADES: request.id, PURPOSE_LABEL: "live"}
        kinds = (live, {PURPOSE_LABEL: "baseline"})  # a task's rollouts share that
        lists = (List(labels=each | {ARGUMENTS_LABEL: arguments}) for each in kinds)
        graders, baselines = await gather(paging.sandboxes(connection, each) for each in lists)
        if time.monotonic() < end and (baselines or any(g.id == run.grader for g in graders)):
            retries.extend(GAP_SECONDS)
        if not await retries.wait():
            raise run.refusal()
    return found.grade


async def steps_of(connection: Connection, nodes: Nodes) -> dict[str, list[Step]]:
    histories = await gather(paging.history(connection, node.sandbox) for node in nodes.values())
    return {name: history.steps for name, history in zip(nodes, histories, strict=True)}


def is_agents(step: Step) -> bool:
    return not isinstance(step.action, Snapshot | Note) and restarts_before(step.id) is None


@asynccontextmanager
async def undisturbed(connection: Connection, nodes: Nodes) -> AsyncIterator[None]:
    """Raise after the block if a service has ended or was paused, as tests then fail."""
    before = await _count_pauses(connection, nodes)
    yield
    if await _count_pauses(connection, nodes) > before:
        raise Unavailable("the composition was paused while the tests used it")
    await gather(map(describe, nodes.values()))


async def _count_pauses(connection: Connection, nodes: Nodes) -> int:
    """Count those that were on purpose. The platform's spare a service while a grader works."""
    calls = (paging.events_only(node.sandbox) for node in nodes.values())
    histories = await gather(connection.call(subjects.HISTORY, each, History) for each in calls)
    return sum(
        event.kind == "pause_requested" and event.data["reason"] not in ("idle", "pressure")
        for history in histories
        for event in history.events
    )
