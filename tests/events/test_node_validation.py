"""What readers make of a node's messages."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec_events.api import wire
from dsec_events.fold.apply import fold
from dsec_events.fold.verdicts import SetAside
from dsec_events.log.node_validation import MAX_EVENT_BYTES, events_of, steps_of
from dsec_events.log.stream import Record
from dsec_events.model import events as ev
from dsec_events.model import steps
from dsec_events.model.decoding import UnreadableLog
from dsec_events.model.spec import Capacity, Usage
from dsec_events.model.state import State

OWN = {"writer": "node:n/1", "n": 2}
CAPACITY = Capacity(backends=("container",), cpus=1, memory_mb=1, disk_mb=1, sandboxes=1)
STOPPED = wire.encode(ev.Stopped("p", "a", "n", 1, Usage(), **OWN))


def validated(data, node="n"):
    return events_of(Record(1, data, 0, node))


def step(node="n", content=steps.Payload(0)):  # noqa: B008
    action = steps.Write(path="/f", content=content)
    return steps.Step(
        project="p",
        sandbox_id="a",
        serial=1,
        node=node,
        step=0,
        id="s",
        started_at=1,
        action=action,
    )


@pytest.mark.parametrize(
    "event",
    [
        ev.RoleClaimed("placement", 0, **OWN),
        ev.RulesAnnounced(ev.RULES + 1, "log", **OWN),
        ev.NodeAdded("n", "hash", **OWN),
        ev.NodeUndrained("n", **OWN),
        ev.Graded("p", "a", "g", 1.0, **OWN),
        ev.NodeJoined("other", CAPACITY, **OWN),
        ev.Started("p", "a", "other", 1, **OWN),
        ev.Started("p", "a", "n", 1, writer="node:nn/1"),
        ev.Started("p", "a", "n", 1, writer="placement/1", n=1 << 60),
        ev.Refused("p", "a", "n", 1, "x" * MAX_EVENT_BYTES, **OWN),
    ],
    ids=lambda event: event.kind,
)
def test_a_message_counts_only_if_the_node_may_write_all_of_it(event):
    data = STOPPED + b"\n" + wire.encode(event)
    assert validated(data, None) == [*validated(STOPPED), event]
    (placeholder,) = validated(data)
    assert fold(state := State(), placeholder).set_aside is SetAside.NOT_ITS_OWN
    assert state == State()


@pytest.mark.parametrize(
    "change", [{"v": 2}, {"kind": "new"}, {"at": 1e300}, {"usage": {"cpu_seconds": 1e308}}]
)
def test_what_stops_a_reader_does_not_if_a_node_wrote_it(change):
    data = json.dumps(json.loads(STOPPED) | change).encode()
    with pytest.raises(UnreadableLog):
        validated(data, None)
    assert [event.kind for event in validated(data)] == ["disregarded"]


@given(st.integers(0, len(STOPPED)), st.binary(max_size=8) | st.just(b'"x":' + b"[" * 100_000))
def test_no_damage_stops_a_reader(at, noise):
    state = State()
    for event in validated(STOPPED[:at] + noise + STOPPED[at:]):
        assert event.node == "n"
        assert wire.encode(fold(state, event).event)
    line = wire.encode(step())
    found = steps_of(Record(1, line[:at] + noise + line[at:], 0, "n"))
    assert {each.node for each in found} <= {"n"}


def test_a_node_cannot_invent_a_project():
    state = State()
    fold(state, ev.NodeJoined("n", CAPACITY, writer=OWN["writer"]))
    assert fold(state, ev.Metered("a b\r\n", "n", (), **OWN)).set_aside is SetAside.UNKNOWN


def test_a_node_records_steps_in_its_own_name_only():
    nested = steps.Payload(0, masked=steps.Payload(0, masked=steps.Payload(0)))
    written = [step("other"), step(content=nested), step()]
    data = b"\n".join(map(wire.encode, written))
    assert steps_of(Record(1, data, 0)) == written
    assert steps_of(Record(1, data, 0, "n")) == [step()]


def test_what_is_disregarded_has_the_servers_time():
    (event,) = events_of(Record(1, b"noise", 0, "n", microseconds=1_700_000_000_500_000))
    assert event.at == 1_700_000_000.5
