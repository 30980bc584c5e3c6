"""Provides a sandbox's layers as files, and reports failures to read them."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Protocol

from dsec_events.model.errors import Error, Unavailable
from dsec_layers.integrity import Check, Verifier, damaged
from dsec_layers.store import Store, hex_of
from dsec_nodes.cache.folder import CacheFolder
from dsec_nodes.cache.layer_status import Fault, LayerStatus, StatusReader, read_last

CACHE_WAIT_SECONDS = 15.0
"""How long a start waits for a cache that is being restarted."""
CACHE_ENDED = "its node's layer cache ended"
_MAX_LOOKUPS = 16


class Unreadable(Unavailable):
    """A layer cannot be read from the store, so no other node would do better."""


class LayerFiles(NamedTuple):
    files: tuple[Path, ...]
    mount: str | None
    """The layer cache's mount that holds the files, if they come from the cache."""
    revisions: tuple[str, ...] = ()
    """Each file's revision, if they are the store's own, which can be damaged and repaired."""


class LayerSource(Protocol):
    async def files(self, layers: Sequence[str]) -> LayerFiles: ...

    def serves(self, mount: str | None) -> bool:
        """Whether files that came from `mount` can still be read."""

    def fault_since(self, layers: Sequence[str], mount: str | None, since: float) -> str | None:
        """Why reading one of the layers failed after `since`, or is held up now."""

    def failure_since(self, layers: Sequence[str], since: float) -> str | None:
        """Why a reader of one of the layers got an error after `since`."""

    async def damage(self, layers: Sequence[str], revisions: Sequence[str]) -> str | None:
        """Why files with these revisions can no longer be trusted."""

    def close(self) -> None: ...


class LocalLayerSource:
    """The store's own files, on this host's disk. Each is hashed at its first use."""

    def __init__(self, store: Store) -> None:
        self._verifier = Verifier(store)
        self._threads = ThreadPoolExecutor(_MAX_LOOKUPS, "verify")
        self._hashing: dict[str, asyncio.Future[Check | Error]] = {}

    async def files(self, layers: Sequence[str]) -> LayerFiles:
        checks = await self._checks(layers)
        paths = tuple(Path(check.path) for check in checks)
        return LayerFiles(paths, None, tuple(check.revision for check in checks))

    async def damage(self, layers: Sequence[str], revisions: Sequence[str]) -> str | None:
        try:
            checks = await self._checks(layers)
        except Unreadable as error:
            return str(error)
        # A sandbox that an older release started has no revisions.
        for layer, check, revision in zip(layers, checks, revisions, strict=False):
            if check.revision != revision:
                return f"the file of layer {layer} has changed under the sandbox; create a new one"
        return None

    def serves(self, mount: str | None) -> bool:
        return mount is None

    def fault_since(self, layers: Sequence[str], mount: str | None, since: float) -> None:
        return None

    def failure_since(self, layers: Sequence[str], since: float) -> None:
        return None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _checks(self, layers: Sequence[str]) -> list[Check]:
        """Verify the layers, or raise `Unreadable`. It waits only for files that changed."""
        recalled = [self._verifier.cached_check(layer) or self._hash(layer) for layer in layers]
        checks = []
        for layer, each in zip(layers, recalled, strict=True):
            check = each if isinstance(each, Check) else await asyncio.shield(each)
            if isinstance(check, Error):
                problem = damaged(layer, f"is missing or unreadable ({check})")
            elif not check.intact:
                problem = damaged(layer, f"is damaged: {check.path} does not have that digest")
            else:
                if check.is_due:
                    self._hash(layer)
                checks.append(check)
                continue
            raise Unreadable(str(problem), reason=problem.reason)
        return checks

    def _hash(self, layer: str) -> asyncio.Future[Check | Error]:
        """Hash a layer in a thread. An error is returned, as a periodic check has no caller."""

        def check() -> Check | Error:
            try:
                return self._verifier.check(layer)
            except Error as error:
                return error

        if layer not in self._hashing:
            self._hashing[layer] = asyncio.get_running_loop().run_in_executor(self._threads, check)
            self._hashing[layer].add_done_callback(lambda _: self._hashing.pop(layer))
        return self._hashing[layer]


class CachedLayerSource:
    """The files of the layer cache, which fetches their chunks on demand."""

    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._status_reader = StatusReader(folder.layer_status)
        # Its own threads: they may wait for the store, and no step should wait for them.
        self._threads = ThreadPoolExecutor(_MAX_LOOKUPS, "lookup")

    async def files(self, layers: Sequence[str]) -> LayerFiles:
        """Look each file up now, so that a slow store blocks no backend that holds a lock."""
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
                    raise self._unreadable(layers, began, fault)
                raise outcome
        return LayerFiles(files, mount)

    def serves(self, mount: str | None) -> bool:
        status = self._current_status()
        return mount is None or (status is not None and status.mount == mount)

    def fault_since(self, layers: Sequence[str], mount: str | None, since: float) -> str | None:
        if mount is None:
            return None
        status = self._current_status()
        if status is None or status.mount != mount:
            return f"the sandbox's layers cannot be read: {CACHE_ENDED}"
        return _failure(status, layers, since) or _first_cause(status.stalls, layers)

    def failure_since(self, layers: Sequence[str], since: float) -> str | None:
        status = self._current_status()
        return None if status is None else _failure(status, layers, since)

    async def damage(self, layers: Sequence[str], revisions: Sequence[str]) -> None:
        """The cache checks each chunk as it is read."""

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._status_reader.close()

    def _unreadable(self, layers: Sequence[str], since: float, cause: str) -> Unreadable:
        """It has the reason of the fault that `cause` names, so that damage gets repaired."""
        status = self._current_status()
        faults = _faults_since(status, layers, since).values() if status else ()
        return Unreadable(cause, reason=next((fault.reason for fault in faults), None))

    def _current_status(self) -> LayerStatus | None:
        """The cache's status. Through a restart, the last one holds while the mount is kept."""
        if status := self._status_reader.current():
            return status
        return read_last(self._folder.layer_status) if self._folder.fd_holder.alive else None

    async def _mount(self) -> str:
        deadline = time.monotonic() + CACHE_WAIT_SECONDS
        while (status := self._status_reader.current()) is None:
            if time.monotonic() > deadline:
                raise Unavailable("the node's layer cache is not running; see `dsec serve cache`")
            await asyncio.sleep(0.02)
        return status.mount


def _faults_since(status: LayerStatus, layers: Sequence[str], since: float) -> dict[str, Fault]:
    faults = ((layer, status.faults.get(layer)) for layer in layers)
    return {layer: fault for layer, fault in faults if fault and fault.at >= since}


def _failure(status: LayerStatus, layers: Sequence[str], since: float) -> str | None:
    faults = _faults_since(status, layers, since)
    return _first_cause({layer: fault.cause for layer, fault in faults.items()}, layers)


def _first_cause(causes: Mapping[str, str], layers: Sequence[str]) -> str | None:
    for layer in layers:
        if layer in causes:
            return f"layer {layer} could not be read: {causes[layer]}"
    return None
