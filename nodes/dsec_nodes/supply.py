"""Where the agent gets a sandbox's layers as files, and learns that they failed it."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

from dsec_events.errors import NotFound, Unavailable
from dsec_layers.store import Store, hex_of
from dsec_nodes.cache.bulletin import Bulletin, Reader, last
from dsec_nodes.cache.folder import CacheFolder

CACHE_WAIT_SECONDS = 15.0
"""How long a start waits for a cache that is being restarted."""
CACHE_ENDED = "its node's layer cache ended"
_MAX_LOOKUPS = 16


class Unreadable(Unavailable):
    """The store is at fault, so no other node would do better."""


class Supplied(NamedTuple):
    files: tuple[Path, ...]
    mount: str | None
    """The mount of the cache that the files belong to, if to any."""


class Supply(Protocol):
    async def files(self, layers: Sequence[str]) -> Supplied: ...

    def serves(self, mount: str | None) -> bool:
        """Whether files that were supplied from `mount` can still be read."""

    def fault_since(self, layers: Sequence[str], mount: str | None, since: float) -> str | None:
        """Why reading one of the layers failed after `since`, or is held up now."""

    def close(self) -> None: ...


class LocalSupply:
    """The store's own files, on this host's disk."""

    def __init__(self, store: Store) -> None:
        self._store = store

    async def files(self, layers: Sequence[str]) -> Supplied:
        try:
            return Supplied(tuple(map(self._store.path, layers)), None)
        except NotFound as error:
            raise Unreadable(str(error)) from None

    def serves(self, mount: str | None) -> bool:
        return mount is None

    def fault_since(self, layers: Sequence[str], mount: str | None, since: float) -> None:
        return None

    def close(self) -> None:
        pass


class CachedSupply:
    """The files of the layer cache, which fetches what is read of them."""

    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._bulletin = Reader(folder.bulletin)
        # Its own threads: they may wait for the store, and no step should wait for them.
        self._threads = ThreadPoolExecutor(_MAX_LOOKUPS, "lookup")

    async def files(self, layers: Sequence[str]) -> Supplied:
        """Each is looked up here, where a slow store holds up no lock of the backend's."""
        mount, began = await self._mount(), time.time()
        files = tuple(Path(mount, hex_of(layer)) for layer in layers)
        loop = asyncio.get_running_loop()
        found = await asyncio.gather(
            *(loop.run_in_executor(self._threads, file.stat) for file in files),
            return_exceptions=True,
        )
        for outcome in found:
            if isinstance(outcome, BaseException):
                if self.serves(mount) and (fault := self.fault_since(layers, mount, began)):
                    raise Unreadable(fault)
                raise outcome
        return Supplied(files, mount)

    def serves(self, mount: str | None) -> bool:
        bulletin = self._news()
        return mount is None or (bulletin is not None and bulletin.mount == mount)

    def fault_since(self, layers: Sequence[str], mount: str | None, since: float) -> str | None:
        if mount is None:
            return None
        bulletin = self._news()
        if bulletin is None or bulletin.mount != mount:
            return f"the sandbox's layers cannot be read: {CACHE_ENDED}"
        for layer in layers:
            fault = bulletin.faults.get(layer)
            if cause := fault.cause if fault and fault.at >= since else bulletin.stalls.get(layer):
                return f"layer {layer} could not be read: {cause}"
        return None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._bulletin.close()

    def _news(self) -> Bulletin | None:
        """Between two lives of the cache, its last word holds for as long as its mount is kept."""
        if bulletin := self._bulletin.current():
            return bulletin
        return last(self._folder.bulletin) if self._folder.keeper.alive else None

    async def _mount(self) -> str:
        deadline = time.monotonic() + CACHE_WAIT_SECONDS
        while (bulletin := self._bulletin.current()) is None:
            if time.monotonic() > deadline:
                raise Unavailable("the node's layer cache is not running; see `dsec serve cache`")
            await asyncio.sleep(0.02)
        return bulletin.mount
