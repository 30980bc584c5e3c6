"""Reads a mounted tree of any depth, with one descriptor and no long path.

A folder is only ever entered by names that `lstat` has shown to be folders, and is then checked to
be the same inode. So no link is followed.
"""

import errno
import fcntl
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from stat import S_ISCHR

from msgspec import Struct

from dsec_layers.erofs.format import BLOCK_BYTES
from dsec_layers.erofs.nodes import NO_XATTRS, Budget, Content, Ranges, Write, pieces_of
from dsec_layers.sparse import data_ranges
from dsec_layers.upper.attributes import Ids
from dsec_layers.upper.files import File

_NAMES_AT_ONCE = 15  # in one path, which the kernel limits to 4,096 bytes
_CACHED_LOOKUPS = 64  # a walk and its filter ask for the same names
_FS_IOC_FIEMAP = 0xC020660B
_FIEMAP = struct.Struct("<QQIII4x")  # start, length, flags, extents found, capacity
_FIEMAP_EXTENT = struct.Struct("<Q8xQ32x")  # offset, length
_FIEMAP_EXTENTS = 256


@contextmanager
def open_tree(
    path: Path, ids: Ids, budget: Budget, check: Callable[[], None], *, is_layer: bool
) -> Iterator[File]:
    """Open the tree at `path` and yield its root. Names and ranges count against `budget`."""
    cursor = _Cursor(os.open(path, os.O_PATH | os.O_DIRECTORY), ids, budget, check, is_layer)
    try:
        yield cursor.folder
    finally:
        cursor.close()


class _Cursor:
    """The one open folder descriptor of a tree, which moves as the tree is walked."""

    def __init__(
        self, fd: int, ids: Ids, budget: Budget, check: Callable[[], None], is_layer: bool
    ) -> None:
        self.ids, self.budget, self.check, self.is_layer = ids, budget, check, is_layer
        self.found: dict[tuple[object, bytes], _Mounted | None] = {}
        self._fd = fd
        self.folder = _Mounted(self, None, b".", os.fstat(fd))

    def close(self) -> None:
        os.close(self._fd)
        self.found.clear()
        del self.folder  # it refers to the cursor

    def open(self, folder: "_Mounted") -> int:
        """Return a descriptor of the folder, valid until the next call."""
        here, there = self.folder, folder
        if here.identity == there.identity:
            return self._fd
        up, down = 0, []
        while here.identity != there.identity:
            if here.depth >= there.depth:
                here, up = here.folder, up + 1
            else:
                down.append(there.name)
                there = there.folder
        steps = [b".."] * up + down[::-1]
        for start in range(0, len(steps), _NAMES_AT_ONCE):
            self.check()
            path = b"/".join(steps[start : start + _NAMES_AT_ONCE])
            old, self._fd = (self._fd, os.open(path, os.O_PATH | os.O_DIRECTORY, dir_fd=self._fd))
            os.close(old)
        status = os.fstat(self._fd)
        if (status.st_dev, status.st_ino) != folder.identity:
            raise FileNotFoundError(errno.ENOENT, "a folder has moved", folder.name)
        self.folder = folder
        return self._fd

    def open_file(self, folder: "_Mounted", name: bytes) -> int:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOATIME
        return os.open(name, flags, dir_fd=self.open(folder))


class _Mounted(File):
    __slots__ = ("_folder", "_xattrs", "cursor", "depth", "name")

    def __init__(
        self, cursor: _Cursor, folder: "_Mounted | None", name: bytes, status: os.stat_result
    ) -> None:
        self.cursor, self._folder, self.name = cursor, folder, name
        self.depth: int = 0 if folder is None else folder.depth + 1
        self.identity, self.ids = (status.st_dev, status.st_ino), cursor.ids
        self.mode, self.uid, self.gid = status.st_mode, status.st_uid, status.st_gid
        self.links, self.size, self.mtime_ns = status.st_nlink, status.st_size, status.st_mtime_ns
        self.inode, self.ctime_ns = status.st_ino, status.st_ctime_ns
        self.is_whiteout = S_ISCHR(self.mode) and status.st_rdev == 0
        self._xattrs: Mapping[bytes, bytes] | None = None

    @property
    def folder(self) -> "_Mounted":
        """The parent folder. The root is its own parent."""
        return self if self._folder is None else self._folder

    def xattrs(self) -> Mapping[bytes, bytes]:
        if self._xattrs is None:
            path = b"/proc/self/fd/%d/%b" % (self.cursor.open(self.folder), self.name)
            names = os.listxattr(path, follow_symlinks=False)
            self._xattrs = dict(_read_xattrs(path, names)) if names else NO_XATTRS
        return self._xattrs

    def child(self, name: bytes) -> File | None:
        cursor, key = self.cursor, (self.identity, name)
        if key not in cursor.found:
            if len(cursor.found) >= _CACHED_LOOKUPS:
                cursor.found.clear()
            folder = cursor.open(self)
            try:
                cursor.found[key] = _Mounted(cursor, self, name, os.lstat(name, dir_fd=folder))
            except FileNotFoundError:
                cursor.found[key] = None
        return cursor.found[key]

    def names(self) -> list[bytes]:
        names = []
        with os.scandir(b"/proc/self/fd/%d" % self.cursor.open(self)) as entries:
            for entry in entries:
                self.cursor.check()
                self.cursor.budget.add_item(len(entry.name))
                names.append(entry.name)
        return names

    def target(self) -> bytes:
        return os.readlink(self.name, dir_fd=self.cursor.open(self.folder))

    def ranges(self) -> Ranges:
        if self.size <= BLOCK_BYTES:
            return ((0, self.size),) if self.size else ()
        ranges: list[tuple[int, int]] = []
        fd = self.cursor.open_file(self.folder, self.name)
        try:
            find_ranges = _ranges_by_fiemap if self.cursor.is_layer else _ranges_by_lseek
            for start, end in find_ranges(fd, self.size):
                self.cursor.check()
                if ranges and ranges[-1][1] == start:
                    start = ranges.pop()[0]
                elif ranges:
                    self.cursor.budget.add_item()
                ranges.append((start, min(end, self.size)))
        finally:
            os.close(fd)
        return tuple(ranges)

    def content(self) -> Content:
        return _Content(self.folder, self.name)

    def head(self, limit: int) -> bytes:
        fd = self.cursor.open_file(self.folder, self.name)
        try:
            return os.read(fd, min(limit, self.size))
        finally:
            os.close(fd)


class _Content(Struct, gc=False):
    folder: _Mounted
    name: bytes

    def copy_to(self, write: Write, ranges: Ranges) -> None:
        cursor = self.folder.cursor
        fd = cursor.open_file(self.folder, self.name)
        try:
            for offset, size in pieces_of(ranges):
                # A read ends early before an error, which the next one then raises.
                while size and (data := os.pread(fd, size, offset)):
                    cursor.check()
                    write(offset, data)
                    offset, size = offset + len(data), size - len(data)
        finally:
            os.close(fd)


def _read_xattrs(path: bytes, names: list[str]) -> Iterator[tuple[bytes, bytes]]:
    for name in names:
        try:
            yield os.fsencode(name), os.getxattr(path, name, follow_symlinks=False)
        except OSError as error:
            # Some kernels let a workload store an empty capability, and then will not read it.
            if error.errno not in (errno.EINVAL, errno.ENODATA, errno.EOVERFLOW):
                raise


def _ranges_by_lseek(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """A file's data ranges, ignoring what it has gained past `size` since it was listed."""
    return takewhile(lambda found: found[0] < size, data_ranges(fd))


def _ranges_by_fiemap(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """The data ranges of a layer's file. On older kernels, `lseek` finds no holes in EROFS."""
    end, found = 0, _FIEMAP_EXTENTS
    while end < size and found == _FIEMAP_EXTENTS:
        request = bytearray(_FIEMAP.pack(end, size - end, 0, 0, _FIEMAP_EXTENTS))
        request += bytes(_FIEMAP_EXTENTS * _FIEMAP_EXTENT.size)
        try:
            fcntl.ioctl(fd, _FS_IOC_FIEMAP, request)
        except OSError as error:
            if end or error.errno != errno.EOPNOTSUPP:
                raise
            yield from _ranges_by_lseek(fd, size)
            return
        _, _, _, found, _ = _FIEMAP.unpack_from(request)
        extents = request[_FIEMAP.size :][: found * _FIEMAP_EXTENT.size]
        for start, length in _FIEMAP_EXTENT.iter_unpack(extents):
            yield max(start, end), (end := start + length)
