"""The public calls that the control plane answers, and their replies.

A request refuses fields that it does not know; a reply tolerates them, so that an old client can
talk to a new cluster. Times are seconds since the Unix epoch.
"""

from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, Struct, field

from dsec_events.masking.keys import keys_of, placeholder
from dsec_events.masking.masks import Mask
from dsec_events.masking.notes import mask_note
from dsec_events.model import private_networks
from dsec_events.model.errors import Problem
from dsec_events.model.main_process import MainStatus, map_words, validate_main
from dsec_events.model.network import Network, validate
from dsec_events.model.spec import (
    BACKENDS,
    MAX_GROUP,
    MAX_LAYERS,
    AbsolutePath,
    Capacity,
    Digest,
    Environment,
    Healthcheck,
    Id,
    Image,
    ImageName,
    Labels,
    Name,
    Quota,
    Seconds,
    Spec,
    Variable,
    Vmm,
)
from dsec_events.model.steps import Step
from dsec_events.model.volumes import validate_mounts

PART_BYTES = 2 << 20
PARQUET_SECONDS = 600.0
"""How long a query may take to be written and read as a Parquet file."""
_ONLY_IN_CONTAINERS = (
    "volumes",
    "tmpfs",
    "shm_mb",
    "read_only",
    "networks",
    "hostname",
    "extra_hosts",
    "network_of",
    "recover",
    "savepoints",
    "manual_start",
)
_spec_values = attrgetter(*Spec.__struct_fields__)

Offset = Annotated[int, Meta(ge=0, le=1 << 62)]
OwnerId = Annotated[int, Meta(ge=0, le=2**32 - 2)]


class Call(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The base of all requests. It is also the request of a call without arguments."""


class Create(Spec, frozen=True, kw_only=True, omit_defaults=True):
    """`dsec.sandbox.create`: answered with `SandboxInfo` or, given a `count`, `GroupInfo`."""

    id: Id | None = None
    count: Annotated[int, Meta(ge=1, le=MAX_GROUP)] | None = None
    secrets: Environment = field(default_factory=dict)
    plain_env: Annotated[tuple[Variable, ...], Meta(max_length=1024)] = ()
    """Variables of `env` that are logged even if they look like keys."""

    def __post_init__(self) -> None:
        # Not in `Spec`: a stored log must stay readable when the rules get stricter.
        validate(self.network)
        if self.backend not in BACKENDS:
            raise ValueError(f"there is no backend {self.backend!r}; use {', '.join(BACKENDS)}")
        validate_main(self)
        validate_mounts(self.volumes or {}, self.tmpfs or {})
        private_networks.validate_networks(self.networks or {}, self.count or 1)
        private_networks.validate_extra_hosts(self.extra_hosts or {})
        if self.hostname:
            private_networks.validate_hostname(self.hostname)
        if self.backend != "container":
            for name in _ONLY_IN_CONTAINERS:
                if getattr(self, name):
                    raise ValueError(f"the {self.backend} backend has no `{name}`; use a container")
        if self.recover:
            self._validate_recover()
        if self.savepoints:
            self._validate_savepoints()

    def _validate_recover(self) -> None:
        """Refuse a sandbox that has files or peers which only its node holds."""
        if self.savepoints is False:
            raise ValueError("`recover` goes on from a savepoint, so it needs `savepoints`")
        for name in ("member", "networks", "volumes", "tmpfs"):
            if getattr(self, name):
                raise ValueError(f"`recover` cannot move a sandbox with `{name}` to another node")

    def _validate_savepoints(self) -> None:
        """Refuse a sandbox whose state is not all in its own files."""
        own = self.member.volumes if self.member else {}
        for mount in self.volume_mounts():
            if not mount.read_only and mount.name not in own:
                raise ValueError(
                    f"`savepoints` would lack what is written to the volume at {mount.target}; "
                    "mount it with `:ro`, or use a composition that has it as its own"
                )

    def spec(self) -> Spec:
        """The spec to log. It has the names of the secrets and API keys, but not their values."""
        fields = dict(zip(Spec.__struct_fields__, _spec_values(self), strict=True))
        named, keys = {*self.secret_names, *self.secrets}, keys_of(self.env, self.plain_env)
        fields["secret_names"] = tuple(sorted({*named, *keys}))
        if keys:  # a placeholder marks what a fork inherits, so one that is overridden gets none
            env = self.env | {name: placeholder(name) for name in keys}
            fields["env"] = {
                name: env[name] for name in env if not (name in keys and name in named)
            }
        if self.recover:
            fields["savepoints"] = True
        if self.annotations and (secrets := self.secret_values()):
            fields["annotations"] = mask_note(Mask(secrets), self.annotations)
        spec = Spec(**fields)
        has_main = self.command or self.entrypoint
        return map_words(spec, Mask(self.secret_values()).text) if has_main else spec

    def secret_values(self) -> dict[str, str]:
        """The values that go straight to the node, and never into the log."""
        keys = keys_of(self.env, self.plain_env)
        return {name: keys[name] for name in keys if name not in self.secret_names} | self.secrets


class SandboxRef(Call, frozen=True, kw_only=True):
    """`dsec.sandbox.get` and `.stop`: answered with `SandboxInfo`."""

    id: Id


class PauseOrResume(SandboxRef, frozen=True, kw_only=True):
    """`dsec.sandbox.pause` and `.resume`: answered with `SandboxInfo`, once it is done."""

    call: Id | None = None
    """An idempotency key, so that a late retry does not undo a later call."""


class Renew(Call, frozen=True, kw_only=True):
    """`dsec.sandbox.renew`: answered with `SandboxInfo`."""

    id: Id
    lifetime: Seconds


class List(Call, frozen=True, kw_only=True):
    """`dsec.sandbox.list`: answered with `Page`. Without a `state`, all that have not ended."""

    job: Name | None = None
    state: Name | None = None
    node: Name | None = None
    labels: Labels = {}
    after: Offset = 0


class SandboxInfo(Struct, frozen=True, kw_only=True):
    """The current state of a sandbox, with its spec."""

    id: str
    state: str
    node: str | None
    image: str
    layers: tuple[str, ...]
    backend: str
    cpus: float
    memory_mb: int
    disk_mb: int
    pids: int
    qos: str
    network: Network
    """The policy that it was created with."""
    job: str | None
    labels: dict[str, str]
    requested_at: float
    started_at: float | None
    deadline: float | None
    ended_at: float | None
    waiting: str | None
    """Why it has not started yet."""
    pause_reason: str | None
    """Why it is paused, or is about to be."""
    retained_until: float | None
    """When it ends, if it stays paused on purpose."""
    end_reason: str | None
    problem: Problem | None
    """What went wrong, if that is why it ended."""
    vmm: Vmm | None = None
    """The virtual machine monitor of a `microvm` or a `vm`, once it has started."""
    disk_limit_mb: int | None = None
    """How much its node lets it write, if that is less than `disk_mb`. Fixed at its start."""
    main: MainStatus | None = None
    """The status of its main process, if it has one."""
    addresses: dict[str, str] = {}
    """Its address on each of its private networks, once it has started."""
    composition: str | None = None
    service: str | None = None
    """Its name in its `composition`, if it is a member of one."""
    recoveries: int = 0
    """How often it has lost its node, and was to go on from its last savepoint."""
    annotations: dict[str, Any] = {}
    """Those of its `create`, with its secrets masked."""


class Member(Struct, frozen=True, gc=False):
    """A summary of one sandbox in a group or a list."""

    id: str
    state: str
    node: str | None


class GroupInfo(Struct, frozen=True):
    id: str
    sandboxes: list[Member]


class Page(Struct, frozen=True):
    sandboxes: list[SandboxInfo]
    after: int | None
    """Send this back for the next page. `None` on the last."""


class NodeStatus(Struct, frozen=True):
    """What any project may know of a node."""

    name: str
    state: str
    """`up`, `draining`, `down` or `lost`."""
    sandboxes: int
    capacity: Capacity


class Status(Struct, frozen=True, kw_only=True):
    """The answer to `dsec.cluster.status`."""

    log: str | None
    """The log's random name, which tells one cluster from another."""
    nodes: list[NodeStatus]
    project: str
    quota: Quota
    held: Quota
    """How much of the quota the project's sandboxes hold."""
    cpu_seconds: float
    """Used so far by the project and its subprojects."""


class UploadChunk(Call, frozen=True, kw_only=True):
    """A part of an upload, whose bytes are the message's body. Answered with `UploadAck`."""

    upload: Id
    offset: Offset


class UploadAck(Struct, frozen=True):
    size: int


class Pack(Call, frozen=True, kw_only=True):
    """`dsec.image.pack`: make an uploaded tar a layer. Send it until `Packing` has one."""

    upload: Id
    size: Offset
    at: AbsolutePath | None = None
    below: Annotated[tuple[Digest, ...], Meta(max_length=MAX_LAYERS)] | None = None
    """Given, the tar is an OCI changeset, with whiteouts, that lies on these layers."""
    key: Name | None = None
    """A cache key, by which `dsec.image.find_layer` finds the layer."""
    owner: tuple[OwnerId, OwnerId] | None = None
    """A uid and a gid for all of the files, in place of those in the tar."""


class FindLayer(Call, frozen=True, kw_only=True):
    """`dsec.image.find_layer`: answered with `LayerInfo`."""

    key: Name


class LayerInfo(Struct, frozen=True):
    digest: str
    size: int


class Packing(Struct, frozen=True):
    progress: str
    layer: LayerInfo | None = None


class TagImage(Call, frozen=True, kw_only=True):
    """`dsec.image.tag`: name some of the project's layers. Answered with `ImageInfo`."""

    name: ImageName
    image: Image
    scrub: bool = False
    """Add a layer that removes what the leak check finds."""


class AddImageName(Call, frozen=True, kw_only=True):
    """`dsec.image.add_name`: point `target` at the image `source`. Answered with `ImageInfo`."""

    source: ImageName
    target: ImageName


class CollectGarbage(Call, frozen=True, kw_only=True):
    """`dsec.image.gc`: answered with `GarbageCollected`."""

    unused_for: Annotated[float, Meta(ge=0)] | None = None
    """Also drop layers that only histories name, if unused for this many seconds."""
    dry_run: bool = False


class GarbageCollected(Struct, frozen=True):
    layers: list[LayerInfo]
    note: str | None = None
    """Set while a hold keeps the files of dropped layers in the store."""


class ImageRef(Call, frozen=True, kw_only=True):
    """`dsec.image.inspect` and `.remove`: answered with `ImageInfo`."""

    name: ImageName


class ImageInfo(Struct, frozen=True, kw_only=True):
    """The layers and settings that an image's name points to now."""

    name: str
    builtin: bool
    size: int
    tagged_at: float
    layers: tuple[str, ...]
    env: dict[str, str]
    user: str | None
    workdir: str | None
    entrypoint: tuple[str, ...]
    cmd: tuple[str, ...]
    shell: tuple[str, ...]
    disk: str | None = None
    leaks: tuple[str, ...] = ()
    """What could give a task's answer away, such as commits beyond a repository's HEAD."""
    volumes: tuple[str, ...] = ()
    healthcheck: Healthcheck | None = None
    stop_signal: str | None = None
    onbuild: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    exposed_ports: tuple[str, ...] = ()

    def image(self) -> Image:
        return Image(**{name: getattr(self, name) for name in Image.__struct_fields__})


class Images(Struct, frozen=True):
    images: list[ImageInfo]


class Sql(Call, frozen=True, kw_only=True):
    """`dsec.query.sql`: one SELECT over the project's own rows. Answered with `Table`."""

    query: Annotated[str, Meta(min_length=1, max_length=100_000)]
    parameters: Annotated[list[str | int | float | bool | None], Meta(max_length=1000)] = []
    id: Id | None = None
    """Identifies the query for `dsec.query.cancel`, which takes `SandboxRef`."""
    exact: bool = False
    """Give columns that hold floats or DECIMALs as text, which keeps NaN and every digit."""


class ReadParquet(Sql, frozen=True, kw_only=True):
    """`dsec.query.parquet`: the result as a file, read in order, a `DownloadChunk` at a time."""

    id: Id
    offset: Offset = 0


class Table(Struct, frozen=True):
    columns: list[str]
    types: list[str]
    """DuckDB's name for each column's type."""
    rows: list[list[Any]]


class GetHistory(Call, frozen=True, kw_only=True):
    """`dsec.query.history`: answered with `History`, whose steps come a page at a time."""

    id: Id
    after_step: Offset = 0
    max_serial: Offset | None = None
    """Pass over later sandboxes that have taken the id."""


class ReadPayload(Call, frozen=True, kw_only=True):
    """`dsec.query.payload`: read a blob that this step names. Answered with `DownloadChunk`."""

    id: Id
    serial: Offset
    step: Offset
    blob: Digest
    offset: Offset = 0


class ReadLayer(Call, frozen=True, kw_only=True):
    """`dsec.image.download`: read a layer as an OCI changeset. Answered with `DownloadChunk`."""

    layer: Digest
    below: Annotated[tuple[Digest, ...], Meta(max_length=MAX_LAYERS)] = ()
    """The lower layers, which hold the contents of any folder that this layer renamed."""
    offset: Offset = 0


class DownloadChunk(Struct, frozen=True):
    """Up to `PART_BYTES` from the offset on, in the message's body."""

    more: bool


class RecordedEvent(Struct, frozen=True, kw_only=True):
    """An event, with its position in the log and the fold's verdict on it."""

    sequence: int
    index: int
    at: float
    kind: str
    writer: str
    accepted: bool
    set_aside: str | None
    data: dict[str, Any]


class History(Struct, frozen=True, kw_only=True):
    """All that happened to the latest sandbox that had this id."""

    id: str
    events: list[RecordedEvent]
    steps: list[Step]
    more: bool = False
    """Whether there are steps past the last one here."""
    serial: int | None = None
    """The sandbox's number, which no other has had."""
