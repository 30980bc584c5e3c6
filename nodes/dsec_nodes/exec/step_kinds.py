"""The table of the kinds of steps, and what each of them does.

`Trajectory` handles every step in the same way. An entry of `KINDS` holds all that differs.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dsec_events.api import node_calls
from dsec_events.api.node_calls import unescape
from dsec_events.api.notes import check_note
from dsec_events.model import steps
from dsec_events.model.errors import InvalidRequest, Unavailable
from dsec_events.model.steps import AnyAction, Ending, Payload, Step
from dsec_nodes.exec import main_control, recover, rewind
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.executor import Executor
from dsec_nodes.exec.faults import check_faults
from dsec_nodes.exec.outline import layers_of
from dsec_nodes.exec.programs import check_command
from dsec_nodes.guest import Program, UnknownHandle, applets

A = TypeVar("A", bound=AnyAction)
F = TypeVar("F", bound=steps.Write | steps.Unpack | steps.Remove)

Fields = dict[str, Any]


async def _never(executor: Executor, step: Step) -> bool:
    return False


@dataclass(frozen=True, slots=True)
class StepKind(Generic[A]):
    action: type[A]
    """What the log keeps. Its tag is the verb of its call."""
    perform: Callable[[Executor, Execution, A], Awaitable[Ending | None]]
    """Performs the action, or raises an `Error`. `None` stands for the outcome `done`."""
    receive: Callable[[SessionContext, Any, memoryview], Awaitable[Fields]] | None = None
    """Computes the action's fields that are not plain copies, from the call and its body."""
    check: Callable[[Executor, A], None] | None = None
    """Refuses the step before it has a number, so that it leaves no record."""
    can_resume: Callable[[Executor, Step], Awaitable[bool]] = _never
    """Whether `perform` may follow a restart of the agent. If not, the outcome is `unknown`."""
    uses_files: bool = False
    """Its result is void if the platform failed the sandbox's layers, disk or network meanwhile."""
    urgent: bool = False
    """It ends other steps, so it is accepted even when they fill the sandbox or the log's disk."""
    enters: bool = True
    """Whether it acts in the sandbox. If not, a paused sandbox stays paused."""

    def action_for(self, call: node_calls.StepCall, fields: Fields) -> A:
        """The action that the log keeps for a call. A retry must give the same one."""
        names = self.action.__struct_fields__
        copied = {name: getattr(call, name) for name in names if hasattr(call, name)}
        action: Callable[..., A] = self.action
        return action(**copied | fields)


def _input_as(
    field: str,
) -> Callable[[SessionContext, node_calls.InputCall, memoryview], Awaitable[Fields]]:
    async def receive(
        context: SessionContext, call: node_calls.InputCall, body: memoryview
    ) -> Fields:
        content = await context.payloads.receive(context.sandbox.project, call, body)
        return {field: content or Payload(0)}

    return receive


# Commands and files: a program in the init


async def _receive_run(context: SessionContext, call: node_calls.Run, body: memoryview) -> Fields:
    context.mask_keys(call.env, call.id)
    project, files = context.sandbox.project, {}
    stdin = await context.payloads.receive(project, call, body)
    for path, given in call.files.items():
        if isinstance(given, bytes):
            files[path] = await context.payloads.save(given)
        else:
            files[path] = await context.payloads.finish_upload(project, given)
    if call.shell is not None and (call.tty or not isinstance(call.command, str)):
        raise InvalidRequest(
            "a persistent shell takes its command as a string, and has no terminal"
        )
    if call.shell is not None and call.timeout_kills != "tree":
        raise InvalidRequest("a persistent shell has no `timeout_kills`: its command must end")
    if call.lossless and not call.background:
        raise InvalidRequest("only a background process can be lossless: it waits for a reader")
    budget = call.max_files_bytes if call.outputs else 0
    return {"stdin": stdin, "files": files, "max_files_bytes": budget}


def _run(executor: Executor, execution: Execution, run: steps.Run) -> Awaitable[Ending]:
    return executor.run_command(execution, run)


def _can_resume_program(executor: Executor, step: Step) -> Awaitable[bool]:
    return executor.can_resume(step)


def _file_step(
    action: type[F], applet: Callable[[str, F], Program], input: str = ""
) -> StepKind[F]:
    """A kind that one of the init's built-in programs performs on a `path`."""

    def perform(executor: Executor, execution: Execution, action: F) -> Awaitable[Ending]:
        path = unescape(action.path)
        program = executor.context.defaults.for_applet(applet(path, action), path, action.user)
        return executor.run_program(execution, program)

    receive = _input_as(input) if input else None
    return StepKind(action, perform, receive, can_resume=_can_resume_program, uses_files=True)


# Acting on another step's process. Once that has ended, only a kill has anything to do.


def _check_process(executor: Executor, action: steps.Feed | steps.Signal) -> None:
    check_command(executor.context.find(action.process))


async def _feed(executor: Executor, execution: Execution, action: steps.Feed) -> None:
    if (target := executor.context.live.get(action.process)) is not None:
        await target.start_logged.wait()
        with suppress(UnknownHandle):
            await target.feed(action.content, close=action.close)


async def _signal(executor: Executor, execution: Execution, action: steps.Signal) -> None:
    context, init = executor.context, executor.init
    if context.manual_main is not None and action.process == context.main_run:
        context.manual_main.note_signal()
    if (target := context.live.get(action.process)) is not None:
        await target.start_logged.wait()
        with suppress(UnknownHandle):
            if action.signal is not None:
                await init.signal(context.handle(target.step), action.signal)
            else:
                await init.kill(context.handle(target.step))
                await target.result_logged.wait()
    if action.signal is None:
        await init.kill_orphans(context.handle(context.find(action.process)))


# The sandbox as a whole


async def _receive_snapshot(
    context: SessionContext, call: node_calls.Snapshot, body: memoryview
) -> Fields:
    if call.volume is not None:
        context.volume_at(call.volume)
        if (call.inherited and not call.in_place) or call.submission is not None:
            raise InvalidRequest("a volume is saved whole, so it cannot be compared with an image")
    elif call.in_place:
        raise InvalidRequest("`in_place` needs a `volume`")
    if call.volume_submission is not None and (call.volume is None or call.in_place):
        raise InvalidRequest("`volume_submission` needs a `volume` that is not `in_place`")
    if call.group is not None and not context.spec.member:
        raise InvalidRequest(f"sandbox {call.sandbox} is in no composition, so it has no `group`")
    return {"inherited": call.inherited or call.submission is not None}


async def _snapshot(executor: Executor, execution: Execution, action: steps.Snapshot) -> Ending:
    context = executor.context
    context.log_start(execution)
    # Before too, or a layer of damaged files would be stored, under a build's key.
    await check_faults(context.fault_since, execution.step.started_at)
    if action.submission is not None:  # so that it reads no layer of another project
        await layers_of(context, action.submission.tests)
    if (whole := action.volume_submission) is not None:
        await layers_of(context, (whole.before, *whole.tests))
    return await executor.snapshot(execution.step, action)


async def _set_network(executor: Executor, execution: Execution, action: steps.SetNetwork) -> None:
    """Apply a policy after those of earlier steps, so that the last one in the history holds."""
    context = executor.context
    for other in list(context.live.values()):
        earlier = other.step.step < execution.step.step
        if earlier and isinstance(other.step.action, steps.SetNetwork):
            await other.result_logged.wait()
    context.check_open()
    try:
        await context.set_network(action.network)
    except OSError as error:
        raise Unavailable(f"the node could not change the network: {error}") from error
    context.check_open()
    context.journal.save_network(action.network)


async def _change_networks(
    executor: Executor, execution: Execution, action: steps.NetworkChange
) -> None:
    await executor.context.change_networks(executor.init, action)


async def _always(executor: Executor, step: Step) -> bool:
    return True


async def _write_console(
    executor: Executor, execution: Execution, action: steps.WriteConsole
) -> None:
    typed = await executor.context.payloads.read(action.content, 0, action.content.size)
    await executor.console().write(typed)


async def _receive_note(context: SessionContext, call: node_calls.Note, body: memoryview) -> Fields:
    check_note(call.data)
    return {}


async def _nothing(executor: Executor, execution: Execution, action: steps.Note) -> None:
    """A note is only its record."""


_TABLE: tuple[StepKind[Any], ...] = (
    StepKind(steps.Run, _run, _receive_run, can_resume=_can_resume_program, uses_files=True),
    _file_step(
        steps.Write,
        lambda path, write: applets.write(
            path,
            size=write.content.size,
            mode=write.mode,
            owner=write.owner,
            attributes=write.attributes,
        ),
        input="content",
    ),
    _file_step(
        steps.Unpack, lambda path, unpack: applets.unpack(path, exact=unpack.exact), input="archive"
    ),
    _file_step(steps.Remove, lambda path, remove: applets.remove(path, recursive=remove.recursive)),
    StepKind(steps.Feed, _feed, _input_as("content"), check=_check_process),
    StepKind(steps.Signal, _signal, check=_check_process, urgent=True),
    StepKind(
        steps.Snapshot,
        _snapshot,
        _receive_snapshot,
        check=lambda executor, action: executor.check_snapshot(action),
        uses_files=True,
    ),
    StepKind(steps.Note, _nothing, _receive_note, can_resume=_always, enters=False),
    StepKind(steps.Rewind, rewind.rewind, check=rewind.check, can_resume=_always, uses_files=True),
    StepKind(steps.Recover, recover.recover, can_resume=_always, enters=False),
    StepKind(steps.StartMain, main_control.start, check=main_control.check, can_resume=_always),
    StepKind(
        steps.StopMain, main_control.stop, check=main_control.check, can_resume=_always, urgent=True
    ),
    StepKind(steps.JoinNetwork, _change_networks, can_resume=_always),
    StepKind(steps.LeaveNetwork, _change_networks, can_resume=_always),
    StepKind(steps.SetNetwork, _set_network, can_resume=_always),
    StepKind(
        steps.WriteConsole,
        _write_console,
        _input_as("content"),
        check=lambda executor, action: executor.console().check_input(action.content.size),
    ),
)

KINDS = {str(kind.action.__struct_config__.tag): kind for kind in _TABLE}
"""By a call's `verb`, which is also its action's `kind`."""
