"""On-demand reads, through the cache on disk, from a store that counts what is asked of it."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsec_events.model.errors import Unavailable
from dsec_layers import loader as loading
from dsec_layers.chunks import ChunkCache
from dsec_layers.manifest import CHUNK_BYTES as CHUNK
from dsec_layers.manifest import Corrupt, read_manifest
from dsec_layers.prefetch import Record
from dsec_layers.readahead import ReadAhead, in_runs
from dsec_layers.store import FolderStore, digest_of
from tests.layers.blobs import as_layer
from tests.waiting import eventually

DATA = random.Random(0).randbytes(40 * CHUNK) + bytes(3 * CHUNK + 100)  # the end repeats a chunk


class RecordingStore(FolderStore):
    down = False

    def __init__(self, root):
        super().__init__(root)
        self.fetches, self.notices = [], []

    def read_chunks(self, layer, indexes, chunk_size):
        if self.down:
            raise Unavailable("no route")
        self.fetches.append(indexes)
        return super().read_chunks(layer, indexes, chunk_size)

    def fetched(self):
        return sorted(index for run in self.fetches for index in run)

    def stalled(self, layer, cause):
        self.notices.append(("stalled", cause))

    def failed(self, layer, error):
        self.notices.append(("failed", str(error)))


@pytest.fixture
def store(tmp_path):
    return RecordingStore(tmp_path / "store")


@pytest.fixture
def layer(store):
    return as_layer(store, DATA)


@pytest.fixture
def no_guesses(monkeypatch):
    monkeypatch.setattr(ReadAhead, "after", lambda self, index: range(0))


@asynccontextmanager
async def node(store, cache="cache", patience=30):
    tasks = []
    with ThreadPoolExecutor(8) as threads:
        yield loading.Loader(
            store=store,
            chunks=ChunkCache(store.root.parent / cache, 64 * CHUNK),
            listener=store,
            patience_seconds=patience,
            threads=threads,
            spawn=lambda work: tasks.append(asyncio.create_task(work)),
        )
        for task in tasks:
            task.cancel()
        ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [end for end in ends if isinstance(end, Exception)]


async def test_any_ranges_read_at_once_give_the_layers_bytes(store, layer):
    rng = random.Random(1)
    ranges = [(rng.randrange(len(DATA) + CHUNK), rng.randrange(4 * CHUNK)) for _ in range(200)]
    async with node(store) as loader:
        found = await asyncio.gather(*(loader.read(layer, *each) for each in ranges))
    assert found == [DATA[offset : offset + length] for offset, length in ranges]


@pytest.mark.usefixtures("no_guesses")
async def test_many_readers_share_one_fetch_and_neighbours_share_a_request(store, layer):
    async with node(store) as loader:
        await asyncio.gather(*(loader.read(layer, 3 * CHUNK + n, 2 * CHUNK) for n in range(1, 50)))
    assert store.fetches == [range(3, 6)]


@pytest.mark.usefixtures("no_guesses")
async def test_fetches_misses_and_hits_are_counted_by_layer(store, layer):
    async with node(store) as loader:
        await loader.read(layer, 0, 0)  # or the readers would each wait for the manifest first
        await asyncio.gather(*(loader.read(layer, 3 * CHUNK + n, CHUNK) for n in (1, 2, 3)))
        await loader.read(layer, 3 * CHUNK, 10)
    stats = loader.stats_by_layer[layer]
    assert (stats.fetches, stats.fetched_bytes, stats.misses, stats.hits) == (1, 2 * CHUNK, 3, 1)
    assert stats.wait_seconds > stats.fetch_seconds > 0


async def test_a_chunks_neighbours_are_fetched_once_and_apart_from_it(store, layer):
    async with node(store) as loader:
        for index in (21, 20):
            await loader.read(layer, index * CHUNK, 1)
        await eventually(lambda: store.fetched() == [*range(16, 24)])
    assert range(21, 22) in store.fetches


async def test_guesses_do_not_pile_up_while_the_store_is_slow(store, layer, monkeypatch):
    monkeypatch.setattr(loading, "MAX_PREFETCHES", 0)
    monkeypatch.setattr(ReadAhead, "after", lambda self, index: range(20, 24))
    async with node(store) as loader:
        for _ in range(3 * loading.MAX_GUESSES):
            assert await loader.read(layer, 0, 9) == DATA[:9]
        assert len(asyncio.all_tasks()) < loading.MAX_GUESSES + 8


def test_a_sequential_reader_is_read_further_ahead_of_up_to_a_limit_and_the_layers_end():
    read_ahead = ReadAhead(200)
    ends = [read_ahead.after(index).stop for index in range(200)]
    assert [ends[index] for index in (0, 7, 31, 127, 191)] == [4, 12, 48, 160, 200]


@pytest.mark.usefixtures("no_guesses")
async def test_the_cache_outlives_its_process_and_a_torn_chunk_is_fetched_again(store, layer):
    cache = store.root.parent / "cache"
    async with node(store) as loader:
        await loader.read(layer, 0, 3 * CHUNK)
        await eventually(lambda: digest_of(DATA[2 * CHUNK : 3 * CHUNK]) in loader.chunks)
    (cache / digest_of(DATA[CHUNK : 2 * CHUNK])[7:]).write_bytes(bytes(CHUNK))
    store.fetches.clear()
    async with node(store) as loader:
        assert await loader.read(layer, 0, 3 * CHUNK) == DATA[: 3 * CHUNK]
    assert store.fetched() == [1]


def test_the_bound_is_hard_and_the_order_of_use_survives_a_restart(tmp_path):
    a, b, c, d = (bytes([n]) * 4096 for n in range(4))
    chunks = ChunkCache(tmp_path, 3 * 4096)
    for data in (a, b, c, bytes(4 * 4096)[: 2 * 4096], a, b, c):
        chunks.put(digest_of(data), data)
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 3 * 4096
    assert chunks.get(digest_of(a)) == a
    chunks = ChunkCache(tmp_path, 3 * 4096)
    chunks.put(digest_of(d), d)
    assert [digest_of(data) in chunks for data in (a, b, c, d)] == [True, False, True, True]


def test_a_full_disk_costs_only_the_caching(mount):
    chunks = ChunkCache(mount("-t", "tmpfs", "-o", "size=64k", "tmpfs") / "chunks", 1 << 30)
    chunks.put(digest_of(DATA[:CHUNK]), DATA[:CHUNK])
    assert chunks.get(digest_of(DATA[:CHUNK])) is None


async def test_what_a_first_run_read_is_prefetched_on_another_node(store, layer, monkeypatch):
    monkeypatch.setattr(loading, "_SAVE_SECONDS", 0.01)
    async with node(store) as loader:
        for index in (0, 17, 5):
            await loader.read(layer, index * CHUNK, 1)
        await eventually(lambda: Record.read(store, layer) == Record(runs=1, chunks=(0, 17, 5)))
    store.fetches.clear()
    async with node(store, "another") as loader:
        await loader.read(layer, 0, 0)
        await eventually(lambda: store.fetched() == [0, 5, 17])
        await loader.read(layer, 17 * CHUNK, 1)  # whose neighbours the first run did not need
        await loader.read(layer, 30 * CHUNK, 1)
        await eventually(lambda: 35 in store.fetched() and 28 in store.fetched())
    assert store.fetched() == [0, 5, 17, *range(28, 36)]


def test_a_record_is_fetched_in_runs_and_the_first_needed_goes_first():
    assert in_runs([9, 2, 20, 8, 1, 3, 4, 10], 3) == [8, 9, 10, 1, 2, 3, 20, 4]


async def test_chunks_leave_the_memory_after_a_while(store, layer, monkeypatch):
    monkeypatch.setattr(loading, "_MEMORY_SECONDS", 0.01)
    async with node(store) as loader:
        await loader.read(layer, 0, 1)
        await eventually(lambda: not loader._in_memory)


async def test_corrupt_bytes_are_reported_and_spoil_only_their_chunk(store, layer):
    store.path(layer).write_bytes(DATA[:CHUNK] + b"!" + DATA[CHUNK + 1 :])
    async with node(store) as loader:
        with pytest.raises(Corrupt, match=f"corrupt bytes at offset {CHUNK}") as caught:
            await loader.read(layer, 0, 3 * CHUNK)
        assert store.notices == [("failed", str(caught.value))]
        assert await loader.read(layer, 2 * CHUNK, 9) == DATA[2 * CHUNK :][:9]


async def test_a_short_outage_is_waited_out(store, layer):
    store.down = True
    async with node(store) as loader:
        reading = asyncio.create_task(loader.read(layer, 0, 9))
        await eventually(lambda: store.notices)
        store.down = False
        assert await reading == DATA[:9]
    assert store.notices == [("stalled", "no route"), ("stalled", None)]


async def test_a_long_outage_is_a_fault_before_it_stops_being_a_stall(store, layer):
    store.down = True
    async with node(store, patience=0.1) as loader:
        with pytest.raises(Unavailable, match="no route"):
            await loader.read(layer, 0, 9)
    assert store.notices == [("stalled", "no route"), ("failed", "no route"), ("stalled", None)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.data())
def test_a_damaged_manifest_or_record_never_crashes_its_reader(store, data):
    def damaged(intact):
        at = data.draw(st.integers(0, len(intact) - 1))
        return intact[:at] + data.draw(st.binary(max_size=2)) + intact[at + 1 :]

    layer = as_layer(store, b"small")
    store.put_prefetch_record(layer, damaged(b'{"version":1,"runs":1,"chunks":[0,12]}'))
    assert all(index >= 0 for index in Record.read(store, layer).chunks)
    store.put_manifest(layer, damaged(store.manifest(layer)))
    try:
        manifest = read_manifest(store, layer)
    except Corrupt:
        return
    assert (manifest.layer, len(manifest.chunks)) == (layer, 1)
