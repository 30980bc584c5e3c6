"""The executor for microvms and vms, which sleep on disk and can be forked with their memory."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from msgspec.structs import replace

from dsec_events.api import node_calls, wire
from dsec_events.model import steps
from dsec_events.model.errors import Error, InvalidRequest, Unavailable
from dsec_events.model.spec import Origin
from dsec_events.model.steps import Ending, Step
from dsec_nodes.backend import Machine
from dsec_nodes.exec.console import Console
from dsec_nodes.exec.context import SessionContext, age
from dsec_nodes.exec.executor import Dispatch, Executor
from dsec_nodes.exec.inherited_state import InheritedState, SavedForkPoint
from dsec_nodes.exec.programs import SHELLS, unavailable_if_init_fails
from dsec_nodes.exec.snapshots import Source
from dsec_nodes.exec.vm_connection import Pausable, VmConnection
from dsec_nodes.guest import InitClient, InitError


class VmExecutor(Executor):
    __slots__ = ("_connection",)

    def __init__(self, context: SessionContext, machine: Machine) -> None:
        self._connection = VmConnection(machine, context.live)
        super().__init__(context, InitClient(self._connection.channel))

    @classmethod
    async def connect(cls, context: SessionContext, machine: Machine, *, fresh_fork: bool) -> Self:
        self = cls(context, machine)
        try:
            with unavailable_if_init_fails():
                handles = await self._connection.connect(self.init)
                if fresh_fork:
                    await self._start_fork(handles)
                else:
                    self.pipes.adopt(handles)
                self.init.check_open()
        except BaseException:
            self.close()
            raise
        if machine.suspended:
            context.node.tasks.start(self.pipes.adopt_on_waking())
        return self

    async def _start_fork(self, handles: list[int]) -> None:
        """Release the processes that a new fork does not inherit, and thaw it."""
        inherited_handles = self.context.inherited.inherited
        for handle in handles:
            if handle < SHELLS and handle not in inherited_handles:
                await self.init.release(handle)
        await self._connection.thaw()  # it was saved frozen

    @property
    def workload(self) -> Pausable:
        return self._connection

    def close(self) -> None:
        super().close()
        self._connection.close()

    async def answer(self, call: node_calls.NodeCall, dispatch: Dispatch) -> object:
        """Give calls that do not wake the machine an empty reply while it sleeps."""
        match call:
            case node_calls.Output() if kept := self._connection.cached_output(call):
                return kept
            case node_calls.Output():
                empty_reply: object = node_calls.Spans(
                    node_calls.Span(call.stdout, 0), node_calls.Span(call.stderr, 0), last=False
                )
            case node_calls.Pull(duplex=True):
                empty_reply = node_calls.PipeChunk(last=False)
            case node_calls.ReadWatch(offset=int(offset)):
                empty_reply = node_calls.FileEvents([], offset)
            case node_calls.FindPid():
                empty_reply = node_calls.Pid(None)
            case node_calls.Resize() | node_calls.Close():
                empty_reply = node_calls.Done()
            case node_calls.Run(background=True) if execution := self.context.live.get(call.id):
                empty_reply = node_calls.StepState(call.id, execution.step.step, None)
            case _:
                return await dispatch()
        work, finishes = asyncio.create_task(dispatch()), self._connection.wait_unless_asleep
        if isinstance(empty_reply, node_calls.Done):  # not cancelled, so it acts after the thaw
            self.context.node.tasks.start(_finish_quietly(work))
            return work.result() if await finishes(work, 0) else empty_reply
        try:
            wait = 0 if isinstance(call, node_calls.Run) else call.wait
            return work.result() if await finishes(work, wait) else empty_reply
        finally:
            work.cancel()

    async def can_resume(self, step: Step) -> bool:
        """A command must not run again in a user's own guest, which may have rebooted."""
        in_doubt = await self.context.is_masked(step) or self._connection.machine.own_disk
        return not in_doubt or await self._init_holds(step)

    async def release(self, step: Step) -> None:
        """The result must not wait for a machine that sleeps or has no agent."""
        self.context.node.tasks.start(super().release(step))

    def console(self, needed: str = "console") -> Console:
        return Console(self._connection)

    def check_snapshot(self, action: steps.Snapshot) -> None:
        if self._connection.machine.own_disk:
            raise InvalidRequest(
                f"sandbox {self.context.sandbox.id} booted a disk image, and so has no layers to "
                "snapshot, fork or grade"
            )
        if action.memory and (action.exclude or action.include is not None or action.inherited):
            raise InvalidRequest(
                "a snapshot with `memory` keeps all files; drop `exclude`, `include` or `inherited`"
            )

    async def snapshot(self, step: Step, action: steps.Snapshot) -> Ending:
        """With `memory`, save that too, for forks that continue from it."""
        context, connection = self.context, self._connection
        snapshots, layers, mask = context.node.snapshots, context.image.layers, context.mask
        loop, origin = asyncio.get_running_loop(), Origin(context.node.name, wire.new_id())
        saved: list[SavedForkPoint] = []

        async def save() -> None:
            saved.append(_fork_point(context, step))
            try:
                await connection.machine.save(origin.key)
            except OSError as error:
                raise Unavailable(f"cannot save the machine's memory: {error}") from error

        @contextmanager
        def while_copying() -> Iterator[None]:
            with connection.frozen(loop):
                yield
                if action.memory:
                    asyncio.run_coroutine_threadsafe(save(), loop).result()

        async with connection.kept_awake() as machine:
            source = Source(step.project, machine, layers, action, while_copying, mask)
            taken = await snapshots.take(source)
        if not saved or (layer := taken.layer) is None:
            return replace(taken, duration=age(step))
        secrets = mask.secrets if mask else ()
        context.journal.save_for_forks(origin.key, replace(saved[0], changes=layer.digest), secrets)
        return replace(taken, duration=age(step), origin=origin)


async def _finish_quietly(work: Awaitable[object]) -> None:
    with suppress(Error, InitError):  # its caller gets the error, if it still waits
        await work


def _fork_point(context: SessionContext, snapshot: Step) -> SavedForkPoint:
    """The state for forks. The stream is down, so the init holds every process without a result."""
    running = [
        step
        for step in (execution.step for execution in context.live.values())
        if isinstance(step.action, steps.Run) and step.result is None and step.step < snapshot.step
    ]
    ours = context.inherited
    theirs = InheritedState(
        base=ours.base or context.image.layers,
        inherited=tuple(ours.handle(step.step) for step in running),
        spent=ours.handle(context.journal.count),
    )
    return SavedForkPoint(
        project=snapshot.project,
        spec=context.spec,
        lineage=theirs,
        steps=tuple(running),
        layers=frozenset(context.image.layers),
    )
