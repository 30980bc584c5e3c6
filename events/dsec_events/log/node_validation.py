"""Validates what nodes append to the log. Every reader passes each message through here.

The server identifies a message's author, who may be faulty or hostile. So a node's message counts
only if all of it is readable and authorized, and nothing in one stops a reader. A new kind or
version that nodes write therefore needs new `RULES`, at which old readers do stop.
"""

from collections.abc import Sequence

from dsec_events.log.appender import BATCH_BYTES
from dsec_events.log.stream import Record
from dsec_events.model import events as ev
from dsec_events.model.decoding import UnreadableLog, decode_events
from dsec_events.model.recovery import Takeover, decode_takeovers
from dsec_events.model.savepoints import Savepoint, decode_savepoints
from dsec_events.model.state import node_role
from dsec_events.model.steps import Step, decode_steps, payloads_of

MAX_EVENT_BYTES = 2 * BATCH_BYTES
"""The limit on a node's message. Services quote it in their own events, which must fit too."""
_MAX_QUOTED = 200

_NODE_EVENTS = frozenset(
    {ev.NodeJoined, ev.Metered, ev.LayerLoaded, ev.VolumesDeleted, ev.Blocked}
    | {ev.Started, ev.Paused, ev.Resumed, ev.Refused, ev.Failed, ev.Stopped, ev.Lost}
    | {ev.MainChanged, ev.MainFailed, ev.Recovering, ev.NetworkJoined, ev.NetworkLeft}
)


def events_of(record: Record) -> Sequence[ev.Event]:
    """Decode a message's events. The fold checks later that the sandboxes are the node's own."""
    if (node := record.node) is None:
        return decode_events(record.data)

    def disregarded(why: str) -> list[ev.Event]:
        return [ev.Disregarded(node, why, at=record.microseconds / 1e6)]

    if len(record.data) > MAX_EVENT_BYTES:
        return disregarded(f"it has over {MAX_EVENT_BYTES:,} bytes")
    try:
        events = decode_events(record.data)
    except UnreadableLog as error:
        return disregarded(str(error)[:_MAX_QUOTED])
    writer = f"{node_role(node)}/"
    for event in events:
        if type(event) not in _NODE_EVENTS:
            return disregarded(f"a node does not write `{event.kind}`")
        if getattr(event, "node", None) != node or not event.writer.startswith(writer):
            return disregarded(f"its `{event.kind}` speaks for another")
    return events


def steps_of(record: Record) -> list[Step]:
    """Decode a message's steps. The projection checks that the sandboxes are the node's own."""
    if record.node is None:
        return decode_steps(record.data)
    try:
        steps = decode_steps(record.data)
    except UnreadableLog:
        return []
    return [step for step in steps if step.node == record.node and not _has_nested_masks(step)]


def savepoints_of(record: Record) -> list[Savepoint]:
    """Decode a message that `holds_savepoints`, as `steps_of` does the others."""
    try:
        return [each for each in decode_savepoints(record.data) if each.node == record.node]
    except UnreadableLog:
        return []


def takeovers_of(record: Record) -> list[Takeover]:
    """Decode a message that `holds_takeovers`, as `steps_of` does the others."""
    try:
        return [each for each in decode_takeovers(record.data) if each.node == record.node]
    except UnreadableLog:
        return []


def _has_nested_masks(step: Step) -> bool:
    """Whether a mask table has a table itself. Deeply nested ones decode, but fail to encode."""
    return any(each.masked and each.masked.masked for each in payloads_of(step))
