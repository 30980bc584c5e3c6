"""The state machine of a sandbox. An event that has no transition here is set aside."""

from enum import StrEnum

from dsec_events.model import events as ev


class Phase(StrEnum):
    """Where a sandbox is in its life. Users see it as `state`."""

    REQUESTED = "requested"
    RESOLVED = "resolved"
    ADMITTED = "admitted"
    PLACED = "placed"
    RUNNING = "running"
    PAUSED = "paused"
    STOPPING = "stopping"
    ENDED = "ended"


TRANSITIONS: dict[Phase, dict[type[ev.Event], Phase]] = {
    Phase.REQUESTED: {
        ev.Resolved: Phase.RESOLVED,
        ev.Delayed: Phase.REQUESTED,
        ev.PauseRequested: Phase.REQUESTED,
        ev.ResumeRequested: Phase.REQUESTED,
        ev.Rejected: Phase.ENDED,
        ev.StopRequested: Phase.ENDED,
    },
    Phase.RESOLVED: {
        ev.Admitted: Phase.ADMITTED,
        ev.Delayed: Phase.RESOLVED,
        ev.PauseRequested: Phase.RESOLVED,
        ev.ResumeRequested: Phase.RESOLVED,
        ev.Rejected: Phase.ENDED,
        ev.StopRequested: Phase.ENDED,
    },
    Phase.ADMITTED: {
        ev.Placed: Phase.PLACED,
        ev.Delayed: Phase.ADMITTED,
        ev.Renewed: Phase.ADMITTED,
        ev.PauseRequested: Phase.ADMITTED,
        ev.ResumeRequested: Phase.ADMITTED,
        ev.StopRequested: Phase.ENDED,
    },
    Phase.PLACED: {
        ev.Started: Phase.RUNNING,
        ev.Refused: Phase.ADMITTED,
        ev.Recovering: Phase.ADMITTED,
        ev.Renewed: Phase.PLACED,
        ev.PauseRequested: Phase.PLACED,
        ev.ResumeRequested: Phase.PLACED,
        ev.StopRequested: Phase.STOPPING,
        ev.Failed: Phase.ENDED,
        ev.MainFailed: Phase.ENDED,
        ev.Lost: Phase.ENDED,
    },
    Phase.RUNNING: {
        ev.Paused: Phase.PAUSED,
        ev.Resumed: Phase.RUNNING,
        ev.Renewed: Phase.RUNNING,
        ev.PauseRequested: Phase.RUNNING,
        ev.ResumeRequested: Phase.RUNNING,
        ev.MainChanged: Phase.RUNNING,
        ev.NetworkJoined: Phase.RUNNING,
        ev.NetworkLeft: Phase.RUNNING,
        ev.Recovering: Phase.ADMITTED,
        ev.StopRequested: Phase.STOPPING,
        ev.MainFailed: Phase.ENDED,
        ev.Lost: Phase.ENDED,
    },
    Phase.PAUSED: {
        ev.Resumed: Phase.RUNNING,
        ev.Paused: Phase.PAUSED,
        ev.Renewed: Phase.PAUSED,
        ev.PauseRequested: Phase.PAUSED,
        ev.ResumeRequested: Phase.PAUSED,
        ev.MainChanged: Phase.PAUSED,
        ev.NetworkJoined: Phase.PAUSED,
        ev.NetworkLeft: Phase.PAUSED,
        ev.Recovering: Phase.ADMITTED,
        ev.StopRequested: Phase.STOPPING,
        ev.MainFailed: Phase.ENDED,
        ev.Lost: Phase.ENDED,
    },
    Phase.STOPPING: {
        ev.MainChanged: Phase.STOPPING,
        ev.NetworkJoined: Phase.STOPPING,
        ev.NetworkLeft: Phase.STOPPING,
        ev.Stopped: Phase.ENDED,
        ev.Refused: Phase.ENDED,
        ev.Recovering: Phase.ENDED,
        ev.Failed: Phase.ENDED,
        ev.MainFailed: Phase.ENDED,
        ev.Lost: Phase.ENDED,
    },
    Phase.ENDED: {},
}

ON_NODE = frozenset({Phase.PLACED, Phase.RUNNING, Phase.PAUSED, Phase.STOPPING})
HOLDS_QUOTA = ON_NODE | {Phase.ADMITTED}
STARTING = frozenset({Phase.REQUESTED, Phase.RESOLVED, Phase.ADMITTED, Phase.PLACED})


def diagram() -> str:
    """The table as a Mermaid state diagram, for the docs."""
    lines = ["stateDiagram-v2", f"    [*] --> {Phase.REQUESTED}: requested"]
    for before, moves in TRANSITIONS.items():
        for after in dict.fromkeys(moves.values()):
            kinds = [str(event.__struct_config__.tag) for event in moves if moves[event] is after]
            lines.append(f"    {before} --> {after}: {', '.join(kinds)}")
    return "\n".join(lines)
