"""Finds out what the rollout's services hold, and what the agent has done to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from dsec._transport.connection import Connection
from dsec.grading.composed import edits
from dsec.grading.composed.edits import Edits
from dsec.grading.composed.layout import Layout
from dsec.grading.composed.review import Review
from dsec.grading.composed.rewrites import Change, Nodes
from dsec.members import Saved
from dsec_events.api.grades import GradeRequest
from dsec_events.api.grading_calls import ServiceState
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.main_process import command_of


@dataclass(frozen=True, slots=True, kw_only=True)
class Observation:
    """What is known of the rollout's services before a copy of them has started."""

    request: GradeRequest
    review: Review
    saved: Saved
    states: Mapping[str, ServiceState]
    active: frozenset[str]
    """The services with a main process that has not completed."""
    changes: Sequence[Change]
    """What the rollout changed, and a start could overwrite."""
    edits: Edits
    """For each other active service: the changes in its files that the agent may have made."""
    tampered: Mapping[str, str]
    """The other services that the agent may have tampered with, and how."""
    obstacle: str | None
    """Why the tests cannot use live services."""

    @classmethod
    async def make(
        cls, connection: Connection, request: GradeRequest, review: Review, saved: Saved
    ) -> Self:
        layout, changes = review.rules.layout, await review.changes(saved)
        if (obstacle := _obstacle(layout, request)) and request.live:
            raise InvalidRequest(f"the tests cannot use the live services: {obstacle}")
        active = frozenset(
            name
            for name, each in layout.members.items()
            if command_of(each.spec, each.resolved.image)
            and not layout.members.has_completed(name, saved.endings[name])
        )
        editable = () if obstacle or request.live is False else active - {layout.service}
        states, edited = await edits.observe(connection, layout.members, changes, editable)
        replaced = (name for name, state in states.items() if state.is_replaced)
        tampered = dict.fromkeys(replaced, "a command may have replaced its server")
        for name, path in review.tampering(saved, spares_tests=True):
            tampered[name] = f"{path!r} was dropped"
        tampered.pop(layout.service, None)
        return cls(
            request=request,
            review=review,
            saved=saved,
            states=states,
            active=active,
            changes=changes,
            edits=edited,
            tampered=tampered,
            obstacle=obstacle,
        )

    @property
    def layout(self) -> Layout:
        return self.review.rules.layout

    @property
    def nodes(self) -> Nodes:
        return self.layout.members.nodes()

    @property
    def allows_live(self) -> bool:
        return self.obstacle is None and self.request.live is not False


def _obstacle(layout: Layout, request: GradeRequest) -> str | None:
    spec = layout.members[layout.service].spec
    if request.at is not None:
        return "a savepoint has only files"
    if "networks" in request.options or not (spec.networks or spec.network_of or layout.shared()):
        return f"the grader is not on the networks of {layout.service}"
    return None
