"""Reads an overlay's folders as the kernel does, and writes out how they differ from the image.

The overlay notes a renamed folder of the image as a redirect to its old path. Here it is written
out in full, so that a layer means the same on whatever lies below it, and no layer has a redirect.

A path is only ever extended past a name that `lstat` has shown to be a folder, and the copy is made
of new names in new folders. So no link is followed, on either side.
"""

import errno
import itertools
import os
import stat
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from dsec_events.errors import FileError
from dsec_layers.archive import MAX_ENTRIES
from dsec_layers.tree import MAX_DEPTH, MAX_MTIME, MAX_NAME_BYTES, MAX_PATH_BYTES
from dsec_layers.upper.attributes import ACLS, Attributes, Ids
from dsec_layers.upper.exclusions import Exclusions, Names
from dsec_layers.upper.selection import ROLLOUT_MARK, Choice, Copied, Filter, Selection

MAX_HOLE_BYTES = 1 << 30
"""Of all sparse files together. A layer stores holes as zeros."""

_COPY_BYTES = 8 << 20
_KEPT = (stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO)
_SKIPPED = b"lost+found"  # mkfs.erofs 1.5 silently drops every name that begins so
_OPAQUE = "trusted.overlay.opaque"
_REDIRECT = "trusted.overlay.redirect"
_ORIGIN = "trusted.overlay.origin"


@dataclass(frozen=True, slots=True)
class Overlay:
    upper: Path
    layers: Sequence[Path]
    """The image's folders, topmost first. Their ids are the sandbox's own."""
    ids: Ids
    """Those of `upper`."""
    provided: Collection[bytes] = ()
    """Folders that every sandbox has, whether its image does or not."""
    image: Sequence[Path] = ()
    """Given, the changes are from these folders instead, topmost first.

    A running copy of a machine has its parent's changes in `upper`, and in its image as a layer.
    """


class _File(NamedTuple):
    path: bytes
    status: os.stat_result
    ids: Ids

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.status.st_mode)

    @property
    def is_whiteout(self) -> bool:
        return stat.S_ISCHR(self.status.st_mode) and self.status.st_rdev == 0

    def child(self, name: bytes) -> "_File | None":
        path = self.path + b"/" + name
        try:
            return _File(path, os.lstat(path), self.ids)
        except FileNotFoundError:
            return None

    def note(self, name: str) -> bytes | None:
        """What the overlay has noted about it."""
        if name in os.listxattr(self.path, follow_symlinks=False):
            return os.getxattr(self.path, name, follow_symlinks=False)
        return None

    def attributes(self) -> Attributes:
        return Attributes.read(self.path, self.status, self.ids)


_Stack = list[_File]
"""What some layers have at one path: nothing, a file, or folders that merge, topmost first."""


def _look_up(folders: _Stack, name: bytes) -> _Stack:
    found: _Stack = []
    for file in filter(None, (folder.child(name) for folder in folders)):
        if not file.is_folder:
            return found if found or file.is_whiteout else [file]
        found.append(file)
        if file.note(_OPAQUE) == b"y":
            break
    return found


def _is_kept(file: _File) -> bool:
    return stat.S_IFMT(file.status.st_mode) in _KEPT


def _folders(stack: _Stack) -> _Stack:
    return [file for file in stack if file.is_folder]


def _link_at(stack: _Stack, names: Names) -> str | None:
    for name in map(os.fsencode, names):
        stack = _look_up(_folders(stack), name) if len(name) <= MAX_NAME_BYTES else []
    is_link = stack and stat.S_ISLNK(stack[0].status.st_mode)
    return os.fsdecode(os.readlink(stack[0].path)) if is_link else None


def _below(own: _File | None, name: bytes, lower: _Stack, layers: _Stack) -> _Stack:
    """What the layers contribute at `name`, where the upper folder has `own`."""
    if own is None:
        return _look_up(lower, name)
    if not own.is_folder or own.note(_OPAQUE) == b"y":
        return []
    source = own.note(_REDIRECT) or name
    found = layers if source.startswith(b"/") else lower
    for part in source.removeprefix(b"/").split(b"/"):
        found = [] if part in (b"", b".", b"..") else _folders(_look_up(found, part))
    return found


class _Node(NamedTuple):
    """A `Node`: `own`, if anything, on `lower`. Redirects start from the roots in `layers`."""

    own: _File | None
    lower: _Stack
    layers: _Stack

    @property
    def kind(self) -> int:
        return stat.S_IFMT((self.own or self.lower[0]).status.st_mode)

    def child(self, name: bytes) -> "_Node | None":
        if self.kind != stat.S_IFDIR or len(name) > 255:
            return None
        own = self.own.child(name) if self.own else None
        lower = _below(own, name, self.lower, self.layers)
        return _Node(own, lower, self.layers) if lower or (own and not own.is_whiteout) else None

    def names(self) -> set[bytes]:
        folders = _folders([self.own, *self.lower] if self.own else self.lower)
        return {name for folder in folders for name in os.listdir(folder.path)}

    def read(self, limit: int) -> bytes:
        path = (self.own or self.lower[0]).path
        if self.kind == stat.S_IFLNK:
            return os.readlink(path)
        with open(path, "rb") as file:
            return file.read(limit)


def copy_changes(
    overlay: Overlay, root: Path, selection: Selection, check: Callable[[], None]
) -> Copied:
    """Make the folder `root`, which shows what the overlay does when it is laid on the image.

    The overlay must not change meanwhile. `check` is called often, and may raise to end the work.
    """
    root.mkdir()
    for acl in set(ACLS).intersection(os.listxattr(root)):  # inherited from the host
        os.removexattr(root, acl)
    upper, *lower = (
        _File(bytes(path), path.stat(), overlay.ids if path is overlay.upper else Ids())
        for path in (overlay.upper, *overlay.layers)
    )
    image = [_File(bytes(path), path.stat(), Ids()) for path in overlay.image] or lower
    trusted = [ROLLOUT_MARK not in os.listxattr(layer.path) for layer in image]
    if selection.inherited:
        image = list(itertools.compress(image, trusted))
    copy = _Copy(bytes(root), lower, overlay.provided, check, copied=image != lower)
    # Only the image's links: with its own, a workload could choose what is left out.
    exclusions = selection.exclusions.through(partial(_link_at, image))
    before = _Node(None, image, image) if image else None
    chooser = selection.filter and selection.filter(_Node(upper, lower, lower), before)
    copy.fill(b"", upper, lower, image, exclusions, chooser)
    os.chown(root, 0, 0)
    os.chmod(root, 0o755)
    if not selection.trusted:
        os.setxattr(root, ROLLOUT_MARK, b"y")
    os.utime(root, (0, 0))
    return Copied(copy.entries, trusted[::-1])


class _Copy:
    """At each path the sandbox has `upper`, if anything, on `lower`; and the image has `image`.

    The last two differ in and below a folder that was renamed or made anew, and wherever the
    parent of a sandbox that was `copied` had changed something.
    """

    def __init__(
        self,
        root: bytes,
        layers: _Stack,
        provided: Collection[bytes],
        check: Callable[[], None],
        *,
        copied: bool,
    ) -> None:
        self.entries = 0
        self._root = root
        self._layers = layers
        self._copied = copied
        self._provided = provided
        self._check = check
        self._linked: dict[tuple[int, int], bytes] = {}
        self._hole_bytes = 0

    def fill(
        self,
        path: bytes,
        upper: _File | None,
        lower: _Stack,
        image: _Stack,
        exclusions: Exclusions,
        chooser: Filter | None,
    ) -> None:
        may_differ = ([upper] if upper else []) + ([] if lower == image else lower + image)
        for name in sorted({name for folder in may_differ for name in os.listdir(folder.path)}):
            self._check()
            if (excluded := exclusions.enter(name)).match:
                continue
            own = upper.child(name) if upper else None
            child, was = path + b"/" + name, _look_up(image, name)
            below = _below(own, name, lower, self._layers)
            shown = own or next(iter(below), None)
            if shown is not None and not (shown.is_folder or _is_kept(shown)):
                shown = None  # it was deleted, or a socket has taken its place
            if (shown is None and not was) or (self._copied and own is None and below == was):
                continue
            if shown and was and not shown.is_folder and (self._copied or chooser):  # noqa: SIM102
                if self._same(shown, was[0]):
                    continue
            inner = chooser and chooser.enter(name)
            choice = inner.choose() if inner else Choice.TAKE
            if choice is Choice.SKIP:
                continue
            if excluded.on_the_way or choice is Choice.DESCEND:
                self._lead(child, shown, own, below, was, excluded, inner)
            elif shown is None:
                self._whiteout(child)
            elif shown.is_folder:
                self._folder(child, shown, own, below, was, excluded, inner)
            else:
                self._file(child, shown)

    def _lead(
        self,
        path: bytes,
        shown: _File | None,
        own: _File | None,
        lower: _Stack,
        was: _Stack,
        exclusions: Exclusions,
        chooser: Filter | None,
    ) -> None:
        """A path that only leads to what is included stays the folder that the image has there."""
        model = was[0] if was else shown
        if model is None or not model.is_folder:
            return
        target = self._admit(path)
        os.mkdir(target)
        before = self.entries
        if shown is not None and shown.is_folder:
            self.fill(path, own, lower, was, exclusions, chooser)
        else:  # it was deleted or replaced, and with it all that was in it
            self.fill(path, None, [], was, exclusions, chooser)
        if self.entries == before:
            os.rmdir(target)
            self.entries -= 1
        else:
            self._finish(path, model)

    def _folder(
        self,
        path: bytes,
        shown: _File,
        own: _File | None,
        lower: _Stack,
        was: _Stack,
        exclusions: Exclusions,
        chooser: Filter | None,
    ) -> None:
        if os.path.basename(path) == _SKIPPED and not lower and not os.listdir(shown.path):
            return
        target = self._admit(path)
        os.mkdir(target)
        image, before = _folders(was), self.entries
        # An opaque folder would hide what is excluded too. Then each name gets a whiteout instead.
        replaced = bool(image) and lower != image and not (exclusions or chooser or self._copied)
        if replaced:
            os.setxattr(target, _OPAQUE, b"y")
        self.fill(path, own, lower, [] if replaced else image, exclusions, chooser)
        same = path in self._provided or (image and shown.attributes() == image[0].attributes())
        if same and not replaced and self.entries == before:
            os.rmdir(target)  # it only led to what is excluded, or has been undone
            self.entries -= 1
        else:
            self._finish(path, shown)  # last, or its entries would inherit its ACL

    def _same(self, file: _File, other: _File) -> bool:
        """A file with several names never is, as they must all be in one layer."""
        one, two = (
            (each.status.st_nlink, each.status.st_size, each.status.st_mtime_ns, each.attributes())
            for each in (file, other)
        )
        if one != two or file.status.st_nlink > 1:
            return False
        if stat.S_ISLNK(file.status.st_mode):
            return os.readlink(file.path) == os.readlink(other.path)
        if stat.S_ISREG(file.status.st_mode):
            with open(file.path, "rb") as ours, open(other.path, "rb") as theirs:
                while data := ours.read(_COPY_BYTES):
                    self._check()
                    if data != theirs.read(_COPY_BYTES):
                        return False
        return True

    def _file(self, path: bytes, file: _File) -> None:
        target, status = self._admit(path), file.status
        if status.st_nlink > 1:
            first = self._linked.setdefault((status.st_dev, status.st_ino), target)
            if first != target:
                os.link(first, target, follow_symlinks=False)
                return
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(file.path), target)
        elif stat.S_ISFIFO(status.st_mode):
            os.mkfifo(target)
        else:
            self._hole_bytes += max(status.st_size - 512 * status.st_blocks, 0)
            if self._hole_bytes > MAX_HOLE_BYTES:
                fault = f"brings the holes in sparse files to over {MAX_HOLE_BYTES >> 20:,} MiB"
                raise _refusal(path, fault, errno.EFBIG)
            self._content(file, target)
        self._finish(path, file)

    def _finish(self, path: bytes, source: _File) -> None:
        target, attributes = self._root + path, source.attributes()
        # First, because a change of owner clears setuid bits and capabilities.
        os.chown(target, attributes.uid, attributes.gid, follow_symlinks=False)
        if not stat.S_ISLNK(attributes.mode):
            os.chmod(target, stat.S_IMODE(attributes.mode))
        try:
            for name, value in attributes.xattrs.items():
                os.setxattr(target, name, value, follow_symlinks=False)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.E2BIG, errno.ERANGE):
                raise
            fault = "has more extended attributes than the node's disk has room for"
            raise _refusal(path, fault, errno.E2BIG) from error
        mtime = min(max(source.status.st_mtime_ns, 0), MAX_MTIME * 10**9)
        os.utime(target, ns=(mtime, mtime), follow_symlinks=False)

    def _content(self, file: _File, target: bytes) -> None:
        def unfollowed(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)

        size = file.status.st_size
        with open(file.path, "rb", 0, opener=unfollowed) as source, open(target, "xb", 0) as copy:
            offset = 0
            while (offset := _next_data(source.fileno(), offset, size)) < size:
                self._check()
                length = min(source.seek(offset, os.SEEK_HOLE) - offset, _COPY_BYTES)
                copy.seek(offset)
                offset += os.sendfile(copy.fileno(), source.fileno(), offset, length)
            copy.truncate(size)

    def _whiteout(self, path: bytes) -> None:
        target = self._admit(path)
        os.mknod(target, stat.S_IFCHR, 0)
        os.chown(target, 0, 0)
        os.utime(target, (0, 0))
        # Where no layer below has this folder, only this makes the overlay leave its whiteouts
        # out of a listing.
        os.setxattr(os.path.dirname(target), _ORIGIN, b"")

    def _admit(self, path: bytes) -> bytes:
        """Count an entry that a layer can hold, and say where its copy goes."""
        if len(os.path.basename(path)) > MAX_NAME_BYTES:
            raise _refusal(path, f"has a name of over {MAX_NAME_BYTES} bytes", errno.ENAMETOOLONG)
        if os.path.basename(path).startswith(_SKIPPED):
            raise _refusal(path, "has a name that mkfs.erofs keeps for itself", errno.EINVAL)
        if len(path) > MAX_PATH_BYTES or path.count(b"/") > MAX_DEPTH:
            fault = f"is a path of over {MAX_PATH_BYTES:,} bytes or {MAX_DEPTH} levels"
            raise _refusal(path, fault, errno.ENAMETOOLONG)
        self.entries += 1
        if self.entries > MAX_ENTRIES:
            raise _refusal(path, f"comes after {MAX_ENTRIES:,} other changes", errno.E2BIG)
        return self._root + path


def _next_data(fd: int, offset: int, size: int) -> int:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA)
    except OSError as error:
        if error.errno == errno.ENXIO:  # only a hole is left
            return size
        raise


def _refusal(path: bytes, fault: str, number: int) -> FileError:
    return FileError(
        f"a snapshot cannot hold {os.fsdecode(path)[:300]!r}, which {fault}; exclude or remove it",
        reason=errno.errorcode[number],
    )
