"""Every move that a sandbox can make. An event that has no row here is set aside."""

from enum import StrEnum

from dsec_events.events import (
    Admitted,
    Delayed,
    Event,
    Failed,
    Lost,
    Placed,
    Refused,
    Rejected,
    Renewed,
    Resolved,
    Started,
    Stopped,
    StopRequested,
)


class Phase(StrEnum):
    """Where a sandbox is in its life. Users see it as `state`."""

    REQUESTED = "requested"
    RESOLVED = "resolved"
    ADMITTED = "admitted"
    PLACED = "placed"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"


TRANSITIONS: dict[Phase, dict[type[Event], Phase]] = {
    Phase.REQUESTED: {
        Resolved: Phase.RESOLVED,
        Delayed: Phase.REQUESTED,
        Rejected: Phase.ENDED,
        StopRequested: Phase.ENDED,
    },
    Phase.RESOLVED: {
        Admitted: Phase.ADMITTED,
        Delayed: Phase.RESOLVED,
        Rejected: Phase.ENDED,
        StopRequested: Phase.ENDED,
    },
    Phase.ADMITTED: {
        Placed: Phase.PLACED,
        Delayed: Phase.ADMITTED,
        StopRequested: Phase.ENDED,
    },
    Phase.PLACED: {
        Started: Phase.RUNNING,
        Refused: Phase.ADMITTED,
        StopRequested: Phase.STOPPING,
        Failed: Phase.ENDED,
        Lost: Phase.ENDED,
    },
    Phase.RUNNING: {
        Renewed: Phase.RUNNING,
        StopRequested: Phase.STOPPING,
        Lost: Phase.ENDED,
    },
    Phase.STOPPING: {
        Stopped: Phase.ENDED,
        Refused: Phase.ENDED,
        Failed: Phase.ENDED,
        Lost: Phase.ENDED,
    },
    Phase.ENDED: {},
}

HOLDS_QUOTA = frozenset({Phase.ADMITTED, Phase.PLACED, Phase.RUNNING, Phase.STOPPING})
ON_NODE = frozenset({Phase.PLACED, Phase.RUNNING, Phase.STOPPING})
STARTING = frozenset({Phase.REQUESTED, Phase.RESOLVED, Phase.ADMITTED, Phase.PLACED})


def diagram() -> str:
    """The table as a Mermaid state diagram, for the docs."""
    lines = ["stateDiagram-v2", f"    [*] --> {Phase.REQUESTED}: requested"]
    for before, moves in TRANSITIONS.items():
        for after in dict.fromkeys(moves.values()):
            kinds = [str(event.__struct_config__.tag) for event in moves if moves[event] is after]
            lines.append(f"    {before} --> {after}: {', '.join(kinds)}")
    return "\n".join(lines)
