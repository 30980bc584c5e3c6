"""Every subject on the bus.

A client speaks inside its project's NATS account, on `dsec.<family>.<verb>`. The server maps that
to `api.<project>.<family>.<verb>` in the platform's account, so a client cannot forge the
project in a subject. Everything else exists in the platform's account only, except that a node's
account shares with it those subjects that have the node's name.
"""

DEFAULT_PROJECT = "default"

FAMILIES = (
    "sandbox",
    "composition",
    "image",
    "volume",
    "network",
    "job",
    "project",
    "cluster",
    "query",
    "node",
)
"""The families of public subjects that a project's account imports."""

# Calls: what follows `dsec.` for a client, and `api.<project>.` for whoever answers.
CREATE = "sandbox.create"
GET = "sandbox.get"
LIST = "sandbox.list"
PAUSE = "sandbox.pause"
RESUME = "sandbox.resume"
RENEW = "sandbox.renew"
ACKNOWLEDGE = "sandbox.acknowledge"
NOTE = "sandbox.note"
GRADE = "sandbox.grade"
REWARD = "sandbox.reward"
STOP = "sandbox.stop"
COMPOSITION_CREATE = "composition.create"
COMPOSITION_GET = "composition.get"
COMPOSITION_PAUSE = "composition.pause"
COMPOSITION_RESUME = "composition.resume"
COMPOSITION_STOP = "composition.stop"
JOB_GET = "job.get"
JOB_LIST = "job.list"
JOB_PAUSE = "job.pause"
JOB_RESUME = "job.resume"
JOB_STOP = "job.stop"
JOB_RENEW = "job.renew"
JOB_RELEASE = "job.release"
STATUS = "cluster.status"
NODE_ADD = "cluster.add_node"
NODE_GET = "cluster.get_node"
NODE_LIST = "cluster.list_nodes"
NODE_REMOVE = "cluster.remove_node"
DRAIN = "cluster.drain_node"
UNDRAIN = "cluster.undrain_node"
IMAGE_UPLOAD = "image.upload"
IMAGE_DOWNLOAD = "image.download"
IMAGE_PACK = "image.pack"
IMAGE_FIND_LAYER = "image.find_layer"
IMAGE_TAG = "image.tag"
IMAGE_ADD_NAME = "image.add_name"
IMAGE_FROM_SAVEPOINT = "image.from_savepoint"
IMAGE_DIFF = "image.diff"
IMAGE_GC = "image.gc"
IMAGE_LIST = "image.list"
IMAGE_INSPECT = "image.inspect"
IMAGE_REMOVE = "image.remove"
VOLUME_CREATE = "volume.create"
VOLUME_GET = "volume.get"
VOLUME_LIST = "volume.list"
VOLUME_REMOVE = "volume.remove"
NETWORK_CREATE = "network.create"
NETWORK_GET = "network.get"
NETWORK_LIST = "network.list"
NETWORK_REMOVE = "network.remove"
PROJECT_CREATE = "project.create"
PROJECT_GET = "project.get"
PROJECT_LIST = "project.list"
PROJECT_SET_QUOTA = "project.set_quota"
PROJECT_REMOVE = "project.remove"
PROJECT_ISSUE = "project.issue_credential"
PROJECT_REVOKE = "project.revoke_credential"
SQL = "query.sql"
PARQUET = "query.parquet"
CANCEL = "query.cancel"
HISTORY = "query.history"
PAYLOAD = "query.payload"
STEPS = "query.steps"
FOLLOW = "query.follow"
SAVEPOINTS = "query.savepoints"
STATE = "query.state"

AUTH_CONFIG = "gate.roll"
"""Where account sync asks accounting for the `AuthConfig`."""
BACKPRESSURE = "room"
"""Where control hosts send every writer, nodes included, a `ShortageNotice` about the log."""


def node_call(node: str, verb: str) -> str:
    """A call that goes straight to the node that holds a sandbox."""
    return f"node.{node}.{verb}"


def public(call: str) -> str:
    return f"dsec.{call}"


def served(call: str, project: str = "*") -> str:
    """The subject on which a project's call arrives in the platform's account."""
    return f"api.{project}.{call}"


def project_of(subject: str) -> str:
    """The project whose call arrived on this subject."""
    return subject.split(".", 2)[1]


def public_events(kind: str = ">") -> str:
    return f"dsec.events.{kind}"


def republished(project: str, kind: str = ">") -> str:
    """Where the platform publishes what a project receives on `public_events`."""
    return f"events.{project}.{kind}"


def stream(name: str, node: str | None = None) -> str:
    """Where a stream's batches are appended: by the control plane, or by one node."""
    return f"log.{name.lower()}" if node is None else f"log.{name.lower()}.{node}"


def author_of(subject: str) -> str | None:
    """The node that appended on this subject, if it was one."""
    return subject[4:].partition(".")[2] or None


def leader_heartbeat(role: str = "*") -> str:
    """Where the holder of a role sends its heartbeats to the standbys."""
    return f"roles.{role}.holding"


def shutdown(project: str = "*") -> str:
    """Where `dsec down` stops a project's sandboxes, as a client does on `STOP`."""
    return f"shutdown.{project}"


def heartbeat(node: str = "*") -> str:
    return f"nodes.{node}.heartbeat"


def assignments(node: str) -> str:
    """Where a node receives its `Assignments`."""
    return f"nodes.{node}.orders"


def stored(node: str = "*") -> str:
    """Where a node sends `SnapshotStored`."""
    return f"nodes.{node}.stored"


def reserve(node: str = "*") -> str:
    """Where a node sends `ReserveSpace`."""
    return f"nodes.{node}.reserve"


def holds(node: str = "*") -> str:
    """Where a node sends an `AttemptRef`. The answer is `{}` only if that attempt is current."""
    return f"nodes.{node}.holds"


def trajectory(node: str = "*") -> str:
    """Where a node sends `ReadTrajectory`."""
    return f"nodes.{node}.trajectory"


def reconcile(node: str = "*") -> str:
    return f"nodes.{node}.reconcile"


def inspect(node: str = "*") -> str:
    return f"nodes.{node}.inspect"


def claim(node: str = "*") -> str:
    return f"nodes.{node}.claim"


def own_node_info(node: str = "*") -> str:
    """Where a node's host asks for its own `NodeInfo`."""
    return f"nodes.{node}.standing"


def leave(node: str = "*") -> str:
    return f"nodes.{node}.leave"


def published_by(node: str) -> list[str]:
    """Every subject that a node publishes on, replies aside."""
    calls = heartbeat, stored, reserve, reconcile, inspect, claim, own_node_info, leave
    return [stream("*", node), *(subject(node) for subject in (*calls, holds, trajectory))]
