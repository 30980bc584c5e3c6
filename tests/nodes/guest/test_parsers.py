"""Both sides of the wire, given what the other side should never send."""

import asyncio
import contextlib
import socket
import struct
import subprocess
import tarfile
from dataclasses import astuple, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec_events.model.spec import MAX_AMOUNT
from dsec_nodes.guest import (
    BadProgram,
    File,
    InitClient,
    InitViolation,
    Program,
    applets,
    channel,
    wire,
)

HERE = Path(__file__).parent
SOURCES = HERE.parents[2] / "nodes/native/init"
ROUNDS = 20_000
seeded = settings(derandomize=True, deadline=None, max_examples=300)

PROGRESS = (
    struct.pack("<BHQBHHQB", 1, 3 << 8, 5, 0, 0, 0, 0, 1)
    + (struct.pack("<QQIB", 2, 5, 3, 1) + b"out")
    + struct.pack("<QQIB", 0, 0, 0, 1)
)
ENTRY = struct.pack("<IIIQqHH", 0o120777, 0, 0, 1, 0, 4, 1) + b"linkt"


@st.composite
def damaged(draw, sample):
    data = bytearray(sample)
    for _ in range(draw(st.integers(0, 3))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))]) + draw(st.binary(max_size=1))


def test_the_samples_are_sound():
    progress = wire.decode_progress(PROGRESS, 2, 0, 8)
    assert (progress.stdout.data, progress.exit.exit_code, progress.done) == (b"out", 3, True)
    assert applets.parse_entries(ENTRY)[0].target == "t"


@seeded
@given(damaged(PROGRESS) | st.binary())
def test_progress_is_consistent_or_a_violation(body):
    with contextlib.suppress(InitViolation):
        progress = wire.decode_progress(body, 2, 0, 8)
        for chunk in (progress.stdout, progress.stderr):
            assert len(chunk.data) <= 8
            assert chunk.end == chunk.size if chunk.last else chunk.end <= chunk.size
        assert progress.exit is None or 0 <= progress.exit.exit_code <= 255


@seeded
@given(damaged(ENTRY * 2) | st.binary())
def test_entries_are_bounded_or_a_violation(output):
    with contextlib.suppress(InitViolation):
        entries = applets.parse_entries(output)
        assert sum(32 + len(entry.name) for entry in entries) <= len(output)


@seeded
@given(damaged(wire.REFUSAL.pack(16, 0x5412, 1) * 2) | st.binary())
def test_refusals_are_short_words_or_a_violation(body):
    with contextlib.suppress(InitViolation):
        for refusal in wire.decode_refusals(body):
            assert refusal.detail.replace("_", "").isalnum()
            assert len(refusal.detail) < 40


@seeded
@given(damaged(wire.TIMES.pack(5, 3)) | st.binary())
def test_times_are_bounded_or_a_violation(body):
    with contextlib.suppress(InitViolation):
        times = wire.decode_times(body)
        assert 0 <= min(astuple(times)) <= max(astuple(times)) <= MAX_AMOUNT


@pytest.mark.parametrize(
    "program",
    [
        Program([]),
        Program("a\0b"),
        Program("\ud800"),
        Program("true", env={"A=": "b"}),
        Program("true", timeout=float("nan")),
        Program("true", max_output=-1),
        Program("true", tty=(1 << 16, 1)),
        Program(["x" * wire.MAX_STRINGS]),
    ],
)
def test_what_cannot_be_sent_is_refused(program):
    with pytest.raises(BadProgram):
        wire.encode_spawn(1, program, b"", 0, 0)


@pytest.mark.parametrize(
    "answer",
    [
        wire.HEADER.pack(0, 99, 0),
        wire.HEADER.pack(1 << 31, 2, 0),
        wire.HEADER.pack(0, 2, 77),
        wire.HEADER.pack(3, 2, 0) + b"abc",
        wire.HEADER.pack(30, 2, 0) + b"abc",
    ],
    ids=["unasked", "huge", "unknown status", "malformed", "stalled"],
)
async def test_a_hostile_init_is_cut_off(answer, monkeypatch):
    ours, theirs = socket.socketpair()
    closed = []
    with theirs:
        greeting = asyncio.create_task(InitClient.attach(ours))
        theirs.setblocking(False)
        await asyncio.get_running_loop().sock_recv(theirs, 100)
        theirs.send(wire.HEADER.pack(4, 1, 0) + wire.HELLO.pack(wire.VERSION))
        guest = await greeting
        guest.watch(closed.append)
        monkeypatch.setattr(channel, "STALL_SECONDS", 0.1)
        theirs.send(answer)
        for _ in range(2):
            with pytest.raises(InitViolation):
                await guest.poll(1)
    assert [type(error) for error in closed] == [InitViolation]


@pytest.fixture(scope="module")
def fuzz(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{SOURCES}"]
    sources = [HERE / "fuzz.c", SOURCES / "wire.c", SOURCES / "tar.c"]
    subprocess.run(["gcc", *flags, "-o", folder / "fuzz", *sources], check=True)

    def run(parser, samples):
        paths = [folder / f"{parser}-{number}" for number in range(len(samples))]
        for path, sample in zip(paths, samples, strict=True):
            path.write_bytes(sample)
        # Older sanitizers crash at random under a new kernel's address randomisation.
        command = ["setarch", "-R", folder / "fuzz", parser, str(ROUNDS), *paths]
        return int(subprocess.check_output(command)) / (ROUNDS * len(samples))

    return run


def test_the_init_parses_damaged_requests_safely(fuzz):
    program = Program(["a", "b"], env={"K": "v"}, user="u", timeout=1)
    files = [File("a", b"content", 0o755), File("b/c", b"", 0)]
    bodies = {
        wire.Op.SPAWN: wire.encode_spawn(1, program, b"in", 10, 1),
        wire.Op.SPAWN_TIMED: wire.encode_spawn(1, replace(program, backstop=9), b"in", 10, 1),
        wire.Op.SPAWN_WITH_FILES: wire.encode_spawn(1, replace(program, files=files), b"in", 10, 1),
        wire.Op.EXPIRE: wire.encode_expire(1, 2),
        wire.Op.POLL: wire.POLL.pack(1, 2, 3, 4, 5, 1),
        wire.Op.FEED: wire.FEED.pack(1, 2, 3, 1) + b"data",
        wire.Op.RESIZE: wire.RESIZE.pack(1, 2, 3),
    }
    assert 0.1 < fuzz("request", [bytes([op]) + body for op, body in bodies.items()]) < 0.9


def test_the_init_reads_damaged_archives_safely(fuzz):
    def sample(name, target):
        member = tarfile.TarInfo(name)
        member.type, member.linkname, member.mtime = tarfile.LNKTYPE, target, -1
        return member.tobuf(tarfile.GNU_FORMAT) + bytes(512)

    samples = [sample("a/.x/b", "t"), sample("x./" * 60, "t" * 200), sample("n" * 4095, "t")]
    assert 0.1 < fuzz("tar", samples) < 0.9


@seeded
@given(damaged(b"aone\0dtwo/three\0") | st.binary())
def test_events_are_whole_or_a_violation(output):
    with contextlib.suppress(InitViolation):
        events, size = applets.parse_events(output)
        assert (len(events), size) == (output.count(0), output.rfind(0) + 1)


@seeded
@given(damaged((ENTRY + b"user.a\0b\0\0") * 2) | st.binary())
def test_attributes_are_text_or_a_violation(output):
    with contextlib.suppress(InitViolation):
        for entry in applets.parse_entries(output, attributes=True):
            assert "\0" not in "".join([*entry.attributes, *entry.attributes.values()])
