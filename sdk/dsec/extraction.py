"""Safely extracts a tar stream from a sandbox to a local path.

The stream is untrusted. A member is accepted only if its parent is one of the folders that are
being filled, each of which was seen to be a real folder, so nothing is ever written through a link.
A link that could lead out of the target is left out, as the caller's programs would follow it.
"""

import itertools
import os
import stat
import tarfile
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path, PurePath
from tarfile import BLOCKSIZE, TarInfo
from typing import BinaryIO, NamedTuple, TypeVar

from dsec_events.api import wire
from dsec_events.model.errors import FileError

T = TypeVar("T")
Parser = Generator[None, None, T]
"""A parser that yields whenever it needs more of the stream."""

MAX_NAME_BYTES = 8192
MAX_LEFT_OUT = 10_000
"""Further links are left out too, but not named."""
_PERMISSIONS = 0o777  # never setuid, setgid or sticky


class _Folder(NamedTuple):
    parts: tuple[str, ...]
    path: str
    mode: int | None
    """To be set once it is full, since it may forbid writing."""


class Extraction:
    """An incremental extractor: `feed` it the stream, `finish` it, and always `close` it.

    The archive's member `.` becomes `target`. If that is a pipe or a device, as /dev/stdout and
    /dev/null may be, a file is written into it.
    """

    def __init__(self, target: Path, *, outside_links: bool = False) -> None:
        self.left_out: list[str] = []
        """The links that were not made, by their paths below the target."""
        self._outside_links = outside_links
        self._is_stream = target.is_fifo() or target.is_char_device()
        # The caller's own link may be followed.
        self._target = target if self._is_stream else Path(os.path.realpath(target))
        self._partial_name = f".dsec-{wire.new_id()}"
        self._filling: list[_Folder] = []
        self._unread = memoryview(b"")
        self._members = self._extract()
        self._complete = False

    def feed(self, data: bytes | memoryview) -> None:
        self._unread = memoryview(data)
        next(self._members, None)

    def finish(self) -> None:
        if not self._complete:
            raise _refusal("it ends early")

    def close(self) -> None:
        """Remove the file that was being written, if there is one."""
        self._members.close()

    def _extract(self) -> Parser[None]:
        first = True
        while member := (yield from self._header()):
            parts = _parts(member.name)
            if first != (not parts) or (first and member.issym()):
                raise _refusal("it must start with `.`, a file or a folder, and have it once")
            if first:
                self._target.parent.mkdir(parents=True, exist_ok=True)
            elif not any(folder.parts == parts[:-1] for folder in self._filling):
                raise _refusal(f"{member.name!r} is not in a folder that came before it")
            self._finish_folders(len(parts))
            first = False
            if member.isdir():
                self._begin_folder(parts, member.mode & _PERMISSIONS)
            elif member.issym() and not self._outside_links and may_leave(parts, member.linkname):
                if len(self.left_out) < MAX_LEFT_OUT:
                    self.left_out.append("/".join(parts))
            elif self._is_stream:
                with self._target.open("wb") as stream:
                    yield from self._copy_content(member, stream)
            else:
                yield from self._write_member(parts, member)
        self._finish_folders(0)
        self._complete = not first

    def _header(self) -> Parser[TarInfo | None]:
        long_names: dict[bytes, str] = {}
        while any(block := (yield from self._read_exactly(BLOCKSIZE))):
            try:
                member = TarInfo.frombuf(block, "utf-8", "surrogateescape")
            except tarfile.HeaderError as error:
                raise _refusal(str(error)) from None
            if member.size < 0:
                raise _refusal(f"{member.name!r} has a negative size")
            if member.type not in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
                member.name = long_names.get(tarfile.GNUTYPE_LONGNAME, member.name)
                member.linkname = long_names.get(tarfile.GNUTYPE_LONGLINK, member.linkname)
                return member
            if member.size > MAX_NAME_BYTES:
                raise _refusal(f"it has a name of over {MAX_NAME_BYTES} bytes")
            name = yield from self._read_exactly(member.size + -member.size % BLOCKSIZE)
            long_names[member.type] = name.partition(b"\0")[0].decode("utf-8", "surrogateescape")
        return None

    def _begin_folder(self, parts: tuple[str, ...], mode: int) -> None:
        path = self._target.joinpath(*parts)
        if not parts and path.exists():  # the caller's own folder keeps its mode
            path.mkdir(exist_ok=True)
            self._filling.append(_Folder(parts, str(path), None))
            return
        if os.path.lexists(path) and not stat.S_ISDIR(path.lstat().st_mode):
            path.unlink()
        path.mkdir(exist_ok=True)
        path.chmod(0o700)
        self._filling.append(_Folder(parts, str(path), mode))

    def _finish_folders(self, depth: int) -> None:
        while len(self._filling) > depth:
            _, path, mode = self._filling.pop()
            if mode is not None:
                os.chmod(path, mode)

    def _write_member(self, parts: tuple[str, ...], member: TarInfo) -> Parser[None]:
        """Make a file or a link under another name: the rename replaces, and never follows."""
        if member.type not in (tarfile.REGTYPE, tarfile.SYMTYPE):
            raise _refusal(f"{member.name!r} is not a file, a folder or a symlink")
        # As text, since making a `Path` takes longer than a system call.
        folder = self._filling[-1].path if parts else self._target.parent
        path = os.path.join(folder, parts[-1] if parts else self._target.name)
        partial = os.path.join(folder, self._partial_name)
        try:
            if member.issym():
                os.symlink(member.linkname, partial)
            else:
                with open(partial, "xb") as file:
                    yield from self._copy_content(member, file)
                os.chmod(partial, member.mode & _PERMISSIONS)
                modified = min(max(member.mtime, 0), 1 << 33)
                os.utime(partial, (modified, modified))
            os.replace(partial, path)
        except BaseException:
            with suppress(FileNotFoundError):
                os.unlink(partial)
            raise

    def _copy_content(self, member: TarInfo, file: BinaryIO) -> Parser[None]:
        left = member.size
        while left:
            left -= file.write((yield from self._read_some(left)))
        yield from self._read_exactly(-member.size % BLOCKSIZE)

    def _read_some(self, most: int) -> Parser[memoryview]:
        while not self._unread:
            yield
        some, self._unread = self._unread[:most], self._unread[most:]
        return some

    def _read_exactly(self, count: int) -> Parser[bytes]:
        taken = b""
        while len(taken) < count:
            taken += yield from self._read_some(count - len(taken))
        return taken


def _parts(name: str) -> tuple[str, ...]:
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    # On Windows a backslash or a drive would make one part several, and a colon names a stream.
    plain = os.name != "nt" or all(PurePath(n).name == n and ":" not in n for n in parts)
    if name.startswith("/") or ".." in parts or not plain:
        raise _refusal(f"the name {name!r} leads out of the target")
    return parts


def may_leave(link: tuple[str, ...], target: str) -> bool:
    """Whether a link could lead out of the target.

    A `..` is safe only at the start, among real folders. After a name, it may follow a link.
    """
    path = PurePath(target)
    ups = len(list(itertools.takewhile(lambda part: part == "..", path.parts)))
    return bool(path.anchor) or ups >= len(link) or ".." in path.parts[ups:]


def _refusal(why: str) -> FileError:
    return FileError(f"the sandbox's archive was refused: {why}", reason="EBADMSG")
