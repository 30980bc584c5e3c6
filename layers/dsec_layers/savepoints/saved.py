"""Shows a savepoint's tree as the `File`s of an upper folder."""

import stat
from collections.abc import Callable, Iterable, Mapping

from dsec_events.masking.masks import Mask
from dsec_layers.erofs.nodes import NO_XATTRS, Content, Ranges, Write
from dsec_layers.savepoints.chunks import CHUNK_BYTES, unmasked
from dsec_layers.savepoints.tree import Entry
from dsec_layers.upper.attributes import Attributes, Ids
from dsec_layers.upper.files import File

ReadChunk = Callable[[bytes], bytes]
"""Returns the chunk with this digest."""

_OWN_IDS = Ids()


class Saved(File):
    __slots__ = ("_mask", "_read_chunk", "entry")

    def __init__(self, entry: Entry, read_chunk: ReadChunk, mask: Mask | None = None) -> None:
        """With `mask`, the data has its secrets back."""
        self.entry, self._read_chunk, self._mask = entry, read_chunk, mask
        self.identity, self.ids, self.is_whiteout = entry.inode, _OWN_IDS, stat.S_ISCHR(entry.mode)
        self.mode, self.uid, self.gid = entry.mode, entry.uid, entry.gid
        self.links, self.size, self.mtime_ns = entry.links, entry.size, entry.mtime_ns

    def attributes(self) -> Attributes:
        if self.entry.xattrs:
            return super().attributes()
        return Attributes(self.uid, self.gid, self.mode, NO_XATTRS)

    def has_only_files(self) -> bool:
        entries = () if self.entry.xattrs else self.entry.entries.values()
        return bool(entries) and all(stat.S_ISREG(each.mode) for each in entries)

    def xattrs(self) -> Mapping[bytes, bytes]:
        return self.entry.xattrs

    def child(self, name: bytes) -> File | None:
        entry = self.entry.entries.get(name)
        return Saved(entry, self._read_chunk, self._mask) if entry else None

    def names(self) -> Iterable[bytes]:
        return self.entry.entries

    def target(self) -> bytes:
        return self.entry.target

    def ranges(self) -> Ranges:
        ranges: list[tuple[int, int]] = []
        for offset, _ in self.entry.chunks or ():
            start = ranges.pop()[0] if ranges and ranges[-1][1] == offset else offset
            ranges.append((start, min(offset + CHUNK_BYTES, self.size)))
        return ranges

    def content(self) -> Content:
        return self

    def head(self, limit: int) -> bytes:
        head = bytearray(min(limit, self.size))
        for offset, digest in self.entry.chunks or ():
            if offset < limit:
                head[offset : offset + CHUNK_BYTES] = self._data(offset, digest)
        return bytes(head[:limit])

    def copy_to(self, write: Write, ranges: Ranges) -> None:
        for offset, digest in self.entry.chunks or ():
            write(offset, self._data(offset, digest))

    def _data(self, offset: int, digest: bytes) -> bytes:
        data, mask = self._read_chunk(digest), self._mask
        return unmasked(data, offset, self.entry, mask) if mask and self.entry.masked else data
