"""The executor for functions: files in, one command, and files out, all in a fresh container."""

import errno
import itertools
import posixpath
from collections.abc import Callable
from dataclasses import replace as replace_fields
from functools import cache, partial

from msgspec.structs import replace

from dsec_events.api import grading_calls, node_calls
from dsec_events.api.node_calls import VOID, unescape
from dsec_events.model import steps
from dsec_events.model.errors import InvalidRequest, Unavailable
from dsec_events.model.steps import Ending, Step
from dsec_nodes.exec.context import SessionContext
from dsec_nodes.exec.execution import QUICK_SECONDS, Execution
from dsec_nodes.exec.executor import Executor
from dsec_nodes.exec.programs import PIPES, printable
from dsec_nodes.function import preload
from dsec_nodes.function.instance import Invocation, StatelessSandbox
from dsec_nodes.guest import File, InitClient, InitClosed, InitViolation, Program, applets

FILE_MODE = 0o755
MAX_INLINE_FILES, MAX_INLINE_BYTES = 4, 64 << 10
"""What the command's process writes itself. That counts towards its time, so it is little."""
READ_SECONDS = 60.0
"""The time limit for reading one of a call's `outputs`."""

_STATELESS = (
    node_calls.Wait,
    node_calls.Output,
    node_calls.ReadOutputFile,
    node_calls.Put,
    node_calls.Describe,
    node_calls.Note,
)
_KNOWN_AS = {grading_calls.Outline.verb: "grade"}
"""The names that users know calls by, where the verb would tell them nothing."""


class FunctionExecutor(Executor):
    """A function's sandbox has no init and no state of its own, so its only step is a command."""

    __slots__ = ("_sandbox",)

    def __init__(self, context: SessionContext, sandbox: StatelessSandbox) -> None:
        super().__init__(context, InitClient.absent())
        self._sandbox = sandbox

    def check_call(self, call: node_calls.NodeCall) -> None:
        if isinstance(call, node_calls.Run):
            if call.preload is not None:
                preload.check_command(call.command)
            asked = [name for name in ("shell", "background", "tty") if getattr(call, name)]
        else:
            asked = [] if isinstance(call, _STATELESS) else [_KNOWN_AS.get(call.verb, call.verb)]
        if asked:
            raise InvalidRequest(
                f"sandbox {call.sandbox} is a function's, which is stateless and has no "
                f"`{asked[0]}`; give a call its `files` and `outputs`, or use the container backend"
            )

    async def run_command(self, execution: Execution, run: steps.Run) -> Ending:
        execution.ended = True  # its output is read from the result alone
        log_start = cache(partial(self.context.log_start, execution))  # only once
        program = self.context.defaults.for_command(run)
        try:
            if checkpoint := await self._checkpoint(run, program):
                program = replace_fields(program, executable=checkpoint.fd)
            async with self._sandbox.invoke() as invocation:
                call = _FunctionCall(self.context, invocation, execution.step, run, log_start)
                ending = await call.perform(program)
        except (InitClosed, InitViolation) as error:  # the next call has another container
            lost = f"the call's container broke, so it has no result: {printable(error)}"
            raise Unavailable(lost, reason=VOID) from None
        return replace(ending, cpu_seconds=round(invocation.usage.cpu_seconds, 6))

    async def _checkpoint(self, run: steps.Run, program: Program) -> preload.Checkpoint | None:
        """The warm interpreter that the call starts from, or `None` if it runs cold."""
        if run.preload is None:
            return None
        has_input = run.stdin is not None and run.stdin.size > 0
        if not (warm_up := preload.WarmUp.of(program, run.preload, has_input=has_input)):
            return None
        checkpoint = await self._sandbox.checkpoint(warm_up)
        files = (posixpath.join(program.cwd, unescape(name)) for name in run.files)
        return None if checkpoint is None or checkpoint.is_outdated_by(files) else checkpoint

    async def can_resume(self, step: Step) -> bool:
        return False  # its container has been destroyed


class _FunctionCall:
    """One call in its container: writes its `files`, runs its command, and reads its `outputs`."""

    def __init__(
        self,
        context: SessionContext,
        invocation: Invocation,
        step: Step,
        run: steps.Run,
        log_start: Callable[[], None],
    ) -> None:
        self._context = context
        self._init = invocation.init
        self._step = step
        self._run = run
        self._log_start = log_start
        self._handles = itertools.count(PIPES)

    async def perform(self, program: Program) -> Ending:
        if self._files_fit_in_the_spawn(program):
            program = replace_fields(program, files=await self._inline_files())
        else:
            await self._write_files()
        ending = await self._execute(self._step.step, self._run, program)
        if not self._run.outputs:
            return ending
        await self._init.kill_orphans(self._step.step)  # or what it left running could still write
        files, missing, budget = {}, {}, self._run.max_files_bytes
        for path in dict.fromkeys(self._run.outputs):
            if isinstance(found := await self._read(unescape(self._resolve(path)), budget), str):
                missing[path] = found
            else:
                files[path], budget = await self._context.payloads.save(found), budget - len(found)
        return replace(ending, files=files, missing=missing)

    def _files_fit_in_the_spawn(self, program: Program) -> bool:
        """Whether the command's own process can write them, which saves a process for each.

        By then it has looked up its user and entered its folder, so they must not bear on either.
        An absolute path does if it comes first, as writing it may make the folder.
        """
        files = self._run.files
        return (
            self._run.cwd is None
            and (program.cwd == "/" or not next(iter(files), "").startswith("/"))
            and len(files) <= MAX_INLINE_FILES
            and sum(content.size for content in files.values()) <= MAX_INLINE_BYTES
            and not any(posixpath.basename(name) in ("passwd", "group") for name in files)
        )

    async def _inline_files(self) -> list[File]:
        read = self._context.payloads.read
        return [
            File(unescape(name), await read(content, 0, content.size), FILE_MODE)
            for name, content in self._run.files.items()
        ]

    async def _write_files(self) -> None:
        defaults = self._context.defaults
        for name, content in self._run.files.items():
            handle, path = next(self._handles), unescape(self._resolve(name))
            applet = applets.write(path, size=content.size, mode=FILE_MODE)
            write = steps.Write(path=name, content=content)
            await self._execute(handle, write, defaults.for_applet(applet, path, self._run.user))

    def _resolve(self, path: str) -> str:
        return posixpath.join(self._run.cwd or "", path)

    async def _execute(
        self, handle: int, action: steps.Run | steps.Write, program: Program
    ) -> Ending:
        step = replace(self._step, action=action)
        execution = Execution(step, handle, self._init, self._context.payloads)
        ending = await execution.perform(program, self._log_start, self._context.deadline)
        await self._context.audit(execution)
        return ending

    async def _read(self, path: str, budget: int) -> bytes | str:
        """A file's content, or the name of the errno that kept it from being read."""
        applet = self._context.defaults.for_applet(applets.read(path), path, self._run.user)
        applet = replace_fields(applet, timeout=READ_SECONDS)
        handle, data = next(self._handles), bytearray()
        progress = await self._init.spawn(handle, applet, wait=QUICK_SECONDS)
        data += progress.stdout.data
        while len(data) <= budget and not progress.done:
            ended = progress.stdout.last  # so only its exit is still to come
            progress = await self._init.poll(handle, len(data), wait=QUICK_SECONDS, until_end=ended)
            data += progress.stdout.data
        await self._init.release(handle)
        if len(data) > budget or (ending := progress.exit) is None:
            return "EFBIG"
        if ending.failure is not None:
            return errno.errorcode.get(ending.failure.errno, "EIO")
        if ending.exit_code != 0:
            return "ETIMEDOUT" if ending.timed_out else "EINTR"
        return bytes(data)
