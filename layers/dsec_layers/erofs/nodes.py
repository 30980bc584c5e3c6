"""A layer's tree in memory, before it is written. Files' data stays where it is until then."""

import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Protocol

from msgspec import Struct

MAX_TREE_BYTES = 2 << 30
"""Of memory, as `Budget` estimates it. That is about 2.5 million files."""
MAX_FILE_BYTES = 16 << 40
"""With its holes. A sandbox's disk holds no larger one."""
MAX_MTIME = 2**32 - 1
NO_XATTRS: Mapping[bytes, bytes] = MappingProxyType({})

_ENTRY_BYTES = 600
_ITEM_BYTES = 150
_PIECE_BYTES = 1 << 20

Ranges = Sequence[tuple[int, int]]
"""The start and the end of each part of a file that is not a hole, in order."""
Write = Callable[[int, bytes], None]
"""Takes an offset in a file, and bytes that lie within one of its ranges."""


class TooLarge(Exception):
    """No layer can be made of a tree. The message says why, in words that follow "it"."""

    def __init__(self, fault: str, reason: str) -> None:
        super().__init__(fault)
        self.reason = reason
        """The name of an errno."""


class Content(Protocol):
    def copy_to(self, write: Write, ranges: Ranges) -> None:
        """Pass the file's data to `write`. What is not passed reads as zeros."""


class Node(Struct, eq=False, gc=False, kw_only=True):
    """An inode. Hard links are names of one node. The collector skips it, as trees are large."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    xattrs: Mapping[bytes, bytes] = NO_XATTRS
    entries: dict[bytes, "Node"] = {}
    """A folder's."""
    target: bytes = b""
    """A symlink's."""
    size: int = 0
    ranges: Ranges = ()
    content: Content | None = None

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def set_xattr(self, name: bytes, value: bytes) -> None:
        self.xattrs = {**self.xattrs, name: value}


def pieces_of(ranges: Ranges) -> Iterator[tuple[int, int]]:
    """Offsets and sizes that cover the ranges, each small enough to read at once."""
    for start, end in ranges:
        for offset in range(start, end, _PIECE_BYTES):
            yield offset, min(end - offset, _PIECE_BYTES)


def whiteout() -> Node:
    """What tells the overlay that a name is deleted."""
    return Node(mode=stat.S_IFCHR)


class Budget:
    """Estimates the memory that making one layer takes, and raises `TooLarge` past the limit."""

    def __init__(self) -> None:
        self._left = MAX_TREE_BYTES

    def add_entry(self, name: bytes) -> None:
        self.add_bytes(_ENTRY_BYTES + len(name))

    def add_item(self, size: int = 0) -> None:
        """Something small, such as an attribute or a range."""
        self.add_bytes(_ITEM_BYTES + size)

    def add_details(self, node: Node) -> None:
        """Its attributes and its target. Ranges are counted as they are found."""
        self.add_bytes(len(node.target))
        for name, value in node.xattrs.items():
            self.add_item(len(name) + len(value))

    def add_bytes(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            fault = (
                "has too many files, extended attributes and holes to list in "
                f"{MAX_TREE_BYTES >> 20:,} MiB of memory"
            )
            raise TooLarge(fault, "E2BIG")
