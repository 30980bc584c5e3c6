"""Lays out an OCI changeset, so that as a layer it does what applying it to those below would."""

import os
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path

from dsec_events.errors import InvalidRequest
from dsec_layers.stack import MAX_LINKS, OPAQUE, Found, Stack
from dsec_layers.tree import Tree, is_kept, normalise, refusal

MAX_COPIED_BYTES = 4 << 30
"""Of lower layers' files, which a hard link cannot share with this one."""

WHITEOUT = b".wh."
_RESERVED = b".wh..wh."
OPAQUE_MARK = b".wh..wh..opq"


class Changeset(Tree):
    """Whiteouts apply only to lower layers, wherever in the archive they stand."""

    def __init__(self, root: Path, at: str | None, below: Stack) -> None:
        self._below = below
        self._deleted: set[bytes] = set()
        self._emptied: set[bytes] = set()
        self._copied_bytes = 0
        super().__init__(root, at)

    def add(self, header: tarfile.TarInfo, content: Iterator[bytes]) -> None:
        path = self._resolve(header.name)
        folder, name = os.path.split(path)
        if name == OPAQUE_MARK:
            self._make_folder(folder)
            self._emptied.add(folder)
        elif b"/" + _RESERVED in b"/" + path:
            return  # AUFS's bookkeeping, which old images carry
        elif name.startswith(WHITEOUT):
            if (name := name.removeprefix(WHITEOUT)) in (b"", b".", b".."):
                raise refusal(header.name, "is a whiteout that names no file")
            self._deleted.add(os.path.join(folder, name))
        else:
            if header.ischr() or header.isblk():  # left out, yet it replaces what was there
                self._deleted.add(path)
            super().add(header, content)

    def finish(self) -> None:
        if b"" in self._emptied:  # the overlay ignores the mark on a layer's root
            self._emptied.remove(b"")
            self._deleted |= self._below.root_names()
        for path in sorted(self._deleted):
            if path in self._folder_mtimes:
                self._emptied.add(path)
            elif self._needs_whiteout(path):
                self._make_folder(os.path.dirname(path))
                os.mknod(self._on_host(path), stat.S_IFCHR, os.makedev(0, 0))
                os.utime(self._on_host(path), (0, 0))  # or the digest would depend on the clock
        for folder in self._emptied:
            os.setxattr(self._on_host(folder), OPAQUE, b"y")
        super().finish()

    def _needs_whiteout(self, path: bytes) -> bool:
        """One that hides nothing would be listed in its folder, as a file that cannot be opened."""
        return not (self._is_file_here(path) or self._is_cut_off(path)) and bool(
            self._below.find(path)
        )

    def _place(self, at: bytes) -> bytes:
        return self._follow(at)

    def _resolve(self, name: str) -> bytes:
        path = super()._resolve(name)
        if path == self._at:
            return path
        folder, last = os.path.split(path)
        try:
            return normalise(self._follow(folder) + b"/" + last)
        except ValueError as error:
            raise refusal(name, str(error)) from None

    def _follow(self, folder: bytes) -> bytes:
        """Where a path leads, with the image's root as the root that no link can climb out of."""
        if folder in self._folder_mtimes:
            return folder
        path, ahead, links = b"", folder.split(b"/")[::-1], 0
        while ahead:
            name = ahead.pop()
            if name == b"..":
                path = os.path.dirname(path)
            elif name not in (b"", b"."):
                step = normalise(path + b"/" + name)
                if (target := self._link_at(step)) is None:
                    path = step
                    continue
                if (links := links + 1) > MAX_LINKS:
                    raise ValueError("lies behind a loop of links")
                path = b"" if target.startswith(b"/") else path
                ahead += reversed(target.split(b"/"))
        return path

    def _link_at(self, path: bytes) -> bytes | None:
        if self._is_file_here(path):
            here = self._on_host(path)
            return os.readlink(here) if os.path.islink(here) else None
        found = None if path in self._folder_mtimes else self._find_below(path)
        return b"".join(found.content()) if found and stat.S_ISLNK(found.inode.mode) else None

    def _imply(self, folder: bytes) -> None:
        found = self._find_below(folder) if folder else None
        if found and stat.S_ISDIR(found.inode.mode):
            self._copy_attributes(folder, found)
            self._folder_mtimes[folder] = found.inode.mtime_ns
        else:
            super()._imply(folder)

    def _add_hard_link(self, path: bytes, header: tarfile.TarInfo) -> None:
        source = self._resolve(header.linkname)
        if source not in self._folder_mtimes and not self._is_file_here(source):
            found = self._find_below(source)
            if found and not stat.S_ISDIR(found.inode.mode):
                self._copy_up(source, found)
        super()._add_hard_link(path, header)

    def _copy_up(self, path: bytes, found: Found) -> None:
        self._copied_bytes += found.inode.size
        if self._copied_bytes > MAX_COPIED_BYTES:
            raise InvalidRequest(
                f"the archive has hard links to over {MAX_COPIED_BYTES:,} bytes of lower layers' "
                "files; put the links in the same layer as their files"
            )
        self._make_folder(os.path.dirname(path))
        target, inode = self._on_host(path), found.inode
        if stat.S_ISLNK(inode.mode):
            os.symlink(b"".join(found.content()), target)
        elif stat.S_ISFIFO(inode.mode):
            os.mkfifo(target)
        else:
            with open(target, "xb") as file:
                file.writelines(found.content())
        self._copy_attributes(path, found)
        os.utime(target, ns=(inode.mtime_ns, inode.mtime_ns), follow_symlinks=False)

    def _copy_attributes(self, path: bytes, found: Found) -> None:
        target, inode = self._on_host(path), found.inode
        os.chown(target, inode.uid, inode.gid, follow_symlinks=False)
        if not stat.S_ISLNK(inode.mode):
            os.chmod(target, stat.S_IMODE(inode.mode))
            for name, value in sorted(inode.xattrs.items()):
                if is_kept(os.fsdecode(name)):
                    os.setxattr(target, name, value)

    def _is_file_here(self, path: bytes) -> bool:
        """Whether this layer has anything but a folder there."""
        return (
            path not in self._folder_mtimes
            and os.path.dirname(path) in self._folder_mtimes
            and os.path.lexists(self._on_host(path))
        )

    def _find_below(self, path: bytes) -> Found | None:
        return None if path in self._deleted or self._is_cut_off(path) else self._below.find(path)

    def _is_cut_off(self, path: bytes) -> bool:
        """Whether this layer deletes, empties or replaces a folder on the way to the path."""
        while path:
            path = os.path.dirname(path)
            if path in self._deleted or path in self._emptied or self._is_file_here(path):
                return True
        return False
