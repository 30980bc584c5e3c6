"""The result of a command."""

from dataclasses import dataclass, field

from dsec_events.api.node_calls import unescape
from dsec_events.model.steps import Ending


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """The result of a command, whether it succeeded or failed.

    A fault of the platform is raised as an exception, and never becomes a result.
    """

    outcome: str
    """`exited`, `signalled`, `timed_out` or `out_of_memory`."""
    exit_code: int
    """The exit status, or 128 + the number of the signal that ended the command."""
    stdout: bytes
    """The whole stream or, if it is longer than `max_output`, its head and its tail."""
    stderr: bytes
    stdout_size: int = field(repr=False)
    """How many bytes the command wrote, including any that were dropped."""
    stderr_size: int = field(repr=False)
    duration: float
    """In seconds."""
    step: int
    """The command's number among the sandbox's steps."""
    id: str = field(repr=False)
    files: dict[str, bytes] = field(default_factory=dict, repr=False, hash=False)
    """The content of a function call's `outputs`, by the paths that were asked for."""
    missing: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    """The `outputs` that could not be read, with why: `ENOENT`, `EISDIR`, `EFBIG` and so on."""
    cpu_seconds: float | None = field(default=None, repr=False)
    """The CPU time used. It is measured for function calls and commands with a `cpu_timeout`."""
    uncounted_seconds: float = field(default=0.0, repr=False)
    """The part of `duration` spent waiting for the platform, which `timeout` does not count."""
    sandbox_id: str = field(default="", repr=False)
    """The sandbox that has it as a `step`."""
    not_started: bool = field(default=False, repr=False)
    """Whether its program, user or directory was wrong, so that the exit code is dsec's."""

    @property
    def text(self) -> str:
        """`stdout` followed by `stderr`, decoded as UTF-8 with invalid bytes replaced."""
        return self.stdout.decode(errors="replace") + self.stderr.decode(errors="replace")

    @property
    def truncated(self) -> bool:
        """Whether output was dropped for being past `max_output`."""
        return len(self.stdout) < self.stdout_size or len(self.stderr) < self.stderr_size


def result_of(
    ending: Ending, sandbox_id: str, step: int, id: str, stdout: bytes, stderr: bytes
) -> Result:
    """Build a result from a step's record and its output. The caller adds the `files`."""
    assert ending.exit_code is not None
    return Result(
        outcome=ending.outcome,
        exit_code=ending.exit_code,
        stdout=stdout,
        stderr=stderr,
        stdout_size=ending.stdout_size,
        stderr_size=ending.stderr_size,
        duration=ending.duration,
        sandbox_id=sandbox_id,
        step=step,
        id=id,
        missing={unescape(path): why for path, why in ending.missing.items()},
        cpu_seconds=ending.cpu_seconds,
        not_started=ending.not_started,
        uncounted_seconds=ending.uncounted_seconds,
    )
