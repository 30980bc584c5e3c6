"""All of the image service's I/O. The service calls it only through `AsyncTask`."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from dsec_events.api.control_calls import PART_BYTES, Pack, ReadLayer
from dsec_events.api.savepoint_calls import BuildLayer, FileDiffs, ReadDiffs, SavepointLayer
from dsec_events.model.spec import Image
from dsec_layers import holds, leaks
from dsec_layers.builtin import build_builtin
from dsec_layers.fair_executor import FairExecutor
from dsec_layers.integrity import Verifier
from dsec_layers.pack import layer_from_tar
from dsec_layers.savepoints.reading import build_layer, read_diffs
from dsec_layers.store import FolderStore, Store
from dsec_layers.unpack import tar_of_layer
from dsec_layers.uploads import Key, Uploads

logger = logging.getLogger(__name__)

MAX_RUNNING, MAX_PROJECT_RUNNING = 4, 2
"""The concurrency of imports, and separately of leak checks and of downloads."""
MAX_SWEPT = 200
"""The most deletions in one sweep, as new layers wait for it."""


class TarReader:
    """A forward-only reader of a tar file that is generated as it is read."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._buffer = bytearray()
        self._offset = 0

    def part(self, offset: int) -> tuple[bytes, "TarReader | None"]:
        """The part that starts there and, if another follows, this reader."""
        while True:
            skipped = min(offset - self._offset, len(self._buffer))
            del self._buffer[:skipped]
            self._offset += skipped
            more = len(self._buffer) > PART_BYTES
            if more or (chunk := next(self._chunks, None)) is None:
                return bytes(self._buffer[:PART_BYTES]), self if more else None
            self._buffer += chunk


class Storage:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._uploads = Uploads(store)
        self._verifier = Verifier(store) if isinstance(store, FolderStore) else None
        self._imports, self._checks, self._downloads = (
            FairExecutor(MAX_RUNNING, MAX_PROJECT_RUNNING) for _ in range(3)
        )
        self._savepoints = FairExecutor(2 * MAX_RUNNING, MAX_RUNNING)
        self._deleting = asyncio.Lock()
        """Keeps a deletion from coming between `size` and the decision that takes the layer."""

    async def append(self, key: Key, offset: int, chunk: memoryview) -> int:
        """Add a chunk. This uses no thread, so chunks keep their order and cannot pile up."""
        return self._uploads.append(key, offset, chunk)

    async def expire_uploads(self) -> int:
        """Drop idle uploads, and return how many are still open."""
        self._uploads.expire(time.monotonic())
        return len(self._uploads)

    async def pack(
        self, project: str, call: Pack, diff_id: str | None, progress: Callable[[str], None]
    ) -> str:
        def pack() -> str:
            with self._uploads.take((project, call.upload), call.size) as tar:
                return layer_from_tar(
                    self._store,
                    tar,
                    at=call.at,
                    below=call.below,
                    owner=call.owner,
                    diff_id=diff_id,
                    progress=progress,
                )

        return await self._imports.run(project, pack)

    async def read(
        self, project: str, call: ReadLayer, tar: TarReader | None
    ) -> tuple[bytes, TarReader | None]:
        tar = tar or TarReader(tar_of_layer(self._store, call.layer, call.below))
        return await self._downloads.run(project, functools.partial(tar.part, call.offset))

    async def build_savepoint(
        self, project: str, call: BuildLayer, image: tuple[str, ...]
    ) -> SavepointLayer:
        build = functools.partial(build_layer, self._store, call, image)
        return await self._savepoints.run(project, build)

    async def read_diffs(self, project: str, call: ReadDiffs, image: tuple[str, ...]) -> FileDiffs:
        read = functools.partial(read_diffs, self._store, call, image)
        return await self._savepoints.run(project, read)

    async def delete_savepoints(self, expired: Mapping[int, float], limit: int) -> tuple[int, ...]:
        """Delete the deltas that no hold needs, given when each sandbox's expired. Say whose."""

        def delete() -> tuple[int, ...]:
            active = holds.active(self._store)
            due = [
                serial for serial, at in expired.items() if not any(h.may_need(at) for h in active)
            ]
            for serial in due[:limit]:
                self._store.remove_deltas(serial)
            return tuple(due[:limit])

        return await asyncio.to_thread(delete)

    async def find_leaks(self, project: str, layers: tuple[str, ...], scrub: bool) -> leaks.Report:
        if not await asyncio.to_thread(leaks.may_hold_repository, self._store, layers):
            return leaks.Report()
        examine = leaks.scrub if scrub else leaks.check
        return await self._checks.run(project, lambda: examine(self._store, layers))

    async def build(self, name: str) -> tuple[Image, dict[str, int]]:
        """A built-in image, and the sizes of its layers."""

        def build() -> tuple[Image, dict[str, int]]:
            image = build_builtin(self._store, name, lambda line: logger.info("%s: %s", name, line))
            return image, {layer: self._store.size(layer) for layer in image.layers}

        return await asyncio.to_thread(build)

    async def has_all(self, layers: Iterable[str]) -> bool:
        return await asyncio.to_thread(lambda: all(map(self._store.has, layers)))

    async def size(self, layer: str, *, verify: bool) -> int | None:
        """A layer's size, or `None` if `verify` finds damage. A bucket's are not verified."""
        verifier = self._verifier if verify else None
        if verifier is not None and not await asyncio.to_thread(verifier.is_intact, layer):
            return None
        async with self._deleting:
            # A deletion may have come between the manifest and the blob.
            await asyncio.to_thread(self._store.manifest, layer)
            return await asyncio.to_thread(self._store.size, layer)

    async def delete(self, layers: Iterable[str], is_owned: Callable[[str], bool]) -> None:
        """Delete each layer that is unowned when its turn comes. A hold defers its deletion."""
        for layer in layers:
            async with self._deleting:
                if not is_owned(layer):
                    await asyncio.to_thread(holds.delete_or_defer, self._store, layer)

    async def sweep(self, is_owned: Callable[[str], bool]) -> tuple[int, list[str]]:
        """Run the deferred deletions. Returns how many are left, and the names of the holds."""
        async with self._deleting:
            waiting = await asyncio.to_thread(holds.deferred, self._store)
            active = await asyncio.to_thread(holds.active, self._store) if waiting else []
            due = [each for each in waiting if each.is_due(active)][:MAX_SWEPT]
            for each in due:
                if not is_owned(each.layer):
                    await asyncio.to_thread(self._store.remove_layer, each.layer)
                await asyncio.to_thread(each.forget, self._store)
            return len(waiting) - len(due), [each.name for each in active]
