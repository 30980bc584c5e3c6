"""A node's LRU disk cache of layer chunks: one file each, named by digest, with a hard size limit.

Nothing is synced. A chunk is checked whenever it is read, so a crash costs at most a fetch. The
files stay out of the page cache, where the mounted layers already keep the same bytes.
"""

import fcntl
import logging
import mmap
import os
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

from dsec_layers.limits import DEFAULT_LIMITS, LogReserve
from dsec_layers.store import digest_of, hex_of

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 4096


class ChunkCache:
    """The cache in one folder. Blocking and thread-safe, but for one process at a time."""

    def __init__(
        self, folder: Path, max_bytes: int, log_reserve: LogReserve = DEFAULT_LIMITS.log_reserve
    ) -> None:
        self._log_reserve = log_reserve
        self.max_bytes = max_bytes
        self._folder = folder
        self._lock = threading.Lock()
        self._writing: set[str] = set()
        folder.mkdir(parents=True, exist_ok=True)
        with os.scandir(folder) as files:
            found = sorted((f.stat().st_mtime_ns, f.name, f.stat().st_size) for f in files)
        # The least recently used first.
        self._sizes = OrderedDict((name, _size_on_disk(size)) for _, name, size in found)
        self._used = sum(self._sizes.values())
        self._evict_to_fit(0)

    @property
    def used_bytes(self) -> int:
        return self._used

    def __contains__(self, digest: str) -> bool:
        return hex_of(digest) in self._sizes

    def get(self, digest: str) -> bytes | None:
        name = hex_of(digest)
        with self._lock:
            if name not in self._sizes:
                return None
            self._sizes.move_to_end(name)
        with suppress(OSError), (self._folder / name).open("rb", buffering=0) as file:
            data = file.readall()
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if digest_of(data) == digest:
                _mark_used(file.fileno())
                return data
        with self._lock:  # damaged, or evicted this instant
            if name in self._sizes:
                self._evict(name)
        return None

    def put(self, digest: str, data: bytes) -> None:
        """Cache a chunk if possible. A failure is only logged, as reads work without the cache."""
        name, size = hex_of(digest), _size_on_disk(len(data))
        with self._lock:
            if name in self._sizes or name in self._writing or not self._evict_to_fit(size):
                return
            self._writing.add(name)
            self._used += size
        try:
            _write(self._folder / name, data)
            failure = None
        except OSError as error:
            failure = error
        with self._lock:
            self._writing.remove(name)
            self._sizes[name] = size
            if failure:
                logger.warning("could not cache a chunk in %s: %s", self._folder, failure)
                self._evict(name)

    def _evict_to_fit(self, size: int) -> bool:
        limit = min(self.max_bytes, self._used + self._log_reserve.spare_bytes(self._folder))
        while self._used + size > limit and self._sizes:
            self._evict(next(iter(self._sizes)))
        return self._used + size <= limit

    def _evict(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)
        self._used -= self._sizes.pop(name)


def _size_on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _write(path: Path, data: bytes) -> None:
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE  # much cheaper than a fault for each page
    with path.open("wb", buffering=0) as file, mmap.mmap(-1, len(data), flags) as aligned:
        if len(data) % _BLOCK_BYTES == 0:
            with suppress(OSError):  # not every file system can
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        aligned.write(data)
        file.write(aligned)
        _mark_used(file.fileno())


def _mark_used(file: int) -> None:
    """Set the mtime, from which the next process restores the LRU order."""
    now = time.time_ns()
    os.utime(file, ns=(now, now))
