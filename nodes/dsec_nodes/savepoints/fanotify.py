"""Learns from the kernel which inodes and names of a sandbox's disk have changed."""

import os
import platform
import re
import select
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from dsec_layers.savepoints.tree import EMPTY, Entry
from dsec_nodes.host import linux

MAX_WATCHES = 96
"""By default the host's root has 128 fanotify groups, and other programs need some."""
FIRST_KERNEL = (6, 8)
"""Older ones may not report a write that went through overlayfs."""

_FAN_CLOEXEC, _FAN_NONBLOCK, _FAN_REPORT_FID, _FAN_REPORT_DFID_NAME = 0x1, 0x2, 0x200, 0xC00
_FAN_MARK_ADD, _FAN_MARK_FILESYSTEM = 0x1, 0x100
_FAN_MODIFY, _FAN_ATTRIB, _FAN_CLOSE_WRITE, _FAN_MOVE = 0x2, 0x4, 0x8, 0xC0
_FAN_CREATE, _FAN_DELETE, _FAN_Q_OVERFLOW, _FAN_ONDIR = 0x100, 0x200, 0x4000, 0x40000000
_WRITES = _FAN_MODIFY | _FAN_ATTRIB | _FAN_CLOSE_WRITE | _FAN_MOVE | _FAN_CREATE | _FAN_DELETE
_FAN_EVENT_INFO_TYPE_DFID_NAME = 2

_EVENT = struct.Struct("=I2xHQ")  # its size, the size of its head, its mask
_INFO = struct.Struct("=BxH8xI4xI")  # its type and size, the handle's size, and ext4's inode in it
_HANDLE_AT = 20
_READ_BYTES = 64 << 10
_MAX_REPORTED = 100_000

_free_watches = threading.BoundedSemaphore(MAX_WATCHES)


@dataclass(slots=True)
class Reported:
    """What may have changed. It is false if nothing did."""

    inodes: set[int] = field(default_factory=set)
    names: set[tuple[int, bytes]] = field(default_factory=set)
    """Each with the inode of its folder."""
    anything: bool = False
    """Reports are missing, so all files have to be looked at."""
    restored: Entry = field(default_factory=lambda: EMPTY)
    """The tree that a rewind has put back, until a further report arrives."""

    def __bool__(self) -> bool:
        return self.anything or bool(self.inodes or self.names)


class Watch:
    """A fanotify group for one disk. So a sandbox can overflow no queue but its own."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """Watch the ext4 that has this folder, or return `None` if the host cannot."""
        kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
        if kernel < FIRST_KERNEL or not _free_watches.acquire(blocking=False):
            return None
        flags = _FAN_CLOEXEC | _FAN_NONBLOCK | _FAN_REPORT_FID | _FAN_REPORT_DFID_NAME
        try:
            watch = cls(linux.syscall("fanotify_init", flags, os.O_RDONLY))
        except OSError:
            _free_watches.release()
            return None
        how, mask = _FAN_MARK_ADD | _FAN_MARK_FILESYSTEM, _WRITES | _FAN_ONDIR
        try:
            linux.syscall("fanotify_mark", watch._fd, how, mask, linux.AT_FDCWD, bytes(folder))
        except OSError:
            watch.close()
            return None
        return watch

    def close(self) -> None:
        os.close(self._fd)
        _free_watches.release()

    def has_reports(self) -> bool:
        poll = select.poll()
        poll.register(self._fd, select.POLLIN)
        return bool(poll.poll(0))

    def drain(self, into: Reported) -> None:
        with suppress(BlockingIOError):
            for _ in range(_MAX_REPORTED // 100):
                parse(os.read(self._fd, _READ_BYTES), into)
                into.restored = EMPTY
            into.anything = True  # they come faster than they are read
        if len(into.inodes) + len(into.names) > _MAX_REPORTED:
            into.anything = True
        if into.anything:
            into.inodes.clear()
            into.names.clear()


def parse(events: bytes, into: Reported) -> None:
    start = 0
    while start < len(events):
        size, head, mask = _EVENT.unpack_from(events, start)
        into.anything |= bool(mask & _FAN_Q_OVERFLOW)
        at, start = start + head, start + size
        while at < start:
            kind, length, handle_size, inode = _INFO.unpack_from(events, at)
            name = events[at + _HANDLE_AT + handle_size : at + length].partition(b"\0")[0]
            if kind == _FAN_EVENT_INFO_TYPE_DFID_NAME and name != b".":
                into.names.add((inode, name))
            else:
                into.inodes.add(inode)
            at += length
