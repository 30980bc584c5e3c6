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
        sandbox.usage, sandbox.metered_at = usage, event.at


def close(state: State, event: Stopped | Lost, sandbox: Sandbox) -> None:
    """A silent node's loss comes with an empty usage, so the last reading stands."""
    if event.usage != _UNKNOWN or (isinstance(event, Stopped) and sandbox.usage is None):
        sandbox.usage, sandbox.metered_at = event.usage, event.at
    if sandbox.usage is not None:
        state.projects[sandbox.project].cpu_seconds += sandbox.usage.cpu_seconds
