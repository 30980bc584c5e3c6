"""Reads our own layers without mounting them: EROFS that is uncompressed and shares no xattrs."""

import os
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

from dsec_events.errors import Unavailable

_MAGIC = 0xE0F5E1E2
_SUPERBLOCK_AT = 1024
_SUPERBLOCK = struct.Struct("<I8xBxH8xQI4xI")  # magic, block bits, root, time, ns, inodes' block
_COMPACT = struct.Struct("<HHH2xI4xI4xHH4x")  # format, xattr words, mode, size, block, uid, gid
_EXTENDED = struct.Struct("<HHH2xQI4xIIQI20x")  # the same, and then time and ns
_XATTR = struct.Struct("<BBH")  # the name's size, its prefix, the value's size
_XATTRS_HEADER_BYTES = 12
_XATTR_PREFIXES = {1: b"user.", 4: b"trusted.", 6: b"security."}
_DIRENT = struct.Struct("<QHBx")  # the inode, where in the block the name begins, the type
_FOLDER_TYPE = 2
_SLOT_BYTES = 32
_PLAIN, _INLINE_TAIL = 0, 2
_READ_BYTES = 1 << 20


Extents = tuple[tuple[int, int], ...]
"""Where an inode's content lies in the layer, as offsets and sizes."""
Reader = Callable[[int, int], bytes]
"""Takes an offset and a size."""


def reader_of(file: BinaryIO) -> Reader:
    return lambda at, size: os.pread(file.fileno(), size, at)


@dataclass(frozen=True, slots=True)
class Inode:
    mode: int
    uid: int
    gid: int
    mtime_ns: int
    size: int
    xattrs: dict[bytes, bytes]
    extents: Extents
    device: int


class Erofs:
    def __init__(self, read: Reader, name: str) -> None:
        self._reader = read
        self._name = name
        superblock = _SUPERBLOCK.unpack(self._read(_SUPERBLOCK_AT, _SUPERBLOCK.size))
        magic, block_bits, root, seconds, nanoseconds, first_block = superblock
        if magic != _MAGIC:
            raise self._damaged()
        self._block_bytes: int = 1 << block_bits
        self._inodes_at: int = first_block << block_bits
        self._time = (seconds, nanoseconds)
        self.root = self.inode(root)

    def inode(self, number: int) -> Inode:
        at = self._inodes_at + number * _SLOT_BYTES
        form = _EXTENDED if self._read(at, 1)[0] & 1 else _COMPACT
        kind, words, mode, size, block, uid, gid, *time = form.unpack(self._read(at, form.size))
        seconds, nanoseconds = time or self._time
        layout = kind >> 1 & 7
        if size and layout not in (_PLAIN, _INLINE_TAIL):
            raise self._damaged()
        xattr_bytes = words and _XATTRS_HEADER_BYTES + 4 * (words - 1)
        tail = (size - 1) % self._block_bytes + 1 if size and layout == _INLINE_TAIL else 0
        extents = ((block * self._block_bytes, size - tail), (at + form.size + xattr_bytes, tail))
        xattrs = dict(_xattrs(self._read(at + form.size, xattr_bytes)))
        return Inode(mode, uid, gid, seconds * 10**9 + nanoseconds, size, xattrs, extents, block)

    def content(self, extents: Extents) -> Iterator[bytes]:
        for start, size in extents:
            for done in range(0, size, _READ_BYTES):
                yield self._read(start + done, min(size - done, _READ_BYTES))

    def names(self, folder: Extents) -> dict[bytes, int]:
        """A folder's entries, and the numbers of their inodes."""
        return {name: number for name, number, _ in self.entries(folder)}

    def entries(self, folder: Extents) -> Iterator[tuple[bytes, int, bool]]:
        """Each entry's name, the number of its inode, and whether that is a folder."""
        data = b"".join(self.content(folder))
        for start in range(0, len(data), self._block_bytes):
            block = data[start : start + self._block_bytes]
            _, names_at, _ = _DIRENT.unpack_from(block)
            entries = list(_DIRENT.iter_unpack(block[:names_at]))
            ends = [name_at for _, name_at, _ in entries[1:]] + [len(block)]
            for (number, name_at, kind), end in zip(entries, ends, strict=True):
                if (name := block[name_at:end].partition(b"\0")[0]) not in (b".", b".."):
                    yield name, number, kind == _FOLDER_TYPE

    def _read(self, at: int, size: int) -> bytes:
        data = self._reader(at, size)
        if len(data) != size:
            raise self._damaged()
        return data

    def _damaged(self) -> Unavailable:
        return Unavailable(f"layer {self._name} is damaged in the store; import its image again")


def _xattrs(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = _XATTRS_HEADER_BYTES
    while at < len(data):
        name_bytes, prefix, value_bytes = _XATTR.unpack_from(data, at)
        name_at = at + _XATTR.size
        value_at = name_at + name_bytes
        end = value_at + value_bytes
        if prefix in _XATTR_PREFIXES:
            yield _XATTR_PREFIXES[prefix] + data[name_at:value_at], data[value_at:end]
        at = end + -end % 4
