"""A sandbox's disk: a sparse ext4 file of exactly the size that it asked for."""

import errno
import fcntl
import os
import shutil
import struct
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dsec_events.model.errors import Unavailable
from dsec_layers.sparse import data_ranges
from dsec_nodes.host import linux
from dsec_nodes.isolation import hierarchy, loop

MAX_DISK_MB = 4 << 20
MIN_HOST_FREE_MB = 256
UNUSED = ".unused-"
"""The file name prefix of a disk that no sandbox has yet."""
# The disk does not outlive the host, so nothing is flushed; and it is mostly holes, so nothing
# is zeroed or read ahead. Only the kernel writes its metadata, so that needs no checking.
MOUNT_OPTIONS = "nobarrier,noauto_da_alloc,noinit_itable,no_prefetch_block_bitmaps"
MOUNT_OPTIONS += ",inode_readahead_blks=0,nombcache,noblock_validity"
_BLOCK = 4096
_INODE_BYTES, _BYTES_PER_INODE = 256, 16384
_BLOCKS_PER_GROUP, _GROUPS_PER_BLOCK = 8 * _BLOCK, _BLOCK // 32
_USUAL_RESERVED_PART, _MAX_USUAL_RESERVED_BLOCKS = 50, 4096  # ext4's own
_DISCARD_AT, _DISCARD_BIT = 1024 + 0x101, 0x04  # in the superblock's default mount options
_AMPLE_FACTOR, _AMPLE_MB = 3, 4096
"""A disk discards from the start if the host has less free than both of these limits.

Its deleted files could fill such a host before the node gets to trim them.
"""
_FITRIM, _TRIM_RANGE = 0xC0185879, struct.Struct("=QQQ")  # start, length, least length
_TRIM_BYTES = 1 << 20
"""Bytes trimmed in one call. The workload cannot allocate them meanwhile."""
_FORMAT = (
    *("-q", "-F", "-t", "ext4", "-b", str(_BLOCK), "-m", "0"),
    *("-I", str(_INODE_BYTES), "-i", str(_BYTES_PER_INODE)),
    *("-O", "none,extent,flex_bg,sparse_super2,uninit_bg,ext_attr,filetype,dir_index,dir_nlink"),
    *("-G", "1"),  # the first allocation builds the bitmaps of 8 times this many groups in memory
    *("-O", "sparse_super,large_file,huge_file,extra_isize"),
    *("-E", "num_backup_sb=0,lazy_itable_init=1,lazy_journal_init=1,nodiscard"),
)
_formatting = threading.Lock()  # a burst of equal requests formats once


def find_mke2fs() -> str | None:
    return shutil.which("mke2fs") or shutil.which("mke2fs", path="/usr/sbin:/sbin")


def require_free_space(folder: Path, extra_mb: int = 0) -> None:
    space, needed_mb = os.statvfs(folder), MIN_HOST_FREE_MB + extra_mb
    if space.f_bavail * space.f_frsize < needed_mb << 20:
        raise Unavailable(f"{folder} has less than {needed_mb} MiB free; make room there")


class NewDisk(NamedTuple):
    device: loop.LoopDevice
    file: str


def create(folder: Path, size_mb: int, stack: ExitStack) -> NewDisk:
    """Create a disk that holds `upper/` and `work/`. Closing `stack` frees it unless it is used.

    Its file has a temporary name until then, and lasts as long as the device or another name.
    """
    free_mb = (shutil.disk_usage(folder).free >> 20) - MIN_HOST_FREE_MB
    template = fresh_blocks(size_mb, discards=free_mb < min(_AMPLE_FACTOR * size_mb, _AMPLE_MB))
    descriptor, path = tempfile.mkstemp(prefix=UNUSED, dir=folder)
    stack.callback(remove_file, path)
    with open(descriptor, "wb", buffering=0) as file:
        file.truncate(size_mb << 20)
        # While the file is empty, because attaching flushes it to the host's disk.
        device = stack.enter_context(loop.attach(descriptor))
    for offset, data in template:
        os.pwrite(device.fd, data, offset)
    return NewDisk(device, path)


def remove_file(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def start_discarding(device: loop.LoopDevice, file: str) -> None:
    """Punch holes for a mounted disk's free blocks, and for all that it frees later. Blocks.

    From then on each deletion waits for the host, which makes `rm -r` several times slower.
    """
    with ExitStack() as stack:
        mount = linux.mount_detached("ext4", device.path, 0, read_only=False)
        stack.callback(os.close, mount)
        linux.remount(mount, "discard")
        root = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=mount)
        stack.callback(os.close, root)
        backing, at = stack.enter_context(open(file, "rb", buffering=0)), 0
        try:
            while True:  # holes are skipped, so the cost does not depend on the disk's size
                at = backing.seek(at, os.SEEK_DATA)
                fcntl.ioctl(root, _FITRIM, _TRIM_RANGE.pack(at, _TRIM_BYTES, 0))
                at += _TRIM_BYTES
        except OSError as error:
            # No data is left, it lies past the file system's end, or the host makes no holes.
            if error.errno not in (errno.ENXIO, errno.EINVAL, errno.EOPNOTSUPP):
                raise


def set_limit(device: loop.LoopDevice, file: str, limit_bytes: int | None) -> None:
    """Make a mounted disk refuse writes beyond this size."""
    blocks = reserved_blocks(os.stat(file).st_size >> 20, limit_bytes)
    hierarchy.write(f"/sys/fs/ext4/loop{device.number}/reserved_clusters", blocks)


def reserved_blocks(size_mb: int, limit_bytes: int | None) -> int:
    """The value for ext4's `reserved_clusters` with which a disk holds at most `limit_bytes`."""
    blocks = (size_mb << 20) // _BLOCK
    usual = min(blocks // _USUAL_RESERVED_PART, _MAX_USUAL_RESERVED_BLOCKS)
    if limit_bytes is None:
        return usual
    groups = -(-blocks // _BLOCKS_PER_GROUP)
    metadata = blocks * _INODE_BYTES // _BYTES_PER_INODE + 2 * groups + groups // _GROUPS_PER_BLOCK
    return max(blocks - metadata - limit_bytes // _BLOCK, usual)


def used_bytes(space: os.statvfs_result) -> int:
    """How much of the host's disk a file system of ours needs, once all of it is written out."""
    inodes = space.f_files - space.f_ffree
    return (space.f_blocks - space.f_bfree) * _BLOCK + inodes * _INODE_BYTES


def fresh_blocks(
    size_mb: int, *, discards: bool = True, journal_mb: int = 0
) -> list[tuple[int, bytearray]]:
    """The non-zero runs of blocks in a fresh file system, with their offsets.

    With `discards`, the disk needs no `start_discarding`. With a journal, it survives a crash.
    """
    with _formatting:
        (offset, first), *rest = _template(size_mb, journal_mb)
    if discards:
        first = first.copy()
        first[_DISCARD_AT - offset] |= _DISCARD_BIT
    return [(offset, first), *rest]


@lru_cache(maxsize=32)
def _template(size_mb: int, journal_mb: int) -> list[tuple[int, bytearray]]:
    """Run `mke2fs` on a file in memory, and return what it wrote."""
    with tempfile.TemporaryDirectory() as content, open(os.memfd_create("disk"), "rb") as image:
        for name in ("upper", "work"):
            Path(content, name).mkdir()
            Path(content, name).chmod(0o755)
        fd = image.fileno()
        os.ftruncate(fd, size_mb << 20)
        command = [find_mke2fs() or "mke2fs", *_FORMAT]
        if journal_mb:
            command += ["-O", "has_journal"]
            # A small disk gets the least, 4 MiB, by default. Asked for it, mke2fs may refuse.
            command += ["-J", f"size={journal_mb}"] if size_mb >= 128 else []
        command += ["-d", content, f"/proc/self/fd/{fd}"]
        done = subprocess.run(command, pass_fds=[fd], capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"mke2fs cannot format {size_mb} MiB: {done.stderr.strip()}")
        runs: list[tuple[int, bytearray]] = []
        for offset, block in _written_blocks(fd):
            if runs and runs[-1][0] + len(runs[-1][1]) == offset:
                runs[-1][1].extend(block)
            else:
                runs.append((offset, bytearray(block)))
        return runs


def _written_blocks(fd: int) -> Iterator[tuple[int, bytes]]:
    for start, end in data_ranges(fd):
        for offset in range(start, end, _BLOCK):
            if any(block := os.pread(fd, _BLOCK, offset)):
                yield offset, block
