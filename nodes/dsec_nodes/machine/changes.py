"""A machine's changes. Its disk is never mounted here: the guest describes its upper folder.

`nodes/native/steward/export.c` has the format. The description is not trusted. It is made into new
names in new folders, so no link is followed, and the only device that it can make is a whiteout.
"""

import asyncio
import errno
import os
import shutil
import stat
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from dsec_events.errors import FileError
from dsec_layers import upper
from dsec_layers.archive import MAX_ENTRIES
from dsec_layers.tree import MAX_DEPTH, MAX_MTIME
from dsec_layers.upper.attributes import ACLS
from dsec_nodes.container import disk, isolation, rootfs
from dsec_nodes.machine.plan import ROOT_ID
from dsec_nodes.machine.steward import Steward

MAX_NAMES = 2 * MAX_ENTRIES
"""In the upper folder. What a snapshot excludes counts too."""
MAX_LEVELS = 4 * MAX_DEPTH
MAX_RECORD_BYTES = 256 << 10
MAX_XATTR_BYTES = 64 << 10
"""Of one file. Its disk has room for a block of them."""
RECORD = struct.Struct("<IIQ")  # kind, size, number
ENTRY = struct.Struct("<IIIIQQQqI")  # mode, uid, gid, links, inode, device, size, mtime in two

_BLOCK = 4096
_REDIRECT = b"trusted.overlay.redirect"
_XATTRS = (b"trusted.overlay.opaque", _REDIRECT, b"security.capability", *map(str.encode, ACLS))
_PRIVATE = upper.Exclusions.parse(rootfs.PRIVATE)
_CHECK_SECONDS = 0.1


class Kind(IntEnum):
    ENTRY = 0
    XATTR = 1
    DATA = 2
    LEAVE = 3
    FAILURE = 4


def copy_changes(
    steward: Steward,
    loop: asyncio.AbstractEventLoop,
    layers: Sequence[Path],
    disk_mb: int,
    root: Path,
    selection: upper.Selection,
    check: Callable[[], None],
    image: Sequence[Path] = (),
) -> upper.Copied:
    """As `Instance.copy_changes`, for a frozen workload, from a thread other than that of `loop`.

    `layers` are folders on the host, lowest first, and so is `image`, if the `Blueprint` has one.
    Raises `OSError` if the guest goes away.
    """

    async def begin() -> bytes:
        await steward.export()
        return await steward.read_export()

    def parts() -> Iterator[bytes]:
        part = asyncio.run_coroutine_threadsafe(begin(), loop)
        try:
            while True:
                while not futures.wait([part], _CHECK_SECONDS).done:
                    check()
                if not (data := part.result()):
                    return
                part = asyncio.run_coroutine_threadsafe(steward.read_export(), loop)
                check()
                yield data
        finally:
            part.cancel()

    with tempfile.TemporaryDirectory(dir=root.parent, prefix="upper-") as scratch:
        folder = unpack(parts(), Path(scratch), disk_mb)
        overlay = upper.Overlay(
            folder, layers[::-1], upper.Ids(ROOT_ID, isolation.IDS), rootfs.PROVIDED, image[::-1]
        )
        return upper.copy_changes(overlay, root, selection.without(_PRIVATE), check)


def unpack(parts: Iterator[bytes], scratch: Path, disk_mb: int) -> Path:
    """Make the described folder in `scratch`, which is empty and private. Raises `FileError`."""
    for acl in set(ACLS).intersection(os.listxattr(scratch)):  # inherited from the host
        os.removexattr(scratch, acl)
    tree = _Tree(scratch, disk_mb << 20)
    try:
        for kind, number, body in _records(parts):
            try:
                if tree.take(kind, number, body):
                    return scratch / "upper"
            except OSError as error:
                raise FileError(
                    f"cannot copy {tree.place} out of the machine: {error.strerror}",
                    reason=errno.errorcode.get(error.errno or 0, "EIO"),
                ) from error
        raise _malformed("ends too soon")
    finally:
        tree.close()


def _records(parts: Iterator[bytes]) -> Iterator[tuple[int, int, bytes]]:
    buffer = bytearray()
    for part in parts:
        buffer += part
        while len(buffer) >= RECORD.size:
            kind, size, number = RECORD.unpack_from(buffer)
            if size > MAX_RECORD_BYTES:
                raise _malformed(f"has a record of {size} bytes")
            if len(buffer) < (end := RECORD.size + size):
                break
            yield kind, number, bytes(buffer[RECORD.size : end])
            del buffer[:end]


def _malformed(fault: str) -> FileError:
    return FileError(f"the machine's account of its files {fault}", reason="EPROTO")


@dataclass(slots=True)
class _Entry:
    name: bytes
    mode: int
    owner: tuple[int, int]
    size: int
    mtime_ns: int
    first_link: bytes | None
    """Where the file's later names will find it."""
    xattrs: dict[bytes, bytes] = field(default_factory=dict)


class _Tree:
    """Stands in one folder at a time, so that neither paths nor descriptors grow with depth."""

    def __init__(self, scratch: Path, budget_bytes: int) -> None:
        self._links = bytes(scratch / "links")
        os.mkdir(self._links)
        self._folder = os.open(scratch, os.O_PATH)
        self._folders: list[_Entry] = []
        self._last: _Entry | None = None  # which attributes and data are for
        self._file: int | None = None
        self._names = 0
        self._budget_bytes = budget_bytes
        self._room_bytes = shutil.disk_usage(scratch).free - (disk.MIN_HOST_FREE_MB << 20)

    @property
    def place(self) -> str:
        return repr(os.fsdecode(b"/" + b"/".join(f.name for f in self._folders[1:]))[:300])

    def take(self, kind: int, number: int, body: bytes) -> bool:
        """Returns whether the tree is complete."""
        if kind == Kind.FAILURE:
            known = number if number in errno.errorcode else errno.EIO
            raise OSError(known, f"{os.strerror(known)} at {os.fsdecode(body[:255])!r}")
        if kind in (Kind.ENTRY, Kind.LEAVE):
            self._finish_file()
        if kind == Kind.ENTRY:
            self._add(body)
        elif kind == Kind.LEAVE and self._folders:
            self._enter(b"..")
            self._finish(self._folders.pop())
            return not self._folders
        elif kind == Kind.XATTR and self._last:
            self._add_xattr(self._last, body)
        elif kind == Kind.DATA and self._last:
            self._add_data(self._last, number, body)
        else:
            raise _malformed("has a record that is out of place")
        return False

    def close(self) -> None:
        os.close(self._folder)
        if self._file is not None:
            os.close(self._file)

    def _add(self, body: bytes) -> None:
        name = body[ENTRY.size :] if self._folders else b"upper"
        if len(body) <= ENTRY.size or name in (b".", b"..") or b"/" in name or b"\0" in name:
            raise _malformed("has an impossible name")
        mode, uid, gid, links, inode, device, size, seconds, ns = ENTRY.unpack_from(body)
        kind, path = stat.S_IFMT(mode & 0xFFFF), self._path(name)
        if (not self._folders and kind != stat.S_IFDIR) or size >> 62:
            raise _malformed("has an impossible file")
        self._names += 1
        if self._names > MAX_NAMES:
            raise OSError(errno.E2BIG, f"it has over {MAX_NAMES:,} changed files; remove some")
        self._spend(len(name) + (_BLOCK if kind == stat.S_IFDIR else 0))
        if kind == stat.S_IFCHR and device == 0:
            os.mknod(path, stat.S_IFCHR, 0)
            self._last = _Entry(name, stat.S_IFCHR, (0, 0), 0, 0, None)
            return
        first = b"%b/%d" % (self._links, inode) if links > 1 and kind != stat.S_IFDIR else None
        if first is not None:
            with suppress(FileNotFoundError):
                os.link(first, path, follow_symlinks=False)
                return
        mtime_ns = min(max(seconds, 0), MAX_MTIME) * 10**9 + ns % 10**9
        self._last = _Entry(name, kind | mode & 0o7777, (uid, gid), size, mtime_ns, first)
        if kind == stat.S_IFDIR:
            if len(self._folders) > MAX_LEVELS:
                raise OSError(errno.ENAMETOOLONG, f"it is over {MAX_LEVELS} levels deep; remove it")
            os.mkdir(path, 0o700)
            self._enter(name)
            self._folders.append(self._last)
        elif kind == stat.S_IFREG:
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        elif kind == stat.S_IFIFO:
            os.mkfifo(path)
        elif kind != stat.S_IFLNK:  # a layer holds neither sockets nor devices
            os.mknod(path, stat.S_IFSOCK)

    def _add_xattr(self, entry: _Entry, body: bytes) -> None:
        name, _, value = body.partition(b"\0")
        self._spend(len(body) + 1)
        if name == _REDIRECT and (b"\0" in value or max(map(len, value.split(b"/"))) > 255):
            raise _malformed("has an impossible redirect")
        if name in _XATTRS or name.startswith(b"user."):
            entry.xattrs[name] = value
        if sum(len(name) + len(value) for name, value in entry.xattrs.items()) > MAX_XATTR_BYTES:
            raise _malformed("has more attributes than a file can")

    def _add_data(self, entry: _Entry, offset: int, data: bytes) -> None:
        if stat.S_ISLNK(entry.mode) and b"\0" not in data:
            self._spend(len(data))
            os.symlink(data, self._path(entry.name))
        elif self._file is not None and data and offset + len(data) <= entry.size:
            self._spend(((offset + len(data) - 1) // _BLOCK - offset // _BLOCK + 1) * _BLOCK)
            if os.pwrite(self._file, data, offset) < len(data):
                raise OSError(errno.ENOSPC, "the node's disk is full")
        else:
            raise _malformed("has data that belongs to no file")

    def _finish_file(self) -> None:
        entry, self._last = self._last, None
        if entry is None or stat.S_ISDIR(entry.mode):
            return
        if self._file is not None:
            os.ftruncate(self._file, entry.size)
            os.close(self._file)
            self._file = None
        self._finish(entry)
        if entry.first_link is not None:
            os.link(self._path(entry.name), entry.first_link, follow_symlinks=False)

    def _finish(self, entry: _Entry) -> None:
        """Last, or a folder's entries would inherit its ACL."""
        path = self._path(entry.name)
        if stat.S_ISLNK(entry.mode):
            os.readlink(path)  # with no target it was not made, and the name may be another's
        os.chown(path, *entry.owner, follow_symlinks=False)  # first: it clears setuid bits
        if not stat.S_ISLNK(entry.mode):
            os.chmod(path, stat.S_IMODE(entry.mode))
        for name, value in entry.xattrs.items():
            os.setxattr(path, name, value, follow_symlinks=False)
        os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)

    def _enter(self, name: bytes) -> None:
        folder = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=self._folder)
        os.close(self._folder)
        self._folder = folder

    def _path(self, name: bytes) -> bytes:
        return b"/proc/self/fd/%d/%b" % (self._folder, name)

    def _spend(self, size: int) -> None:
        self._budget_bytes -= size
        if self._budget_bytes < 0:
            raise _malformed("has more than its disk can hold")
        self._room_bytes -= size
        if self._room_bytes < 0:  # on a full disk, other sandboxes would lose what they write
            raise OSError(errno.ENOSPC, "the node's disk has no room for its changes")
