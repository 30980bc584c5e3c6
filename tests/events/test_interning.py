from hypothesis import given
from hypothesis import strategies as st

from dsec_events.api import wire
from dsec_events.model import interning
from dsec_events.model.interning import intern
from dsec_events.model.spec import Image, Spec

PAIRS = st.dictionaries(st.sampled_from("abc"), st.sampled_from("xy"))
SPECS = st.builds(
    Spec,
    image=st.sampled_from(["a", "b"]),
    job=st.sampled_from([None, "job"]),
    labels=PAIRS,
    env=PAIRS,
)


def decoded(**fields):
    return wire.decode_call(wire.encode(fields), Spec)


@given(st.lists(SPECS))
def test_a_spec_keeps_its_values_and_their_order(specs):
    assert [wire.encode(intern(each)) for each in specs] == list(map(wire.encode, specs))


def test_equal_specs_are_one_object_and_similar_ones_share_their_other_fields(monkeypatch):
    monkeypatch.setattr(interning, "_remembered", {})
    first, other, again = (
        intern(decoded(image="base", job="a long job", hide=["/tests"], labels={"task": task}))
        for task in ("one", "two", "one")
    )
    assert first is again
    assert other.labels == {"task": "two"}
    for name in ("image", "job", "hide", "env"):
        assert getattr(first, name) is getattr(other, name)


def test_few_values_are_remembered():
    for number in range(3 * interning.MAX_REMEMBERED):
        intern(Image(layers=(str(number),)))
    assert len(interning._remembered) <= interning.MAX_REMEMBERED
