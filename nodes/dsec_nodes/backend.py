"""The interface between the node agent and the backends, which isolate sandboxes.

A new backend is a package beside `container/` and `machine/`. It implements `Backend`, which starts
sandboxes and finds them again after a restart, and `Instance`, which is one sandbox. An instance
with a disk on the host also provides a `Disk`, and one with its own kernel is a `Machine`. Commands
and files are not the backend's job: it starts `dsec-init` in the sandbox, and `Instance.connect`
opens a stream to it. `isolation/` has the parts that backends share.

docs/architecture.md lists the places where a new backend is registered.
"""

import socket
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from dsec_events.model.spec import Spec, Usage, Vmm
from dsec_layers.upper import CopyResult, Overlay, Selection
from dsec_nodes.host.contention import CpuTimes


class NetworkFiles(NamedTuple):
    """The descriptors that each member of a private network keeps open."""

    names: int
    namespace: int


class VolumeSource(Protocol):
    """A managed volume or a published directory, which is ready to be mounted. Methods block."""

    @property
    def content(self) -> str:
        """The folder of its mounts that sandboxes see."""

    @property
    def is_published(self) -> bool: ...

    @property
    def is_writable(self) -> bool: ...

    @property
    def seed(self) -> Path | None:
        """The layer that it has yet to be filled from."""

    def mount(self) -> int:
        """Make a detached mount of it. The caller closes the descriptor."""

    def folder(self) -> AbstractContextManager[Path]:
        """Open `content` for the host, which must follow no link in it."""

    def fill(self, folders: Sequence[Path], *, is_seed: bool = False) -> None:
        """If it is empty, copy these layers' folders into it, topmost first."""


@dataclass(frozen=True, slots=True)
class StartParams:
    """Everything that a backend needs to start one sandbox."""

    name: str
    """Never reused on this node, and safe as a file name."""
    hostname: str
    spec: Spec
    layers: tuple[Path, ...]
    """EROFS files, lowest first. A path holds the same bytes for as long as its revision lasts."""
    project: str = ""
    """The owner. A sandbox may start only from state that its own project saved."""
    disk: str | None = None
    """If the image is a bootable disk, the format of the disk in its single layer."""
    snapshot_base: tuple[Path, ...] = ()
    """For a fork with memory: the layers that a snapshot is compared with.

    They include the parent's changes, whereas `layers` are those that the parent started from.
    """
    revisions: tuple[tuple[Path, str], ...] = ()
    """The revision of each layer file that can be repaired in place. Cache keys must include it."""
    networks: tuple[NetworkFiles, ...] = ()
    addresses: tuple[str, ...] = ()
    """Its address on each of those private networks."""
    network_namespace: int | None = None
    """The descriptor of another sandbox's network namespace, which it joins."""
    volumes: Mapping[str, VolumeSource] = field(default_factory=dict)
    """What each name in the spec's `volumes` means."""
    workdir: str = "/"
    folders: tuple[str, ...] = ()
    """The image's `VOLUME` paths. As under Docker, those that its layers lack are created."""

    @property
    def content(self) -> Hashable:
        """A cache key that is equal whenever the layers hold the same bytes."""
        return self.layers, self.revisions

    @property
    def distinct_layers(self) -> tuple[Path, ...]:
        """The layers without repeats, which overlayfs refuses. The highest copy hides the rest."""
        return tuple(dict.fromkeys(reversed(self.layers)))[::-1]


@dataclass(frozen=True, slots=True)
class Load:
    """What all of a backend's sandboxes use together."""

    cpu_seconds: float
    memory_mb: float


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a sandbox holds besides memory."""

    disk_bytes: int
    processes: int | None
    """The workload's processes and threads, if they can be counted now."""


@dataclass(frozen=True, slots=True)
class PageOutResult:
    """The result of a page-out: how much memory was freed, and how much is still resident."""

    freed_mb: float
    kept_mb: float
    shortfall: str | None = None
    """Why it could not free more."""


class StillRunning(OSError):
    """A page-out failed and the workload is not frozen, so the sandbox is not paused."""


class Disk(Protocol):
    """A sandbox's disk, which is a sparse file on the host."""

    @property
    def file(self) -> str: ...

    @property
    def loop_device(self) -> int | None: ...

    def used_bytes(self) -> int:
        """Bytes that its file system holds, including those not yet flushed. 0 if unknown."""

    async def limit(self, size_bytes: int | None) -> None:
        """Make writes beyond this size fail. Raises `OSError` if the limit cannot be set now."""

    async def start_discarding(self) -> None:
        """Give the space of deleted files back to the host, now and at each later deletion."""

    async def kill_workload(self) -> None:
        """Kill the sandbox's commands. The sandbox and its files stay."""


class Instance(Protocol):
    """One started sandbox. It outlives the process that holds this object."""

    @property
    def disk(self) -> Disk | None:
        """Its disk, or None if it has no file on the host that the node can find."""

    async def connect(self) -> socket.socket:
        """Open a stream to the sandbox's init. Raises `OSError` once the init is dead."""

    def network_namespace(self) -> AbstractContextManager[int]:
        """Open the network namespace that all of its traffic crosses, and that it cannot change.

        Raises `OSError` once the init is dead.
        """

    def copy_changes(
        self, target: Path, selection: Selection, check: Callable[[], None]
    ) -> CopyResult:
        """Write the sandbox's changes to its image, as of one instant, to the layer `target`.

        It blocks, and is never called concurrently. It calls `check` often, which may raise to
        abort the copy. A concurrent `destroy` makes it raise `SandboxEnded`.
        """

    async def freeze(self) -> None:
        """Stop every process of the workload until `thaw`, even across a restart of the agent."""

    async def page_out(self) -> PageOutResult:
        """Push a frozen workload's memory to swap. Cancelling it ends the work soon."""

    async def thaw(self) -> None:
        """Let the workload run again. Does nothing if it is running."""

    def memory_mb(self) -> float:
        """The workload's resident memory."""

    async def footprint(self) -> Footprint:
        """Measure its disk and its processes. Must not wake it."""

    def usage(self) -> Usage:
        """Total use so far. If memory-seconds are 0, the node computes them from samples."""

    def cpu_times(self) -> CpuTimes:
        """How long it has run and waited for a CPU, as the host sees it. Must be cheap."""

    def set_cpu_weight(self, spec: Spec, sandboxes: float) -> None:
        """Set its CPU weight to that of this many sandboxes with its spec, up to the maximum."""

    def threads(self) -> list[str]:
        """The ids of the host's threads that run its workload now."""

    async def destroy(self) -> Usage:
        """End every process and free all that the sandbox held. Safe to repeat."""


@runtime_checkable
class NetworkMember(Instance, Protocol):
    """An instance that can be on private networks."""

    def network_files(self, held: int | NetworkFiles) -> AbstractContextManager[NetworkFiles]:
        """Reopen a network, by its index in `networks` at the start, or by the init's descriptors.

        Raises `OSError` once it is dead.
        """


@runtime_checkable
class Freezable(Protocol):
    """An instance that can be a member of a composition."""

    def frozen(self, check: Callable[[], None]) -> AbstractContextManager[None]:
        """Keep the workload frozen, also between calls of `copy_changes`. It blocks."""

    async def hold(self) -> None:
        """Freeze the workload until `release`, whatever pauses and snapshots do meanwhile."""

    async def release(self) -> None:
        """Undo `hold`, also an earlier agent's. A paused workload stays frozen."""

    async def freeze_commands(self, spared: Callable[[], Awaitable[set[str]]]) -> None:
        """Freeze what runs now until `thaw_commands`, except for the init's `spared` cgroups."""

    def thaw_commands(self) -> None: ...

    def tcp_accepts(self) -> int:
        """How many TCP connections its network namespace has accepted, dsec's own too."""


@runtime_checkable
class Layered(Instance, Freezable, Protocol):
    """An instance whose overlay the host can reach, so that it can have savepoints.

    Both methods block, and raise `SandboxEnded` or `OSError` once the init is dead.
    """

    def overlay(self) -> AbstractContextManager[Overlay]:
        """Open its upper folder and its layers, for reading. Its disk is not freed meanwhile."""

    def root(self) -> AbstractContextManager[int]:
        """Open the root folder that its workload sees. The host must follow no link in it."""


@runtime_checkable
class Machine(Instance, Protocol):
    """An instance with its own kernel: a virtual machine.

    `freeze` stops only the workload. `page_out` saves the VM to disk and ends its monitor, so every
    stream to the init breaks and none can be opened until `thaw`. `save` breaks the streams too,
    but only for a moment.
    """

    @property
    def vmm(self) -> Vmm: ...

    @property
    def suspended(self) -> bool:
        """Whether it is suspended to disk. Only `thaw`, `destroy` and `read_console` work then."""

    @property
    def own_disk(self) -> bool:
        """Whether it booted a user's disk. Its init may then start late, exit, or never start."""

    def require_alive(self) -> None:
        """Raise `ProcessLookupError` if its monitor has exited unexpectedly. Must be cheap."""

    async def save(self, key: str) -> None:
        """Save its current memory and disk, for forks whose `origin` has this key."""

    async def read_console(self, offset: int) -> tuple[int, bytes]:
        """Read the serial console from `offset`, or from the oldest byte that is still kept."""

    async def write_console(self, data: bytes) -> None: ...

    async def screenshot(self) -> bytes:
        """A PNG. Raises `InvalidRequest` if the machine has no screen."""


class Backend(Protocol):
    """One way to isolate a sandbox."""

    name: str

    async def start(self, params: StartParams) -> Instance:
        """Make a sandbox, or raise `dsec_events.model.errors.Error` and leave nothing behind.

        `Unavailable` means that another node, or a later try, may succeed. `InvalidRequest`
        means that none will.
        """

    async def recover(self) -> dict[str, Instance]:
        """Find an earlier agent's sandboxes by name, whether alive, dead or partly created."""

    def load(self) -> Load:
        """Measure the present use, at a cost that does not grow with the number of sandboxes."""

    async def close(self) -> None:
        """Finish background clean-up and release the backend's resources. Sandboxes run on."""
