"""What a grade, or a composition's fork, asks a node before it copies a sandbox. None is a step."""

from typing import Annotated

from msgspec import Meta, Struct

from dsec_events.api.node_calls import MAX_EXCLUDED, FilePath, NodeCall
from dsec_events.model.spec import MAX_LAYERS, AbsolutePath, Digest, ImageName, WatchedPaths


class Outline(NodeCall, frozen=True, kw_only=True):
    """Ask what the images of hidden tests would add to the sandbox. Answered with `Outlined`."""

    verb = "outline"
    layers: Annotated[tuple[ImageName, ...], Meta(max_length=MAX_LAYERS)]
    shared: Annotated[tuple[FilePath, ...], Meta(max_length=2 * MAX_EXCLUDED)] = ()
    """Paths that are the agent's too. Without any, no folders are looked for."""
    workspace: Annotated[tuple[ImageName, ...], Meta(max_length=MAX_LAYERS)] = ()
    """The rollout's own `layers`. The sandbox may be a copy, with the agent's changes in its."""


class Outlined(Struct, frozen=True):
    layers: tuple[str, ...]
    """The tests' layers that the sandbox does not have."""
    sealed: tuple[str, ...]
    """Their topmost folders that have a name like `tests`, and hold no `shared` path."""
    workspace: tuple[str, ...] = ()
    """The top-level folders of the `workspace` layers, except system folders."""


class CheckMounts(NodeCall, frozen=True, kw_only=True):
    """Ask which mount points could affect a grade's tests. Answered with `CheckedMounts`."""

    verb = "check_mounts"
    points: Annotated[tuple[AbsolutePath, ...], Meta(max_length=MAX_EXCLUDED)]
    tests: Annotated[tuple[Digest, ...], Meta(max_length=MAX_LAYERS)]
    paths: Annotated[tuple[FilePath, ...], Meta(max_length=8 * MAX_EXCLUDED)]
    """What the tests load or write, as paths or globs."""


class CheckedMounts(Struct, frozen=True):
    covering: tuple[str, ...]
    """The mount points at or below which the hidden tests have files."""
    overlapping: tuple[str, ...]
    """Those that hold or are in one of `paths`, a system folder or a home's settings."""


MAX_COMPARED_BYTES = 256 << 20
"""The largest file that `CompareLayers` lists."""


class CompareLayers(NodeCall, frozen=True, kw_only=True):
    """Ask how two layers differ, each on top of `base`. Answered with `ComparedLayers`."""

    verb = "compare_layers"
    base: Annotated[tuple[Digest, ...], Meta(max_length=MAX_LAYERS)] = ()
    before: Digest
    after: Digest


class FileVersion(Struct, frozen=True):
    sha256: str
    mode: int
    modified_at: float

    def equals(self, other: "FileVersion") -> bool:
        """Whether they are the same but for their times."""
        return (self.sha256, self.mode) == (other.sha256, other.mode)


class ChangedFile(Struct, frozen=True):
    path: str
    before: FileVersion | None
    after: FileVersion | None


class ComparedLayers(Struct, frozen=True):
    files: list[ChangedFile]
    """The first regular files that differ, without a server's own records, such as its logs."""
    databases: list[str]
    """The data directories of PostgreSQL in `after`."""
    unlogged: list[str]
    """Those that have an unlogged table, which a recovery empties."""


class ListPorts(NodeCall, frozen=True, kw_only=True):
    """Ask where a container's main process listens. Answered with `MainPorts`."""

    verb = "list_ports"


class MainPorts(Struct, frozen=True):
    ports: tuple[int, ...] | None
    """Its TCP ports below 32768. None if it has exited for good, or there is none."""


class Observe(NodeCall, frozen=True, kw_only=True):
    """Ask what a container's processes hold that no copy would. Answered with `ServiceState`."""

    verb = "observe"
    paths: WatchedPaths = ()


class ServiceState(Struct, frozen=True, kw_only=True):
    is_serving: bool = False
    """Its main process listens on a TCP port."""
    serving_since: float = 0.0
    """When the newest process that has such a port started, as a reload makes new ones."""
    is_postgresql: bool = False
    """PostgreSQL has all of those ports."""
    has_sockets: bool = False
    """Its main process has one open, as a server does, or a worker that awaits jobs."""
    is_idle: bool = False
    """Its main process only keeps it running, as `sleep infinity` does."""
    sleeps: tuple[str, ...] = ()
    """The argument of each `sleep` that its main process runs."""
    called: tuple[str, ...] = ()
    """The IPv4 addresses that it has TCP connections to, with those that it has lately closed."""
    called_by: tuple[str, ...] = ()
    """Those that have such connections to it."""
    connected_to: dict[str, list[int]] = {}
    """Those of the `called` addresses to which a connection is open, each with those ports."""
    was_reached: bool = False
    """It has a main process, and a packet from another member or a command has reached it."""
    has_commands: bool = False
    """It has processes that its main one did not start."""
    restarts: int = 0
    """How often its main process has started again."""
    is_replaced: bool = False
    """A command's process listens on a TCP port, or a command may have restarted the main one."""
    written_folders: tuple[str, ...] = ()
    """Where its main process has files open for writing, other than a server's own records."""
    changed_at: dict[str, float] = {}
    """The ctime of each of the `paths` that is a regular file."""


class ListReads(NodeCall, frozen=True, kw_only=True):
    """Ask which of its `watched` files a member has read. Answered with `Reads`, after a moment."""

    verb = "list_reads"


class Reads(Struct, frozen=True):
    paths: list[str]
    """Without those that it has opened for writing, as they are its own."""
    is_quiet: bool
    """Whether its processes slept through that moment. If not, it may still be loading."""
