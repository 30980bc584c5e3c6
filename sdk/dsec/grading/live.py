"""Decides whether a composition's tests run beside copies of its services, or the live ones.

A copy leaves the rollout alone, and has none of an agent's processes. But it starts its services
anew, so it lacks what they held in memory, and what their start has reset.
"""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from enum import Flag, auto
from typing import Self

from dsec._transport import paging
from dsec._transport.connection import Connection
from dsec.concurrency import gather
from dsec.grading.composed import Layout
from dsec.grading.rewrites import Change, Nodes, Rewrite, Rewrites
from dsec.members import Members, Saved
from dsec.snapshots import describe
from dsec_events.api import subjects
from dsec_events.api.control_calls import GetHistory, History
from dsec_events.api.grades import GradeRequest
from dsec_events.api.grading_calls import Observe, ServiceState
from dsec_events.model.errors import InvalidRequest, Unavailable
from dsec_events.model.main_process import restarts_before
from dsec_events.model.steps import Dropped, Snapshot, Step

_PERIODIC_SNAPSHOTS = (".rdb",)
"""Files that lag behind their server's memory."""
_FOR_TEST_RUNNERS = (Dropped.TESTS, Dropped.COVERED, Dropped.CONFIG)
_MAX_LISTED = 100
"""A review lists no more dropped paths, so this many may hide another."""


class Services(Flag):
    """Which the tests use. With both, the live ones get their turn if the copy falls short."""

    COPIED = auto()
    LIVE = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class LiveServices:
    """What is known of the rollout's services before a copy of them has started."""

    service: str
    """The graded one."""
    nodes: Nodes
    states: Mapping[str, ServiceState]
    stored: list[Change]
    """What the rollout changed in the files of the other services, and of those that they need."""
    edited: list[Change]
    """Those that the agent may have made itself, so that only a restart loads them."""
    in_memory: list[str]
    """The other services that were reached, unless they are or need a PostgreSQL server."""
    shares_files: bool
    """Whether the grader has a volume that another service may write to or read."""
    asked: bool | None
    obstacle: str | None
    """Why the tests cannot use them."""

    @classmethod
    async def observe(
        cls,
        connection: Connection,
        layout: Layout,
        request: GradeRequest,
        changes: list[Change],
        saved: list[Saved],
    ) -> Self:
        """`saved` are the task's first start and the rollout."""
        members, service = layout.members, layout.service
        if (obstacle := _unreachable(layout, request)) and request.live:
            raise InvalidRequest(f"the tests cannot use the live services: {obstacle}")
        states = await states_of(members)
        others = members.keys() - {service}
        # A proxy in front of the graded service leads the tests to the rollout's own sandbox.
        used = {name for other in others for name in members.needed_by(other)}
        stored = [
            each
            for each in changes
            if used & each.seen_by and not each.path.endswith(_PERIODIC_SNAPSHOTS)
        ]
        seeing = {name for each in stored for name in each.seen_by}
        entered = await _entered(connection, members, seeing)
        worked_in = {mount.name for mount in layout.reviewed}  # `seen_by` omits the graded service
        entered |= {name for name, mount in members.mounts() if mount.name in worked_in}
        durable = {name for each in stored if not each.file for name in each.seen_by}
        tampered = [
            *(f"the rollout changed {path!r}" for path in _loadable(layout, request, saved)),
            *(f"{name} may have been replaced" for name in used if states[name].is_replaced),
        ]
        return cls(
            service=service,
            nodes=members.nodes(),
            states=states,
            stored=stored,
            edited=[each for each in stored if entered & each.seen_by],
            in_memory=[
                name
                for name in sorted(others)
                if states[name].was_reached
                and durable.isdisjoint(members.needed_by(name))
                and not members.has_completed(name, saved[1].endings[name])
            ],
            shares_files=bool(layout.shared()),
            asked=request.live,
            obstacle=obstacle or min(tampered, default=None),
        )

    def choose(self, rewrites: Rewrites) -> Services:
        """Choose, given the changes that the copy's start has overwritten."""
        if self.obstacle or self.asked is False:
            return Services.COPIED
        if self.asked:
            return Services.LIVE
        overwritten = {change: how for change, how in rewrites if change in self.stored}
        if self.states[self.service].is_serving:  # its start may be the cause, and would be again
            overwritten = {k: how for k, how in overwritten.items() if how is not Rewrite.DISCARDED}
        if not (self.in_memory or overwritten):
            return Services.COPIED
        # Only a copy restarts a server whose code has changed, and shares a volume with the tests.
        has_use = any(overwritten.get(each) is not Rewrite.DISCARDED for each in self.edited)
        return Services.COPIED | Services.LIVE if has_use or self.shares_files else Services.LIVE

    @asynccontextmanager
    async def undisturbed(self, connection: Connection) -> AsyncIterator[None]:
        """Raise after the block if a service has ended or was paused, as tests then fail."""
        before = await _count_pauses(connection, self.nodes)
        yield
        if await _count_pauses(connection, self.nodes) > before:
            raise Unavailable("the composition was paused while the tests used it; grade it again")
        await gather(map(describe, self.nodes.values()))

    def notes(self) -> Iterator[str]:
        """Say what a copy lacks, if the tests could not make up for that."""
        if self.in_memory and (self.obstacle or self.asked is False):
            why = f", as {self.obstacle}" if self.obstacle else ""
            names = ", ".join(self.in_memory)
            yield f"The tests had a copy of {names}, without what it held in memory{why}."


async def states_of(members: Members) -> dict[str, ServiceState]:
    nodes = members.nodes()
    found = await gather(
        node.call(Observe(sandbox=node.sandbox), ServiceState) for node in nodes.values()
    )
    return {name: state for name, (state, _) in zip(nodes, found, strict=True)}


async def _count_pauses(connection: Connection, nodes: Nodes) -> int:
    """Count those that were on purpose. The platform's spare a service while a grader works."""
    calls = (paging.events_only(node.sandbox) for node in nodes.values())
    histories = await gather(connection.call(subjects.HISTORY, each, History) for each in calls)
    return sum(
        event.kind == "pause_requested" and event.data["reason"] not in ("idle", "pressure")
        for history in histories
        for event in history.events
    )


async def _entered(connection: Connection, members: Members, services: set[str]) -> set[str]:
    """Those of the services that have had a command or a file call."""
    calls = (GetHistory(id=members[name].node.sandbox) for name in services)
    histories = await gather(connection.call(subjects.HISTORY, each, History) for each in calls)
    return {
        name
        for name, history in zip(services, histories, strict=True)
        if history.more or not all(map(_is_the_platforms, history.steps))
    }


def _is_the_platforms(step: Step) -> bool:
    return isinstance(step.action, Snapshot) or restarts_before(step.id) is not None


def _loadable(layout: Layout, request: GradeRequest, saved: list[Saved]) -> list[str]:
    """The rollout's dropped changes that a live service may have loaded.

    Without hidden tests, it may be a service that runs the image's.
    """
    at_first, dropped = map(layout.dropped_elsewhere, saved)
    is_whole = len(dropped) < _MAX_LISTED
    harmless = _FOR_TEST_RUNNERS if request.layers and is_whole else ()
    return [path for path, why in dropped.items() if path not in at_first and why not in harmless]


def _unreachable(layout: Layout, request: GradeRequest) -> str | None:
    spec = layout.members[layout.service].spec
    if spec.network_of:
        return f"{layout.service} shares its network namespace"
    if not spec.networks or "networks" in request.options:
        return f"the grader is not on the networks of {layout.service}"
    return None
