"""The fold's rules for what sandboxes have used. A reading is a total, so it replaces the last."""

from collections.abc import Iterator

from dsec_events.events import Lost, Metered, Stopped
from dsec_events.spec import Usage
from dsec_events.state import Sandbox, State

_UNKNOWN = Usage()


def readings(state: State, event: Metered) -> Iterator[tuple[Sandbox, Usage]]:
    """The readings that count: those of sandboxes which the log still has on that node."""
    if node := state.nodes.get(event.node):
        for serial, *figures in event.readings:
            sandbox = node.sandboxes.get(serial)
            if sandbox is not None and sandbox.project == event.project:
                yield sandbox, Usage(*figures)


def read(state: State, event: Metered) -> None:
    for sandbox, usage in readings(state, event):
        _enter(state, sandbox, usage, event.at)


def close(state: State, event: Stopped | Lost, sandbox: Sandbox) -> None:
    """A silent node's loss comes with an empty usage, so the last reading stands."""
    if event.usage != _UNKNOWN or (isinstance(event, Stopped) and sandbox.usage is None):
        _enter(state, sandbox, event.usage, event.at)


def _enter(state: State, sandbox: Sandbox, usage: Usage, at: float) -> None:
    last = sandbox.usage or _UNKNOWN
    sandbox.usage, sandbox.metered_at = usage, at
    for name in state.line(sandbox.project):
        project = state.projects[name]
        project.cpu_seconds += usage.cpu_seconds - last.cpu_seconds
        project.memory_mb_seconds += usage.memory_mb_seconds - last.memory_mb_seconds
