"""The fold's rules for a sandbox that has lost its node, and is to go on elsewhere."""

from dsec_events.fold.verdicts import SetAside
from dsec_events.model import events as ev
from dsec_events.model.lifecycle import Phase
from dsec_events.model.main_process import NOT_STARTED
from dsec_events.model.recovery import Recovery
from dsec_events.model.spec import Usage
from dsec_events.model.state import Request, Sandbox, State


def begin(
    state: State, event: ev.Recovering, request: Request, sandbox: Sandbox
) -> SetAside | None:
    """Ready the sandbox for its next placement. Its lifetime and an explicit pause go on."""
    if not request.can_recover(sandbox):
        return SetAside.WRONG_STATE
    if sandbox.phase is Phase.STOPPING:
        return None
    refused = (None,) * (sandbox.attempt - 1)
    recovery = sandbox.recovery = sandbox.recovery or Recovery((*refused, event.node))
    recovery.count += 1
    recovery.deadline = event.at + request.spec.start_timeout
    recovery.used = sandbox.usage or Usage()
    sandbox.confirmed, sandbox.retained_until = 0, None
    sandbox.main = sandbox.main and NOT_STARTED
    if not sandbox.on_purpose:
        sandbox.pause_reason = None
    return None
