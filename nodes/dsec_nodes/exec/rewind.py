"""The step that puts a sandbox back to one of its savepoints."""

from dsec_events.model import steps
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.savepoints import state_after
from dsec_nodes.exec import composition_rewind
from dsec_nodes.exec.composition_savepoints import MemberSavepoints
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.ending import end_processes, end_steps
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.executor import Executor


def check(executor: Executor, action: steps.Rewind) -> None:
    context = executor.context
    if isinstance(context.savepoints, MemberSavepoints):
        composition_rewind.check(context.savepoints, action.to)
        return
    if context.main_run is not None:
        raise InvalidRequest(
            f"a rewind would end the main process of sandbox {context.sandbox.id}. Use "
            f"`fork(at={action.to})`, which starts it again"
        )
    _delta_of(context, action.to)


async def rewind(executor: Executor, execution: Execution, action: steps.Rewind) -> None:
    """It writes only what differs, so the next agent can repeat one that was interrupted."""
    context = executor.context
    assert context.savepoints is not None
    context.log_start(execution)
    if isinstance(context.savepoints, MemberSavepoints):
        await composition_rewind.rewind(context.savepoints, execution, action.to)
        return
    await end_steps(context, executor.init, before=execution.step.step)
    await context.savepoints.settle()
    await end_processes(context, executor.init)
    await context.savepoints.restore(_delta_of(context, action.to))


def _delta_of(context: SessionContext, step: int) -> str | None:
    context.require_savepoints()
    found = context.journal.savepoints.of_step(step)
    return state_after(context.sandbox.id, step, found).delta if step else None
