"""The records on the `TRAJECTORIES` stream: what was done in a sandbox, and what came of it.

A step holds all that is needed to do it again. One that is slow, or goes on in the background, is
recorded twice: without its result and then with it. Records may repeat: (`serial`, `step`) names
a step, and only its first result counts. Paths and commands are encoded by `node_calls.escape`.
"""

from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from dsec_events.model.decoding import decode_batch
from dsec_events.model.errors import Problem
from dsec_events.model.network import Network
from dsec_events.model.spec import MAX_LAYERS, Amount, Count, Digest, Id, Origin, Time

FORKED_FROM = "dsec.forked_from"
FORKED_AT_STEP = "dsec.forked_at_step"
"""The labels by which a fork names its parent, and the `Snapshot` step that it was made from."""

TimeoutKills = Literal["tree", "group", "nothing"]
"""What a time limit kills: all that the command started, its process group, or nothing."""


class Payload(Struct, frozen=True, omit_defaults=True):
    """Bytes: in `data` when they are few, else in the blob store under `blob`."""

    size: int
    data: bytes = b""
    blob: str | None = None
    masked: "Payload | None" = None
    """If secrets were replaced by `*`: a table by which their values can put them back."""


class Action(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    user: str | None = None

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Run(Action, frozen=True, kw_only=True, tag="run"):
    command: str | tuple[str, ...]
    max_output: int
    stdin: Payload | None = None
    env: dict[str, str] = {}
    cwd: str | None = None
    timeout: float | None = None
    shell: str | None = None
    """The persistent shell that it ran in."""
    background: bool = False
    tty: bool = False
    rows: int = 24
    columns: int = 80
    lossless: bool = False
    files: dict[str, Payload] = {}
    """On the function backend: written before the command, while `outputs` are read after it."""
    outputs: tuple[str, ...] = ()
    max_files_bytes: int = 0
    cpu_timeout: float | None = None
    merge_output: bool = False
    timeout_kills: TimeoutKills = "tree"
    preload: tuple[str, ...] | None = None
    """On the function backend: the modules of the warm Python that it asked to start from."""
    labels: dict[str, str] = {}


class Write(Action, frozen=True, kw_only=True, tag="write"):
    path: str
    content: Payload
    mode: int | None = None
    owner: str | None = None
    attributes: tuple[str, ...] = ()


class Unpack(Action, frozen=True, kw_only=True, tag="unpack"):
    path: str
    archive: Payload
    exact: bool = False


class Remove(Action, frozen=True, kw_only=True, tag="remove"):
    path: str
    recursive: bool = False


class Feed(Action, frozen=True, kw_only=True, tag="feed"):
    """Input for the background process that has the id `process`."""

    process: str
    content: Payload
    close: bool = False
    withheld: bool = False
    """The input may have been a password, so the record's `content` is empty."""


class Signal(Action, frozen=True, kw_only=True, tag="signal"):
    process: str
    signal: int | None = None
    """Sent to the process's group. `None` ends its whole tree."""


_Paths = Annotated[
    tuple[Annotated[str, Meta(max_length=3 * 4095, pattern="^/")], ...], Meta(max_length=512)
]


class Submission(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Asks a snapshot for only those changes that may arrive in a grader."""

    paths: _Paths = ()
    """The working tree, as paths or globs. Without any, it is all but the system's files."""
    tests: Annotated[tuple[Digest, ...], Meta(max_length=MAX_LAYERS)] = ()
    """The hidden tests' layers."""
    sealed: _Paths = ()
    find_tests: bool = True
    """Whether tests are also known by their names, and then sealed."""
    scripts: _Paths = ()
    """Files that start the tests. Those that the image has do not change."""
    programs: _Paths = ()
    """The folders on the grader's `PATH`."""
    hidden: _Paths = ()
    """What the agent could not see. No link to it arrives."""
    mounts: _Paths = ()
    """Where the grader has volumes that the agent could write to. No link to those arrives."""
    sidecar: bool = False
    """It is of a service beside the graded one, whose data may have any name and be in /usr.

    Its `paths` add to what arrives, and take nothing away.
    """


class VolumeUse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Where a service mounts a volume or its `subpath`, and what may arrive there."""

    target: Annotated[str, Meta(max_length=4095, pattern="^/")]
    subpath: tuple[str, ...] = ()
    submission: Submission
    prefix: Annotated[str, Meta(max_length=64)] = ""
    """Goes before each path that is reported as dropped here."""


class VolumeSubmission(Struct, frozen=True):
    """Asks a snapshot for a whole volume, in which what is dropped is as in the layer `before`."""

    before: Digest
    uses: Annotated[tuple[VolumeUse, ...], Meta(max_length=4096)]

    @property
    def tests(self) -> tuple[str, ...]:
        """The hidden tests' layers, which one service at most has."""
        return max((each.submission.tests for each in self.uses), default=())


class SnapshotGroup(Struct, frozen=True):
    """Names `size` snapshot steps in one composition that are all taken at one instant."""

    id: Id
    size: Annotated[int, Meta(ge=1, le=512)]


class Snapshot(Action, frozen=True, kw_only=True, tag="snapshot"):
    exclude: tuple[str, ...] = ()
    include: tuple[str, ...] | None = None
    max_bytes: int | None = None
    key: str | None = None
    memory: bool = False
    trusted: bool = False
    inherited: bool = False
    submission: Submission | None = None
    refuse_secrets: bool = False
    volume: str | None = None
    in_place: bool = False
    evictable: bool = False
    group: SnapshotGroup | None = None
    guest: str | None = None
    free_bytes: int = 0
    volume_submission: VolumeSubmission | None = None


class WriteConsole(Action, frozen=True, kw_only=True, tag="write_console"):
    content: Payload
    withheld: bool = False
    """As in `Feed`."""


class JoinNetwork(Action, frozen=True, kw_only=True, tag="join_network"):
    name: str
    aliases: tuple[str, ...] = ()
    address: str | None = None
    subnet: str | None = None


class LeaveNetwork(Action, frozen=True, kw_only=True, tag="leave_network"):
    name: str


NetworkChange = JoinNetwork | LeaveNetwork


class SetNetwork(Action, frozen=True, kw_only=True, tag="set_network"):
    network: Network


class StartMain(Action, frozen=True, kw_only=True, tag="start_main"):
    """A client started the main process. The run itself is a later step."""


class StopMain(Action, frozen=True, kw_only=True, tag="stop_main"):
    """A client stopped the main process. `None` is the sandbox's own setting."""

    signal: int | None = None
    timeout: float | None = None


class Rewind(Action, frozen=True, kw_only=True, tag="rewind"):
    to: Count
    """The step whose savepoint the sandbox went back to, or 0 for its start."""


class Recover(Action, frozen=True, kw_only=True, tag="recover"):
    """The sandbox lost its node, and all its processes. Its new node takes this step by itself."""

    to: Count
    """The step whose savepoint it goes on from, or 0 for its start."""
    interrupted: tuple[Count, ...] = ()
    """The steps that were under way, with the background processes and the main process."""


class Note(Action, frozen=True, kw_only=True, tag="note"):
    """The caller's JSON, such as a model's message. It does nothing in the sandbox."""

    data: Any


AnyAction = (
    Run
    | Write
    | Unpack
    | Remove
    | Feed
    | Signal
    | Snapshot
    | SetNetwork
    | JoinNetwork
    | LeaveNetwork
    | WriteConsole
    | Note
    | Rewind
    | Recover
    | StartMain
    | StopMain
)
A = TypeVar("A", bound=Action)


class Packed(Struct, frozen=True):
    """The layer that a snapshot made."""

    digest: str
    size: int
    entries: int
    """Its files, folders and deletions: 0, if nothing had changed."""


class Dropped(StrEnum):
    """Why a change did not arrive in the grader."""

    OUTSIDE = "outside the working tree"
    SYSTEM = "a file of the system"
    TESTS = "one of the tests' files"
    COVERED = "covered by the hidden tests"
    CONFIG = "a test runner's configuration"
    HOOK = "a hook of an interpreter or a tool"
    PACKAGES = "an installed package"
    SHADOWS = "it would shadow a program or a module of the image"
    TAMPERS = "it reaches into the test runner"
    FUTURE = "it is dated in the future, so it would never be built again"
    CACHE = "a cache"
    LINK = "a link to the grader's own files"


class Submitted(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The outcome of a snapshot's `Submission`. The lists may be truncated, but not the counts."""

    arrived: tuple[str, ...] = ()
    dropped: dict[str, str] = {}
    """Each path, with one of the texts of `Dropped`."""
    added_tests: dict[str, tuple[str, ...]] = {}
    """In a volume: each of the `dropped` tests that only gained files, with their paths in it."""
    arrived_count: Count = 0
    dropped_count: Count = 0
    suspect: dict[str, str] = {}
    """Each file that gained words which a forged result would need, with those words."""
    absent: tuple[str, ...] = ()
    """Those of its `paths` that neither the image, the sandbox nor the hidden tests have."""
    hide: tuple[str, ...] = ()
    """What the grader must not see of its `hidden` paths: all but the tests."""
    touch: tuple[str, ...] = ()
    """The hidden tests' files, if a build could take an agent's older output for theirs."""
    has_tests: bool = False
    """Whether there are hidden tests, or the image has tests in the working tree."""
    has_go_tests: bool = False


class Ending(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The result of a step. It has a `problem` if the platform ended it, and not the workload."""

    outcome: str
    duration: Amount
    exit_code: Count | None = None
    stdout: Payload | None = None
    stderr: Payload | None = None
    stdout_size: int = 0
    """What the command wrote, which is more than `stdout` holds if it was cut."""
    stderr_size: int = 0
    stdout_cut: int | None = None
    """Where in `stdout` the head ends and the tail begins, if it was cut."""
    stderr_cut: int | None = None
    marks: bytes = b""
    """When a main process wrote, or a background process that used both streams.

    Each mark is three little-endian u64: a time in µs, and the sizes of stdout and stderr then.
    """
    layer: Packed | None = None
    base: tuple[str, ...] | None = None
    """For an `inherited` snapshot: the image's trusted layers, on which `layer` lies."""
    submitted: Submitted | None = None
    origin: Origin | None = None
    """For a snapshot with `memory`: what `create` takes to make a running copy."""
    files: dict[str, Payload] = {}
    """A function's `outputs`."""
    missing: dict[str, str] = {}
    """Its other `outputs`, each with the name of the errno that says why."""
    cpu_seconds: float | None = None
    """Used by all processes of a function's call, or of a command with a `cpu_timeout`."""
    problem: Problem | None = None
    ended_at: float | None = None
    """When the node saw the end: after whatever caused it, and before any caller knew."""
    uncounted_seconds: Amount = 0.0
    """The part of `duration` that its `timeout` did not count, as the platform made it wait."""
    main_exit_code: Count | None = None
    """For a snapshot in a group: that of the main process, if it had exited by that instant."""
    main_reached: bool = False
    """With a `main_exit_code` of 0: a command or a connection may have told it to exit."""
    secret_files: tuple[str, ...] = ()
    """For a snapshot: the first few files in `layer` that hold one of the sandbox's secrets."""
    stopped: bool = False
    """For a main process: it ran until the sandbox's stop ended it."""
    not_started: bool = False
    """For a command: its program, user or directory was wrong, and its output says which."""


class Step(Struct, frozen=True, kw_only=True):
    """One record of a trajectory. `step` is its number, and `id` its idempotency key."""

    v: int = 1
    project: str
    sandbox_id: str
    serial: Count
    node: str
    step: Count
    id: str
    started_at: Time
    action: AnyAction
    result: Ending | None = None


_NOT_MASKED = frozenset({"process", "shell", "key", "network", "outputs", "interrupted", "data"})
"""Fields whose text names something to the platform, and a note's JSON, which is masked apart."""


def map_text(action: A, change: Callable[[str], str]) -> A:
    """Apply `change` to each text in which a secret is masked, except the values of `env`."""
    changed: dict[str, object] = {}
    for name, value in msgspec.structs.asdict(action).items():
        if name not in _NOT_MASKED and value and isinstance(value, str | tuple):
            changed[name] = change(value) if isinstance(value, str) else tuple(map(change, value))
    return msgspec.structs.replace(action, **changed)


def input_of(action: Action) -> Payload | None:
    """The action's input bytes, if it has any."""
    for value in msgspec.structs.astuple(action):
        if isinstance(value, Payload):
            return value
    return None


def payloads_of(part: Step | Action | Ending) -> Iterator[Payload]:
    """All that a step was given or gave back, without the tables that unmask secrets."""
    for value in msgspec.structs.astuple(part):
        for each in value.values() if isinstance(value, dict) else (value,):
            if isinstance(each, Payload):
                yield each
            elif isinstance(each, Action | Ending):
                yield from payloads_of(each)


def blobs_of(step: Step) -> Iterator[tuple[str, Payload]]:
    """What the step has in the blob store, the tables that unmask secrets included."""
    for payload in payloads_of(step):
        yield from ((each.blob, each) for each in (payload, payload.masked) if each and each.blob)


_decoder = msgspec.json.Decoder(Step)


def decode_steps(batch: bytes) -> list[Step]:
    """Decode one message of the stream. Raises `UnreadableLog`."""
    return decode_batch(_decoder, batch, "a step")
