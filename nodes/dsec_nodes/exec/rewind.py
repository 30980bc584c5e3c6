"""The step that puts a sandbox back to one of its savepoints."""

from dsec_events.model import steps
from dsec_events.model.errors import Conflict, OutcomeUnknown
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
    if context.main is not None and not context.main.status.ready:
        raise Conflict(f"the main process of sandbox {context.sandbox.id} is still starting")
    _delta_of(context, action.to)


async def rewind(executor: Executor, execution: Execution, action: steps.Rewind) -> None:
    """It writes only what differs, so the next agent can repeat one that was interrupted."""
    context = executor.context
    assert context.savepoints is not None
    context.log_start(execution)
    if isinstance(context.savepoints, MemberSavepoints):
        await composition_rewind.rewind(context.savepoints, execution, action.to)
        return
    if execution.resumed and context.journal.main_status():  # it may have been started again
        raise OutcomeUnknown("the node's agent restarted in the rewind; repeat it with a new id")
    for other in [each for each in context.live.values() if each.step.step < execution.step.step]:
        if isinstance(other.step.action, steps.Rewind):  # or it would start what this one ends
            await other.result_logged.wait()
    if context.main is not None:
        await context.savepoints.wait_for_all()  # none of those may show it killed
        await context.main.halt()
    await end_steps(context, executor.init, before=execution.step.step)
    await context.savepoints.settle()
    await end_processes(context, executor.init)
    await context.savepoints.restore(_delta_of(context, action.to))
    if context.main is not None:
        await context.main.start_again(ports=0)


def _delta_of(context: SessionContext, step: int) -> str | None:
    context.require_savepoints()
    found = context.journal.savepoints.of_step(step)
    return state_after(context.sandbox.id, step, found).delta if step else None
