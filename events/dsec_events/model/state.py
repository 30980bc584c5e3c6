"""The cluster's state, as derived from the log. Only the fold changes it."""

import math
import operator
import struct
from collections import ChainMap, deque
from collections.abc import Collection, Iterator, Mapping

from msgspec import Struct, field
from msgspec.structs import astuple

from dsec_events.model.errors import Problem
from dsec_events.model.events import BUILTIN, EXPLICIT_PAUSE_REASONS
from dsec_events.model.lifecycle import Phase
from dsec_events.model.main_process import MainStatus
from dsec_events.model.private_networks import DeclaredNetwork
from dsec_events.model.recovery import MAX_RECOVERIES, Recovery
from dsec_events.model.savepoints import KeptSavepoints
from dsec_events.model.spec import (
    GRADES,
    GRADING_ALLOWANCE,
    Capacity,
    Image,
    Quota,
    Spec,
    Usage,
    Vmm,
)
from dsec_events.model.volumes import OwnVolumes, Volume

# Sandboxes and requests number in the hundreds of thousands. They form no cycles, so they stay
# out of the garbage collector's sight (`gc=False`), which keeps its pauses short.

PACKED_USAGE = struct.Struct("<5d")


class Sandbox(Struct, array_like=True, gc=False):
    """The state of one sandbox. Checkpoints store fields by position, so add new ones last."""

    project: str
    id: str
    request: str
    serial: int
    """Counts sandboxes from the start of the log. Unlike an id, it is never used again."""
    phase: Phase = Phase.REQUESTED
    node: str | None = None
    attempt: int = 0
    generation: int = 0
    """Counts the changes of this attempt's desired state. Each gets a new assignment."""
    started_at: float | None = None
    deadline: float | None = None
    """When it must have started by or, once it runs, when its lifetime is over."""
    ended_at: float | None = None
    end_reason: str | None = None
    problem: Problem | None = None
    confirmed: int = 0
    """The latest generation that its node has confirmed."""
    pause_reason: str | None = None
    """Why it is paused, or is to be."""
    retained_until: float | None = None
    calls: tuple[str, ...] = ()
    """The idempotency keys of the latest calls that paused or resumed it."""
    vmm: Vmm | None = None
    reading: bytes | None = None
    """Its `usage`, packed into a third of the memory."""
    metered_at: float | None = None
    placed_at: float | None = None
    """When its latest attempt began. Like `started_at`, it stays as it is in a recovery."""
    rewards: tuple[tuple[str, float], ...] | None = None
    """Each grader with its reward. `None` under rules 1, which kept none."""
    disk_limit_mb: int | None = None
    addresses: dict[str, str] | None = None
    main: MainStatus | None = None
    ready_at: float | None = None
    """When its main process became ready."""
    late_notes: tuple[tuple[str, int, int], ...] = ()
    """The id, size and checksum of each note that came after its end."""
    recovery: Recovery | None = None
    """Set once it has lost a node and was to go on."""
    other_secrets: bool = False
    """Its node has reported that it masks values that its `create` did not give."""
    later_addresses: dict[str, str] | None = None
    """What replaces the `addresses` of its start, once it has joined or left a network."""

    @property
    def current_addresses(self) -> dict[str, str]:
        return (self.addresses or {}) if self.later_addresses is None else self.later_addresses

    def networks(self, spec: Spec) -> Collection[str]:
        """The private networks that it is on or, until it has started, asks for."""
        return (spec.networks or ()) if self.later_addresses is None else self.later_addresses

    @property
    def recoveries(self) -> int:
        return self.recovery.count if self.recovery else 0

    @property
    def usage(self) -> Usage | None:
        """Its node's latest reading, which was taken at `metered_at`."""
        return None if self.reading is None else Usage(*PACKED_USAGE.unpack(self.reading))

    @property
    def on_purpose(self) -> bool:
        return self.pause_reason in EXPLICIT_PAUSE_REASONS

    @property
    def due_at(self) -> float | None:
        """The earlier of its deadline and the end of its retention, or of its time to recover."""
        other = (self.recovery and self.recovery.deadline) or self.retained_until
        if self.deadline is None or other is None:
            return self.deadline or other
        return min(self.deadline, other)


class Request(Struct, array_like=True, gc=False):
    """One call of `create` or `create_many`. Checkpoints store its fields by position."""

    project: str
    id: str
    spec: Spec
    count: int | None
    requested_at: float
    sandboxes: tuple[Sandbox, ...]
    image: Image | None = None
    waiting: str | None = None
    started: int = 0
    ended: int = 0
    ended_at: float | None = None
    failure: Problem | None = None
    """Set when a sandbox ended before all were ready. The rest of the group must then end."""
    resolved_at: float | None = None
    admitted_at: float | None = None
    unready: int = 0
    """How many of its sandboxes have a main process that is not ready yet."""

    @property
    def fulfilled(self) -> bool:
        """Whether all of its sandboxes have started. They get their secrets from then on."""
        return self.failure is None and self.started == len(self.sandboxes)

    @property
    def ready(self) -> bool:
        """Whether their main processes have come through their starts too. This stays true."""
        return self.fulfilled and not self.unready

    def can_recover(self, sandbox: Sandbox) -> bool:
        """Whether one of its sandboxes would go on, if its node were lost now."""
        return bool(self.spec.recover) and self.ready and sandbox.recoveries < MAX_RECOVERIES


class EndedRequests(Struct):
    """Requests whose sandboxes have all ended, oldest first, until they are forgotten."""

    requests: deque[Request] = field(default_factory=deque)
    sandboxes: int = 0
    """How many sandboxes those have."""


class Allocated(Struct):
    """The resources that some sandboxes have requested, in whole units so that sums are exact."""

    sandboxes: int = 0
    millicpus: int = 0
    memory_mb: int = 0

    def add(self, spec: Spec, count: int) -> None:
        self.sandboxes += count
        self.millicpus += count * round(spec.cpus * 1000)
        self.memory_mb += count * spec.memory_mb

    def __sub__(self, other: "Allocated") -> "Allocated":
        return Allocated(*map(operator.sub, astuple(self), astuple(other)))

    def exceeds(self, quota: Quota, spec: Spec, count: int, times: int = 1) -> str | None:
        """Name the limit that `count` more such sandboxes would break, at `times` the quota."""
        if quota.sandboxes is not None and self.sandboxes + count > times * quota.sandboxes:
            return f"{quota.sandboxes} sandboxes"
        millicpus = self.millicpus + count * round(spec.cpus * 1000)
        if quota.cpus is not None and millicpus > times * round(quota.cpus * 1000):
            return f"{quota.cpus:g} cpus"
        memory_mb = self.memory_mb + count * spec.memory_mb
        if quota.memory_mb is not None and memory_mb > times * quota.memory_mb:
            return f"{quota.memory_mb} MiB of memory"
        return None


class Tag(Struct, frozen=True):
    """What an image's name points to."""

    image: Image
    tagged_at: float
    leaks: tuple[str, ...] = ()


class Layer(Struct, gc=False):
    size: int
    stored_at: float
    claimed: bool = False
    """Whether an image or a sandbox has used it since it was last stored."""
    used_at: float | None = None
    """When a request was last resolved to it. That sandbox's history names it."""
    evictable: bool = False


class Credential(Struct, frozen=True):
    password_hash: str
    issued_at: float
    job: str | None = None


class Lease(Struct, frozen=True):
    seconds: float
    renewed_at: float


class Project(Struct):
    quota: Quota = Quota()
    images: dict[str, Tag] = {}
    layers: dict[str, Layer] = {}
    keys: dict[str, str] = {}
    """Layers by the keys that they were stored under."""
    cpu_seconds: float = 0.0
    memory_mb_seconds: float = 0.0
    """Like `cpu_seconds`, used so far by it and all descendants, removed ones included."""
    above: tuple[str, ...] = ()
    """The ids of its ancestors, parent first."""
    children: dict[str, str] = {}
    """Ids by name."""
    credentials: dict[str, Credential] = {}
    leases: dict[str, Lease] = {}
    """By job."""
    removed: bool = False
    """A removed project stays, emptied, so that no later one gets its id and its history."""
    held: Allocated = field(default_factory=Allocated)
    """Like `placed` and `stored`, this includes the project's descendants."""
    placed: int = 0
    stored: int = 0
    """Bytes of layers and savepoints, and of `volumes` at their full size."""
    starting: int = 0
    requests: dict[str, Request] = {}
    sandboxes: dict[str, Sandbox] = {}
    jobs: dict[str, dict[str, Request]] = {}
    """By job, the requests that have not ended. A job without any has no entry."""
    compositions: dict[str, dict[str, Request]] = {}
    """By id, each service's request, until it is forgotten."""
    ended: EndedRequests = field(default_factory=EndedRequests)
    id_hashes: dict[int, dict[int, bytearray]] = {}
    """The hashed ids of requests that were evicted from `ended`, by period and by bucket."""
    late_rewards: dict[str, tuple[float, float]] = {}
    """Recent rewards that no sandbox holds, each with its time, by serial and grader."""
    volumes: dict[str, Volume] = {}
    own_volumes: dict[str, OwnVolumes] = {}
    """By composition. Like sandboxes' disks, these are not in `stored`."""
    savepoints: dict[int, KeptSavepoints] = {}
    """By the serial of their sandbox, oldest first."""
    networks: dict[str, DeclaredNetwork] = {}

    def all_volumes(self) -> Iterator[tuple[str, Volume]]:
        yield from self.volumes.items()
        for own in self.own_volumes.values():
            yield from own.volumes.items()


class Node(Struct):
    capacity: Capacity
    lost: bool = False
    joined_at: float = 0.0
    """When it last joined. An agent joins again whenever it restarts."""
    lost_at: float | None = None
    draining: bool = False
    stop_at: float | None = None
    """When what is left on a draining node is to end."""
    left: bool = False
    """Its host has shut down cleanly, or is doing so."""
    removed: bool = False
    sandboxes: dict[int, Sandbox] = {}
    unpaused_mb: int = 0
    """The memory that its unpaused sandboxes have requested."""

    @property
    def state(self) -> str:
        if self.removed or self.left:
            return "removed" if self.removed else "down"
        return "lost" if self.lost else "draining" if self.draining else "up"


class NodeCredential(Struct, frozen=True):
    password_hash: str
    issued_at: float
    host: str | None = None
    revoked: bool = False


class Role(Struct):
    """The right to write as one service or node. `counter` is that of the holder's last event."""

    epoch: int
    writer: str
    counter: int


def node_role(node: str) -> str:
    return f"node:{node}"


class State(Struct):
    """All that the fold remembers. `log` is the log's name, and `serial` the last one given out."""

    log: str | None = None
    rules: int = 0
    serial: int = 0
    roles: dict[str, Role] = {}
    nodes: dict[str, Node] = {}
    projects: dict[str, Project] = {}
    ended: EndedRequests = field(default_factory=EndedRequests)
    """Used under rules 1 only. Under rules 2, each project has its own."""
    writers: dict[str, Role] = {}
    """The same roles as in `roles`, by their holders."""
    auth_version: int = 0
    """The version of the `AuthConfig`. It grows whenever a credential or a project changes."""
    node_credentials: dict[str, NodeCredential] = {}
    serial_at_loss: int = 0
    """The last serial before the log lost its end. The log may lack the start of those up to it."""
    restarting: set[str] = set()
    """The nodes whose hosts have stopped and kept their sandboxes, until they join again."""
    volumes_to_delete: dict[str, set[str]] = {}
    """By node, the ids of the removed volumes that it may still have."""

    def listed_node(self, name: str) -> Node | None:
        node = self.nodes.get(name)
        return None if node is None or node.removed else node

    def node_credential(self, name: str) -> NodeCredential | None:
        credential = self.node_credentials.get(name)
        return None if credential is None or credential.revoked else credential

    def has_run_project(self, node: str, project: str) -> bool:
        """Whether the node holds a sandbox of the project, or did within the fold's memory."""
        held = self.nodes[node].sandboxes.values() if node in self.nodes else ()
        return any(each.project == project for each in held) or any(
            each.node == node for each in self.project(project).sandboxes.values()
        )

    def project(self, name: str) -> Project:
        """The project of that name. One that the log has not mentioned yet is empty."""
        return self.projects.get(name) or Project()

    def self_and_ancestors(self, name: str) -> tuple[str, ...]:
        """A project, and then its ancestors up to the root."""
        return (name, *self.project(name).above)

    def descendants(self, name: str) -> list[str]:
        children = self.project(name).children.values()
        return [each for child in children for each in (child, *self.descendants(child))]

    def limits(self, name: str) -> Quota:
        """The effective quota: the smallest of each limit among the project and its ancestors."""
        quotas = [astuple(self.project(each).quota) for each in self.self_and_ancestors(name)]
        least = [min(set(limits) - {None}, default=None) for limits in zip(*quotas, strict=True)]
        return Quota(**dict(zip(Quota.__struct_fields__, least, strict=True)))

    def quota_held(self, name: str) -> Quota:
        """How much of its quota a project holds."""
        project = self.project(name)
        return Quota(
            sandboxes=project.held.sandboxes,
            cpus=project.held.millicpus / 1000,
            memory_mb=project.held.memory_mb,
            stored_mb=math.ceil(project.stored / (1 << 20)),
        )

    def allowance(self, spec: Spec) -> int:
        """How many times its quota a project may hold once such a sandbox is admitted."""
        return GRADING_ALLOWANCE if GRADES in spec.labels and self.rules >= 2 else 1

    def can_store(self, name: str, size: int, times: int = 1) -> bool:
        """Whether the project may store `size` more bytes, within `times` its quota."""
        return not self.project(name).removed and all(
            each.quota.stored_mb is None or each.stored + size <= times * each.quota.stored_mb << 20
            for each in map(self.project, self.self_and_ancestors(name))
        )

    def epoch(self, role: str) -> int:
        """How many times the role has been taken."""
        return self.roles[role].epoch if role in self.roles else 0

    def layer(self, project: str, digest: str) -> Layer | None:
        """Find a layer among the project's own and the built-in ones. It may use no others."""
        return self.project(project).layers.get(digest) or self.project(BUILTIN).layers.get(digest)

    def unused_layers(self, name: str, used_before: float) -> list[str]:
        """The layers that no name, volume, savepoint, live sandbox or recent history needs."""
        project = self.project(name)
        images = [tag.image for tag in project.images.values()]
        images += [r.image for r in project.requests.values() if r.image and r.ended_at is None]
        needed = {digest for image in images for digest in image.layers}
        needed.update(volume.layer for _, volume in project.all_volumes() if volume.layer)
        needed.update(*{kept.layers for kept in project.savepoints.values()})
        return [
            digest
            for digest, layer in project.layers.items()
            if digest not in needed and (layer.used_at is None or layer.used_at < used_before)
        ]

    def volumes_of(self, project: str, spec: Spec) -> dict[str, Volume]:
        """The managed volumes that a spec mounts: its composition's, its host's, the project's."""
        owner, member = self.project(project), spec.member
        known: Mapping[str, Volume] = owner.volumes
        if member:
            own = (owner.own_volumes.get(id) for id in (member.composition, member.networks_of))
            known = ChainMap(*(each.volumes for each in own if each), owner.volumes)
        return {each.name: known[each.name] for each in spec.volume_mounts() if each.name in known}

    def volume_users(self, project: str, name: str, volume: Volume) -> list[Sandbox]:
        """The sandboxes that mount a volume, or wait to."""
        return [
            sandbox
            for request in self.project(project).requests.values()
            if request.ended_at is None and request.spec.volumes
            if self.volumes_of(project, request.spec).get(name) is volume
            for sandbox in request.sandboxes
            if sandbox.phase is not Phase.ENDED
        ]

    def request_of(self, sandbox: Sandbox) -> Request:
        return self.projects[sandbox.project].requests[sandbox.request]

    def gang_of(self, request: Request) -> list[Request]:
        """The requests that are admitted and placed together: this one, or its composition's."""
        if member := request.spec.member:
            return list(self.projects[request.project].compositions[member.composition].values())
        return [request]

    def requests(self) -> Iterator[Request]:
        """The requests that have not ended, each project's in the order of their arrival."""
        for project in self.projects.values():
            yield from (each for each in project.requests.values() if each.ended_at is None)

    def job_sandboxes(self, project: str, job: str) -> list[Sandbox]:
        """A job's sandboxes that have not ended."""
        return [
            sandbox
            for request in self.project(project).jobs.get(job, {}).values()
            for sandbox in request.sandboxes
            if sandbox.phase is not Phase.ENDED
        ]
