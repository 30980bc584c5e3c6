"""Every event on the `EVENTS` stream.

Stored logs hold these names and fields for good. A change of meaning needs a new `v`, and a
change in what the fold accepts needs new `RULES`.
"""

from typing import Any

import msgspec

from dsec_events.model.errors import Problem
from dsec_events.model.main_process import MainStatus
from dsec_events.model.private_networks import Addresses, Names, NetworkName, Text
from dsec_events.model.spec import Amount, Capacity, Count, Image, Quota, Spec, Time, Usage, Vmm
from dsec_events.model.volumes import VolumeId

RULES = 2
"""The newest rules that this release can fold.

Under 2, grading has an allowance above the quota, and a forgotten sandbox can be given a reward.
A grader's second reward is set aside, and each project remembers its own ended requests.
"""

BUILTIN = ""
"""The owner of the built-in images, which every project sees. No project has this name."""

FIRST_CREDENTIAL = "first"
"""The name of the credential that a project is created with."""

EXPLICIT_PAUSE_REASONS = frozenset({"requested", "job", "lease"})
"""The reasons for a pause that a user asked for. The idle timeout does not apply to these."""


class Event(msgspec.Struct, kw_only=True, tag_field="kind", gc=False):
    """Something that happened. The writer stamps `at`, `writer` and its counter `n`."""

    v: int = 1
    at: Time = 0.0
    writer: str = ""
    n: int = 0

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


# The cluster


class RulesAnnounced(Event, tag="rules_announced"):
    """Later events are judged by these rules. The first such event also names the log."""

    rules: int
    log: str


class TailLost(Event, tag="tail_lost"):
    """The log once reached `sequence`, and has lost its end. Serials continue after `serial`."""

    sequence: int
    serial: int


class RoleClaimed(Event, tag="role_claimed"):
    """The writer takes over a service's role, unless its epoch is no longer `replaces`."""

    role: str
    replaces: int


class NodeJoined(Event, tag="node_joined"):
    """The writer is now this node's agent."""

    node: str
    capacity: Capacity


class NodeLost(Event, tag="node_lost"):
    """The node was silent for too long. It gets no more work until it joins again."""

    node: str
    epoch: int


class NodeEvent(Event):
    node: str


class NodeAdded(NodeEvent, tag="node_added"):
    """A credential was issued for this node."""

    password_hash: str


class NodeClaimed(NodeEvent, tag="node_claimed"):
    """This host has claimed the node's credential. Only the first host's claim counts."""

    host: str


class NodeRemoved(NodeEvent, tag="node_removed"):
    """The node is lost, and its credential is revoked."""


class NodeDrained(NodeEvent, tag="node_drained"):
    """The node gets no new sandboxes until it is undrained. After `timeout`, the rest stop."""

    timeout: float | None = None


class NodeUndrained(NodeEvent, tag="node_undrained"):
    """The node takes new sandboxes again."""


class NodeLeft(NodeEvent, tag="node_left"):
    """The node's host is shutting down. Its sandboxes stop, and it gets none until it rejoins."""


class NodeRestarting(NodeEvent, tag="node_restarting"):
    """The node's host stops but keeps its sandboxes, as for an upgrade. It may be silent longer."""


class Disregarded(Event, tag="disregarded"):
    """Placeholder for an invalid or unauthorized message from a node. Only readers make it."""

    node: str
    reason: str


class NodeMetered(Event, tag="node_metered"):
    """What a node's sandboxes used and asked for, on average, over the last `seconds`."""

    node: str
    seconds: float
    cpus: float
    memory_mb: float
    sandboxes: float = 0.0
    paused: float = 0.0
    asked_cpus: float = 0.0
    asked_memory_mb: float = 0.0
    """Like `asked_cpus`, by those that were not paused."""


Reading = tuple[int, Amount, Amount, Amount, Amount, Amount]
"""A sandbox's serial, and then the fields of its `Usage`. Readings outnumber all events."""


class Metered(Event, tag="metered"):
    """What some of a project's live sandboxes on one node have used since they started."""

    project: str
    node: str
    readings: tuple[Reading, ...]


class LayerLoaded(Event, tag="layer_loaded"):
    """What a node's cache has done for a layer since the last such event."""

    project: str | None
    """The project whose sandboxes used the layer there, if there was only one."""
    node: str
    layer: str
    fetched_bytes: Count
    fetches: Count
    fetch_seconds: Amount
    hits: Count
    misses: Count
    wait_seconds: Amount


# Projects and their images


class ProjectEvent(Event):
    project: str


class ProjectCreated(ProjectEvent, tag="project_created"):
    """`parent` has a new subproject, with one credential. Its id, `project`, is never reused."""

    parent: str
    name: str
    quota: Quota
    password_hash: str


class ProjectRemoved(ProjectEvent, tag="project_removed"):
    """The project and its descendants lose their credentials and images. Their sandboxes stop."""


class QuotaSet(ProjectEvent, tag="quota_set"):
    quota: Quota


class CredentialIssued(ProjectEvent, tag="credential_issued"):
    name: str
    password_hash: str
    job: str | None = None
    """If given, it is good for this job's sandboxes only."""


class CredentialRevoked(ProjectEvent, tag="credential_revoked"):
    name: str


class LayerStored(Event, tag="layer_stored"):
    """The store holds this layer, and the project may use it. A `key` finds it again."""

    project: str
    layer: str
    size: int
    key: str | None = None
    evictable: bool = False
    """The layer has the files for a grade, and is dropped once the project needs the space."""


class LayersDropped(Event, tag="layers_dropped"):
    """The project drops these layers, unless one is tagged, in use or used since `used_before`."""

    project: str
    layers: tuple[str, ...]
    used_before: float


class ImageTagged(Event, tag="image_tagged"):
    """The name now means this image. Requests that were already resolved keep their layers."""

    project: str
    name: str
    image: Image
    leaks: tuple[str, ...] = ()
    """What the leak check found in it."""


class ImageUntagged(Event, tag="image_untagged"):
    project: str
    name: str


# Savepoints


class SavepointsEvent(Event):
    project: str


class SavepointsReserved(SavepointsEvent, tag="savepoints_reserved"):
    """The sandbox's savepoints may take `size` bytes in all, and hold that much of the quota."""

    id: str
    serial: int
    size: int


class SavepointsExpired(SavepointsEvent, tag="savepoints_expired"):
    """These sandboxes' savepoints can no longer be read, and hold no quota."""

    serials: tuple[int, ...]


class SavepointsDeleted(SavepointsEvent, tag="savepoints_deleted"):
    """The store no longer has these sandboxes' expired savepoints."""

    serials: tuple[int, ...]


# Volumes


class VolumeCreated(Event, tag="volume_created"):
    """The project, or one of its compositions, has a new volume. Its `key` is never reused."""

    project: str
    name: str
    key: str
    size_mb: int
    layer: str | None = None
    composition: str | None = None
    labels: dict[str, str] = {}


class VolumeRemoved(Event, tag="volume_removed"):
    """The volume is gone, unless a sandbox uses it. Its node is to delete it."""

    project: str
    name: str
    key: str
    composition: str | None = None


class VolumesDeleted(Event, tag="volumes_deleted"):
    """The node no longer has the files of these removed volumes."""

    node: str
    volumes: tuple[VolumeId, ...]


# Private networks


class NetworkCreated(Event, tag="network_created"):
    """The project has declared a private network."""

    project: str
    name: str
    key: str
    subnet: str
    labels: dict[str, str] = {}


class NetworkRemoved(Event, tag="network_removed"):
    """The network is no longer declared. A sandbox that has joined it meanwhile stays on it."""

    project: str
    name: str
    key: str


# Jobs


class JobEvent(Event):
    project: str
    job: str


class LeaseRenewed(JobEvent, tag="lease_renewed"):
    """The job will be paused unless its lease is renewed again within `seconds`."""

    seconds: float


class LeaseReleased(JobEvent, tag="lease_released"):
    """The job no longer has a lease."""


class LeaseLapsed(JobEvent, tag="lease_lapsed"):
    """The lease expired. This counts only if the renewal of `renewed_at` is still the latest."""

    renewed_at: float


# Requests: each of these moves all of a request's sandboxes together


class RequestEvent(Event):
    project: str
    id: str


class Requested(RequestEvent, tag="requested"):
    """One sandbox named `id` or, with a `count`, a group named `id-0`, `id-1` and so on."""

    spec: Spec
    count: int | None = None

    def sandbox_ids(self) -> list[str]:
        return [self.id] if self.count is None else [f"{self.id}-{n}" for n in range(self.count)]


class Resolved(RequestEvent, tag="resolved"):
    """The request's image names are pinned to these layers."""

    image: Image
    parts: tuple[Image, ...] = ()
    """If the request has `layers`: the image of each name, so that a replay can swap one."""


class Admitted(RequestEvent, tag="admitted"):
    """The request holds its share of the project's quota, until its sandboxes end."""


class Delayed(RequestEvent, tag="delayed"):
    """The request waits, and this is why."""

    reason: str


class Rejected(RequestEvent, tag="rejected"):
    """The control plane has turned the request down for good."""

    problem: Problem


# Sandboxes


class SandboxEvent(Event):
    project: str
    id: str


class Placed(SandboxEvent, tag="placed"):
    """Placement has assigned the sandbox to a node. Each placement is a new `attempt`."""

    node: str
    attempt: int


class Renewed(SandboxEvent, tag="renewed"):
    """The sandbox's lifetime now runs out `lifetime` seconds after this event."""

    lifetime: float


class PauseRequested(SandboxEvent, tag="pause_requested"):
    """The sandbox is to pause: explicitly, or to free memory ("idle", "pressure")."""

    reason: str
    call: str | None = None
    """The idempotency key of the client's call."""
    renewed_at: float | None = None
    """A pause for a "lease" counts only while this renewal is the latest."""


class ResumeRequested(SandboxEvent, tag="resume_requested"):
    """The sandbox is to resume. The reason "lease" undoes only a pause with that reason."""

    reason: str
    call: str | None = None


PauseIntent = PauseRequested | ResumeRequested


class StopRequested(SandboxEvent, tag="stop_requested"):
    """The sandbox is to end. With a `deadline`, this counts only if that one is still current."""

    reason: str
    problem: Problem | None = None
    deadline: float | None = None


class NodeStatusEvent(SandboxEvent):
    """The status of one attempt to run a sandbox on a node."""

    node: str
    attempt: int


class Started(NodeStatusEvent, tag="started"):
    vmm: Vmm | None = None
    disk_limit_mb: Count | None = None
    """How much the node lets it write, if that is less than its `disk_mb`."""
    addresses: Addresses | msgspec.UnsetType = msgspec.UNSET
    """Its address on each of its private networks."""
    other_secrets: bool | msgspec.UnsetType = msgspec.UNSET
    """Set if the node masks values that its `create` did not give, such as those of its layers."""


class Paused(NodeStatusEvent, tag="paused"):
    """The node froze it, for the assignment of this `generation`. `kept_mb` stayed in memory."""

    generation: int
    freed_mb: float
    kept_mb: float
    shortfall: str | None = None
    """Why more could not be freed."""


class Resumed(NodeStatusEvent, tag="resumed"):
    """It runs: as assigned ("ordered"), woken by a "call", or too "busy" to be paused.

    `generation` is that of the node's latest assignment.
    """

    generation: int
    reason: str


class Refused(NodeStatusEvent, tag="refused"):
    """The node cannot run the sandbox now, and has kept nothing of it. Placement tries again."""

    reason: str


class Failed(NodeStatusEvent, tag="failed"):
    """The sandbox could not be started, and no other node would do better."""

    problem: Problem


class MainChanged(NodeStatusEvent, tag="main_changed"):
    """The sandbox's main process now has this status."""

    status: MainStatus


class NetworkJoined(NodeStatusEvent, tag="network_joined"):
    """After its start, the sandbox has joined a private network, on which it has these `names`."""

    network: NetworkName
    address: Text
    names: Names


class NetworkLeft(NodeStatusEvent, tag="network_left"):
    network: NetworkName


class MainFailed(NodeStatusEvent, tag="main_failed"):
    """Its main process did not come through its start, so the node has ended the sandbox."""

    problem: Problem
    usage: Usage


class Stopped(NodeStatusEvent, tag="stopped"):
    usage: Usage
    other_secrets: bool | msgspec.UnsetType = msgspec.UNSET
    """As in `Started`, but by now also commands' keys. An older node does not say."""


class Lost(NodeStatusEvent, tag="lost"):
    """The sandbox ended without being asked to: its init died, or its node went silent."""

    reason: str
    usage: Usage = Usage()


class Recovering(NodeStatusEvent, tag="recovering"):
    """The sandbox went with its node. Placement finds it one on which to go on from a savepoint."""

    reason: str


# Annotations: they apply to a sandbox in any phase, and do not change the phase


class AnnotationEvent(SandboxEvent):
    pass


class Blocked(AnnotationEvent, tag="blocked"):
    """A guard stopped the workload `count` times, such as "network" at "example.org:443"."""

    node: str
    guard: str
    detail: str
    count: Count = 1


class Explanation(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Why a grade is what it is. Paths are written as `node_calls.escape` does."""

    reason: str
    tests: dict[str, tuple[str, ...]] = {}
    """The ids of the tests that `passed`, `failed` and were `skipped`."""
    tests_omitted: int = 0
    """How many more tests there were than fit in an event."""
    arrived: tuple[str, ...] = ()
    dropped: dict[str, str] = {}
    suspect: dict[str, str] = {}
    arguments: str = ""
    """A digest of the call's arguments, which a retry must match."""


class Graded(AnnotationEvent, tag="graded"):
    """The sandbox's files earned a reward in the sandbox `grader`. Only its first one counts."""

    grader: str
    reward: float
    outcome: str = "scored"
    """Any other value says why `reward` is the caller's fallback."""
    name: str | None = None
    """What the reward measures. A later reward of the same name replaces it."""
    explanation: Explanation | None = None
    metadata: dict[str, Any] | None = None
    serial: int | None = None
    """If given, the reward counts even once the sandbox has been forgotten."""
    step: int | None = None
    """If given, the reward is for that step alone, and its grader's latest one counts."""


def name_of_reward(name: str | None, grader: str) -> str:
    """A reward's name. It defaults to its grader's, or to "grade" for dsec's own graders."""
    return name or ("grade" if grader.startswith("grade-") else grader)


class Noted(AnnotationEvent, tag="noted"):
    """A note that came after the sandbox's end, too late to be a step. `call` is its id."""

    call: str
    data: Any


class Acknowledged(AnnotationEvent, tag="acknowledged"):
    """The trainer has this worker's result. It counts even once the worker has been forgotten."""


AnyEvent = (
    RulesAnnounced
    | TailLost
    | RoleClaimed
    | NodeJoined
    | NodeLost
    | NodeAdded
    | NodeClaimed
    | NodeRemoved
    | NodeDrained
    | NodeUndrained
    | NodeLeft
    | NodeRestarting
    | Disregarded
    | NodeMetered
    | Metered
    | LayerLoaded
    | ProjectCreated
    | ProjectRemoved
    | QuotaSet
    | CredentialIssued
    | CredentialRevoked
    | LayerStored
    | LayersDropped
    | ImageTagged
    | ImageUntagged
    | SavepointsReserved
    | SavepointsExpired
    | SavepointsDeleted
    | VolumeCreated
    | VolumeRemoved
    | VolumesDeleted
    | NetworkCreated
    | NetworkRemoved
    | LeaseRenewed
    | LeaseReleased
    | LeaseLapsed
    | Requested
    | Resolved
    | Admitted
    | Delayed
    | Rejected
    | Placed
    | Renewed
    | PauseRequested
    | ResumeRequested
    | StopRequested
    | Started
    | Paused
    | Resumed
    | Refused
    | Failed
    | MainChanged
    | MainFailed
    | NetworkJoined
    | NetworkLeft
    | Stopped
    | Lost
    | Recovering
    | Blocked
    | Graded
    | Noted
    | Acknowledged
)
