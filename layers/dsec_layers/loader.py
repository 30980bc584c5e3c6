"""Reads layers on demand: from memory, else from the node's disk, else from the store."""

import asyncio
import logging
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from dsec_events.model.errors import Error, NotFound, Unavailable
from dsec_events.telemetry import metrics
from dsec_layers import prefetch
from dsec_layers.chunks import ChunkCache
from dsec_layers.integrity import DAMAGED
from dsec_layers.manifest import Corrupt, Manifest, read_manifest
from dsec_layers.readahead import ReadAhead, in_runs
from dsec_layers.store import Store, digest_of

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_FETCHES = 32
MAX_PREFETCHES = 8
"""How many of those fetches may be for chunks that no reader has asked for yet."""
MAX_GUESSES = 64
"""How many guesses may wait for one of those. Later ones are dropped, as a read needs none."""
THREADS = 2 * MAX_FETCHES
"""Enough that a disk read never waits for a thread behind fetches from the store."""
MAX_FETCH_CHUNKS = 8
MAX_IN_MEMORY = 512
"""How many chunks stay in memory, each for `_MEMORY_SECONDS` at most.

One that was fetched ahead is usually read by then, and the kernel then caches it itself.
"""
MAX_OPEN_LAYERS = 512
_ATTEMPT_SECONDS = 15.0
_MEMORY_SECONDS = 10.0
_RETRY_SECONDS = 0.25
_SAVE_SECONDS = 1.0


class FaultListener(Protocol):
    def stalled(self, layer: str, cause: str | None) -> None:
        """Readers of the layer are waiting for a failing store. `cause` is None once they stop."""

    def failed(self, layer: str, error: Error) -> None:
        """A reader is about to get an error."""


class ReadStats(Struct):
    """Read statistics of one layer. Fetches overlap, as do waits, so times can exceed wall time."""

    fetched_bytes: int = 0
    fetches: int = 0
    fetch_seconds: float = 0.0
    hits: int = 0
    misses: int = 0
    """Reads that had to wait for the store, for `wait_seconds` in total."""
    wait_seconds: float = 0.0


@dataclass(eq=False)
class _Layer:
    manifest: Manifest
    read_ahead: ReadAhead
    recording: dict[int, None] | None = field(default_factory=dict)
    """The chunks read so far, in order, while a prefetch record is being made."""


@dataclass(eq=False, kw_only=True)
class Loader:
    store: Store
    chunks: ChunkCache
    listener: FaultListener
    patience_seconds: float
    """How long readers wait for a store that is down."""
    threads: Executor
    spawn: Callable[[Coroutine[Any, Any, None]], object]

    def __post_init__(self) -> None:
        self.stats_by_layer: defaultdict[str, ReadStats] = defaultdict(ReadStats)
        """Statistics by layer. Whoever reports an entry removes it."""
        self._layers: OrderedDict[str, _Layer] = OrderedDict()
        self._in_memory: OrderedDict[str, bytes] = OrderedDict()
        # Errors are results, not exceptions, as a failed prefetch has no caller to raise to.
        self._in_flight: dict[str, asyncio.Future[bytes | Error]] = {}
        self._fetches = asyncio.Semaphore(MAX_FETCHES)
        self._prefetches = asyncio.Semaphore(MAX_PREFETCHES)
        self._guesses = 0
        self._stalled: Counter[str] = Counter()
        self._outage_began = self._last_failure = float("-inf")
        self._waiting: Counter[str] = Counter()
        self._waited_for: set[str] = set()
        self._stuck_since = 0.0
        self.wait_began = asyncio.Event()
        """Set once a reader has begun to wait for the store since the last `take_waits`."""

    def take_waits(self) -> tuple[float, set[str]]:
        """Return when waiting readers last progressed, and the layers awaited since last time."""
        layers, self._waited_for = self._waited_for, set(self._waiting)
        self.wait_began.clear()
        return self._stuck_since if self._waiting else time.monotonic(), layers

    async def size(self, layer: str) -> int:
        """The layer's size. It reads a byte, to prove that the layer is readable."""
        await self.read(layer, 0, 1)
        return (await self._open(layer)).manifest.size

    async def read(self, layer: str, offset: int, length: int) -> bytes:
        """Read a range, short only at the layer's end. The listener gets any `Error` first."""
        if self._is_cached(layer, offset, length):
            return await self._read_with_retry(layer, offset, length)
        with self._waiting_for(layer):
            return await self._read_with_retry(layer, offset, length)

    def _is_cached(self, digest: str, offset: int, length: int) -> bool:
        if (layer := self._layers.get(digest)) is None:
            return False
        step = layer.manifest.chunk_size
        chunks = layer.manifest.chunks[offset // step : -(-(offset + length) // step)]
        return all(map(self._is_local, chunks))

    @contextmanager
    def _waiting_for(self, layer: str) -> Iterator[None]:
        if not self._waiting:
            self._stuck_since = time.monotonic()
        self._waiting[layer] += 1
        self._waited_for.add(layer)
        self.wait_began.set()
        try:
            yield
        finally:
            self._waiting -= Counter([layer])
            self._stuck_since = time.monotonic()

    async def _read_with_retry(self, layer: str, offset: int, length: int) -> bytes:
        stalled, began = False, time.monotonic()
        try:
            while True:
                try:
                    return await self._read(layer, offset, length)
                except Error as error:
                    if isinstance(error, Corrupt | NotFound) or self._should_give_up(began):
                        self.listener.failed(layer, error)
                        raise
                    if not stalled:
                        stalled = True
                        self._stalled[layer] += 1
                        self.listener.stalled(layer, str(error))
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            if stalled:
                self._stalled -= Counter([layer])
                if layer not in self._stalled:
                    self.listener.stalled(layer, None)

    def _should_give_up(self, read_began: float) -> bool:
        """Note a failure, and say whether to stop retrying.

        Time counts from the outage's start if that is earlier, as the kernel repeats a failed read.
        """
        now = time.monotonic()
        if now - self._last_failure > 2 * _ATTEMPT_SECONDS:
            self._outage_began = now
        self._last_failure = now
        return now - min(self._outage_began, read_began) >= self.patience_seconds

    async def _read(self, digest: str, offset: int, length: int) -> bytes:
        layer = await self._open(digest)
        manifest, step = layer.manifest, layer.manifest.chunk_size
        end = min(offset + length, manifest.size)
        if offset >= end:
            return b""
        indexes = range(offset // step, -(-end // step))
        began, hit = time.monotonic(), all(self._is_local(manifest.chunks[i]) for i in indexes)
        parts = [self._chunk(manifest, index, indexes.stop) for index in indexes]
        for index in indexes:
            self._track_read(layer, index)
        pieces = []
        for index, part in zip(indexes, parts, strict=True):
            chunk = part if isinstance(part, bytes) else await asyncio.shield(part)
            if isinstance(chunk, Error):
                raise chunk
            pieces.append(memoryview(chunk)[max(offset - index * step, 0) : end - index * step])
        metrics.CACHE_READS.add("hit" if hit else "miss")
        stats = self.stats_by_layer[digest]
        if hit:
            stats.hits += 1
        else:
            stats.misses += 1
            stats.wait_seconds += time.monotonic() - began
        return b"".join(pieces)

    async def _open(self, digest: str) -> _Layer:
        if digest not in self._layers:
            manifest, _ = await asyncio.gather(
                self._call_store(lambda: read_manifest(self.store, digest)),
                # Meanwhile the store finds the layer, or each of the first fetches would have to.
                self._call_store(lambda: self.store.size(digest)),
            )
            if digest not in self._layers:
                layer = self._layers[digest] = _Layer(manifest, ReadAhead(len(manifest.chunks)))
                self.spawn(self._prefetch_and_record(layer))
                if len(self._layers) > MAX_OPEN_LAYERS:
                    self._layers.popitem(last=False)
        self._layers.move_to_end(digest)
        return self._layers[digest]

    def _chunk(
        self, manifest: Manifest, index: int, stop: int
    ) -> bytes | asyncio.Future[bytes | Error]:
        """Return a chunk or its future. A fetch includes the next missing chunks, up to `stop`."""
        digest = manifest.chunks[index]
        if digest in self._in_memory:
            self._in_memory.move_to_end(digest)
            return self._in_memory[digest]
        if digest not in self._in_flight:
            on_disk = digest in self.chunks
            run = [] if on_disk else next(self._missing_runs(manifest, range(index, stop)), [])
            if run[:1] == [index]:
                self.spawn(self._fetch(manifest, self._mark_in_flight(manifest, run)))
            else:
                self.spawn(self._load_from_disk(manifest, self._mark_in_flight(manifest, [index])))
        return self._in_flight[digest]

    def _missing_runs(self, manifest: Manifest, indexes: Iterable[int]) -> Iterator[list[int]]:
        """Yield runs of consecutive chunks that are neither cached nor being fetched."""
        run: list[int] = []
        for index in indexes:
            if run and (index != run[-1] + 1 or len(run) == MAX_FETCH_CHUNKS):
                yield run
                run = []
            if index < len(manifest.chunks) and not self._is_covered(manifest.chunks[index]):
                run.append(index)
        if run:
            yield run

    def _is_local(self, chunk: str) -> bool:
        return chunk in self._in_memory or chunk in self.chunks

    def _is_covered(self, chunk: str) -> bool:
        """Whether a chunk needs no new fetch: it is local or in flight."""
        return chunk in self._in_flight or self._is_local(chunk)

    def _mark_in_flight(self, manifest: Manifest, run: list[int]) -> list[int]:
        for chunk in {manifest.chunks[index] for index in run}:
            self._in_flight[chunk] = asyncio.get_running_loop().create_future()
        return run

    def _deliver(self, chunk: str, outcome: bytes | Error) -> None:
        if isinstance(outcome, bytes):
            self._in_memory[chunk] = outcome
            asyncio.get_running_loop().call_later(_MEMORY_SECONDS, self._in_memory.pop, chunk, None)
            if len(self._in_memory) > MAX_IN_MEMORY:
                self._in_memory.popitem(last=False)
        if (awaited := self._in_flight.pop(chunk, None)) is not None:  # a run may have it twice
            awaited.set_result(outcome)

    async def _load_from_disk(self, manifest: Manifest, run: list[int]) -> None:
        chunk = manifest.chunks[run[0]]
        if (data := await self._in_thread(lambda: self.chunks.get(chunk))) is None:
            await self._fetch(manifest, run)
        else:
            self._deliver(chunk, data)

    async def _fetch(self, manifest: Manifest, run: list[int]) -> None:
        """Fetch consecutive chunks in one request. Readers get them before the disk cache does."""
        digests = [manifest.chunks[index] for index in run]
        async with self._fetches:
            began = time.monotonic()
            try:
                outcomes = await self._call_store(lambda: _download(self.store, manifest, run))
            except Error as error:
                outcomes = [error] * len(run)
            seconds = time.monotonic() - began
            fetched = sum(len(each) for each in outcomes if isinstance(each, bytes))
            metrics.CACHE_FETCH_SECONDS.observe(seconds)
            metrics.CACHE_FETCHED.add(amount=fetched)
            stats = self.stats_by_layer[manifest.layer]
            stats.fetches += 1
            stats.fetch_seconds += seconds
            stats.fetched_bytes += fetched
            for digest, outcome in zip(digests, outcomes, strict=True):
                self._deliver(digest, outcome)

            def write_to_disk() -> None:
                for digest, outcome in zip(digests, outcomes, strict=True):
                    if isinstance(outcome, bytes):
                        self.chunks.put(digest, outcome)

            await self._in_thread(write_to_disk)

    async def _prefetch(self, manifest: Manifest, indexes: Iterable[int]) -> None:
        async def fetch(run: list[int]) -> None:
            try:
                # Check again: a reader may have fetched them while this waited for a slot.
                for part in self._missing_runs(manifest, run):
                    if not any(self._is_covered(manifest.chunks[index]) for index in part):
                        await self._fetch(manifest, self._mark_in_flight(manifest, part))
            finally:
                self._prefetches.release()

        for run in self._missing_runs(manifest, indexes):
            await self._prefetches.acquire()
            self.spawn(fetch(run))

    def _track_read(self, layer: _Layer, index: int) -> None:
        if layer.recording is not None:
            layer.recording[index] = None
        if (guess := layer.read_ahead.after(index)) and self._guesses < MAX_GUESSES:
            self._guesses += 1
            self.spawn(self._read_ahead(layer.manifest, guess))

    async def _read_ahead(self, manifest: Manifest, guess: range) -> None:
        try:
            await self._prefetch(manifest, guess)
        finally:
            self._guesses -= 1

    async def _prefetch_and_record(self, layer: _Layer) -> None:
        manifest, read = layer.manifest, layer.recording
        assert read is not None
        try:
            earlier = await self._call_store(
                lambda: prefetch.Record.read(self.store, manifest.layer)
            )
            max_chunks = self.chunks.max_bytes // 2 // manifest.chunk_size
            recorded = in_runs(earlier.chunks[:max_chunks], MAX_FETCH_CHUNKS)
            layer.read_ahead.recorded = frozenset(recorded)
            self.spawn(self._prefetch(manifest, recorded))
            saved, end = 0, time.monotonic() + prefetch.RUN_SECONDS
            while earlier.runs < prefetch.RUNS and time.monotonic() < end:
                await asyncio.sleep(_SAVE_SECONDS)
                if len(read) > saved:
                    saved = len(read)
                    await self._save(earlier.with_run(read, manifest), manifest.layer)
        except Error as error:
            logger.warning("no prefetch record for layer %s: %s", manifest.layer, error)
        finally:
            layer.recording = None

    async def _save(self, record: prefetch.Record, layer: str) -> None:
        await self._in_thread(lambda: record.write(self.store, layer))

    async def _call_store(self, call: Callable[[], T]) -> T:
        try:
            async with asyncio.timeout(_ATTEMPT_SECONDS):
                answer = await self._in_thread(call)
        except TimeoutError:
            raise Unavailable(
                f"the store in {self.store.address} did not answer in {_ATTEMPT_SECONDS:g} s"
            ) from None
        self._last_failure = float("-inf")
        return answer

    async def _in_thread(self, call: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.threads, call)


def _download(store: Store, manifest: Manifest, run: list[int]) -> list[bytes | Error]:
    step = manifest.chunk_size
    chunks = store.read_chunks(manifest.layer, range(run[0], run[-1] + 1), step)

    def checked(index: int, chunk: bytes) -> bytes | Error:
        if digest_of(chunk) == manifest.chunks[index]:
            return chunk
        return Corrupt(
            f"the store in {store.address} holds corrupt bytes at offset {index * step}; "
            "import or build its image again, with --no-cache",
            reason=DAMAGED,
        )

    return list(map(checked, run, chunks))
