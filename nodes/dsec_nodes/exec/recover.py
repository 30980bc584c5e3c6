"""The step that puts a recovered sandbox back to its last savepoint. All else waits for it."""

from dsec_events.api.node_calls import RECOVERING, VOID
from dsec_events.model import steps
from dsec_events.model.errors import Error, Unavailable
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.executor import Executor
from dsec_nodes.exec.programs import printable
from dsec_nodes.exec.tasks import wait_at_most
from dsec_nodes.exec.write_ahead import CannotGoOn

SECRETS_SECONDS = 2.0
"""How long a call waits for intake to deliver the secrets, before it asks its caller for them."""


async def recover(executor: Executor, execution: Execution, action: steps.Recover) -> None:
    """It writes only what differs, so the next agent can repeat one that was interrupted."""
    context = executor.context
    latest = context.journal.savepoints.latest()
    try:
        if context.secrets is not None:  # the savepoint has them masked
            await context.secrets.wait(context.spec.start_timeout)
        if latest and latest.delta:
            await context.require_savepoints().restore(latest.delta, needs_secrets=True)
        if latest and latest.network is not None:
            await context.set_network(latest.network)
            context.journal.save_network(latest.network)
    except Exception as error:  # it must never run with only some of its files
        cause = error if isinstance(error, Error | OSError) else repr(error)
        raise CannotGoOn(f"it could not be recovered: {printable(cause)}") from error


async def wait_until_restored(context: SessionContext, seconds: float) -> None:
    """Hold a call until the files are back, or raise an error after which it can be sent again."""
    if (recovering := context.recovering) is None or recovering.result_logged.is_set():
        return
    if context.secrets is not None:
        await context.secrets.wait(0 if context.secrets.has_values else SECRETS_SECONDS)
    await wait_at_most(seconds, recovering.result_logged)
    context.check_open()
    if not recovering.result_logged.is_set():
        raise still_recovering(context, "its files are being put back")


def pipe_lost(sandbox: str) -> Unavailable:
    """Not `NotFound`, which a caller in the middle of a read would take for a missing file."""
    gone = (
        f"sandbox {sandbox} was recovered, and no longer has that read or connection; open it again"
    )
    return Unavailable(gone, reason=VOID)


def still_recovering(context: SessionContext, why: str) -> Unavailable:
    return Unavailable(f"sandbox {context.sandbox.id} is being recovered: {why}", reason=RECOVERING)
