"""Builds the `Program` for a step, and turns the init's failures into errors for clients."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from dsec_events.api.node_calls import unescape
from dsec_events.model import errors, steps
from dsec_events.model.spec import DEFAULT_PATH, Image, Spec
from dsec_nodes import guest
from dsec_nodes.exec.secrets import Secrets
from dsec_nodes.guest import Exit, InitError, Program

LOSSLESS_WINDOW_BYTES = 1 << 20

# A step's handle in the init follows from its number. Pipes and shells have a range each, above.
PIPES = 1 << 62
SHELLS = 2 << 62
PROBE = PIPES - 1
"""The handle of a health check."""
SHELL_STATE = PIPES - 2
"""The handle of the command that asks a persistent shell for its state."""

_REFUSALS: dict[type[InitError], type[errors.Error]] = {
    guest.BadProgram: errors.InvalidRequest,
    guest.ShellBusy: errors.Conflict,
    guest.InitAbsent: errors.Conflict,
    guest.InitGone: errors.OutcomeUnknown,
    guest.InitFull: errors.QuotaExceeded,
    guest.UnknownHandle: errors.NotFound,
}


def handle_of(name: str, first: int) -> int:
    """The handle of a pipe or a shell, which is the same for every agent that serves it."""
    return first | int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 2


class Defaults:
    """A sandbox's environment, user and directory: the image's, overridden by `create`'s."""

    __slots__ = ("image", "secrets", "spec")

    def __init__(self, spec: Spec, image: Image, secrets: Secrets | None = None) -> None:
        self.spec = spec
        self.image = image
        self.secrets = secrets

    def user(self, user: str | None) -> str:
        return user or self.spec.user or self.image.user or ""

    @property
    def workdir(self) -> str:
        return self.spec.workdir or self.image.workdir or "/"

    def for_applet(self, applet: Program, path: str, user: str | None) -> Program:
        """Run an applet as that user, and in the working directory if its path is relative."""
        cwd = "/" if path.startswith("/") else self.workdir
        return replace(applet, user=self.user(user), cwd=cwd, make_cwd=True)

    def for_command(self, run: steps.Run, is_main: bool = False) -> Program:
        command = run.command
        terminal = {"TERM": "xterm"} if run.tty else {}
        own = self.spec.env if self.secrets is None else self.spec.env | self.secrets.values
        cwd = self.workdir if run.cwd is None else unescape(run.cwd)
        if not cwd.startswith("/"):
            cwd = f"{self.workdir}/{cwd}"
        return Program(
            unescape(command) if isinstance(command, str) else [*map(unescape, command)],
            env={"PATH": DEFAULT_PATH, **terminal, **self.image.env, **own, **run.env},
            cwd=cwd,
            make_cwd=cwd == self.workdir,
            user=self.user(run.user),
            timeout=run.timeout,
            timeout_kills=run.timeout_kills,
            max_output=LOSSLESS_WINDOW_BYTES if run.lossless else run.max_output,
            lossless=run.lossless,
            open_stdin=run.background and run.stdin is None,
            tty=(run.rows, run.columns) if run.tty else None,
            merge_output=run.merge_output,
            main=is_main,
        )


def printable(text: object) -> str:
    """Make text from the sandbox safe for JSON."""
    return str(text).encode(errors="backslashreplace").decode()


def check_command(step: steps.Step) -> None:
    if not isinstance(step.action, steps.Run):
        raise errors.InvalidRequest(
            f"step {step.id!r} of sandbox {step.sandbox_id} is not a command"
        )


def check_applet(ending: Exit) -> None:
    """Raise the error that a file operation ended in, if it did."""
    if (failure := ending.failure) is not None:
        raise errors.file_error(failure.errno, printable(failure))
    if ending.exit_code != 0:
        raise errors.FileError(
            f"the transfer was ended from inside the sandbox ({ending.outcome}, "
            f"exit code {ending.exit_code})",
            reason="EINTR",
        )


@contextmanager
def unavailable_if_init_fails() -> Iterator[None]:
    try:
        yield
    except InitError as error:
        silent = f"the sandbox's init does not answer: {printable(error)}"
        raise errors.Unavailable(silent) from None


def client_error(error: InitError, sandbox: str) -> errors.Error:
    if kind := _REFUSALS.get(type(error)):
        return kind(f"in sandbox {sandbox}: {printable(error)}")
    return errors.SandboxEnded(f"sandbox {sandbox} has ended: {printable(error)}")
