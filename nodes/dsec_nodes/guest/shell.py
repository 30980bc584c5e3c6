"""Persistent shells, which keep their directory, variables and functions between commands."""

import shlex
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from dsec_nodes.guest.client import InitClient
from dsec_nodes.guest.errors import BadProgram, NoShell, UnknownHandle
from dsec_nodes.guest.process import Chunk, Exit, Kind, Program, Progress, StdinState
from dsec_nodes.guest.wire import MAX_POLL

START_SECONDS = 30.0
"""How long a shell may take to start, if its first command's timeout is not shorter."""

# Only an interactive shell outlives a syntax error, and goes back to its prompt when interrupted.
_START = """
[ -z "$BASH_VERSION" ] || exec "$0" --norc --noprofile --noediting +m +H -i
exec "$0" +m -i
"""
_SETUP = b"""unset HISTFILE; PS1= PS2=; [ -z "$BASH_VERSION" ] || set +o history\n"""
# Without ignoreeof, busybox takes an interrupt at its prompt for the end of its input.
_READY = b"set -o ignoreeof; echo ready\n"
_CANNOT_RUN = Exit(126, None, False, False, False, 0, None)
_TIMED_OUT = Exit(128 + signal.SIGKILL, int(signal.SIGKILL), True, False, False, 0, None)


class Shell:
    """A shell that the init holds under `handle`.

    All of its state is in the sandbox: after an agent restart, a new `Shell` with the same handle
    is the same shell. `InitClient.release(handle)` ends it.
    """

    __slots__ = ("_init", "_state", "_uncounted", "handle")

    def __init__(
        self, init: InitClient, handle: int, uncounted: Callable[[], float] = float, state: str = ""
    ) -> None:
        """`uncounted` gives the seconds by which the platform has delayed the shell's start.

        `state` is a script that the shell runs first, if it has to be started.
        """
        self._state = state
        self._uncounted = uncounted
        self._init = init
        self.handle = handle

    async def spawn(
        self,
        handle: int,
        program: Program,
        *,
        stdin: bytes = b"",
        wait: float = 0,
        limit: int = MAX_POLL,
    ) -> Progress:
        """As `InitClient.spawn`, but in this shell. `handle` is then a process like any other.

        The program's `env`, `cwd` and `user` count only when a shell has to be started: for the
        first command, and after `exit`. Raises `ShellBusy` while an earlier command runs.

        The workload can keep a shell from starting. Then the answer is `done`, with the shell's
        exit and stderr, and `handle` is never held.
        """
        if program.tty is not None:
            raise BadProgram("a persistent shell has no terminal; start a process with one instead")
        text = program.command if isinstance(program.command, str) else shlex.join(program.command)
        command = Program(
            text,
            timeout=program.timeout,
            max_output=program.max_output,
            lossless=program.lossless,
            open_stdin=program.open_stdin,
            merge_output=program.merge_output,
            kind=Kind.SHELL_COMMAND,
            shell=self.handle,
            backstop=program.backstop,
            count_cpu=program.count_cpu,
        )
        with suppress(NoShell):
            return await self._init.spawn(handle, command, stdin=stdin, wait=wait, limit=limit)
        began = time.monotonic()
        try:
            ending, stderr = await self._start(program)
            if ending is None:
                command = replace(command, elapsed=time.monotonic() - began)
                return await self._init.spawn(handle, command, stdin=stdin, wait=wait, limit=limit)
        except (NoShell, UnknownHandle):  # it was ended just after it had started
            ending, stderr = _CANNOT_RUN, b""
        ending = replace(ending, duration=time.monotonic() - began)
        return _never_ran(ending, stderr, merge_output=program.merge_output)

    async def _start(self, first: Program) -> tuple[Exit | None, bytes]:
        """Start the shell. If it does not get ready, say how it ended and what it said."""
        shell = replace(first, command=_START, max_output=8192, lossless=False, open_stdin=True)
        shell = replace(shell, timeout=None, backstop=None, count_cpu=False, merge_output=False)
        deadline = time.monotonic() + min(first.timeout or START_SECONDS, START_SECONDS)
        restore = f"eval {shlex.quote(self._state)}\n".encode() if self._state else b""
        progress = await self._init.spawn(self.handle, shell, stdin=_SETUP + restore + _READY)
        while progress.exit is None:
            if progress.stdout.data.endswith(b"ready\n"):
                return None, b""
            if (left := deadline + self._uncounted() - time.monotonic()) <= 0:
                break
            # The largest offset is never reached, so a prompt on stderr does not end the wait.
            offsets = (progress.stdout.end, (1 << 63) - 1)
            progress = await self._init.poll(self.handle, *offsets, wait=left)
        progress = await self._init.poll(self.handle)
        await self._init.release(self.handle)
        return progress.exit or _TIMED_OUT, progress.stderr.data


def _never_ran(ending: Exit, stderr: bytes, *, merge_output: bool) -> Progress:
    stderr += b"dsec: the shell did not start, so the command did not run\n"
    nothing, message = Chunk(0, b"", 0, last=True), Chunk(0, stderr, len(stderr), last=True)
    streams = (message, nothing) if merge_output else (nothing, message)
    return Progress(*streams, StdinState(0, closed=True), ending)
