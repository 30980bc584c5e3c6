"""Tells which of some files in a container have changed, and which its processes read."""

import os
import re
import stat
import struct
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path

from dsec_events.api.node_calls import unescape
from dsec_nodes.backend import Instance, Layered
from dsec_nodes.host import linux

_FAN_CLOEXEC, _FAN_NONBLOCK, _FAN_UNLIMITED_MARKS, _FAN_MARK_ADD = 0x1, 0x2, 0x20, 0x1
_FAN_ACCESS, _FAN_CLOSE_WRITE, _FAN_CLOSE_NOWRITE = 0x1, 0x8, 0x10
_EVENT = struct.Struct("=8xQi4x")  # its mask, and a descriptor of the file
_EVENTS_AT_ONCE = 64
_MAX_EVENTS = 16384
"""The length of the kernel's queue, which drops later ones."""

_FileId = tuple[str, int, int]


class ReadWatch:
    """A fanotify group with a mark on each file. It keeps the container's mounts until `close`.

    inotify would not do, as it does not say through whose mount a shared volume was read.
    """

    def __init__(self, instance: Instance, paths: Iterable[str]) -> None:
        flags = _FAN_CLOEXEC | _FAN_NONBLOCK | _FAN_UNLIMITED_MARKS
        self._fd = linux.syscall("fanotify_init", flags, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC)
        self.close = weakref.finalize(self, os.close, self._fd)  # its maker may have been cancelled
        self._paths: dict[str, _FileId] = {}
        self._masks = defaultdict[_FileId, int](int)
        mask = _FAN_ACCESS | _FAN_CLOSE_WRITE | _FAN_CLOSE_NOWRITE
        for path, fd in _regular_files(instance, paths):
            link = b"/proc/self/fd/%d" % fd
            linux.syscall("fanotify_mark", self._fd, _FAN_MARK_ADD, mask, linux.AT_FDCWD, link)
            self._paths[path] = _id_of(fd)
        self._drain()  # before Linux 6.10, closing those descriptors was an event
        self._masks.clear()

    def only_read(self) -> list[str]:
        """The files that have been read so far, and not closed after an open for writing."""
        self._drain()
        masks = {path: self._masks[file] for path, file in self._paths.items()}
        return [path for path, mask in masks.items() if mask and not mask & _FAN_CLOSE_WRITE]

    def _drain(self) -> None:
        for _ in range(_MAX_EVENTS // _EVENTS_AT_ONCE):
            try:
                events = os.read(self._fd, _EVENTS_AT_ONCE * _EVENT.size)
            except BlockingIOError:
                return
            for mask, fd in _EVENT.iter_unpack(events):
                if fd >= 0:  # else it tells of an overflow
                    with FileIO(fd):
                        self._masks[_id_of(fd)] |= mask


def change_times(instance: Instance, paths: Iterable[str]) -> dict[str, float]:
    """Return the ctime of each regular file, which no program can set. It blocks."""
    return {path: os.fstat(fd).st_ctime for path, fd in _regular_files(instance, paths)}


def _regular_files(instance: Instance, paths: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yield each path with a descriptor, which is open until the next. No link leads out."""
    assert isinstance(instance, Layered)
    how = struct.pack("3Q", os.O_PATH | os.O_CLOEXEC, 0, linux.RESOLVE_IN_ROOT)
    with instance.root() as root:
        for path in paths:
            try:
                fd = linux.syscall("openat2", root, os.fsencode(unescape(path)), how, len(how))
            except OSError:
                continue
            try:
                if stat.S_ISREG(os.fstat(fd).st_mode):
                    yield path, fd
            finally:
                os.close(fd)


def _id_of(fd: int) -> _FileId:
    """The file's mount, device and inode."""
    (mount,) = re.findall(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_text())
    status = os.fstat(fd)
    return mount, status.st_dev, status.st_ino
