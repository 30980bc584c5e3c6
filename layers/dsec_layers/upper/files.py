"""The interface to a file in an overlay's layers or upper folder, however those are stored."""

import hashlib
import stat
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping

from dsec_layers.erofs.format import BLOCK_BYTES
from dsec_layers.erofs.nodes import Content, Ranges
from dsec_layers.upper.attributes import Attributes, Ids


class File(ABC):
    """A file, folder or symlink. No method follows a link. Two are equal if they are one inode."""

    __slots__ = (
        "ctime_ns",
        "gid",
        "identity",
        "ids",
        "inode",
        "is_whiteout",
        "links",
        "mode",
        "mtime_ns",
        "size",
        "uid",
    )

    identity: Hashable
    ids: Ids
    is_whiteout: bool
    mode: int
    uid: int
    gid: int
    links: int
    size: int
    mtime_ns: int
    inode: int
    ctime_ns: int
    """Only a mounted file has these two."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.identity == other.identity

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def attributes(self) -> Attributes:
        return Attributes.inside(self.ids, self.uid, self.gid, self.mode, self.xattrs())

    def has_only_files(self) -> bool:
        """Whether it is known, with no I/O, to be a plain folder with regular files and no more."""
        return False

    @abstractmethod
    def xattrs(self) -> Mapping[bytes, bytes]:
        """The xattrs as stored, including those of overlayfs."""

    @abstractmethod
    def child(self, name: bytes) -> "File | None": ...

    @abstractmethod
    def names(self) -> Iterable[bytes]: ...

    @abstractmethod
    def target(self) -> bytes:
        """A symlink's target."""

    @abstractmethod
    def ranges(self) -> Ranges:
        """Where a regular file has data."""

    @abstractmethod
    def content(self) -> Content:
        """A handle for copying the data later. It must be small, as one is kept for each file."""

    @abstractmethod
    def head(self, limit: int) -> bytes:
        """The first bytes of a regular file, or nothing if they are not available."""

    def fingerprint(self) -> bytes:
        """A content hash that ignores where the holes are. Compare it only for equal sizes."""
        fingerprint = Fingerprint()
        self.content().copy_to(fingerprint.add, self.ranges())
        return fingerprint.digest()


class Fingerprint:
    """A hash of a file's non-zero blocks, which must be added in order."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, offset: int, data: bytes) -> None:
        for at in range(0, len(data), BLOCK_BYTES):
            if (block := data[at : at + BLOCK_BYTES]).count(0) != len(block):
                self._hash.update(b"%d %d " % (offset + at, len(block)) + block)

    def digest(self) -> bytes:
        return self._hash.digest()
