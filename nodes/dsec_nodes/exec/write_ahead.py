"""Keeps the log ahead of a sandbox with `recover`, so that another node can go on from it.

`dsec_events.model.recovery` has the protocol.
"""

from contextlib import suppress
from typing import TYPE_CHECKING

from dsec_events.api import subjects
from dsec_events.api.control_calls import Call
from dsec_events.model.errors import SandboxEnded, Unavailable
from dsec_events.model.savepoints import Moment
from dsec_events.model.steps import Step

if TYPE_CHECKING:
    from dsec_nodes.exec.context import SessionContext

_PATIENCE_SECONDS = 5.0
_RESEND_SECONDS = 0.25


class CannotGoOn(Exception):
    """The sandbox has to end on this node. The message is the reason of its loss."""


async def log_intent(context: "SessionContext", step: Step) -> None:
    """Return once it is safe to run the step: any later node will know its id."""
    await context.node.log.append(step).wait()
    await confirm_holder(context)


async def log_files(context: "SessionContext", step: Step, moment: Moment) -> None:
    """Return once the log has the savepoint of a step that has just ended."""
    savepoints = context.require_savepoints()
    savepoints.take_after(step, moment)
    await savepoints.flush(seconds=None)


async def confirm_holder(context: "SessionContext") -> None:
    """Return only if all that this node has logged so far counts. It waits out any outage."""
    bus, subject = context.node.bus, subjects.holds(context.node.name)
    while not context.ended:
        try:
            with suppress(Unavailable):
                await bus.call(
                    subject,
                    context.sandbox,
                    Call,
                    patience=_PATIENCE_SECONDS,
                    resend=_RESEND_SECONDS,
                )
                if not context.ended:
                    return
        except SandboxEnded as refusal:
            raise CannotGoOn(str(refusal)) from None
    raise CannotGoOn("it has ended")
