"""The interface between a session and its sandbox's backend, and the executor for containers."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from dsec_events.api import node_calls
from dsec_events.model import shell_states, steps
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.steps import Ending, Step
from dsec_events.model.volumes import path_parts
from dsec_nodes.exec.console import Console
from dsec_nodes.exec.context import SessionContext, age
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.main_exit import main_exit
from dsec_nodes.exec.pipes import Pipes
from dsec_nodes.exec.programs import unavailable_if_init_fails
from dsec_nodes.exec.snapshots import Source
from dsec_nodes.exec.vm_connection import Pausable
from dsec_nodes.guest import InitClient, InitError, Program

Dispatch = Callable[[], Coroutine[Any, Any, object]]


class Executor:
    """Performs a sandbox's steps on its backend, and refuses what the backend cannot do.

    The defaults suit a sandbox with one init that is always reachable. Subclasses override them.
    """

    __slots__ = ("context", "init", "pipes")

    def __init__(self, context: SessionContext, init: InitClient) -> None:
        self.context = context
        self.init = init
        self.pipes = Pipes(context, init)

    @property
    def workload(self) -> Pausable:
        """What a pause acts on."""
        return self.context.instance

    def close(self) -> None:
        """Disconnect from the init. The sandbox's processes keep running."""
        self.init.close()
        self.pipes.cancel_timers()

    def check_call(self, call: node_calls.NodeCall) -> None:
        """Raise `InvalidRequest` for a call that the backend does not take."""
        if isinstance(call, node_calls.RunMany):
            raise InvalidRequest(
                f"`run_many` is for the function backend; send sandbox {call.sandbox} one `run` "
                "for each case"
            )
        if isinstance(call, node_calls.Run) and (call.files or call.outputs):
            raise InvalidRequest(
                f"`files` and `outputs` are for the function backend; sandbox {call.sandbox} keeps "
                "its files, so use `write` and `read`"
            )
        if isinstance(call, node_calls.Run) and call.preload is not None:
            raise InvalidRequest(
                f"`preload` is for the function backend, which sandbox {call.sandbox} is not on"
            )

    async def answer(self, call: node_calls.NodeCall, dispatch: Dispatch) -> object:
        """Return `dispatch`'s reply. A subclass may give another while the init is unreachable."""
        return await dispatch()

    async def run_command(self, execution: Execution, run: steps.Run) -> Ending:
        is_main = self.context.is_main(execution.step.id)
        if run.shell is not None:
            execution.shell_state = state = self.context.shell_state(run.shell)
            if state:
                run = msgspec.structs.replace(run, user=shell_states.user_of(state))
        return await self.run_program(execution, self.context.defaults.for_command(run, is_main))

    async def run_program(self, execution: Execution, program: Program) -> Ending:
        """Have the init run a step's command or applet to its end."""
        context = self.context
        unwatched = age(execution.step) if execution.resumed else 0.0
        deadline = partial(context.deadline, unwatched=unwatched)
        ending = await execution.perform(program, partial(context.log_start, execution), deadline)
        await context.audit(execution)
        return ending

    async def can_resume(self, step: Step) -> bool:
        """Whether it is safe to spawn a step's program again, after an earlier agent began it."""
        return not await self.context.is_masked(step) or await self._init_holds(step)

    async def release(self, step: Step) -> None:
        """Let the init forget a step's process, now that the journal has its result."""
        with suppress(InitError):  # the session notices a broken init by itself
            await self.init.release(self.context.handle(step))

    def check_snapshot(self, action: steps.Snapshot) -> None:
        if action.memory:
            raise InvalidRequest(
                f"sandbox {self.context.sandbox.id} is a {self.context.spec.backend}, "
                "and only a microvm or a vm can be forked with its memory"
            )

    async def snapshot(self, step: Step, action: steps.Snapshot) -> Ending:
        context = self.context
        project, layers, snapshots = step.project, context.image.layers, context.node.snapshots
        source = Source(project, context.instance, layers, action, mask=context.mask)
        if action.volume is not None:
            source.volume = context.volume_at(action.volume)
            mounts = {path_parts(each.target): each for each in context.spec.volume_mounts()}
            source.mount = mounts[path_parts(action.volume)] if action.in_place else None
        if action.group is None or not (member := context.spec.member):
            return replace(await snapshots.take(source), duration=age(step))
        loop, exits = asyncio.get_running_loop(), []

        @contextmanager
        def while_copying() -> Iterator[None]:
            yield
            if action.volume is None:
                asking = asyncio.run_coroutine_threadsafe(main_exit(context, self.init), loop)
                exits.append(asking.result())

        source.while_copying = while_copying
        taken = await snapshots.take_in_group(source, member.composition, action.group)
        code, was_reached = exits[0] if exits else (None, False)
        return replace(taken, duration=age(step), main_exit_code=code, main_reached=was_reached)

    def console(self, needed: str = "console") -> Console:
        """The sandbox's console and screen. Without them, the error names what was `needed`."""
        raise InvalidRequest(
            f"sandbox {self.context.sandbox.id} is a {self.context.spec.backend}, "
            f'which has no {needed}; create one with backend="vm"'
        )

    async def _init_holds(self, step: Step) -> bool:
        return self.context.handle(step) in await self.init.handles()


class ContainerExecutor(Executor):
    __slots__ = ()

    @classmethod
    async def connect(cls, context: SessionContext) -> Self:
        with unavailable_if_init_fails():
            init = await InitClient.attach(await context.instance.connect())
            try:
                handles = await init.handles()
                init.check_open()
            except BaseException:
                init.close()
                raise
        executor = cls(context, init)
        executor.pipes.adopt(handles)
        return executor
