"""A layer that cannot be read gives the workload I/O errors, which are not its own doing."""

from collections.abc import Callable

from dsec_events.calls import UNREADABLE_LAYER
from dsec_events.errors import Unavailable

FaultSince = Callable[[float], str | None]
"""Why a read of a sandbox's layers failed at or after this `time.time()`, if one did."""


def check_layers(fault_since: FaultSince, started_at: float) -> None:
    if (cause := fault_since(started_at)) is not None:
        raise Unavailable(
            f"the sandbox's image could not be read, so the result is void: {cause}",
            reason=UNREADABLE_LAYER,
        )
