"""A sandbox's specification, and the types for images, quotas, usage and node capacity."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import asdict, fields

from dsec_events.model.network import Network
from dsec_events.model.private_networks import Attachments, ExtraHosts
from dsec_events.model.volumes import (
    MAX_MOUNTS,
    Directories,
    Mount,
    SizeMb,
    TmpfsMounts,
    VolumeName,
    Volumes,
    parse_mount,
)

MAX_AMOUNT = 1e15
MAX_GROUP = 32_000
MAX_LAYERS = 200
MAX_REMARK = 4096
MAX_SERVICES = 64
MAX_SHELLS, MAX_SHELL_STATE = 8, 128 << 10
"""Savepoints have the state of this many persistent shells, each this long once `packed`."""
MAX_SECONDS = 366 * 24 * 3600
BACKENDS = ("function", "container", "microvm", "vm")
MACHINES = ("microvm", "vm")
"""The backends whose sandboxes have a kernel of their own."""
FIXED_IN_A_FORK = ("backend", "cpus", "memory_mb", "disk_mb", "pids", "protect", "hide", "ulimits")
"""What a fork cannot change if it is to keep its parent's memory."""
SHARED = ("member", "networks", "network_of")
"""What ties a sandbox to others. A fork or a replay of it alone leaves that out."""
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
GRADES = "dsec.grades"
"""The label by which a grader names the sandbox that it grades."""
COLOCATE = "dsec.colocate"
"""The label by which a sandbox asks for the node of the sandboxes and volumes with its value."""
GRADING_ALLOWANCE = 2
"""Graders and their files may take a project up to this many times its quota. Otherwise rollouts
that fill the quota would wait for each other's end in order to be graded."""

# `\Z`, because `$` would let a trailing newline through.
Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{1,64}\Z")]
StepId = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f-\x9f]{1,512}\Z")]
"""A caller's id for a step or a grade, such as a tool call's. It is in no subject and no path."""
ImageName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/:@-]{0,254}\Z")]
Digest = Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}\Z")]
Seconds = Annotated[float, Meta(gt=0, le=MAX_SECONDS)]
Name = Annotated[str, Meta(min_length=1, max_length=256, pattern=r"^[^\x00]*\Z")]
AbsolutePath = Annotated[str, Meta(max_length=4095, pattern=r"^/[^\x00]*\Z")]
Paths = Annotated[tuple[AbsolutePath, ...], Meta(max_length=64)]
Variable = Annotated[str, Meta(max_length=1024, pattern=r"^[^=\x00]+\Z")]
Environment = Annotated[
    dict[
        Variable,
        Annotated[str, Meta(max_length=100_000, pattern=r"^[^\x00]*\Z")],
    ],
    Meta(max_length=1024),
]
# What nodes report has bounds, so that no sum of it overflows and every table can hold it.
Amount = Annotated[float, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]
Count = Annotated[int, Meta(ge=-(1 << 53), le=1 << 53)]
Time = Annotated[float, Meta(ge=-1e9, le=1e11)]
Remark = Annotated[str, Meta(max_length=MAX_REMARK)]
MAX_LABELS = 64
Labels = Annotated[dict[Name, Annotated[str, Meta(max_length=1024)]], Meta(max_length=MAX_LABELS)]


class Origin(Struct, frozen=True, gc=False):
    """A machine's memory and disk, which a snapshot step saved on one node, for forks."""

    node: Id
    key: Id


ServiceName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,63}\Z")]
Condition = Literal["started", "healthy", "completed"]
Dependencies = Annotated[dict[ServiceName, Condition], Meta(max_length=MAX_SERVICES)]


class OwnVolume(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """One of a composition's own volumes, and the layer that it starts as a copy of."""

    size_mb: SizeMb
    layer: Digest | None = None


_OwnVolumes = Annotated[dict[VolumeName, OwnVolume], Meta(max_length=MAX_MOUNTS)]
MAX_WATCHED = 4096
WatchedPaths = Annotated[
    tuple[Annotated[str, Meta(max_length=3 * 4095)], ...], Meta(max_length=MAX_WATCHED)
]
"""They are written as `node_calls.escape` does."""


_ServiceNames = Annotated[tuple[ServiceName, ...], Meta(max_length=MAX_SERVICES)]
_PathInVolume = Annotated[str, Meta(max_length=4095, pattern=r"^(?!/|(.*/)?\.\.(/|\Z))[^\0]+\Z")]
SetAside = Annotated[
    dict[VolumeName, Annotated[tuple[_PathInVolume, ...], Meta(max_length=MAX_WATCHED)]],
    Meta(max_length=MAX_MOUNTS),
]


class Baseline(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A forked member's `volumes` and `completed` as they were before any agent's changes."""

    volumes: _OwnVolumes = {}
    completed: bool = False


class Membership(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """A sandbox's place in a composition, which has `size` sandboxes in all."""

    composition: Id
    service: ServiceName
    size: Annotated[int, Meta(ge=1, le=MAX_SERVICES)]
    depends_on: Dependencies = {}
    """What the main processes of other services must reach before its own starts."""
    volumes: _OwnVolumes = {}
    """Those of the composition's own volumes that it mounts."""
    completed: bool = False
    """Its main process completed in the composition that this is a copy of, and does not run."""
    baseline: Baseline | None = None
    watched: WatchedPaths = ()
    """The files of which a grade wants to know whether its main process reads them as it starts."""
    guest_of: Id | None = None
    """Its *host*: the composition whose networks and volumes it uses, as a grader does."""
    replaces: _ServiceNames = ()
    """The host's services whose places its composition takes."""
    stand_ins: _ServiceNames = ()
    """Those of them that get their places back as soon as all of their replacements have ended."""
    set_aside: SetAside = {}
    """The host's volumes that go without their caches meanwhile, and without these files."""
    joins_host: bool = False
    """Whether the network namespace of its `network_of` is the host's."""

    @property
    def networks_of(self) -> str:
        return self.guest_of or self.composition


class Healthcheck(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """How to tell that a main process is ready, with Compose's keys. `None` is Docker's default."""

    test: tuple[str, ...] = ()
    """`CMD` and a command's words, `CMD-SHELL` and a command line, or `NONE`."""
    interval: Seconds | None = None
    timeout: Seconds | None = None
    start_period: Seconds | None = None
    start_interval: Seconds | None = None
    retries: Annotated[int, Meta(ge=1, le=1 << 31)] | None = None


class ImageSettings(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """An image's settings that neither its layers' digests nor a spec's other fields bring."""

    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    shell: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    stop_signal: Name | None = None
    volumes: tuple[AbsolutePath, ...] = ()


_Word = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]
_Argv = Annotated[tuple[_Word, ...], Meta(max_length=4096)]
_Shells = Annotated[
    dict[Name, Annotated[_Word, Meta(max_length=MAX_SHELL_STATE)]], Meta(max_length=MAX_SHELLS)
]
_Side = Annotated[int, Meta(ge=1, le=0xFFFF)]
_RestartPolicy = Annotated[
    str, Meta(pattern=r"^(no|always|unless-stopped|on-failure(:[0-9]{1,9})?)\Z")
]
Ulimit = Literal[
    "cpu", "fsize", "data", "stack", "core", "rss", "nproc", "nofile", "memlock", "as", "locks",
    "sigpending", "msgqueue", "nice", "rtprio", "rttime"
]  # fmt: skip
"""In the order of Linux's numbers for them."""
_Limit = Annotated[int, Meta(ge=-1, le=(1 << 63) - 1)]


class Spec(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, gc=False):
    """The arguments of `create`.

    The log holds every field, so a default can change safely. The exceptions are the optional
    features, which default to `UNSET`: only a node that lists one is ever sent it.
    """

    image: ImageName
    backend: Id = "container"
    layers: Annotated[tuple[ImageName, ...], Meta(max_length=MAX_LAYERS)] = ()
    cpus: Annotated[float, Meta(ge=0.01, le=1e6)] = 1.0
    memory_mb: Annotated[int, Meta(ge=8, le=1 << 40)] = 1024
    disk_mb: Annotated[int, Meta(ge=8, le=1 << 40)] = 10 * 1024
    pids: Annotated[int, Meta(ge=1, le=1 << 22)] = 1024
    env: Environment = {}
    user: Name | None = None
    workdir: AbsolutePath | None = None
    network: Network = "none"
    protect: Paths = ()
    hide: Paths = ()
    secret_names: Annotated[tuple[Variable, ...], Meta(max_length=64)] = ()
    """The node waits for the values of these secrets, which never enter the log."""
    job: Name | None = None
    labels: Labels = {}
    qos: Literal["standard", "latency", "best_effort"] = "standard"
    idle_timeout: Seconds | None = 3600.0
    lifetime: Seconds | None = None
    retention: Seconds | None = 7 * 24 * 3600.0
    """How long it is kept once it has been paused on purpose."""
    start_timeout: Annotated[float, Meta(gt=0, le=3600)] = 300.0
    origin: Origin | None = None
    """Set by `fork`: it starts as a copy of that machine, on that node."""
    member: Membership | UnsetType = UNSET
    command: _Word | _Argv | UnsetType = UNSET
    """The main process or, with an `entrypoint`, its arguments. A shell runs a string."""
    entrypoint: bool | _Argv | UnsetType = UNSET
    """`True` is the image's, with its CMD unless there is a `command`."""
    healthcheck: Healthcheck | UnsetType = UNSET
    restart: _RestartPolicy | UnsetType = UNSET
    stop_signal: Name | int | UnsetType = UNSET
    stop_timeout: Annotated[float, Meta(ge=0, le=3600)] | UnsetType = UNSET
    tty: bool | UnsetType = UNSET
    tty_size: tuple[_Side, _Side] | UnsetType = UNSET
    """The rows and columns with which its terminal starts."""
    stdin_open: bool | UnsetType = UNSET
    manual_start: bool | UnsetType = UNSET
    """Whether a client starts and stops its main process, and commands run only beside that."""
    annotations: dict[Name, Any] | UnsetType = UNSET
    """The caller's JSON, for what is too large for `labels`. It does not go to a node."""
    max_log_bytes: Annotated[int, Meta(ge=0, le=64 << 20)] | UnsetType = UNSET
    """How much of each stream a run of the main process keeps: half its head, half its tail."""
    image_settings: ImageSettings | UnsetType = UNSET
    """Set by `fork`, `grade` and a replay. It goes into the resolved image, and not to a node."""
    ulimits: dict[Ulimit, tuple[_Limit, _Limit]] | UnsetType = UNSET
    """The soft and hard limits of every command. -1 is no limit."""
    volumes: Volumes | UnsetType = UNSET
    tmpfs: TmpfsMounts | UnsetType = UNSET
    shm_mb: Annotated[int, Meta(ge=1, le=1 << 40)] | UnsetType = UNSET
    read_only: bool | UnsetType = UNSET
    """Whether the root file system is read-only."""
    networks: Attachments | UnsetType = UNSET
    """The private networks that it joins, in the order of its interfaces."""
    hostname: Name | UnsetType = UNSET
    extra_hosts: ExtraHosts | UnsetType = UNSET
    network_of: ServiceName | UnsetType = UNSET
    """The service that owns the network namespace that this member shares. That one has it too."""
    savepoints: bool | UnsetType = UNSET
    """Whether its files are kept as they are after each step."""
    shells: _Shells | UnsetType = UNSET
    """Set by a fork from a savepoint: the script that each persistent shell starts with."""
    recover: bool | UnsetType = UNSET
    """Whether it goes on from its last savepoint, on any node, after its own is lost."""

    @property
    def network_owner(self) -> str | None:
        """The service of another sandbox whose network namespace it joins, if any."""
        member = self.member
        is_other = member and (member.joins_host or self.network_of != member.service)
        return (self.network_of or None) if is_other else None

    def volume_mounts(self) -> list[Mount]:
        return [parse_mount(*each) for each in self.volumes.items()] if self.volumes else []

    def given(self) -> dict[str, Any]:
        """The fields by name, without the features that it does not use."""
        return {name: value for name, value in asdict(self).items() if value is not UNSET}

    def shared(self, networks: Iterable[str] | None = None) -> tuple[str, ...]:
        """Name what it shares with other sandboxes of its project, which must be on its node.

        `networks` are those that it is on now, if they may have changed since its start.
        """
        if self.member:  # its networks are the composition's own
            return (f"composition {self.member.networks_of}",)
        names = self.networks if networks is None else networks
        return tuple(f"network {name}" for name in names) if names else ()


FEATURES = tuple(
    field.name
    for field in fields(Spec)
    if field.default is UNSET and field.name not in ("annotations", "image_settings")
)


class Image(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """Layers pinned by digest, lowest first, and the defaults that commands run with."""

    layers: tuple[Digest, ...]
    env: Environment = {}
    user: Name | None = None
    workdir: AbsolutePath | None = None
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    """With `entrypoint`, what `dsec run` runs when it is given no command."""
    shell: tuple[str, ...] = ()
    """What a Dockerfile that builds on this image gives its `RUN` lines to."""
    disk: Literal["raw", "qcow2"] | None = None
    """If given, its one layer holds a bootable disk of this format, as the file `/disk`."""
    volumes: tuple[AbsolutePath, ...] = ()
    healthcheck: Healthcheck | None = None
    stop_signal: Name | None = None
    """A name or a number, as the Dockerfile has it."""
    onbuild: tuple[str, ...] = ()
    """The instructions that a Dockerfile that builds on this image runs first."""
    labels: dict[str, str] = {}
    exposed_ports: tuple[str, ...] = ()
    """Such as `80/tcp`. Like `labels`, they only describe the image, and go to no node."""


def settings_of(image: Image) -> ImageSettings | UnsetType:
    """The `image_settings` of a spec that names this image's layers by their digests."""
    settings = {name: getattr(image, name) for name in ImageSettings.__struct_fields__}
    return ImageSettings(**settings) if any(settings.values()) else UNSET


def stack(images: list[Image]) -> Image:
    """Merge images. Later ones are layered on earlier ones, and their settings win."""
    top_first = [layer for image in reversed(images) for layer in reversed(image.layers)]
    program = next(
        (image for image in reversed(images) if image.entrypoint or image.cmd), images[0]
    )
    return Image(
        # An overlay cannot hold a layer twice, and the upper copy hides all of the lower one.
        layers=tuple(reversed(dict.fromkeys(top_first))),
        env={name: value for image in images for name, value in image.env.items()},
        user=next((image.user for image in reversed(images) if image.user), None),
        workdir=next((image.workdir for image in reversed(images) if image.workdir), None),
        entrypoint=program.entrypoint,
        cmd=program.cmd,
        shell=next((image.shell for image in reversed(images) if image.shell), ()),
        disk=images[0].disk,
        volumes=tuple(sorted({path for image in images for path in image.volumes})),
        healthcheck=next((each.healthcheck for each in reversed(images) if each.healthcheck), None),
        stop_signal=next((each.stop_signal for each in reversed(images) if each.stop_signal), None),
    )


class Vmm(Struct, frozen=True, gc=False):
    """A virtual machine monitor."""

    name: str
    """Such as "firecracker" or "qemu"."""
    accelerator: str
    """Either "kvm", or "tcg" for QEMU's emulation."""


class Usage(Struct, frozen=True, gc=False):
    """What a sandbox's workload has used so far. The kernel counts the first two."""

    cpu_seconds: Amount = 0.0
    peak_memory_mb: Amount = 0.0
    memory_mb_seconds: Amount = 0.0
    """While it was not paused, from the node's samples."""
    paused_seconds: Amount = 0.0
    paused_memory_mb_seconds: Amount = 0.0


class Quota(Struct, frozen=True, kw_only=True):
    """The most that a project and those below it may hold together. `None` is no limit."""

    sandboxes: int | None = None
    cpus: float | None = None
    memory_mb: int | None = None
    stored_mb: int | None = None
    """The size of the stored layers, and the size limits of the volumes."""


def excess(quota: Quota, limits: Quota) -> str | None:
    """Say where a quota promises more than `limits` allow, if it does."""
    for name in quota.__struct_fields__:
        asked, limit = getattr(quota, name), getattr(limits, name)
        if None not in (asked, limit) and asked > limit:
            return f"{name}={asked} is more than the {limit} that its parent has"
    return None


class Capacity(Struct, frozen=True, kw_only=True):
    """What a node can run: its backends, its size, and how many sandboxes at once."""

    backends: Annotated[tuple[Id, ...], Meta(max_length=16)]
    cpus: Amount
    memory_mb: Count
    disk_mb: Count
    sandboxes: Count
    overcommit: Amount | None = None
    """Its running sandboxes may ask for this many times its memory. `None`: only use counts."""
    missing: Annotated[dict[Id, Remark], Meta(max_length=16)] = {}
    """For each backend that it cannot run, why not, and what its operator can do."""
    architecture: Id | None = None
    """As `uname -m` names it."""
    features: Annotated[tuple[Id, ...], Meta(max_length=256)] = ()
    """The optional fields of `Spec` that its release knows."""
    directories: Directories = {}
    """The host directories that its operator has published, by name."""


def missing_capacity(capacity: Capacity, spec: Spec) -> str | None:
    """Name what keeps a node from ever holding such a sandbox, if anything does."""
    if spec.backend not in capacity.backends:
        why = capacity.missing.get(spec.backend) or f"it has: {', '.join(capacity.backends)}"
        return f"the {spec.backend} backend ({why})"
    if capacity.features != FEATURES:
        for name in FEATURES:
            if getattr(spec, name) is not UNSET and name not in capacity.features:
                return f"`{name}` (it needs an upgrade)"
    if spec.cpus > capacity.cpus:
        return f"{spec.cpus:g} cpus (it has {capacity.cpus:g})"
    if spec.memory_mb > capacity.memory_mb:
        return f"{spec.memory_mb} MiB of memory (it has {capacity.memory_mb})"
    if spec.disk_mb > capacity.disk_mb:
        return f"{spec.disk_mb} MiB of disk (it has {capacity.disk_mb})"
    return None


def missing_room(capacity: Capacity, specs: Sequence[Spec]) -> str | None:
    """Name what keeps a node from ever holding all of these sandboxes at once, if anything does."""
    for spec in specs:
        if lack := missing_capacity(capacity, spec):
            return lack
    if len(specs) > capacity.sandboxes:
        return f"room for {len(specs):,} sandboxes (it has {capacity.sandboxes:,})"
    memory_mb = sum(spec.memory_mb for spec in specs)
    if capacity.overcommit is not None and memory_mb > capacity.overcommit * capacity.memory_mb:
        return f"{memory_mb} MiB of memory within its overcommit"
    return None
