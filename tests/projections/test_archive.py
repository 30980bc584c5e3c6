"""The archiver and the readers of what it purged, on a real server and a real store."""

import asyncio
import io
import math
from contextlib import aclosing

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec_cluster import stream_snapshots
from dsec_events.api import subjects
from dsec_events.log import checkpoint
from dsec_events.log.archive import Archive, Folder, Message
from dsec_events.log.stream import EVENTS, TRAJECTORIES, Stream
from dsec_events.model.decoding import UnreadableLog
from dsec_events.model.errors import Unavailable
from dsec_events.model.state import State
from dsec_events.transport.bus import Bus
from dsec_layers.limits import StoreLimits
from dsec_layers.location import open_store
from dsec_layers.store import FolderStore
from dsec_projections import archivefile
from dsec_projections.archiver import KEPT_CHECKPOINTS, Archiver, Retention
from tests.nats_server import NatsServer

TINY = Retention(keep_seconds=10**9, keep_bytes=4000)


class Log:
    """A stream of which each file of the archive takes 4 messages, and 12 to 16 stay."""

    def __init__(self, bus, name, store, scratch):
        self.bus, self.store, self.scratch = bus, store, scratch
        self.stream = Stream(bus, name, Archive(store, archivefile.decode))
        self.sent = []

    async def append(self, count):
        for _ in range(count):
            n = len(self.sent)
            node, data = ("n1" if n % 2 else None), bytes([n % 256]) * 240
            await self.bus.exchange(subjects.stream(self.stream.name, node), data, patience=10)
            self.sent.append((node, data))

    async def records(self, after=0):
        async with aclosing(self.stream.follow(after)) as records:
            return [await anext(records) for _ in self.sent[after:]]

    async def read(self):
        return [(each.node, each.data) for each in await self.records()]

    async def checkpoint(self):
        (last,) = await self.records(len(self.sent) - 1)
        checkpoint.save(self.scratch / "saved", State(serial=last.sequence), last)
        return (self.scratch / "saved").read_bytes()

    async def archive(self):
        await Archiver(self.stream, TINY, self.checkpoint).archive()

    async def first(self):
        return (await self.stream.info()).first

    def files(self, kind="parquet"):
        return sorted(self.store.root.glob(f"v1/archive/*/*.{kind}"))


@pytest.fixture
async def log(nats_url, tmp_path):
    bus = await Bus.connect(nats_url)
    made = Log(bus, EVENTS, FolderStore(tmp_path / "store"), tmp_path)
    await made.stream.ensure()
    await made.append(25)
    yield made
    await bus.close()


@settings(max_examples=10)
@given(st.lists(st.tuples(st.text(), st.integers(0, 1 << 55), st.binary()), min_size=1))
def test_a_file_gives_back_any_messages(rows):
    messages = [Message(n, *row) for n, row in enumerate(rows, 1)]
    assert archivefile.decode(archivefile.encode(messages)) == messages


def test_a_file_of_a_later_format_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(archivefile, "FORMAT", 2)
        data = archivefile.encode([Message(1, "log.events", 0, b"")])
    with pytest.raises(UnreadableLog, match=r"format 2.*Upgrade"):
        archivefile.decode(data)


async def test_two_archivers_write_each_message_once_and_a_reader_sees_no_change(log):
    before = await log.records()
    await asyncio.gather(log.archive(), log.archive())
    assert await log.first() == 13
    assert await log.records() == before
    assert await log.stream.message(6) == log.sent[5][1]
    assert await log.stream.message(26) is None
    with duckdb.connect() as own:
        rows = own.execute("SELECT sequence FROM read_parquet(?)", [[*map(str, log.files())]])
        assert rows.fetchall() == [(n,) for n in range(1, 13)]


async def test_a_reader_that_a_purge_overtakes_goes_on_in_the_archive(log, monkeypatch):
    monkeypatch.setattr("dsec_events.log.stream._PULL_MESSAGES", 2)
    monkeypatch.setattr("dsec_events.log.stream._PULL", b'{"batch": 2}')
    async with aclosing(log.stream.follow(0)) as records:
        received = [await anext(records)]
        await log.archive()
        received += [await anext(records) for _ in range(24)]
    assert [(each.node, each.data) for each in received] == log.sent


@pytest.mark.parametrize("step", ["put_range", "messages", "put_checkpoint", "read"])
async def test_a_crash_at_any_step_purges_nothing_and_the_next_run_finishes(log, monkeypatch, step):
    real = getattr(Folder, step)

    def crash(*arguments):
        real(*arguments)
        raise InterruptedError

    monkeypatch.setattr(Folder, step, crash)
    with pytest.raises(InterruptedError):
        await log.archive()
    monkeypatch.undo()
    assert await log.first() == 1
    await log.archive()
    assert (await log.first(), len(log.files()), await log.read()) == (13, 3, log.sent)


async def test_nothing_is_purged_unless_it_reads_back(log, monkeypatch):
    put = log.store.put_archived
    monkeypatch.setattr(log.store, "put_archived", lambda path, data: put(path, data[:-1]))
    with pytest.raises(UnreadableLog, match="damaged"):
        await log.archive()
    monkeypatch.undo()
    assert await log.first() == 1
    await log.archive()
    assert await log.read() == log.sent


async def test_nothing_is_purged_that_no_checkpoint_is_past(log):
    stale = await log.checkpoint()
    await log.append(25)

    async def cannot_save():
        return stale

    with pytest.raises(Unavailable, match="checkpoint past message 28"):
        await Archiver(log.stream, TINY, cannot_save).archive()
    assert await log.first() == 25


async def test_a_reader_starts_from_the_latest_intact_checkpoint_of_the_store(log, tmp_path):
    behind = await log.checkpoint()
    for _ in range(3):
        await log.append(16)
        await log.archive()
    assert len(log.files("gz")) == KEPT_CHECKPOINTS
    path = tmp_path / "ours"

    async def resumed(up_to=math.inf):
        state, sequence = await checkpoint.resume(path, log.stream, up_to)
        assert state.serial == sequence or not sequence
        return sequence

    assert await resumed() == 73
    assert [await resumed(72), await resumed(1)] == [57, 0]
    path.write_bytes(behind)
    log.files("gz")[-1].write_bytes(behind)
    assert await resumed() == 57
    path.write_bytes(behind)
    log.files("gz")[0].unlink()
    assert await resumed() == 25


async def test_a_missing_or_damaged_file_stops_a_reader_and_is_named(log):
    await log.archive()
    path = log.files()[1]
    path.write_bytes(path.read_bytes().replace(b"log.events", b"log.Events") + b"!")
    with pytest.raises(UnreadableLog, match=f"{path.name} in .* is damaged. Restore"):
        await log.read()
    path.unlink()
    with pytest.raises(UnreadableLog, match=r"message 5 of the stream EVENTS .* no file with it"):
        await log.read()


async def test_what_a_restored_log_never_had_is_set_aside(log):
    folder = log.stream.folder(await log.stream.info(), 1)
    lost = [Message(n, "log.events", 0, b"lost") for n in range(3, 7)]
    folder.put_range(3, 6, archivefile.encode(lost))
    await log.archive()
    assert await log.read() == log.sent
    assert [archivefile.decode(path.read_bytes()) for path in log.files("aside")] == [lost]


async def test_a_file_that_is_set_aside_takes_no_purged_message_along(log):
    folder = log.stream.folder(await log.stream.info(), 1)
    true = [
        Message(each.sequence, subjects.stream(EVENTS, each.node), each.microseconds, each.data)
        for each in (await log.records())[:4]
    ]
    folder.put_range(1, 5, archivefile.encode([*true, Message(5, "log.events", 0, b"lost")]))
    await log.archive()
    assert len(log.files("aside")) == 1
    assert await log.read() == log.sent


async def test_a_restored_log_and_its_original_keep_their_own_pasts_in_one_store(log, tmp_path):
    await log.archive()
    taken = await stream_snapshots.download(log.bus, EVENTS, snapshot := io.BytesIO())
    (server := NatsServer(tmp_path / "other")).start()
    bus = await Bus.connect(server.url)
    try:
        await stream_snapshots.upload(bus, EVENTS, taken, io.BytesIO(snapshot.getvalue()))
        server.kill()
        server.start()
        restored = Log(bus, EVENTS, log.store, tmp_path)
        restored.sent = list(log.sent)
        assert (await checkpoint.resume(tmp_path / "fetched", restored.stream))[1] == 25
        for each in (log, restored):
            await each.append(25)
        before = [await each.records() for each in (log, restored)]
        for each in (log, restored):
            await each.archive()
        assert (await restored.first(), log.files("aside")) == (37, [])
        assert [await each.records() for each in (log, restored)] == before
    finally:
        await bus.close()
        server.kill()


@pytest.mark.slow
async def test_the_archive_may_be_on_s3(log, s3, tmp_path):
    store = open_store(tmp_path / "local", s3.bucket("archive"))
    steps = Log(log.bus, TRAJECTORIES, store, tmp_path)
    await steps.stream.ensure()
    await steps.append(25)
    await steps.archive()
    assert (await steps.first(), await steps.read()) == (13, steps.sent)


@pytest.mark.parametrize("kind", ["folder", "s3"])
@pytest.mark.slow
async def test_a_full_archive_takes_no_more_and_no_message_is_lost(log, kind, request, tmp_path):
    if kind == "s3":
        store = open_store(tmp_path / "local", request.getfixturevalue("s3").bucket("bounded"))
        log.store, log.stream.archive = store, Archive(store, archivefile.decode)
    await log.append(100)
    log.store.limits = StoreLimits(archive_bytes=8000)
    with pytest.raises(Unavailable, match=r"raise `log\.archive_mb`"):
        await log.archive()
    stopped_at = await log.first()
    assert (stopped_at > 1, await log.read()) == (True, log.sent)
    log.store.limits = StoreLimits()
    await log.archive()
    assert (await log.first() > stopped_at, await log.read()) == (True, log.sent)
