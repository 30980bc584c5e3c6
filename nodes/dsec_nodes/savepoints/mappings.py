"""Finds the files that a workload has mapped shared, or has open so that it can map them.

A write through such a mapping is not reported until the file is closed, and only the first one to
a page moves the file's ctime. So every savepoint looks at all of these files, and reads those that
are mapped for writing.
"""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from dsec_layers.savepoints.tree import Names

_SHARED = re.compile(rb"^0*(\w+)-0*(\w+) .(.).s ", re.MULTILINE)
_READ_WRITE = stat.S_IRUSR | stat.S_IWUSR
"""The mode of a link in /proc says how its file was opened."""


@dataclass(slots=True)
class Mapped:
    paths: set[Names] = field(default_factory=set)
    """All that may have been mapped for writing since the last look."""
    writable: set[Names] = field(default_factory=set)
    unnamed_sizes: set[int] = field(default_factory=set)
    """The sizes of files that have lost the name they were opened by, but have another."""
    device: int | None = None
    """If given, it has only the files of this volume, and by their inodes in place of paths."""
    inodes: set[int] = field(default_factory=set)
    writable_inodes: set[int] = field(default_factory=set)


def mapped_files(threads: Iterable[str], device: int | None = None) -> Mapped:
    found, seen = Mapped(device=device), set[str]()
    for thread in threads:
        if thread not in seen:
            with suppress(FileNotFoundError, ProcessLookupError):  # it has ended
                with open(f"/proc/{thread}/maps", "rb") as file:
                    maps = file.read()
                if maps:  # else it is ending, and its siblings may not be
                    seen.update(os.listdir(f"/proc/{thread}/task"))
                for start, end, writable in _SHARED.findall(maps):
                    link = b"/proc/%b/map_files/%b-%b" % (thread.encode(), start, end)
                    _add(found, link, is_writable=writable == b"w")
                for fd in os.listdir(folder := b"/proc/%b/fd" % thread.encode()):
                    _add_descriptor(found, b"%b/%b" % (folder, fd))
    return found


def _add_descriptor(found: Mapped, link: bytes) -> None:
    with suppress(FileNotFoundError):  # it has been closed
        if os.lstat(link).st_mode & _READ_WRITE == _READ_WRITE:
            _add(found, link, is_writable=False)


def _add_inode(found: Mapped, link: bytes, *, is_writable: bool) -> None:
    with suppress(OSError):  # it has been unmapped
        if (status := os.stat(link)).st_dev == found.device:
            found.inodes.add(status.st_ino)
            if is_writable:
                found.writable_inodes.add(status.st_ino)


def _add(found: Mapped, link: bytes, *, is_writable: bool) -> None:
    if found.device is not None:
        _add_inode(found, link, is_writable=is_writable)
        return
    with suppress(OSError):  # it has been unmapped, or its path is too long to be shown
        if not (text := os.readlink(link)).startswith(b"/"):  # a socket, or the like
            return
        found.paths.add(path := tuple(text.split(b"/")[1:]))
        if is_writable:
            found.writable.add(path)
        if text.endswith(b" (deleted)") and (status := os.stat(link)).st_nlink:
            found.unnamed_sizes.add(status.st_size)
