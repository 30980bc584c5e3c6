"""Lasting shells, which keep their directory, variables and functions between commands."""

import shlex
from dataclasses import replace

from dsec_nodes.guest.client import Guest
from dsec_nodes.guest.errors import BadProgram, NoShell
from dsec_nodes.guest.process import Kind, Program, Progress, Stage
from dsec_nodes.guest.wire import MAX_POLL, MAX_WAIT_SECONDS

# Only an interactive shell outlives a syntax error, and goes back to its prompt when interrupted.
_START = """
[ -z "$BASH_VERSION" ] || exec "$0" --norc --noprofile --noediting +m +H -i
exec "$0" +m -i
"""
# Without ignoreeof, busybox takes an interrupt at its prompt for the end of its input.
_SETTLE = b"""
unset HISTFILE; PS1= PS2=; [ -z "$BASH_VERSION" ] || set +o history
set -o ignoreeof; echo ready
"""


class Shell:
    """A shell that the init holds under `handle`.

    All of its state is in the sandbox: after an agent restart, a new `Shell` with the same handle
    is the same shell. `Guest.release(handle)` ends it.
    """

    __slots__ = ("_guest", "handle")

    def __init__(self, guest: Guest, handle: int) -> None:
        self._guest = guest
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
        """As `Guest.spawn`, but in this shell; from then on `handle` is a process like any other.

        The program's `env`, `cwd` and `user` count only when a shell has to be started: for the
        first command, and after `exit`. Raises `ShellBusy` while an earlier command runs, and
        `NoShell` if no shell can start.
        """
        if program.tty is not None:
            raise BadProgram("a lasting shell has no terminal; start a process with one instead")
        text = program.command if isinstance(program.command, str) else shlex.join(program.command)
        command = Program(
            f"\\eval {shlex.quote(' ' + text)}",  # so that errors name no file of the courier's
            timeout=program.timeout,
            max_output=program.max_output,
            flow=program.flow,
            open_stdin=program.open_stdin,
            kind=Kind.SHELL_COMMAND,
            shell=self.handle,
        )
        try:
            return await self._guest.spawn(handle, command, stdin=stdin, wait=wait, limit=limit)
        except NoShell:
            await self._start(program)
        return await self._guest.spawn(handle, command, stdin=stdin, wait=wait, limit=limit)

    async def _start(self, first: Program) -> None:
        shell = replace(
            first, command=_START, timeout=None, max_output=4096, flow=False, open_stdin=True
        )
        await self._guest.spawn(self.handle, shell, stdin=_SETTLE)
        # The largest offset is never reached, so a prompt on stderr does not end the wait.
        started = await self._guest.poll(self.handle, 0, (1 << 63) - 1, wait=MAX_WAIT_SECONDS)
        if started.exit is None:
            return
        failure = started.exit.failure
        if failure is not None and failure.stage is Stage.EXEC:
            raise NoShell(f"a lasting shell needs bash or sh in the image: {failure}")
        raise NoShell(f"the shell could not start: {failure or started.exit.outcome}")
