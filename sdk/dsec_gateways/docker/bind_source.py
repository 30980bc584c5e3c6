"""The host's side of a bind: a folder or a file, into which a sandbox's changes are written.

No link below the top is ever followed, and an entry is replaced only while it has the stamp that
its caller saw. All of this blocks.
"""

import errno
import os
import posixpath
import secrets
import shutil
import stat
import tarfile
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO

from dsec import InvalidRequest
from dsec.extraction import may_leave
from dsec.tar_headers import header_of
from dsec.tar_members import padding
from dsec.tarstream import CHUNK_BYTES
from dsec_gateways.docker.bind_plan import Stamp, Tree, is_folder

MAX_ENTRIES = 25_000
MAX_BYTES = 8 << 30

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_PERMISSIONS = 0o777  # never setuid, setgid or sticky
_TICK_SECONDS = 0.01
"""Files are stamped by a coarse clock, so a change this soon after another may not show."""


class ChangedError(Exception):
    """An entry, or a folder above it, is no longer what the last scan saw."""


class Source:
    def __init__(self, path: str, covered: Collection[str]) -> None:
        """`covered` has the paths below it at which the container has other mounts."""
        self.path, self._covered = path, covered

    def scan(self) -> Tree:
        tree, pending, size = Tree(), [""], 0
        while pending:
            path = pending.pop()
            with suppress(FileNotFoundError, NotADirectoryError):
                full = f"{self.path}/{path}" if path else self.path
                stamp = tree[path] = _stamp(full)
                if stamp.kind == "directory":
                    below = (posixpath.join(path, name) for name in os.listdir(full))
                    pending += (each for each in below if each not in self._covered)
                check_size(self.path, len(tree) + len(pending), size := size + stamp.size)
        return tree

    def archive(self, paths: Iterable[str], packed: Tree) -> Iterator[bytes]:
        """Yield these entries as tar members, and note in `packed` the version of each."""
        for path in paths:
            with suppress(ChangedError), self._parent(path) as (folder, name):
                if (stamp := _stamp(name, folder)).kind == "file":
                    with open(
                        os.open(name, os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb"
                    ) as f:
                        stamp = _stamp_of(status := os.fstat(f.fileno()))
                        yield from self._member(path, status, f)
                else:
                    yield from self._member(path, os.lstat(name, dir_fd=folder), None)
                packed[path] = stamp

    def _member(self, path: str, status: os.stat_result, file: IO[bytes] | None) -> Iterator[bytes]:
        header = header_of(path or ".", os.path.join(self.path, path).rstrip("/"), status)
        if header is None or header.isdev():
            raise ChangedError
        header.uid, header.gid = status.st_uid, status.st_gid
        yield header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        if file is not None:
            if 0 < (young := status.st_ctime + _TICK_SECONDS - time.time()) <= _TICK_SECONDS:
                time.sleep(young)
            for start in range(0, header.size, CHUNK_BYTES):  # one that shrinks is sent again
                size = min(CHUNK_BYTES, header.size - start)
                yield file.read(size).ljust(size, b"\0")
            yield padding(header.size)

    def accepts(self, path: str, stamp: Stamp) -> bool:
        """Not a device, a socket or a FIFO, nor a link that could lead out of the source."""
        if stamp.target is None:
            return stamp.kind != "other"
        leads_to = os.path.realpath(os.path.join(self.path, os.path.dirname(path), stamp.target))
        is_inside = os.path.commonpath([leads_to, self.path]) == self.path
        return is_inside and not may_leave(tuple(path.split("/")), stamp.target)

    def remove(self, path: str, seen: Stamp) -> None:
        with self._parent(path, seen) as (folder, name):
            (os.rmdir if is_folder(seen) else os.unlink)(name, dir_fd=folder)

    def make_folder(
        self, path: str, seen: Stamp | None, mode: int, owner: tuple[int, int]
    ) -> Stamp:
        with self._parent(path, seen) as (folder, name):
            if seen is None:
                os.mkdir(name, 0o700, dir_fd=folder)
            made = os.open(name, _FOLDER, dir_fd=folder)
            try:
                hosts_own = seen.mode & ~_PERMISSIONS & mode if seen else 0
                _set_access(made, mode & _PERMISSIONS | 0o700 | hosts_own, None if seen else owner)
            finally:
                os.close(made)
            return _stamp(name, folder)

    def make_link(self, path: str, seen: Stamp | None, target: str) -> Stamp:
        with self._parent(path, seen) as (folder, name):
            os.symlink(target, partial := _partial_name(), dir_fd=folder)
            os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
            return _stamp(name, folder)

    def write(
        self, path: str, seen: Stamp | None, header: tarfile.TarInfo, file: IO[bytes]
    ) -> Stamp:
        """Replace a file by the content of `file`. The top keeps its inode, as in a real bind."""
        with self._parent(path) as (folder, name):
            partial = _partial_name() if path else name
            flags = os.O_CREAT | os.O_EXCL if path else os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
            _expect(name, folder, seen)
            try:
                with open(
                    os.open(partial, os.O_WRONLY | flags, 0o600, dir_fd=folder), "wb"
                ) as copy:
                    file.seek(0)
                    shutil.copyfileobj(file, copy, CHUNK_BYTES)
                    copy.flush()
                    _copy_metadata(copy.fileno(), header)
                if path:
                    _expect(name, folder, seen)
                    os.replace(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                if path:
                    with suppress(FileNotFoundError):
                        os.unlink(partial, dir_fd=folder)
                raise
            return _stamp(name, folder)

    @contextmanager
    def _parent(self, path: str, *seen: Stamp | None) -> Iterator[tuple[int, str]]:
        """Give an entry's open folder and its name there, if it is as `seen`."""
        above, top = os.path.split(self.path)
        *names, name = top, *filter(None, path.split("/"))
        folder = -1
        try:
            folder = os.open(above, os.O_RDONLY | os.O_DIRECTORY)
            for each in names:
                folder, outer = os.open(each, _FOLDER, dir_fd=folder), folder
                os.close(outer)
            for stamp in seen:
                _expect(name, folder, stamp)
            yield folder, name
        except OSError as error:
            raced = errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EEXIST, errno.ENOTEMPTY
            if error.errno in (*raced, errno.EISDIR):
                raise ChangedError from None
            raise OSError(error.errno, error.strerror, os.path.join(self.path, path)) from None
        finally:
            if folder >= 0:
                os.close(folder)


def spool() -> IO[bytes]:
    """Holds a file until all of it has arrived."""
    return tempfile.SpooledTemporaryFile(CHUNK_BYTES)


def check_size(path: str, entries: int, size: int) -> None:
    if entries > MAX_ENTRIES or size > MAX_BYTES:
        raise InvalidRequest(
            f"the bind of {path} has over {MAX_ENTRIES:,} entries or {MAX_BYTES >> 30} GiB, which "
            "is more than dsec copies; use a volume"
        )


def _stamp(name: str, folder: int | None = None) -> Stamp:
    status = os.lstat(name, dir_fd=folder)
    target = os.readlink(name, dir_fd=folder) if stat.S_ISLNK(status.st_mode) else None
    return _stamp_of(status, target)


def _stamp_of(status: os.stat_result, target: str | None = None) -> Stamp:
    kind, mode = _KINDS.get(stat.S_IFMT(status.st_mode), "other"), stat.S_IMODE(status.st_mode)
    if kind == "directory":
        return Stamp(kind, mode)
    times = status.st_mtime_ns // 1000, status.st_ctime_ns // 1000
    return Stamp(kind, mode, status.st_size, *times, target)


def _expect(name: str, folder: int, seen: Stamp | None) -> None:
    now = None
    with suppress(FileNotFoundError):
        now = _stamp(name, folder)
    if now != seen:
        raise ChangedError


def _partial_name() -> str:
    return f".dsec-{secrets.token_hex(8)}"


def _copy_metadata(file: int, header: tarfile.TarInfo) -> None:
    _set_access(file, header.mode & _PERMISSIONS | 0o400, (header.uid, header.gid))
    nanoseconds = int(header.pax_headers.get("mtime", ".0").partition(".")[2])
    modified = min(max(int(header.mtime), 0), 1 << 33) * 10**9 + nanoseconds
    with suppress(PermissionError):
        os.utime(file, ns=(modified, modified))


def _set_access(file: int, mode: int, owner: tuple[int, int] | None) -> None:
    """Only root can give a file away, and only its owner can change its mode."""
    with suppress(PermissionError):
        os.fchmod(file, mode)
    if owner is not None:
        with suppress(OSError, OverflowError):
            os.fchown(file, *owner)
