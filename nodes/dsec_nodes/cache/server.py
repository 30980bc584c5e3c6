"""The `cache` role. It knows nothing of the bus or of the agent, and outlives both."""

import asyncio
import errno
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from dsec_events.api.wire import keep_chunks_in_the_heap
from dsec_events.model.errors import Error, InvalidRequest, Unavailable
from dsec_events.telemetry import metrics
from dsec_layers.chunks import ChunkCache
from dsec_layers.limits import DEFAULT_LIMITS, StoreLimits
from dsec_layers.loader import THREADS, Loader
from dsec_layers.location import Location, open_store
from dsec_layers.store import hex_of
from dsec_nodes.cache import fuse, liveness, stats
from dsec_nodes.cache.folder import CacheFolder
from dsec_nodes.cache.layer_status import StatusWriter

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25


@dataclass(frozen=True)
class Settings:
    node: Path
    """The node's folder."""
    store: Path
    shared: Location
    cache_mb: int
    patience_seconds: float
    limits: StoreLimits = DEFAULT_LIMITS


class _LayerFiles:
    """A file for each layer, named by the hex of its digest."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    async def size(self, name: str) -> int:
        try:
            hex_of(f"sha256:{name}")
        except InvalidRequest:
            raise OSError(errno.ENOENT, name) from None
        with _as_eio(name):
            return await self._loader.size(f"sha256:{name}")

    async def read(self, name: str, offset: int, length: int) -> bytes:
        with _as_eio(name):
            return await self._loader.read(f"sha256:{name}", offset, length)


async def serve(settings: Settings, ready: Callable[[], None]) -> None:
    """Serve until cancelled. Readers then wait for the next cache, or until `folder.purge`."""
    keep_chunks_in_the_heap()
    folder = CacheFolder(settings.node)
    # The loader has to learn of an outage at once, and waits for its end by itself.
    limits = replace(settings.limits, retry_seconds=_RETRY_SECONDS)
    store = open_store(settings.store, settings.shared, limits)
    with folder.locked(), ThreadPoolExecutor(THREADS, "cache") as threads:
        chunks = ChunkCache(folder.chunks, settings.cache_mb << 20, settings.limits.log_reserve)
        try:
            with (
                folder.connected() as (mount, connection),
                closing(StatusWriter(folder.layer_status, mount)) as status_writer,
                metrics.CACHE_SIZE.reading(
                    lambda: {("used",): chunks.used_bytes, ("limit",): chunks.max_bytes}
                ),
            ):
                async with asyncio.TaskGroup() as tasks:
                    loader = Loader(
                        store=store,
                        chunks=chunks,
                        listener=status_writer,
                        patience_seconds=settings.patience_seconds,
                        threads=threads,
                        spawn=tasks.create_task,
                    )
                    tasks.create_task(stats.keep_writing(folder.stats, loader.stats_by_layer))
                    tasks.create_task(liveness.keep_writing(folder.liveness, loader))
                    tasks.create_task(folder.fd_holder.keep_alive(connection))
                    server = fuse.Server(*connection, _LayerFiles(loader), tasks.create_task)
                    ready()
                    try:
                        await server.run()
                    except OSError as error:
                        folder.disconnect()  # or the next cache would take over a dead mount
                        raise Unavailable(f"the layer cache's mount was ended: {error}") from None
        except OSError as error:
            raise Unavailable(
                f"cannot mount the layer cache ({error}); it needs root and {fuse.DEVICE}: "
                "try `modprobe fuse`"
            ) from error


@contextmanager
def _as_eio(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        logger.error("cannot read layer sha256:%s: %s", name, error)
        raise OSError(errno.EIO, str(error)) from error
