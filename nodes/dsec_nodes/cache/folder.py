"""The cache's folder, which is inside its node's."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dsec_events.errors import Conflict
from dsec_nodes.cache import fuse


class CacheFolder:
    def __init__(self, node: Path) -> None:
        self.path = node / "cache"
        self.chunks = self.path / "chunks-v1"
        self.bulletin = self.path / "bulletin.json"
        self.parcel = self.path / "parcel.json"
        self.mounts = self.path / "mounts"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """No mount is there when the block begins, or after it."""
        for folder in (self.path.parent, self.path, self.mounts):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (self.path / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Conflict(f"another layer cache is using {self.path}") from None
            self._remove_mounts()
            try:
                yield
            finally:
                self._remove_mounts()

    def _remove_mounts(self) -> None:
        for name in os.listdir(self.mounts):
            fuse.unmount(self.mounts / name)
            (self.mounts / name).rmdir()
