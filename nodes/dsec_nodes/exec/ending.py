"""Ends all that runs in a container: for a rewind, or because its main process has exited."""

import asyncio
import math
import time
from contextlib import suppress

from dsec_events.model import steps
from dsec_events.model.errors import Unavailable
from dsec_nodes.backend import Layered
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.programs import PROBE, SHELLS
from dsec_nodes.exec.tasks import wait_at_most
from dsec_nodes.guest import InitClient, UnknownHandle

KILL_SECONDS = 30.0
_KILL_AGAIN_SECONDS = 0.02


async def end_steps(context: SessionContext, init: InitClient, *, before: int) -> None:
    """Kill the commands with lower numbers, and wait for the results of all such steps."""
    for other in [each for each in context.live.values() if each.step.step < before]:
        if isinstance(other.step.action, steps.Run):
            await other.start_logged.wait()
            with suppress(UnknownHandle):
                await init.kill(context.handle(other.step))
        await other.result_logged.wait()


async def end_processes(context: SessionContext, init: InitClient) -> None:
    """End the persistent shells, and what commands left running."""
    await _end_shells(init)
    instance, deadline = context.instance, time.monotonic() + KILL_SECONDS
    assert isinstance(instance, Layered)
    assert instance.disk is not None
    while instance.threads():
        if time.monotonic() > deadline:
            raise Unavailable(f"a process still lives {KILL_SECONDS:g} s after SIGKILL")
        await instance.disk.kill_workload()
        await asyncio.sleep(0.001)


async def end_commands(context: SessionContext, init: InitClient) -> None:
    """End every command, and all that any left running. File calls and connections go on."""
    for other in [
        each for each in context.live.values() if isinstance(each.step.action, steps.Run)
    ]:
        while not (other.ended or context.ended):
            with suppress(UnknownHandle):  # it is yet to be spawned
                await init.kill(context.handle(other.step))
            await wait_at_most(_KILL_AGAIN_SECONDS, other.result_logged)
    if not context.instance.threads():
        return
    shells = await _end_shells(init)
    await init.release(PROBE)
    for handle in (*shells, PROBE):
        await init.kill_orphans(handle)
    for id in reversed(context.journal.commands_before(math.inf)):
        if not context.instance.threads():
            return
        await init.kill_orphans(context.handle(context.find(id)))


async def _end_shells(init: InitClient) -> list[int]:
    shells = [handle for handle in await init.handles() if handle >= SHELLS]
    for handle in shells:
        await init.release(handle)
    return shells
