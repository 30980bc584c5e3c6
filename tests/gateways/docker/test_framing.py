"""Lines and detach keys, however their bytes are cut into chunks."""

import random

import pytest

from dsec import InvalidRequest
from dsec_gateways.docker.framing import MAX_LINE_BYTES, DetachKeys, split_lines


def test_lines_are_whole_or_of_the_longest_size():
    rng = random.Random(1)
    for _ in range(100):
        sizes = rng.choices([0, 5, MAX_LINE_BYTES - 1, MAX_LINE_BYTES, 40_000], k=rng.randrange(4))
        lines, rest = split_lines(data := b"\n".join(b"x" * size for size in sizes))
        assert b"".join(lines) + rest == data
        assert all(line.endswith(b"\n") or len(line) == MAX_LINE_BYTES for line in lines)
        assert max(map(len, [*lines, rest + b"x"])) <= MAX_LINE_BYTES


def test_input_before_the_keys_passes():
    rng = random.Random(2)
    for _ in range(500):
        data = bytes(rng.choices(b"\x10\x11a", k=10)) + b"z"
        keys, passed, at = DetachKeys("ctrl-p,ctrl-p,a"), b"", 0
        while at < len(data) and not keys.were_pressed:
            passed += keys.filter(data[at : (at := at + rng.randrange(1, 4))])
        assert passed == data.partition(b"\x10\x10a")[0]


@pytest.mark.parametrize("text", ["ctrl-", "ab", "a,,b", "é"])
def test_unknown_keys_are_refused(text):
    with pytest.raises(InvalidRequest, match="Invalid detach keys"):
        DetachKeys(text)
