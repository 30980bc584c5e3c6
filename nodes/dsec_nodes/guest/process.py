"""The data of the init's protocol: programs to run, and their output and exits."""

import errno
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal


class Kind(IntEnum):
    """How the init reads a program's `command`."""

    COMMAND = 0
    """A list is an argv, looked up in `env["PATH"]`. A string goes to bash, or else to sh."""
    APPLET = 1
    """One of the init's built-in programs; see `applets`."""
    SHELL_COMMAND = 2
    """Text for a persistent shell; see `Shell`."""


@dataclass(frozen=True, slots=True)
class File:
    path: str
    content: bytes
    mode: int


@dataclass(frozen=True, slots=True)
class Program:
    """One process to start. Text is UTF-8, with surrogate escapes for other bytes."""

    command: str | Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    """The whole environment. The init adds only HOME, HOSTNAME and PATH, if they are missing."""
    cwd: str = "/"
    make_cwd: bool = False
    """Create `cwd` (as root) if it is missing, as Docker does for WORKDIR."""
    user: str = ""
    """`name`, `uid`, `name:group` or `uid:gid`. Empty is root."""
    timeout: float | None = None
    timeout_kills: Literal["tree", "group", "nothing"] = "tree"
    """What it spares becomes an orphan. For a `SHELL_COMMAND`, it is always the tree."""
    max_output: int = 1 << 20
    """Bytes held of each stream: its head and tail, or with `lossless` the window."""
    lossless: bool = False
    """Lose nothing: block the writer until `Guest.poll` at a later offset makes room."""
    open_stdin: bool = False
    """Leave stdin open for `Guest.feed`. Otherwise a terminal gets Ctrl-D after it."""
    tty: tuple[int, int] | None = None
    """Rows and columns of a controlling terminal. All of its output is `stdout`."""
    merge_output: bool = False
    """Give it one pipe as both stdout and stderr."""
    main: bool = False
    """Its output also gets what the sandbox writes to /proc/1/fd/1 and 2."""
    kind: Kind = Kind.COMMAND
    shell: int = 0
    """The handle of the shell that runs a `SHELL_COMMAND`."""
    backstop: float | None = None
    """The init's own timeout (or infinity), if the caller enforces `timeout` by `Guest.expire`."""
    count_cpu: bool = False
    """With a `backstop`: count the CPU time of its whole tree."""
    elapsed: float = 0.0
    """Seconds that it has spent already, on starting its shell."""
    executable: int | None = None
    """A descriptor of the file to execute for an argv, which gets it as its own descriptor 3."""
    files: Sequence[File] = ()
    """What its process writes first, in `cwd`. A failure is that of a `write` applet."""


@dataclass(frozen=True, slots=True)
class Times:
    """How long a process has run, without pauses, and the CPU time of its tree if it is counted."""

    elapsed: float
    cpu_seconds: float


@dataclass(frozen=True, slots=True)
class Terminal:
    """How a process's terminal treats input at the moment."""

    echo: bool
    canonical: bool
    """Whether it is read by lines. A line editor reads single keys, and shows them itself."""
    leader_in_foreground: bool
    """Whether the process's own group reads it, and not a job that the process started."""


class Stage(IntEnum):
    """Where a process failed, when the failure was not the program's own."""

    SETUP = 1
    """The kernel refused a step of confinement, which `subject` names."""
    USER = 2
    CWD = 3
    EXEC = 4
    """An ordinary result too: exit code 127 or 126, with a message on stderr."""
    APPLET = 5


@dataclass(frozen=True, slots=True)
class Failure:
    stage: Stage
    errno: int
    subject: str
    """The path, user or step that failed."""

    def __str__(self) -> str:
        reason = os.strerror(self.errno)
        if self.stage is Stage.USER:
            unmapped = self.errno == errno.EINVAL
            reason = "its id is out of range" if unmapped else "no such user or group"
        return f"{self.subject}: {reason}"


@dataclass(frozen=True, slots=True)
class Exit:
    """How a process ended."""

    exit_code: int
    """128 + the signal, where one ended it."""
    signal: int | None
    timed_out: bool
    killed: bool
    """`Guest.kill` ended it."""
    oom_killed: bool
    """The kernel killed some process of the sandbox for memory while this one ran."""
    duration: float
    failure: Failure | None
    refused: bool = False
    """Whether `Guest.refusals` has any, from this process or another."""

    @property
    def outcome(self) -> Literal["exited", "signalled", "timed_out", "out_of_memory"]:
        if self.timed_out:
            return "timed_out"
        if self.oom_killed and not self.killed and self.exit_code == 128 + signal.SIGKILL:
            return "out_of_memory"
        return "exited" if self.signal is None else "signalled"


@dataclass(frozen=True, slots=True)
class Chunk:
    """A contiguous part of one output stream."""

    offset: int
    """Where `data` starts. It is past the offset asked for if those bytes were dropped."""
    data: bytes
    size: int
    """The true size of the stream so far."""
    last: bool
    """Nothing follows `data`, and nothing will."""

    @property
    def end(self) -> int:
        """The offset to ask for next."""
        return self.offset + len(self.data)


@dataclass(frozen=True, slots=True)
class StdinState:
    """The state of a process's stdin."""

    offset: int
    """How many bytes the init has taken."""
    closed: bool
    """It takes no more: it was closed, or the process stopped reading."""


@dataclass(frozen=True, slots=True)
class Progress:
    """A process as one poll saw it. Output may be left to read after `exit` is set."""

    stdout: Chunk
    stderr: Chunk
    stdin: StdinState
    exit: Exit | None

    @property
    def done(self) -> bool:
        """The process has ended, and this is the last of its output."""
        return self.exit is not None and self.stdout.last and self.stderr.last
