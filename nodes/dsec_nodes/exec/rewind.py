"""The step that puts a sandbox back to one of its savepoints."""

import asyncio
import time
from contextlib import suppress

from dsec_events.model import steps
from dsec_events.model.errors import InvalidRequest, Unavailable
from dsec_events.model.savepoints import state_after
from dsec_nodes.backend import Layered
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.executor import Executor
from dsec_nodes.exec.programs import SHELLS
from dsec_nodes.guest import UnknownHandle

KILL_SECONDS = 30.0


def check(executor: Executor, action: steps.Rewind) -> None:
    context = executor.context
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
    for other in [each for each in context.live.values() if each.step.step < execution.step.step]:
        if isinstance(other.step.action, steps.Run):
            await other.start_logged.wait()
            with suppress(UnknownHandle):
                await executor.init.kill(context.handle(other.step))
        await other.result_logged.wait()
    await context.savepoints.settle()
    for handle in await executor.init.handles():
        if handle >= SHELLS:
            await executor.init.release(handle)
    await _kill_all(context)
    await context.savepoints.restore(_delta_of(context, action.to))


def _delta_of(context: SessionContext, step: int) -> str | None:
    context.require_savepoints()
    found = context.journal.savepoints.of_step(step)
    return state_after(context.sandbox.id, step, found).delta if step else None


async def _kill_all(context: SessionContext) -> None:
    """End what commands left running, which could otherwise write while the files go back."""
    instance, deadline = context.instance, time.monotonic() + KILL_SECONDS
    assert isinstance(instance, Layered)
    assert instance.disk is not None
    while instance.threads():
        if time.monotonic() > deadline:
            raise Unavailable(f"a process still lives {KILL_SECONDS:g} s after SIGKILL")
        await instance.disk.kill_workload()
        await asyncio.sleep(0.001)
