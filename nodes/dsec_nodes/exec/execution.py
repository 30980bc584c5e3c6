"""Runs one step's process in the init, from its entry in the journal to its result."""

import asyncio
import errno
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from dsec_events.api.node_calls import VOID
from dsec_events.model import steps
from dsec_events.model.errors import Unavailable
from dsec_events.model.steps import Ending, Payload, Step
from dsec_nodes.exec.capture import Capture
from dsec_nodes.exec.deadline import Deadline
from dsec_nodes.exec.payloads import Payloads
from dsec_nodes.exec.programs import SHELLS, check_applet, handle_of, printable
from dsec_nodes.guest import (
    Exit,
    InitClient,
    InitViolation,
    Program,
    Progress,
    Refusal,
    Shell,
    Stage,
)
from dsec_nodes.guest.wire import MAX_FEED, MAX_WAIT_SECONDS

QUICK_SECONDS = 1.0
"""A step that ends within this time is logged once. A slower one is also logged at its start."""
LOSSLESS_KEPT_BYTES = 8 << 20
"""Large enough for the tail to hold all that a reader can be behind when the process ends."""

_AT_ONCE_SECONDS = 0.01
"""`QUICK_SECONDS` for a lossless command that has all its input, as its caller only reads."""
_READ_BYTES = 4 * MAX_FEED
_FULL_WINDOW_SECONDS = 0.02
_MAX_FINAL_POLLS = 1024


class Execution:
    """A step that is under way, and the output captured so far."""

    def __init__(
        self,
        step: Step,
        handle: int,
        init: InitClient,
        payloads: Payloads,
        *,
        resumed: bool = False,
    ) -> None:
        self.step = step
        self.resumed = resumed
        """Whether an earlier agent began it."""
        self.start_logged = asyncio.Event()
        """Set once the log has the step, with or without its result."""
        self.result_logged = asyncio.Event()
        """Set once the log has the result."""
        self.ended = step.result is not None
        """Whether the process is gone, so that its output must be read from the result."""
        self.stopped = False
        """Whether it is a main process that its sandbox's stop is ending."""
        self.was_signalled = self.was_overtaken = False
        """Whether a step has sent it a signal, and whether other work has begun beside it."""
        self.shell_state = ""
        """The script that its persistent shell runs first, if that has to be started."""
        self._was_refused = self._writes_files = self._is_main = False
        self._init = init
        self.payloads = payloads
        self._handle = handle
        self._stdin = asyncio.Lock()
        limit = 0
        if isinstance(run := step.action, steps.Run):
            limit = max(run.max_output, LOSSLESS_KEPT_BYTES) if run.lossless else run.max_output
        self._stdout, self._stderr = Capture(limit), Capture(limit)

    async def perform(
        self,
        program: Program,
        log_start: Callable[[], None],
        make_deadline: Callable[[steps.Run, InitClient, int], Deadline],
    ) -> Ending:
        """Run the process to its end. Unless it ends quickly, `log_start` is called meanwhile."""
        run = self.step.action
        if not isinstance(run, steps.Run) or (run.timeout is None and run.cpu_timeout is None):
            progress = await self._spawn(program)
            return await self._finish(progress, await self._follow(progress, log_start))
        deadline = make_deadline(run, self._init, self._handle)
        with deadline.enforced():
            progress = await self._spawn(deadline.limit(program), deadline.uncounted)
            ending = await self._follow(progress, log_start)
        ending, uncounted, cpu_seconds = await deadline.evaluate(ending)
        if ending.timed_out and deadline.taken_over and _depends_on_the_agent(run, progress):
            raise Unavailable(
                "the command timed out, and may have been waiting to pass its input or output "
                "while the node's agent restarted, so it has no result; try again",
                reason=VOID,
            )
        result = await self._finish(progress, ending)
        return msgspec.structs.replace(result, uncounted_seconds=uncounted, cpu_seconds=cpu_seconds)

    async def _spawn(
        self, program: Program, uncounted: Callable[[], float] = lambda: 0.0
    ) -> Progress:
        """Start the process, or find the one that an earlier agent started.

        The init never starts a handle that it holds, and holds it until the journal has the result.
        """
        action, content = self.step.action, steps.input_of(self.step.action)
        inline = content is None or _fits_in_the_spawn(content)
        if content is not None:
            program = replace(program, open_stdin=not inline)
        spawn = self._init.spawn
        wait = QUICK_SECONDS if inline else 0
        if isinstance(action, steps.Run):
            if action.shell is not None:
                handle = handle_of(action.shell, SHELLS)
                spawn = Shell(self._init, handle, uncounted, self.shell_state).spawn
            if action.background:
                is_followed = action.lossless and content is not None and inline
                wait = _AT_ONCE_SECONDS if is_followed else 0
        stdin = await self.payloads.read(content, 0, content.size) if content and inline else b""
        self._writes_files, self._is_main = bool(program.files), program.main
        return await spawn(self._handle, program, stdin=stdin, wait=wait)

    async def _follow(self, progress: Progress, log_start: Callable[[], None]) -> Exit:
        self._capture(progress)
        if progress.exit is None:
            log_start()
            content = steps.input_of(self.step.action)
            if content is not None and not _fits_in_the_spawn(content):
                await self._send(content, 0, progress.stdin.offset, close=True)
        return progress.exit or await self._wait_for_exit()

    async def _finish(self, progress: Progress, ending: Exit) -> Ending:
        self.ended, self._was_refused = True, ending.refused
        if not isinstance(self.step.action, steps.Run):
            check_applet(ending)
            return Ending(outcome="done", duration=ending.duration)
        if self._writes_files and ending.failure and ending.failure.stage is not Stage.EXEC:
            check_applet(ending)
        if not progress.done:
            await self._drain()
        return await self._result(self.step.action, ending)

    async def read(self, stdout: int, stderr: int, wait: float) -> Progress:
        """Poll on behalf of a client."""
        progress = await self._init.poll(self._handle, stdout, stderr, wait=wait)
        if isinstance(run := self.step.action, steps.Run) and run.lossless:
            self._capture(progress)  # the init forgets what has been read
        return progress

    async def marks(self, stdout: int, stderr: int, hold: float) -> bytes:
        return await self._init.marks(self._handle, stdout, stderr, hold=hold)

    async def peek(self, limit: int) -> Progress:
        """Read the start of the output that the init holds, without consuming it."""
        progress = await self._init.poll(self._handle, until_end=True, limit=limit)
        if isinstance(run := self.step.action, steps.Run) and run.lossless:
            self._capture(progress)  # its reader may pass these bytes without a `read`
        return progress

    async def feed(self, content: Payload, *, close: bool) -> None:
        """Add to the process's input. What it no longer takes is dropped, as by a pipe."""
        async with self._stdin:
            state = (await self._init.poll(self._handle, limit=0)).stdin
            await self._send(content, state.offset, 0, close=close)

    async def refusals(self) -> Sequence[Refusal]:
        """The system calls that the init refused, if the process's exit said that there are any."""
        return await self._init.refusals() if self._was_refused else ()

    async def _send(self, content: Payload, base: int, start: int, *, close: bool) -> None:
        """Feed `content` from `start` on, as the part of the input that begins at `base`."""
        start = min(start, content.size)
        for at in range(start, max(content.size, start + 1), _READ_BYTES):
            data = await self.payloads.read(content, at, _READ_BYTES)
            final = close and at + _READ_BYTES >= content.size
            if (await self._init.feed_all(self._handle, base + at, data, close=final)).closed:
                return

    async def _wait_for_exit(self) -> Exit:
        while True:
            asked = time.monotonic()
            progress = await self._init.poll(
                self._handle, wait=MAX_WAIT_SECONDS, until_end=True, limit=0
            )
            if progress.exit is not None:
                return progress.exit
            # Polls return at once while a lossless process waits for its reader.
            await asyncio.sleep(asked + _FULL_WINDOW_SECONDS - time.monotonic())

    async def _drain(self) -> None:
        for _ in range(_MAX_FINAL_POLLS):
            progress = await self._init.poll(
                self._handle, self._stdout.end, self._stderr.end, wait=QUICK_SECONDS
            )
            self._capture(progress)
            if progress.done:
                return
        raise InitViolation("the init sends output without end for a process that has ended")

    def _capture(self, progress: Progress) -> None:
        self._stdout.add(progress.stdout.offset, progress.stdout.data)
        self._stderr.add(progress.stderr.offset, progress.stderr.data)

    async def _result(self, run: steps.Run, ending: Exit) -> Ending:
        if (failure := ending.failure) is not None:
            # A missing user, directory, memory or process slot can be the workload's own doing.
            if failure.stage is Stage.SETUP and failure.errno not in (errno.EAGAIN, errno.ENOMEM):
                raise Unavailable(f"the sandbox could not start the command: {printable(failure)}")
            if (errors := self._stdout if run.merge_output else self._stderr).end == 0:
                errors.add(0, f"dsec: {printable(failure)}\n".encode())
        stdout, stderr = self._stdout, self._stderr
        has_output, has_both = stdout.end or stderr.end, stdout.end and stderr.end
        keeps_marks = has_output if self._is_main else run.background and has_both
        return Ending(
            outcome=ending.outcome,
            duration=ending.duration,
            exit_code=ending.exit_code,
            stdout=await self.payloads.save(stdout.kept(), stdout.cut) if stdout.end else None,
            stderr=await self.payloads.save(stderr.kept(), stderr.cut) if stderr.end else None,
            stdout_size=stdout.end,
            stderr_size=stderr.end,
            stdout_cut=stdout.cut,
            stderr_cut=stderr.cut,
            not_started=failure is not None,
            marks=await self.marks(0, 0, 0) if keeps_marks else b"",
        )


def _fits_in_the_spawn(content: Payload) -> bool:
    """Whether input goes with the spawn, and so is there when the command's clock starts."""
    return content.size <= MAX_FEED


def _depends_on_the_agent(run: steps.Run, progress: Progress) -> bool:
    """Whether a process is blocked without an agent to bring its input or take its output."""
    if run.stdin is not None:
        return run.lossless or not _fits_in_the_spawn(run.stdin)
    return run.lossless or progress.stdin.offset > 0  # a client has been writing to it
