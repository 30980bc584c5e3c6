"""Every metric of dsec. A process serves those that it has used.

The names are public, and docs/monitoring.md lists them. A label's values are the platform's own
words: never an id, a name or any other text that a user chose.
"""

import time

import msgspec

from dsec_events.api import node_verbs, subjects, wire
from dsec_events.model.errors import Error
from dsec_events.telemetry.instruments import OTHER, Counter, Gauge, Histogram, Metric

# The cluster, as the log has it

EVENTS = Counter("dsec_events_total", "Events, by what the fold made of them.", "kind", "verdict")
SANDBOXES = Gauge("dsec_sandboxes", "Sandboxes that have not ended.", "state")
ENDED = Counter("dsec_sandboxes_ended_total", "Sandboxes that have ended.", "reason")
CREATE_SECONDS = Histogram("dsec_create_seconds", "From a request to its start.", "backend")
STAGE_SECONDS = Histogram("dsec_create_stage_seconds", "The stages of a create.", "stage")
NODES = Gauge("dsec_nodes", "Nodes that have joined.", "state")

# Calls, and the log

CALLS = Counter("dsec_calls_total", "Calls that were answered.", "call", "code")
CALL_SECONDS = Histogram("dsec_call_seconds", "From a call's arrival to its answer.", "call")
LOG_LAG = Gauge("dsec_log_lag_messages", "Messages that a reader has yet to take in.", "stream")
LOG_BACKLOG = Gauge("dsec_log_backlog_bytes", "Written, and not yet acknowledged.", "stream")
APPEND_SECONDS = Histogram("dsec_log_append_seconds", "Until a batch is acknowledged.", "stream")

# A node

STEPS = Counter("dsec_steps_total", "Commands and other steps that ended.", "kind", "outcome")
COMMAND_SECONDS = Histogram("dsec_command_seconds", "How long commands ran.", "backend")
NODE_SANDBOXES = Gauge("dsec_node_sandboxes", "The sandboxes that a node holds.", "state")
NODE_MEMORY = Gauge("dsec_node_memory_bytes", "A node's memory.", "kind")
NODE_CPUS = Gauge("dsec_node_cpus", "The CPUs that a node has, and that were asked for.", "kind")
NODE_PRESSURE = Gauge("dsec_node_pressure_bytes", "The memory that a node wants freed.")
NODE_STALLED = Gauge("dsec_node_stalled_ratio", "The part of 10 s that all work waited for memory.")
NODE_DISK_FREE = Gauge("dsec_node_disk_free_bytes", "Free space under a node's folder.")
NODE_REFUSING = Gauge("dsec_node_refusing", "1 while a node would refuse any sandbox.")
NODE_REFUSALS = Counter("dsec_node_refusals_total", "Sandboxes that a node refused.", "reason")

# A node's cache of a shared store

CACHE_READS = Counter("dsec_cache_reads_total", "Reads of layers.", "result")
CACHE_FETCHED = Counter("dsec_cache_fetched_bytes_total", "What was fetched from the store.")
CACHE_FETCH_SECONDS = Histogram("dsec_cache_fetch_seconds", "How long the store took to answer.")
CACHE_SIZE = Gauge("dsec_cache_bytes", "The cache on disk.", "kind")

# The supervisor

RESTARTS = Counter("dsec_restarts_total", "Processes that died, and were started again.", "child")
UP = Gauge("dsec_up", "1 if a process runs and, unless it is nats, gave its metrics.", "child")

ALL = tuple(each for each in globals().values() if isinstance(each, Metric))

_CALL_NAMES = frozenset(
    name
    for name in vars(subjects).values()
    if isinstance(name, str) and "." in name and name.partition(".")[0] in subjects.FAMILIES
)


def record_call(subject: str, reply: bytes, began: float) -> None:
    """Count a call that arrived on `subject` when the monotonic clock read `began`."""
    name = _name_of(subject)
    CALLS.series[name, _code_of(reply) if wire.is_failure(reply) else "ok"].value += 1
    CALL_SECONDS.series[name,].observe(time.monotonic() - began)


def _name_of(subject: str) -> str:
    prefix, _, name = subject.split(".", 2)
    if prefix == "scoped":
        return prefix
    if prefix == "direct":
        name = name.split(".", 2)[2]
    if name in _CALL_NAMES:
        return name
    verb = name.rpartition(".")[2]
    return f"node.{verb}" if name.startswith("node.") and verb in node_verbs.BY_VERB else OTHER


def _code_of(failure: bytes) -> str:
    """A failed reply's error code. A query's process writes its own reply, so it is untrusted."""
    try:
        wire.decode_reply(failure, object)
    except Error as error:
        return type(error).code
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        pass
    return Error.code
