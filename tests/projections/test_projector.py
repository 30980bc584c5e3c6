import asyncio
import random
import sys
from contextlib import aclosing

import duckdb
import pytest

from benchmarks.day import Day, publish
from dsec_events.api import subjects
from dsec_events.log import checkpoint
from dsec_events.log.appender import Writer
from dsec_events.log.stream import EVENTS, Stream
from dsec_events.model import events as ev
from dsec_events.model.decoding import UnreadableLog
from dsec_events.model.errors import Unavailable
from dsec_events.transport.bus import Bus
from dsec_projections import projector, segments
from dsec_projections.database import Database
from tests.projections.cluster import (
    Cluster,
    admission,
    exited,
    initial_events,
    life,
    start,
    step,
    stop,
)
from tests.waiting import until

SERVE = """
import asyncio, pathlib, sys
from dsec_projections import projector
projector.CHECKPOINT_SECONDS = 0
asyncio.run(projector.serve(sys.argv[1], pathlib.Path(sys.argv[2]), lambda: None))
"""


def busy_day(rng):
    """Lives and steps, each in its own order, shuffled into one another, with repeats."""
    threads = [life(f"s{n}")[: rng.randint(1, 7)] for n in range(8)]
    threads.append(
        [*admission("g", 3), *start("g-1"), ev.Delayed("default", "g", "x"), *stop("g-1")]
    )
    threads[-1] += [ev.Graded("default", "g-1", "x", 1), ev.Blocked("default", "g-1", "n1", "", "")]
    threads += [
        [step(n), step(n, result=exited(1)), step(n, result=exited(2))] for n in range(1, 6)
    ]
    records = []
    while threads := [each for each in threads if each]:
        records.append(rng.choice(threads).pop(0))
        if rng.random() < 0.1:
            records.append(rng.choice(records))
    return records


@pytest.mark.parametrize("batch_bytes", [2000, projector.BATCH_BYTES])
async def test_a_rebuild_gives_the_same_rows(cluster, monkeypatch, batch_bytes):
    monkeypatch.setattr(projector, "CHECKPOINT_SECONDS", 0)
    rng = random.Random(batch_bytes)
    async with cluster.projector():
        for record in busy_day(rng):
            await cluster.append(record)
            if rng.random() < 0.25:
                await cluster.rows("SELECT 1")
        cluster.file.unlink()
        await cluster.append(*life("after-the-deletion"))
        before = await cluster.everything()
    assert (len(before["sandboxes"]), len(before["commands"])) == (12, 5)
    assert not cluster.file.exists()

    monkeypatch.setattr(projector, "BATCH_BYTES", batch_bytes)
    async with cluster.projector():
        assert await cluster.everything() == before


async def test_it_resumes_from_a_checkpoint_behind_the_tables(cluster, monkeypatch):
    await cluster.append(*admission("a"))
    with monkeypatch.context() as patch:
        patch.setattr(projector, "CHECKPOINT_SECONDS", 0)
        async with cluster.projector():
            await cluster.rows("SELECT 1")
    await cluster.append(*start("a"))
    async with cluster.projector():
        await cluster.rows("SELECT 1")
    await cluster.append(*stop("a"))

    saved = checkpoint.read(cluster.folder / "projection.checkpoint")[0].sequence
    starts, follow = [], Stream.follow
    monkeypatch.setattr(Stream, "follow", lambda self, n: starts.append(n) or follow(self, n))
    async with cluster.projector():
        assert await cluster.rows("SELECT state FROM sandboxes") == [["ended"]]
        assert await cluster.rows("SELECT count(*), bool_and(accepted) FROM events") == [[10, True]]
    assert starts == [saved] == [2]


@pytest.mark.parametrize("deleted", [False, True])
async def test_it_survives_kill_9(cluster, deleted):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SERVE, cluster.url, cluster.folder
    )
    try:
        await cluster.append(*admission("a"), step(1))
        assert await cluster.rows("SELECT state FROM sandboxes") == [["admitted"]]
        await cluster.append(*start("a"), *(each for n in range(300) for each in life(f"s{n}")))
        await cluster.bus.publish(subjects.served(subjects.HISTORY, "default"), b'{"id":"a"}', "x")
        await cluster.append(step(1, result=exited()))
    finally:
        process.kill()
        await process.wait()
    if deleted:
        cluster.file.unlink()  # and its write-ahead log stays behind
    async with cluster.projector():
        query = "SELECT state, count(*) FROM sandboxes GROUP BY ALL ORDER BY ALL"
        assert await cluster.rows(query) == [["ended", 300], ["running", 1]]
        assert await cluster.rows("SELECT count(*) FROM events") == [[3 + 5 + 300 * 7]]
        assert await cluster.rows("SELECT outcome FROM commands") == [["exited"]]


async def test_a_start_that_was_cut_short_leaves_no_live_row_behind(cluster, monkeypatch):
    await cluster.append(*admission("a"), *admission("b"))
    async with cluster.projector():
        await cluster.rows("SELECT 1")
    await cluster.append(*start("a"), *start("b"), *stop("b"), *admission("c"))
    with monkeypatch.context() as patch:
        patch.setattr(projector.rows, "of_live", lambda state: 1 / 0)
        with pytest.RaisesGroup(ZeroDivisionError):
            await projector.serve(cluster.url, cluster.folder, lambda: None)
    async with cluster.projector():
        found = await cluster.rows("SELECT id, state FROM sandboxes ORDER BY id")
    assert found == [["a", "running"], ["b", "ended"], ["c", "admitted"]]


async def test_a_call_during_a_rebuild_is_told_how_far_it_is(cluster, monkeypatch):
    for event in life("a"):
        await cluster.append(event)
    stuck, freed, follow = asyncio.Event(), asyncio.Event(), Stream.follow

    async def slowly(stream, after):
        async with aclosing(follow(stream, after)) as records:
            async for record in records:
                if record.sequence == 4:
                    stuck.set()
                    await freed.wait()
                yield record

    monkeypatch.setattr(Stream, "follow", slowly)
    async with cluster.projector():
        await stuck.wait()
        with monkeypatch.context() as patch:
            patch.setattr(projector, "CATCH_UP_SECONDS", 0)
            with pytest.raises(Unavailable, match=r"EVENTS to message 3 of 8, .* about \d+ s"):
                await cluster.rows("SELECT 1")
        freed.set()
        assert await cluster.rows("SELECT state FROM sandboxes") == [["ended"]]


@pytest.mark.parametrize("fault", [None, "torn", "changed", "rebuilt"])
async def test_segments_are_written_ahead_and_survive_a_restart(cluster, monkeypatch, fault):
    def files():
        return set(cluster.folder.glob("segments/*/sandboxes-*"))

    await cluster.append(*life("a"), *admission("b"))
    with monkeypatch.context() as patch:
        patch.setattr(segments, "AHEAD_BYTES", 0)
        patch.setattr(segments, "FULL_BYTES", 0)
        async with cluster.projector():
            await asyncio.to_thread(until, files)
            assert await cluster.rows("SELECT count(*) FROM sandboxes") == [[2]]
    before = files()
    if fault == "torn":
        for file in before:
            file.write_bytes(b"PAR1")
    elif fault == "changed":
        for file in before:
            file.write_bytes(file.read_bytes().replace(b"ended", b"endet"))
    elif fault == "rebuilt":
        cluster.file.unlink()
    await cluster.append(*start("b"), *stop("b"))
    async with cluster.projector():
        found = await cluster.rows("SELECT id, state FROM sandboxes ORDER BY id")
    assert found == [["a", "ended"], ["b", "ended"]]
    assert bool(files() & before) == (fault is None)


async def test_the_fold_accepts_all_of_a_generated_day(nats_url, tmp_path):
    cluster = Cluster(await Bus.connect(nats_url), nats_url, tmp_path / "projector")
    lines = await publish(cluster.bus, Day(300))
    query = """SELECT (SELECT count(*) FROM sandboxes), count(*), bool_and(set_aside IS NULL)
        FROM stored.events"""
    async with cluster.projector():
        assert await cluster.rows(query) == [[300, lines[EVENTS], True]]
    await cluster.bus.close()


async def test_it_survives_a_restart_of_the_server(cluster, nats_server):
    async with cluster.projector():
        await cluster.append(*life("a"))
        await cluster.rows("SELECT 1")
        nats_server.kill()
        nats_server.start()
        await cluster.append(*life("b"))
        assert await cluster.rows("SELECT id FROM sandboxes ORDER BY id") == [["a"], ["b"]]


async def test_a_commit_that_finds_no_memory_is_tried_again(cluster, monkeypatch):
    commit = Database.commit

    async def fail_once(*arguments):
        monkeypatch.setattr(Database, "commit", commit)
        raise duckdb.OutOfMemoryException("a history holds it all")

    monkeypatch.setattr(Database, "commit", fail_once)
    await cluster.append(*life("a"))
    async with cluster.projector():
        with monkeypatch.context() as patch:
            patch.setattr(projector, "CATCH_UP_SECONDS", 0)
            with pytest.raises(Unavailable, match="did not catch up"):
                await cluster.rows("SELECT 1")
        assert await cluster.rows("SELECT count(*), bool_and(accepted) FROM events") == [[10, True]]


async def test_it_stops_if_the_log_is_replaced_under_it(cluster):
    async def replace_the_log():
        async with cluster.projector():
            await cluster.rows("SELECT 1")
            await cluster.bus.exchange(f"$JS.API.STREAM.DELETE.{EVENTS}", b"", patience=5)
            await Stream(cluster.bus, EVENTS).ensure()
            for event in initial_events("log-2"):
                await cluster.append(event)
            await cluster.rows("SELECT 1")

    stops = pytest.RaisesExc(UnreadableLog, match="no longer holds")
    with pytest.RaisesGroup(stops, flatten_subgroups=True):
        await replace_the_log()


async def test_the_projection_of_another_log_is_kept_apart(cluster, caplog):
    await cluster.append(*life("old"))
    async with cluster.projector():
        await cluster.rows("SELECT 1")
    await cluster.bus.exchange(f"$JS.API.STREAM.DELETE.{EVENTS}", b"", patience=5)
    await Stream(cluster.bus, EVENTS).ensure()
    cluster.writer = Writer("test")
    await cluster.append(*initial_events("log-2"))
    await cluster.append(*life("new"))

    async with cluster.projector():
        assert await cluster.rows("SELECT id FROM sandboxes") == [["new"]]
    [aside] = cluster.folder.glob("projection-*.duckdb")
    assert "another log" in caplog.text
    with duckdb.connect(aside) as old:
        assert old.sql("SELECT id, log FROM stored.sandboxes, stored.identity").fetchall() == [
            ("old", "log-1")
        ]


@pytest.mark.parametrize("table", ["identity", "notes"])
async def test_a_file_of_an_unknown_format_is_kept_apart(cluster, caplog, table):
    cluster.folder.mkdir()
    with duckdb.connect(cluster.file) as other:
        other.execute(f"CREATE SCHEMA stored; CREATE TABLE stored.{table} AS SELECT 99 AS format")
    async with cluster.projector():
        assert await cluster.rows("SELECT count(*) FROM events") == [[3]]
    [aside] = cluster.folder.glob("projection-*.duckdb")
    assert "its format is" in caplog.text
    with duckdb.connect(aside) as other:
        assert other.sql(f"FROM stored.{table}").fetchall() == [(99,)]


def overwritten(data, first):
    """With some bytes changed in each of DuckDB's blocks from the `first` on."""
    data = bytearray(data)
    for at in range((12 << 10) + (first << 18), len(data), 1 << 18):
        data[at + 100 : at + 164] = b"x" * 64
    return data


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[: len(data) // 2],
    "every block": lambda data: overwritten(data, 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_file_is_rebuilt(cluster, damage):
    await cluster.append(*life("a"), step(1, result=exited()))
    async with cluster.projector():
        assert await cluster.rows("SELECT id FROM sandboxes") == [["a"]]
    cluster.file.write_bytes(damaged := DAMAGE[damage](cluster.file.read_bytes()))
    async with cluster.projector():
        assert await cluster.rows("SELECT sandbox_id FROM commands") == [["a"]]
    assert cluster.file.with_stem("projection-damaged").stat().st_size == len(damaged)


async def test_a_query_that_meets_a_damaged_block_is_answered_from_a_rebuilt_file(cluster):
    command = random.Random(1).randbytes(400_000).hex()
    await cluster.append(*life("a"), step(1, command, result=exited()))
    query = "SELECT length(command) FROM commands"
    async with cluster.projector():
        await cluster.rows(query)
    async with cluster.projector():
        await cluster.rows("SELECT id FROM sandboxes")
        with cluster.file.open("r+b") as file:
            file.write(overwritten(cluster.file.read_bytes(), 0))
        assert await cluster.rows(query) == [[len(command)]]
    assert cluster.file.with_stem("projection-damaged").exists()


async def test_it_stops_at_an_event_that_it_does_not_know(cluster):
    await cluster.bus.exchange(subjects.stream(EVENTS), b'{"kind":"teleported"}', patience=5)
    with pytest.RaisesGroup(pytest.RaisesExc(UnreadableLog, match="teleported")):
        await projector.serve(cluster.url, cluster.folder, lambda: None)
