import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsec.grading import parse_reward


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_every_finite_number_is_read_as_it_was_printed(number):
    assert parse_reward(f" {number}\n".encode()) == number


@given(st.binary(max_size=8) | st.text("019.e+-_ \n", max_size=8).map(str.encode))
def test_anything_else_is_finite_or_nothing(content):
    assert (reward := parse_reward(content)) is None or math.isfinite(reward)


@pytest.mark.parametrize("text", ["", "nan", "inf", "1e999", "1_0", "0x1", "1 1", "0\n1", "\u0661"])
def test_what_python_or_a_loose_reader_would_take_is_refused(text):
    assert parse_reward(text.encode()) is None
