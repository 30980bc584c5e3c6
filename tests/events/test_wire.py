import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec_events.api import wire
from dsec_events.api.control_calls import Create
from dsec_events.model import events as ev
from dsec_events.model.decoding import UnreadableLog, decode_events
from dsec_events.model.errors import BY_CODE, Error, InvalidRequest, Problem
from tests.events.logs import line, random_log

LOG = b"".join(map(line, random_log(1, length=40)))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@given(st.text(), st.binary())
def test_a_message_and_its_body_come_back_as_they_were(text, body):
    head, rest = wire.split(wire.encode({"text": text}, body))
    assert (wire.decode_reply(head, dict), bytes(rest)) == ({"text": text}, body)


@given(st.sampled_from([*BY_CODE, "from_the_future"]), st.text())
def test_an_error_keeps_its_code_class_and_reason(code, text):
    with pytest.raises(BY_CODE.get(code, Error)) as caught:
        wire.decode_reply(wire.encode(Problem(code, text, "why").exception()), dict)
    assert caught.value.problem() == Problem(code, text, "why")


@given(st.sampled_from([*Create.__struct_fields__, "unknown"]), values)
def test_a_create_is_fit_for_the_log_or_is_refused(field, value):
    with suppress(InvalidRequest):
        asked = wire.decode_call(json.dumps({"image": "i", field: value}).encode(), Create)
        event = ev.Requested("p", "a", asked.spec(), asked.count)
        assert field != "unknown"
        assert decode_events(line(event)) == [event]


@given(st.binary() | st.just(b"[" * 100_000))
def test_noise_is_an_invalid_request(noise):
    with pytest.raises(InvalidRequest):
        wire.decode_call(noise, Create)


@settings(max_examples=10)
@given(st.integers())
def test_events_come_back_as_they_were(seed):
    events = random_log(seed)
    assert decode_events(b"".join(map(line, events))) == events


@given(st.integers(0, len(LOG)), st.binary(min_size=1, max_size=3))
def test_a_damaged_batch_is_read_whole_or_not_at_all(at, noise):
    with suppress(UnreadableLog):
        assert len(decode_events(LOG[:at] + noise + LOG[at:])) == 40
