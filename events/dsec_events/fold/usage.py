"""The fold's rules for what sandboxes have used. A reading is a total, so it replaces the last."""

from typing import Any

from msgspec.structs import astuple

from dsec_events.model.events import Lost, MainFailed, Metered, Reading, Stopped
from dsec_events.model.spec import Usage
from dsec_events.model.state import PACKED_USAGE, Sandbox, State

_UNKNOWN = Usage()
_NOTHING = PACKED_USAGE.pack(*astuple(_UNKNOWN))

_Readings = list[tuple[Sandbox, Reading]]


def readings(state: State, event: Metered) -> _Readings:
    """The event's readings for those sandboxes that the log still has on that node."""
    held = node.sandboxes if (node := state.nodes.get(event.node)) else {}
    found = []
    for reading in event.readings:
        if (sandbox := held.get(reading[0])) is not None and sandbox.project == event.project:
            found.append((sandbox, reading))
    return found


def apply_readings(state: State, event: Metered) -> None:
    if event.project in state.projects:
        _record(state, event.project, readings(state, event), event.at)


def apply_final(state: State, event: Stopped | Lost | MainFailed, sandbox: Sandbox) -> None:
    """Record the usage at a sandbox's end. After a node's loss it is empty, so keep the last."""
    if event.usage != _UNKNOWN or (isinstance(event, Stopped) and sandbox.reading is None):
        reading: Any = (sandbox.serial, *astuple(event.usage))
        _record(state, event.project, [(sandbox, reading)], event.at)


def _record(state: State, name: str, latest: _Readings, at: float) -> None:
    """A log has more readings than events, so no `Usage` is made."""
    cpu_seconds = memory_mb_seconds = 0.0
    pack, unpack = PACKED_USAGE.pack, PACKED_USAGE.unpack
    for sandbox, (_, cpu, peak, memory, paused, paused_memory) in latest:
        if sandbox.recovery:
            earlier = sandbox.recovery.used
            cpu += earlier.cpu_seconds
            peak = max(peak, earlier.peak_memory_mb)
            memory += earlier.memory_mb_seconds
            paused += earlier.paused_seconds
            paused_memory += earlier.paused_memory_mb_seconds
        last_cpu, _, last_memory, _, _ = unpack(sandbox.reading or _NOTHING)
        sandbox.reading, sandbox.metered_at = pack(cpu, peak, memory, paused, paused_memory), at
        cpu_seconds += cpu - last_cpu
        memory_mb_seconds += memory - last_memory
    for each in state.self_and_ancestors(name):
        project = state.projects[each]
        project.cpu_seconds += cpu_seconds
        project.memory_mb_seconds += memory_mb_seconds
