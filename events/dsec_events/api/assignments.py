"""The messages between nodes and the control plane that bypass the log.

Any of them may be lost, repeated or late, so each carries a whole state and never a change.
"""

from typing import Literal

from msgspec import Struct

from dsec_events.model.spec import Amount, Count, Digest, Image, ImageName, Name, Remark, Spec
from dsec_events.model.volumes import Volume, VolumeId

HEARTBEAT_SECONDS = 1.0


class AttemptRef(Struct, frozen=True, gc=False):
    """Identifies one attempt to run one sandbox on a node."""

    project: str
    id: str
    serial: int
    attempt: int

    @property
    def tags(self) -> dict[str, object]:
        """The `extra` fields for a logging call about this sandbox."""
        return {"project": self.project, "sandbox": self.id}


class Assignment(Struct, frozen=True, omit_defaults=True, gc=False):
    """The state that a node should bring a sandbox to. The highest `generation` wins."""

    sandbox: AttemptRef
    generation: int
    want: Literal["running", "paused", "ended"]
    spec: Spec | None = None
    """Sent, like `image`, only until the log shows that the sandbox has started."""
    image: Image | None = None
    on_purpose: bool = False
    """The pause is explicit: it applies even to a busy sandbox, and is not idle time."""
    lost: str | None = None
    """Why the log counts the sandbox as lost. The node records it in unfinished steps."""
    requested: bool = False
    """The pause is of this sandbox alone, not of its job, so the job's credential may end it."""
    volumes: dict[str, Volume | None] = {}
    """Sent with `spec`: what each name in its `volumes` means. `None` is a published directory."""
    ready_within: float | None = None
    """Sent with a `spec` that has a main process: the seconds left of its `start_timeout`."""
    takes_over: bool = False
    """Sent with `spec`: the sandbox has run before, and goes on from its last savepoint."""
    can_recover: bool = False
    """If the node no longer has the sandbox, it reports `Recovering` in place of `Lost`."""


class Assignments(Struct, frozen=True, omit_defaults=True):
    """A batch of assignments, in `orders`, for one node. `log` is the name of the cluster's log."""

    log: str
    orders: list[Assignment] = []
    rejoin: bool = False
    """The node must join again: the log has lost it, lacks its agent, or ended its sandboxes."""
    writer: str | None = None
    """The agent that they are for. A later agent must ignore them: it forgot what has ended."""
    delete_volumes: list[VolumeId] = []


class Reconcile(Struct, frozen=True):
    """A restarted or reconnected agent asks what it should run. Answered with `Assignments`.

    The answer has an assignment for every sandbox that the log has running or stopping on the node,
    and for every one in `held` that the log has ended.
    """

    node: str
    writer: str
    held: list[AttemptRef]


class SnapshotStored(Struct, frozen=True):
    """A node has stored a snapshot's layer. Answered with `LayerInfo` once that is logged."""

    project: str
    layer: Digest
    key: Name | None = None
    evictable: bool = False
    group_bytes: int = 0
    """The size of all layers of its snapshot group, which are of use only together."""


class InspectImage(Struct, frozen=True):
    """A node looks up an image's name in a project. Answered with `ImageInfo`."""

    project: str
    name: ImageName


class ReclaimCandidate(Struct, frozen=True, gc=False):
    """An idle running sandbox, and the memory that pausing it could free."""

    sandbox: AttemptRef
    idle_seconds: float
    """0 if the sandbox uses the CPU, even though no call is in progress."""
    memory_mb: float
    best_effort: bool


class Heartbeat(Struct, frozen=True, kw_only=True):
    """A node's periodic report of its load, which also shows that it is alive."""

    node: str
    writer: str
    sandboxes: Count
    cpu_seconds: Amount
    """Total CPU time of the node's sandboxes. The counter may reset to zero."""
    memory_mb: Amount
    """Used by the node's sandboxes now."""
    refusing: Remark | None = None
    """Why the node would refuse one more sandbox."""
    layers: frozenset[str] = frozenset()
    """The layers that the node used most recently."""
    idle: list[AttemptRef] = []
    """The sandboxes that have been idle for longer than their `idle_timeout`."""
    cold: list[ReclaimCandidate] = []
    """Candidates for a pause: best-effort sandboxes first, and then the longest idle."""
    pressure_mb: float = 0.0
    """How much memory the node wants freed, before it has to refuse or the kernel has to kill."""
    swap_free_mb: float = 0.0
    paused: Count = 0
    asked_cpus: Amount = 0.0
    asked_memory_mb: Count = 0
    """Like `asked_cpus`, the sum of the requests of the sandboxes that are not paused."""
    checks_jobs: bool = False
    """The node checks calls from job credentials itself. Otherwise accounting relays them."""
