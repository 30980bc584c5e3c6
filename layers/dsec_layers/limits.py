"""The limits that an operator sets on the store, and on the disk that it may share with the log."""

import errno
import math
import os
from pathlib import Path
from typing import Self

from msgspec import Struct

# Writers stop while these multiples of the log's reserve are free. Those that can be refused at
# the least cost stop first, and new work is refused at 1.
SANDBOX_FLOOR = 1.5
"""For the pool of sandboxes' disks."""
STORE_FLOOR = 1.25
"""For uploads, layers and cached copies."""
PAYLOAD_FLOOR = 0.5
"""For the output of commands that are already under way."""


class LogReserve(Struct, frozen=True):
    """The free space that other writers leave on the log's disk. The default is no such disk."""

    device: int | None = None
    size_bytes: int = 0

    @classmethod
    def of(cls, log_folder: Path, size_mb: int) -> Self:
        return cls(log_folder.stat().st_dev, size_mb << 20)

    def bytes_on(self, place: Path | int) -> int:
        """The reserve on the disk of this path or descriptor: 0 if the log is on another."""
        return self.size_bytes if self.size_bytes and os.stat(place).st_dev == self.device else 0

    def spare_bytes(self, place: Path | int, floor: float = STORE_FLOOR) -> float:
        """How much may still be written there, as far as the log is concerned."""
        if not (reserved := self.bytes_on(place)):
            return math.inf
        space = os.statvfs(place)
        return space.f_bavail * space.f_frsize - reserved * floor

    def require_room(self, folder: Path, size: int, floor: float = STORE_FLOOR) -> None:
        """Raise `ENOSPC` if so many more bytes would come out of the reserve."""
        if size > self.spare_bytes(folder, floor):
            raise OSError(errno.ENOSPC, "what is left is kept for the log", str(folder))


class StoreLimits(Struct, frozen=True, kw_only=True):
    log_reserve: LogReserve = LogReserve()
    retry_seconds: float = 30
    """How long a request to a bucket is tried again, after errors of the server or the network."""
    uploads_bytes: int = 128 << 30
    """Of one project's unfinished uploads, in one process."""
    upload_idle_seconds: float = 600
    archive_bytes: int | None = None


DEFAULT_LIMITS = StoreLimits()
