"""The calls that a node makes for a sandbox with `recover`. `model.recovery` has the protocol."""

from msgspec import Struct

from dsec_events.api.assignments import AttemptRef
from dsec_events.model.savepoints import Savepoint
from dsec_events.model.spec import Count
from dsec_events.model.steps import Step


class ReadTrajectory(Struct, frozen=True):
    """A node asks for the past of a sandbox that it takes over. Answered with `TrajectoryPage`."""

    sandbox: AttemptRef
    after_step: Count = 0


class TrajectoryPage(Struct, frozen=True):
    steps: list[Step]
    savepoints: list[Savepoint]
    """Those of `steps`, without their `changes`."""
    more: bool
