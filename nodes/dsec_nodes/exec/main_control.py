"""The calls by which a client watches a main process and, with `manual_start`, controls it."""

import asyncio

from dsec_events.api import node_calls
from dsec_events.model import steps
from dsec_events.model.errors import Conflict, InvalidRequest
from dsec_events.model.main_process import NOT_RUNNING, MainStatus
from dsec_nodes.exec.context import ManualMainProcess, SessionContext
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.executor import Executor

_POLL_SECONDS = 0.01


def check(executor: Executor, action: steps.StartMain | steps.StopMain) -> None:
    if not (context := executor.context).spec.manual_start:
        raise InvalidRequest(
            f"`{action.kind}` needs a sandbox that was created with `manual_start`, and "
            f"{context.sandbox.id} was not"
        )


async def check_takes_commands(context: SessionContext) -> None:
    if context.spec.manual_start and not (await _supervisor(context)).takes_commands:
        raise Conflict(
            f"the main process of sandbox {context.sandbox.id} is not running, and with "
            "`manual_start` no command runs without it; call `start_main`",
            reason=NOT_RUNNING,
        )


async def start(executor: Executor, execution: Execution, action: steps.StartMain) -> None:
    await (await _supervisor(executor.context)).start_main(execution.step.started_at)


async def stop(executor: Executor, execution: Execution, action: steps.StopMain) -> None:
    if action.timeout != 0:
        executor.context.log_start(execution)
    await (await _supervisor(executor.context)).stop_main(action.signal, action.timeout)


def is_running(context: SessionContext) -> bool:
    return context.main is not None and context.main.status.state in ("running", "restarting")


async def watch(context: SessionContext, call: node_calls.WatchMain) -> MainStatus:
    if context.spec.manual_start:
        await _supervisor(context)
    if context.main is None:
        raise InvalidRequest(f"sandbox {context.sandbox.id} has no main process")
    return await context.main.next_status(call.known, call.wait)


async def _supervisor(context: SessionContext) -> ManualMainProcess:
    """A restarted agent resumes a sandbox's steps just before it supervises its main process."""
    while context.manual_main is None:
        context.check_open()
        await asyncio.sleep(_POLL_SECONDS)
    return context.manual_main
