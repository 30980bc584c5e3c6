"""Decides whether a composition's tests run beside copies of its services, or the live ones.

A copy leaves the rollout alone, and has none of an agent's processes. But it starts its services
anew, so it lacks what they held in memory, and what their start has reset.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from typing import Self

from dsec.concurrency import gather
from dsec.grading.composed import Layout
from dsec.grading.rewrites import Change, Rewrite, Rewrites
from dsec.members import Members, Saved
from dsec_events.api.grades import GradeRequest
from dsec_events.api.grading_calls import Observe, ServiceState
from dsec_events.model.errors import InvalidRequest

_PERIODIC_SNAPSHOTS = (".rdb",)
"""Files that lag behind their server's memory."""


class Services(Flag):
    """Which the tests use. With both, the live ones get their turn if the copy falls short."""

    COPIED = auto()
    LIVE = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class LiveServices:
    """What is known of the rollout's services before a copy of them has started."""

    service: str
    """The graded one."""
    states: Mapping[str, ServiceState]
    stored: list[Change]
    """What the rollout changed in the files that the other services see."""
    in_memory: list[str]
    """The other services that were reached and stored nothing, nor did those that they need."""
    shares_files: bool
    """Whether the grader has a volume that another service may write to or read."""
    asked: bool | None
    obstacle: str | None
    """Why the tests cannot use them."""

    @classmethod
    async def observe(
        cls, layout: Layout, request: GradeRequest, changes: list[Change], saved: list[Saved]
    ) -> Self:
        """`saved` are the task's first start and the rollout."""
        members, service = layout.members, layout.service
        states = await _states(members)
        others = members.keys() - {service}
        stored = [
            each
            for each in changes
            if others & each.seen_by and not each.path.endswith(_PERIODIC_SNAPSHOTS)
        ]
        storing = others.intersection(name for each in stored for name in each.seen_by)
        if (obstacle := _unreachable(layout, request)) and request.live:
            raise InvalidRequest(f"the tests cannot use the live services: {obstacle}")
        at_first, dropped = map(layout.dropped_elsewhere, saved)
        tampered = [
            *(f"the rollout changed {path!r}" for path in dropped if path not in at_first),
            *(f"{name} may have been replaced" for name in others if states[name].is_replaced),
        ]
        return cls(
            service=service,
            states=states,
            stored=stored,
            in_memory=[
                name
                for name in sorted(others)
                if states[name].was_reached and storing.isdisjoint(members.needed_by(name))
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
        has_use = any(overwritten.get(each) is not Rewrite.DISCARDED for each in self.stored)
        return Services.COPIED | Services.LIVE if has_use or self.shares_files else Services.LIVE

    def notes(self) -> Iterator[str]:
        """Say what a copy lacks, if the tests could not make up for that."""
        if self.in_memory and (self.obstacle or self.asked is False):
            why = f", as {self.obstacle}" if self.obstacle else ""
            names = ", ".join(self.in_memory)
            yield f"The tests had a copy of {names}, without what it held in memory{why}."


async def _states(members: Members) -> dict[str, ServiceState]:
    nodes = members.nodes()
    found = await gather(
        node.call(Observe(sandbox=node.sandbox), ServiceState) for node in nodes.values()
    )
    return {name: state for name, (state, _) in zip(nodes, found, strict=True)}


def _unreachable(layout: Layout, request: GradeRequest) -> str | None:
    spec = layout.members[layout.service].spec
    if spec.network_of:
        return f"{layout.service} shares its network namespace"
    if not spec.networks or "networks" in request.options:
        return f"the grader is not on the networks of {layout.service}"
    return None
