"""Holds a snapshot's layer to `max_bytes` and to the disk's room, before it is written."""

import errno
import os
from pathlib import Path

from dsec_events.errors import Error, FileError, Unavailable
from dsec_layers.erofs.writer import Layout

OVERHEAD_BYTES = 64 << 10
"""How much larger than `max_bytes` a layer may be, so that even a tiny limit admits some files."""
SPARE_BYTES = 256 << 20
"""What a large layer leaves free on the disk, or a twentieth of the disk if that is less."""
SMALL_BYTES = 1 << 20
FAIR_SHARES = 10
"""A layer that does not fit, and would take over one in so many parts of the disk, is to blame."""


def require_within(layout: Layout, max_bytes: int | None) -> None:
    if max_bytes is None:
        return
    if layout.data_bytes > max_bytes:
        fault = f"the changed files have {layout.data_bytes:,} bytes"
    elif layout.used_bytes > max_bytes + OVERHEAD_BYTES:
        fault = f"the {layout.entries:,} changes would take {layout.used_bytes:,} bytes in a layer"
    else:
        return
    raise FileError(
        f"{fault}, over max_bytes, {max_bytes:,}; the largest is {layout.largest_file()}",
        reason="EFBIG",
    )


def reserve_room(layout: Layout, fd: int, destination: Path | None) -> None:
    """Take the layer's blocks at once, so that other snapshots do not count on them too."""
    if layout.size <= SMALL_BYTES:
        return
    for disk in (os.statvfs(destination or fd), os.statvfs(fd)):
        total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        if total and layout.size > free - min(SPARE_BYTES, total // 20):
            raise _no_room(layout, disk)
    try:
        os.posix_fallocate(fd, 0, layout.size)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.ftruncate(fd, 0)
        raise _no_room(layout, os.statvfs(fd)) from error


def _no_room(layout: Layout, disk: os.statvfs_result) -> Error:
    total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    fault = (
        f"the changes take {layout.size >> 20:,} MiB, and the store's disk has "
        f"{free >> 20:,} of its {total >> 20:,} MiB free"
    )
    if layout.size > total // FAIR_SHARES:
        advice = f"exclude or remove some. The largest is {layout.largest_file()}"
        return FileError(f"{fault}; {advice}", reason="ENOSPC")
    return Unavailable(f"{fault}; free some space and try again", reason="store_full")
