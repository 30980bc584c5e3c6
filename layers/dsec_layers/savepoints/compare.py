"""Compares two savepoints as their sandbox saw them: each on top of the image.

So a folder of the image that was renamed or deleted, which is one entry of the upper folder, shows
as a change to every file in it.
"""

import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple, Self

from dsec_events.model.savepoints import ChangeKind
from dsec_layers.savepoints.chunks import CHUNK_BYTES
from dsec_layers.savepoints.saved import Saved
from dsec_layers.savepoints.tree import EMPTY, Entry, Names, differing
from dsec_layers.upper.files import File
from dsec_layers.upper.overlay import Merged

PROVIDED = {
    b"etc": Entry(stat.S_IFDIR | 0o755, inode=-1),
    b"tmp": Entry(stat.S_IFDIR | 0o1777, inode=-2),
}
"""The folders that every container has on top of its image, and keeps files in."""
_SKELETON = Saved(Entry(EMPTY.mode, entries=PROVIDED), bytes)


class Pair:
    """What two savepoints have at one path. The image is read only where one of them lacks it."""

    __slots__ = ("_parent", "_sides", "new", "old", "path")

    def __init__(
        self, path: Names, old: File | None, new: File | None, parent: "Pair | None" = None
    ) -> None:
        self.path, self.old, self.new, self._parent = path, old, new, parent
        self._sides: tuple[Merged | None, Merged | None] | None = None

    @classmethod
    def of_roots(cls, before: Saved, after: Saved, image: Sequence[File] | None) -> Self:
        """`image` has the roots of the layers, topmost first. A volume has none."""
        layers = [] if image is None else [_SKELETON, *image]
        roots = cls((), before, after)
        roots._sides = Merged(before, layers, layers), Merged(after, layers, layers)
        return roots

    def children(self) -> Iterator["Pair"]:
        """The pairs in this folder that may differ, in the order of their names."""
        for name in sorted(self._names()):
            child = Pair((*self.path, name), _own(self.old, name), _own(self.new, name), self)
            if not (child.old and child.new):
                child.old, child.new = (each and each.file for each in child._merged())
            if child.old or child.new:
                yield child

    def _names(self) -> Collection[bytes]:
        if not (_is_folder(self.old) or _is_folder(self.new)):
            return ()
        if not self._has_same_origin():
            folders = [each for each in self._merged() if each and each.file.is_folder]
            if len(folders) == 1 or folders[0].lower != folders[1].lower:
                return {name for each in folders for name in each.names()}
        return [name for name, _, _ in differing(_entry(self.old), _entry(self.new))]

    def _has_same_origin(self) -> bool:
        """Whether the savepoints alone show that both folders lie on the same ones of the image."""
        pair = self
        while pair._parent is not None:
            old, new = pair.old, pair.new
            if not (isinstance(old, Saved) and isinstance(new, Saved)):
                return False
            if (old.mode, old.entry.xattrs) != (new.mode, new.entry.xattrs):  # redirects are there
                return False
            pair = pair._parent
        return True

    def _merged(self) -> tuple[Merged | None, Merged | None]:
        if self._sides is None:
            assert self._parent is not None
            (before, after), name = self._parent._merged(), self.path[-1]
            self._sides = before and before.child(name), after and after.child(name)
        return self._sides


class Change(NamedTuple):
    path: Names
    kind: ChangeKind
    old: File | None
    new: File | None

    @property
    def size(self) -> int:
        return 0 if self.new is None or self.new.is_folder else self.new.size


def changes(pair: Pair, check: Callable[[], None]) -> Iterator[Change]:
    """List what differs below a folder, other than times and sockets.

    A folder that was added or deleted is listed only if no path in it is.
    """
    for child in pair.children():
        check()
        old, new = _unless_socket(child.old), _unless_socket(child.new)
        if old and new and not is_same(old, new):
            yield Change(child.path, "modified", old, new)
        is_implied = False
        for inner in changes(child, check) if _is_folder(old) or _is_folder(new) else ():
            is_implied = True
            yield inner
        if bool(old) != bool(new) and not is_implied:
            yield Change(child.path, "added" if new else "deleted", old, new)


def is_same(old: File, new: File) -> bool:
    """Whether two files have equal attributes and data. Folders' entries are not compared."""
    if old.attributes() != new.attributes():
        return False
    if stat.S_ISLNK(old.mode):
        return old.target() == new.target()
    if not stat.S_ISREG(old.mode):
        return True
    if old.size != new.size or _is_unread(old) or _is_unread(new):
        return False
    if isinstance(old, Saved) and isinstance(new, Saved):
        return (old.entry.chunks, old.entry.masked) == (new.entry.chunks, new.entry.masked)
    if old == new:
        return True
    if old.size <= CHUNK_BYTES:
        return old.head(CHUNK_BYTES) == new.head(CHUNK_BYTES)
    return old.fingerprint() == new.fingerprint()


def _is_unread(file: File) -> bool:
    return isinstance(file, Saved) and file.entry.chunks is None


def _own(folder: File | None, name: bytes) -> File | None:
    """What the upper folder shows at this name, whatever the image has."""
    file = folder.child(name) if isinstance(folder, Saved) else None
    return None if file is None or file.is_whiteout else file


def _entry(folder: File | None) -> Entry:
    return folder.entry if isinstance(folder, Saved) else EMPTY


def _is_folder(file: File | None) -> bool:
    return file is not None and file.is_folder


def _unless_socket(file: File | None) -> File | None:
    return None if file is None or stat.S_ISSOCK(file.mode) else file
