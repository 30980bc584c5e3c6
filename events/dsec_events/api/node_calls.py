"""The calls that go from a client straight to a sandbox's node, on `dsec.node.<node>.<verb>`.

Every call is safe to repeat. One that changes the sandbox is a step: it happens at most once for
its `id`, and is answered with its `StepState`. No call waits for longer than its `wait`.
"""

import re
from collections.abc import Sized
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from dsec_events.api.control_calls import Call, Offset
from dsec_events.api.wire import new_id
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.main_process import MainStatus
from dsec_events.model.network import Network
from dsec_events.model.private_networks import (
    Aliases,
    Attachment,
    NetworkName,
    validate_networks,
)
from dsec_events.model.spec import (
    MAX_GROUP,
    MAX_LABELS,
    MAX_SECONDS,
    AbsolutePath,
    Environment,
    Id,
    Image,
    Labels,
    Name,
    Seconds,
    StepId,
)
from dsec_events.model.steps import (
    Ending,
    SnapshotGroup,
    Step,
    Submission,
    TimeoutKills,
    VolumeSubmission,
)

CHUNK_BYTES = 1 << 20
"""The most of one stream that a message's body holds."""
DEFAULT_OUTPUT_BYTES = 1 << 20
MAX_OUTPUT_BYTES = 64 << 20
MAX_FILES = 64
MAX_PRELOAD = 64
MAX_OUTPUTS = 32
MAX_BATCH_CASES = 1024
MAX_BATCH_ID_LENGTH = 504
DEFAULT_FILES_BYTES = 16 << 20
MAX_EXCLUDED = 256
MAX_CONSOLE_INPUT_BYTES = 64 << 10
WAIT_SECONDS = 4.0
HOLD_SECONDS = 30.0
VOID = "void"
"""The `reason` of an `Unavailable` that is a call's result, so that a repeat would not help."""
UNGUARDABLE = "unguardable"
"""The `reason` of an `InvalidRequest` for a `protect` or `hide` that the image's links defeat."""
INTERACTIVE_SHELL = "if command -v bash >/dev/null; then exec bash; else exec sh; fi"
"""The command of `dsec shell`."""
HOLDS_SECRETS = "holds_secrets"
"""The `reason` of an `InvalidRequest` for a snapshot that would store a secret."""
RECOVERING = "recovering"
"""The `reason` of the `Unavailable` for a call that came too early in a sandbox's recovery."""
HAS_GUEST = "has_guest"
"""The `reason` of the `Unavailable` for a call that waits for a composition's guest to end."""
NO_SECRETS = "no_secrets"
"""The `reason` of a `Conflict` from a sandbox that still lacks the values of its secrets."""

Text = Annotated[str, Meta(pattern=r"^[^\x00]*(?:\x00[89a-f][0-9a-f][^\x00]*)*\Z")]
"""A path or a command, encoded by `escape`."""
FilePath = Annotated[Text, Meta(min_length=1, max_length=3 * 4095)]
Patterns = Annotated[tuple[FilePath, ...], Meta(max_length=MAX_EXCLUDED)]
Module = Annotated[str, Meta(pattern=r"^\w+(\.\w+)*\Z", max_length=200)]
Attribute = Annotated[str, Meta(pattern=r"^[^=\x00]{1,250}=[^\x00]*\Z", max_length=4096)]
"""An extended attribute as `NAME=VALUE`, without its `user.`."""
Side = Annotated[int, Meta(ge=0, le=0xFFFF)]

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_ESCAPED = re.compile("\0(..)")


def escape(text: str) -> str:
    """Encode a path or a command for JSON, which cannot hold bytes that are not UTF-8.

    Python has such a byte as a lone surrogate. It travels as a NUL and two hex digits, which is
    unambiguous because no path or argument can hold a NUL.
    """

    def encode_byte(match: re.Match[str]) -> str:
        if match[0] == "\0":
            raise InvalidRequest(f"{text[:80]!r} holds a NUL, which no path or command can")
        return f"\0{ord(match[0]) & 0xFF:x}"

    return _NOT_TEXT.sub(encode_byte, text)


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(0xDC00 | int(match[1], 16)), text)


class NodeCall(Call, frozen=True, kw_only=True):
    """The base of calls on one sandbox. `wait` is the longest that the node holds its answer."""

    verb: ClassVar[str]
    sandbox: Id
    wait: Annotated[float, Meta(ge=0, le=60)] = WAIT_SECONDS


# Steps


class Upload(Struct, frozen=True, forbid_unknown_fields=True):
    """Bytes that were sent ahead with `Put`."""

    id: Id
    size: Offset


Files = Annotated[dict[FilePath, bytes | Upload], Meta(max_length=MAX_FILES)]


class StepCall(NodeCall, frozen=True, kw_only=True):
    """A call that changes the sandbox. `id` is its idempotency key."""

    id: StepId = field(default_factory=new_id)


class InputCall(StepCall, frozen=True, kw_only=True):
    """A step that takes bytes: from one of `input`, `upload` and the message's body."""

    input: bytes | None = None
    upload: Upload | None = None


class Run(InputCall, frozen=True, kw_only=True):
    """Run a command on the input. In the `background`, it is answered once it has started."""

    verb = "run"
    command: Text | Annotated[tuple[Text, ...], Meta(min_length=1)]
    env: Environment = field(default_factory=dict)
    cwd: FilePath | None = None
    user: Name | None = None
    timeout: Seconds | None = None
    cpu_timeout: Seconds | None = None
    """A limit on the CPU seconds of the command and all that it starts."""
    timeout_kills: TimeoutKills = "tree"
    max_output: Annotated[int, Meta(ge=0, le=MAX_OUTPUT_BYTES)] = DEFAULT_OUTPUT_BYTES
    merge_output: bool = False
    """Stderr goes into stdout, in the order written."""
    shell: Name | None = None
    background: bool = False
    tty: bool = False
    rows: Side = 24
    columns: Side = 80
    lossless: bool = False
    files: Files = field(default_factory=dict)
    """On the function backend: written before the command, while `outputs` are read after it."""
    outputs: Annotated[tuple[FilePath, ...], Meta(max_length=MAX_OUTPUTS)] = ()
    max_files_bytes: Annotated[int, Meta(ge=0, le=MAX_OUTPUT_BYTES)] = DEFAULT_FILES_BYTES
    """A limit on the size of all `outputs` together."""
    preload: Annotated[tuple[Module, ...], Meta(max_length=MAX_PRELOAD)] | None = None
    """On the function backend: start from a warm Python that has imported these modules."""
    labels: Labels = field(default_factory=dict)


class Case(Call, frozen=True, kw_only=True):
    """What one step of a `RunMany` has of its own. `files` and `labels` add to the shared ones."""

    input: bytes | None = None
    upload: Upload | None = None
    files: Files = field(default_factory=dict)
    labels: Labels = field(default_factory=dict)


class RunMany(Run, frozen=True, kw_only=True):
    """On the function backend: run the command on each case in turn. Answered with `StepStates`."""

    verb = "run_many"
    cases: Annotated[list[Case], Meta(max_length=MAX_BATCH_CASES)]
    first: Annotated[int, Meta(ge=0, lt=1_000_000)] = 0
    """The number of the first of `cases`. A case's step has the id `<id>-<number>`."""

    def step_id(self, index: int) -> str:
        return f"{self.id}-{self.first + index}"


def check_case(files: Sized, labels: Sized) -> None:
    """Check the limits on what a case has, together with the shared files and labels."""
    for what, count, most in ("files", len(files), MAX_FILES), ("labels", len(labels), MAX_LABELS):
        if count > most:
            raise InvalidRequest(
                f"a case has {count} {what} with the shared ones; {most} is the limit"
            )


class Write(InputCall, frozen=True, kw_only=True):
    verb = "write"
    path: FilePath
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None
    owner: Annotated[str, Meta(pattern=r"^(1?[0-9]{1,9}):(1?[0-9]{1,9})\Z")] | None = None
    """As `UID:GID`. It gets the file, and the folders that are made for it."""
    attributes: Annotated[tuple[Attribute, ...], Meta(max_length=64)] = ()
    user: Name | None = None


class Unpack(InputCall, frozen=True, kw_only=True):
    """Unpack the input, a GNU tar stream whose member `.` is `path` itself."""

    verb = "unpack"
    path: FilePath
    exact: bool = False
    """Keep owners and FIFOs, and set the modes of folders that exist."""
    user: Name | None = None


class Remove(StepCall, frozen=True, kw_only=True):
    verb = "remove"
    path: FilePath
    recursive: bool = False
    user: Name | None = None


class Feed(InputCall, frozen=True, kw_only=True):
    """Write the input to the stdin of a background process."""

    verb = "feed"
    process: StepId
    close: bool = False
    typed: bool = False
    """A person typed the input, so it is not recorded while the terminal would hide it."""


class Signal(StepCall, frozen=True, kw_only=True):
    verb = "signal"
    process: StepId
    signal: Annotated[int, Meta(ge=1, le=64)] | None = None


class Snapshot(StepCall, frozen=True, kw_only=True):
    """Store the sandbox's changes as a layer. `exclude` has absolute paths or globs to skip."""

    verb = "snapshot"
    exclude: Patterns = ()
    include: Patterns | None = None
    """Given, only the changes to these are stored."""
    max_bytes: Offset | None = None
    """A limit on the size of all changed files together. In a `group`, those of all its steps."""
    free_bytes: Offset = 0
    """How much of this layer does not count against `max_bytes`."""
    key: Name | None = None
    """A cache key, by which `dsec.image.find_layer` finds the layer."""
    memory: bool = False
    """Save a machine's memory too, at the same moment. The result then has an `origin`."""
    trusted: bool = False
    """The changes are those of a task's author, so grading takes them for part of the image."""
    inherited: bool = False
    """Include what the sandbox's ancestors changed. The layer then lies on the result's `base`."""
    submission: Submission | None = None
    """If given, it implies `inherited`, and the result has `submitted`."""
    refuse_secrets: bool = False
    """Store nothing if a file holds a secret. Otherwise the result lists its `secret_files`."""
    volume: AbsolutePath | None = None
    """Store all of the volume that is mounted here, in place of the sandbox's changes."""
    in_place: bool = False
    """Store only what the `volume`'s mount shows, at its own path, as a layer for the image."""
    volume_submission: VolumeSubmission | None = None
    """Review the whole `volume`. The result has `submitted`."""
    evictable: bool = False
    """The layer is for a grade, and may go after it. A `submission` implies this."""
    group: SnapshotGroup | None = None
    """Wait for the group's other steps, and freeze all of their sandboxes while any is copied."""
    guest: Id | None = None
    """The guest composition that asks, and so need not wait for its own end."""


class JoinNetwork(StepCall, frozen=True, kw_only=True):
    """Join a private network. Its members must be on this node, which the caller has to check."""

    verb = "join_network"
    name: NetworkName
    aliases: Aliases = ()
    address: Name | None = None
    subnet: Name | None = None

    def __post_init__(self) -> None:
        asked = Attachment(aliases=self.aliases, address=self.address, subnet=self.subnet)
        validate_networks({self.name: asked}, 1)


class LeaveNetwork(StepCall, frozen=True, kw_only=True):
    verb = "leave_network"
    name: NetworkName


class SetNetwork(StepCall, frozen=True, kw_only=True):
    """Replace the sandbox's network policy."""

    verb = "set_network"
    network: Network


class StartMain(StepCall, frozen=True, kw_only=True):
    """With `manual_start`: start the main process, unless it runs."""

    verb = "start_main"


class StopMain(StepCall, frozen=True, kw_only=True):
    """With `manual_start`: send the main process a signal, and kill it after the timeout."""

    verb = "stop_main"
    signal: Annotated[int, Meta(ge=1, le=64)] | None = None
    timeout: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] | None = None


class WriteConsole(InputCall, frozen=True, kw_only=True):
    """Type the input on a machine's serial console."""

    verb = "write_console"
    typed: bool = False
    """A person typed the input, so it is not recorded: it may be a password."""


class Note(StepCall, frozen=True, kw_only=True):
    """Keep any JSON, such as a model's message, between the steps. It wakes no sandbox."""

    verb = "note"
    data: Any


class Wait(NodeCall, frozen=True, kw_only=True):
    verb = "wait"
    id: StepId


class StepState(Struct, frozen=True, omit_defaults=True):
    """A step's progress. Without a `result`, `Wait` for it. Read a `blob` with `Output`."""

    id: str
    step: int
    result: Ending | None
    has_secrets: bool = False
    """Whether the sandbox's record masks any secret."""
    latest_run: str | None = None
    """For the step `main`, once that process has been restarted: the id of its latest run."""


class StepStates(Struct, frozen=True):
    """The states of the first few cases. Send the others again, with a higher `first`.

    The node answers once `wait` has passed, a case has a `problem`, or the reply is full.
    """

    steps: list[StepState]


class Put(NodeCall, frozen=True, kw_only=True):
    """Send the body ahead of a step, as the next part of an upload. Answered with `ChunkAck`."""

    verb = "put"
    upload: Id
    offset: Offset


class ChunkAck(Struct, frozen=True):
    size: int
    closed: bool = False


# Commands that have been started


class Output(NodeCall, frozen=True, kw_only=True):
    """Read a command's output from these offsets. Answered with `Spans`."""

    verb = "output"
    id: StepId
    stdout: Offset = 0
    stderr: Offset = 0
    timed: bool = False
    """End the body with the marks of this output, as `Ending.marks` has them."""
    hold: bool = False
    """With `timed`: for `HOLD_SECONDS`, the command waits where unread output would be dropped."""


class Span(Struct, frozen=True):
    offset: int
    """Greater than the requested offset if the bytes in between were dropped."""
    length: int


class Spans(Struct, frozen=True):
    """The body holds the bytes of `stdout`, then those of `stderr`."""

    stdout: Span
    stderr: Span
    last: bool
    exit_code: int | None = None
    """Given with the `last`."""


class ReadOutputFile(NodeCall, frozen=True, kw_only=True):
    """Read more of a function's output file that is in a `blob`. Answered with `PipeChunk`."""

    verb = "collect"
    id: StepId
    path: FilePath
    offset: Offset = 0


class Resize(NodeCall, frozen=True, kw_only=True):
    verb = "resize"
    id: StepId
    rows: Side
    columns: Side


class FindPid(NodeCall, frozen=True, kw_only=True):
    """Ask for a command's process id inside the sandbox. Answered with `Pid`."""

    verb = "pid"
    id: StepId


class Pid(Struct, frozen=True):
    pid: int | None


class Done(Struct, frozen=True):
    pass


# Pipes: bytes from a file, or to and from a port, that are not recorded


class Read(NodeCall, frozen=True, kw_only=True):
    """Open a pipe from a file or, with `archive`, a tar of a path. Answered with `PipeChunk`."""

    verb = "read"
    pipe: Id = field(default_factory=new_id)
    path: FilePath
    archive: bool = False
    exact: bool = False
    """Keep FIFOs, hard links and `user.` attributes in the archive."""
    user: Name | None = None


class Connect(NodeCall, frozen=True, kw_only=True):
    """Open a pipe to a TCP port on the sandbox's loopback. Answered with `PipeChunk`."""

    verb = "connect"
    pipe: Id
    port: Annotated[int, Meta(ge=1, le=0xFFFF)]


class Pull(NodeCall, frozen=True, kw_only=True):
    """Read from `offset`, and let the node drop all before it. Answered with `PipeChunk`."""

    verb = "pull"
    pipe: Id
    offset: Offset
    duplex: bool = False
    """The pipe is a TCP connection, which can be half closed."""


class PipeChunk(Struct, frozen=True):
    """The body holds the pipe's next bytes."""

    last: bool
    closed: bool = False
    """The pipe needs no `Close`."""


class Push(NodeCall, frozen=True, kw_only=True):
    """Write the body to a pipe. Answered with `ChunkAck`, whose `size` is the next offset."""

    verb = "push"
    pipe: Id
    offset: Offset
    close: bool = False


class Close(NodeCall, frozen=True, kw_only=True):
    verb = "close"
    pipe: Id


# Folders


class Stat(NodeCall, frozen=True, kw_only=True):
    """Describe a path, or with `children` what that folder holds. Answered with `Listing`."""

    verb = "stat"
    id: Id = field(default_factory=new_id)
    """The same in every retry of one call, so that they share a slow listing."""
    path: FilePath
    children: bool = False
    tree: bool = False
    """Describe the path, with an empty name, and all below it on its file system."""
    attributes: bool = False
    user: Name | None = None


class Entry(Struct, frozen=True, array_like=True):
    """A file, a folder or a symlink in a sandbox."""

    name: str
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    """The permission bits."""
    uid: int
    gid: int
    modified_at: float
    target: str | None
    """Where a symlink points."""
    changed_at: float | None = None
    """The last change of its content or its metadata. Only `tree` gives it."""
    attributes: dict[str, str] | None = None
    """If asked for: its extended attributes in `user.`, as text and without that prefix."""


class Listing(Struct, frozen=True):
    entries: list[Entry]


class Watch(NodeCall, frozen=True, kw_only=True):
    """Open a pipe of a folder's events. Repeat it until the `offset` of its `FileEvents` is 1."""

    verb = "watch"
    pipe: Id
    path: FilePath
    recursive: bool = False
    user: Name | None = None


class ReadWatch(NodeCall, frozen=True, kw_only=True):
    """Read a watch from `offset`. Without one, ask where its last reader stopped."""

    verb = "read_watch"
    pipe: Id
    offset: Offset | None = None


class FileEvent(Struct, frozen=True, array_like=True):
    """What happened to an entry of a watched folder."""

    path: str
    """Relative to the folder, which is `.` itself."""
    kind: Literal["added", "modified", "deleted", "moved", "attributes"]
    """A rename is `moved` for the old path, and `added` for the new one."""


class FileEvents(Struct, frozen=True):
    events: list[FileEvent]
    offset: int
    """Where to read next."""


# The sandbox itself


class Describe(NodeCall, frozen=True, kw_only=True):
    """Ask for the sandbox's spec and image. Answered with `ResolvedSpec`."""

    verb = "describe"


class ResolvedSpec(Struct, frozen=True):
    spec: dict[str, Any]
    """Every argument of its `create`, also those that the client lacks. `network` is as of now."""
    image: Image
    keys: dict[str, str] = {}
    """The values for the placeholders in its `env`, which forks and graders inherit."""
    layer_secrets: tuple[tuple[str, str], ...] = ()
    """The names and values of the secrets that the files of the image's layers hold."""
    secrets: dict[str, str] = {}
    """For a composition's member: its other secrets, without which a copy's services would fail."""
    shared_secrets: tuple[tuple[str, str], ...] = ()
    """For a composition's member: the names and values of all members' secrets, which it masks."""


class Stats(NodeCall, frozen=True, kw_only=True):
    """Ask what the sandbox uses now. This is no activity. Answered with `SandboxStats`."""

    verb = "stats"


class SandboxStats(Struct, frozen=True, kw_only=True):
    """What a sandbox uses at the moment, in the units of its limits."""

    id: str
    cpus: float
    """Averaged over 0.2 s."""
    cpu_seconds: float
    """Since it started."""
    memory_mb: float
    disk_mb: float
    processes: int | None
    """Each thread counts, as for `pids`. `None` if a machine's guest cannot be asked."""


class WatchMain(NodeCall, frozen=True, kw_only=True):
    """Ask for the main process's `MainStatus`, once that is no longer the `known` one."""

    verb = "watch_main"
    known: MainStatus | None = None


class CountSteps(NodeCall, frozen=True, kw_only=True):
    """Ask how many steps the sandbox has begun. This is no activity. Answered with `StepCount`."""

    verb = "count_steps"


class StepCount(Struct, frozen=True):
    steps: int


class ListRunning(NodeCall, frozen=True, kw_only=True):
    """Ask for the steps that are under way. This is no activity. Answered with `RunningSteps`."""

    verb = "list_running"


class RunningSteps(Struct, frozen=True):
    steps: list[Step]


class MaskJson(NodeCall, frozen=True, kw_only=True):
    """Mask the sandbox's secrets in the body's JSON. No activity. Answered with `MaskedJson`."""

    verb = "mask"


class MaskedJson(Struct, frozen=True):
    data: Any = None
    """`None` if the sandbox has no secrets."""


class ReadConsole(NodeCall, frozen=True, kw_only=True):
    """Read a machine's serial console from `offset`. Answered with a `Span`, and its bytes."""

    verb = "read_console"
    offset: Offset = 0


class Screenshot(NodeCall, frozen=True, kw_only=True):
    """Answered with `Done`, and a PNG of a machine's screen."""

    verb = "screenshot"


class Entrust(Call, frozen=True, kw_only=True):
    """Deliver the values of `secret_names` to sandboxes on a node. Answered with `Done`."""

    verb: ClassVar[str] = "entrust"
    sandboxes: Annotated[tuple[Id, ...], Meta(max_length=MAX_GROUP)]
    secrets: Environment
    keys: dict[str, str] = field(default_factory=dict)
    """For a recovered sandbox: the keys that commands had in their `env`, by `key_source`."""


def key_source(step_id: str, variable: str) -> str:
    """Names a key by the command that brought it, as one variable may have had several."""
    return f"{variable}={step_id}"
