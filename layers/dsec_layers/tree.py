"""Lays an archive's entries out in a private folder, from which a layer is made.

Nothing else writes there, a folder is never replaced, and an entry is only ever made inside a
folder that this module made itself. So no path that reaches the kernel passes through a link.
"""

import errno
import math
import os
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dsec_events.errors import InvalidRequest

MAX_NAME_BYTES = 254  # mkfs.erofs 1.5 cuts a name of 255 short, and then cannot find the file
MAX_PATH_BYTES = 3072  # mkfs.erofs needs the rest of PATH_MAX for the way to the scratch folder
MAX_LINK_BYTES = 4095
MAX_DEPTH = 128
MAX_FOLDERS = 500_000
MAX_OWNER = 2**32 - 2
MAX_MTIME = 2**32 - 1

# A layer's folder overrides the mode and owner of the same folder below it, and what will be below
# is unknown here. So the folders that every system has get the modes that every system gives them.
_PLAIN_FOLDERS = "etc home mnt opt run srv usr usr/bin usr/lib usr/local usr/share var var/lib"
_STANDARD_MODES = {
    **dict.fromkeys(_PLAIN_FOLDERS.encode().split(), 0o755),
    **dict.fromkeys((b"tmp", b"var/tmp", b"run/lock", b"dev/shm"), 0o1777),
    b"": 0o755,
    b"root": 0o700,
}
# A folder would hide these links, and with them the image's own programs and libraries.
_STANDARD_LINKS = {
    b"bin": "/usr/bin",
    b"sbin": "/usr/sbin",
    b"lib": "/usr/lib",
    b"lib64": "/usr/lib64",
    b"var/run": "/run",
    b"var/lock": "/run/lock",
}
XATTR_RECORD = "SCHILY.xattr."
_SKIPPED = b"lost+found"  # mkfs.erofs 1.5 silently drops every name that begins so


class Tree:
    """Paths are bytes, relative to the layer's root, which is itself the empty path."""

    def __init__(self, root: Path, at: str | None) -> None:
        self._root = os.fsencode(root)
        self._folder_mtimes = {b"": 0}
        self.devices_left_out = 0
        root.mkdir()
        for acl in ("system.posix_acl_default", "system.posix_acl_access"):
            if acl in os.listxattr(root):  # inherited from the host; the layer must not have it
                os.removexattr(root, acl)
        self._imply(b"")
        self._at = self._mount_point("/" if at is None else at)
        self._make_folder(self._at)

    def add(self, header: tarfile.TarInfo, content: Iterator[bytes]) -> None:
        path = self._resolve(header.name)
        if header.ischr() or header.isblk():
            # A sandbox gets its own /dev, and to the overlay device 0:0 is a deletion.
            self.devices_left_out += 1
            return
        # Many root file systems have an empty folder of that name, which nobody will miss.
        if b"/" + _SKIPPED in b"/" + (path.removesuffix(_SKIPPED) if header.isdir() else path):
            raise refusal(
                header.name, "has a name that begins with lost+found, which mkfs.erofs drops"
            )
        self._make_folder(os.path.dirname(path))
        if header.isdir():
            self._add_folder(path, header)
        elif path in self._folder_mtimes:
            raise refusal(header.name, "would replace a folder")
        elif header.islnk():
            self._add_hard_link(path, header)
        else:
            self._add_file(path, header, content)

    def finish(self) -> None:
        """Date the folders, now that nothing more will be made in them."""
        for path, mtime in self._folder_mtimes.items():
            os.utime(self._on_host(path), ns=(mtime, mtime))

    def _add_folder(self, path: bytes, header: tarfile.TarInfo) -> None:
        if path not in self._folder_mtimes:
            self._remove(path)
            self._create_folder(path)
        self._folder_mtimes[path] = _mtime_ns(header)
        if not (path == self._at and path in _STANDARD_MODES):
            _set_attributes(self._on_host(path), header)

    def _add_hard_link(self, path: bytes, header: tarfile.TarInfo) -> None:
        source = self._resolve(header.linkname)
        if (
            os.path.dirname(source) not in self._folder_mtimes
            or source in self._folder_mtimes
            or not os.path.lexists(self._on_host(source))
        ):
            raise refusal(
                header.name,
                f"is a hard link to {header.linkname[:200]!r}, which is no earlier file in it",
            )
        if source == path:  # what tar writes for a file that it was given twice
            return
        self._remove(path)
        try:
            os.link(self._on_host(source), self._on_host(path), follow_symlinks=False)
        except OSError as error:
            if error.errno == errno.EMLINK:
                raise refusal(header.name, "is one hard link too many for its file") from error
            raise

    def _add_file(self, path: bytes, header: tarfile.TarInfo, content: Iterator[bytes]) -> None:
        self._remove(path)
        target = self._on_host(path)
        if header.isreg():
            with open(target, "xb") as file:
                file.writelines(content)
        elif header.issym():
            link = _encode(header.linkname)
            if not 0 < len(link) <= MAX_LINK_BYTES or b"\0" in link:
                raise refusal(header.name, "is a link whose target is empty, too long or has NUL")
            os.symlink(link, target)
        elif header.isfifo():
            os.mkfifo(target)
        else:
            raise refusal(header.name, f"has the unknown type {header.type!r}")
        _set_attributes(target, header)
        mtime = _mtime_ns(header)
        os.utime(target, ns=(mtime, mtime), follow_symlinks=False)

    def _make_folder(self, path: bytes) -> None:
        if path not in self._folder_mtimes:
            self._make_folder(os.path.dirname(path))
            self._create_folder(path)
            self._imply(path)

    def _create_folder(self, path: bytes) -> None:
        if len(self._folder_mtimes) >= MAX_FOLDERS:
            raise InvalidRequest(f"the archive has over {MAX_FOLDERS:,} folders; split it")
        try:
            os.mkdir(self._on_host(path))
        except FileExistsError:
            raise refusal(
                os.fsdecode(path), "is a link or a file, yet a later entry lies inside it"
            ) from None
        self._folder_mtimes[path] = 0

    def _imply(self, folder: bytes) -> None:
        """Give a folder that the archive has not listed its owner and mode."""
        os.chown(self._on_host(folder), 0, 0)
        os.chmod(self._on_host(folder), _STANDARD_MODES.get(folder, 0o755))

    def _remove(self, path: bytes) -> None:
        """A later entry replaces an earlier one; it never writes into it."""
        with suppress(FileNotFoundError):
            os.unlink(self._on_host(path))

    def _resolve(self, name: str) -> bytes:
        try:
            return normalise(self._at + b"/" + _encode(name))
        except ValueError as error:
            raise refusal(name, str(error)) from None

    def _on_host(self, path: bytes) -> bytes:
        return self._root + b"/" + path

    def _mount_point(self, at: str) -> bytes:
        try:
            if not at.startswith("/"):
                raise ValueError("is not an absolute path")
            return self._place(normalise(_encode(at)))
        except ValueError as error:
            raise InvalidRequest(f"cannot place a layer at {at[:200]!r}, which {error}") from None

    def _place(self, at: bytes) -> bytes:
        for link, target in _STANDARD_LINKS.items():
            if (at + b"/").startswith(link + b"/"):
                raise ValueError(
                    f"would hide /{link.decode()}, a link in most images; place it under {target}"
                )
        return at


def normalise(path: bytes) -> bytes:
    names = [name for name in path.split(b"/") if name not in (b"", b".")]
    path = b"/".join(names)
    if b".." in names:
        raise ValueError("has '..' in its path")
    if b"\0" in path:
        raise ValueError("has a NUL byte in its path")
    if any(len(name) > MAX_NAME_BYTES for name in names):
        raise ValueError(f"has a name of over {MAX_NAME_BYTES} bytes")
    if len(path) > MAX_PATH_BYTES or len(names) > MAX_DEPTH:
        raise ValueError(f"has a path of over {MAX_PATH_BYTES} bytes or {MAX_DEPTH} levels")
    return path


def _set_attributes(target: bytes, header: tarfile.TarInfo) -> None:
    if not (0 <= header.uid <= MAX_OWNER and 0 <= header.gid <= MAX_OWNER):
        raise refusal(header.name, f"has an owner or group outside 0 to {MAX_OWNER}")
    # First, because a change of owner clears setuid bits and capabilities.
    os.chown(target, header.uid, header.gid, follow_symlinks=False)
    if header.issym():
        return
    os.chmod(target, header.mode & 0o7777)
    for record, value in sorted(header.pax_headers.items()):
        name = record.removeprefix(XATTR_RECORD)
        if name != record and is_kept(name) and not header.isfifo():
            try:
                os.setxattr(target, _encode(name), _encode(value))
            except (OSError, ValueError) as error:
                cause = error.strerror if isinstance(error, OSError) else error
                raise refusal(
                    header.name,
                    f"has the attribute {name[:200]!r}, which is malformed or more than the "
                    f"store's file system can hold ({cause})",
                ) from error


def is_kept(xattr: str) -> bool:
    """The overlay's own attributes would let an archive redirect or hide other layers' files."""
    if xattr.startswith("user."):
        return not xattr.startswith("user.overlay.")
    return xattr == "security.capability"


def _mtime_ns(header: tarfile.TarInfo) -> int:
    """Whole seconds come out exactly, because a .pyc file is valid only for its source's."""
    seconds = min(header.mtime, MAX_MTIME) if header.mtime > 0 else 0
    fraction, _ = math.modf(seconds)
    return int(seconds) * 10**9 + min(round(fraction * 10**6), 10**6 - 1) * 1000


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def refusal(name: str, fault: str) -> InvalidRequest:
    return InvalidRequest(f"the archive's entry {name[:200]!r} {fault}; fix it or leave it out")
