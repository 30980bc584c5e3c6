"""Compares two savepoints as their sandbox saw them: each on top of the image.

So a folder of the image that was renamed or deleted, which is one entry of the upper folder, shows
as a change to every file in it.
"""

import stat
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from dsec_events.model.savepoints import ChangeKind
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


class Pair(NamedTuple):
    """What two savepoints have at one path."""

    path: Names
    before: Merged | None
    after: Merged | None

    @classmethod
    def of_roots(cls, before: Saved, after: Saved, image: Sequence[File]) -> Self:
        """`image` has the roots of the layers, topmost first."""
        layers = [_SKELETON, *image]
        return cls((), Merged(before, layers, layers), Merged(after, layers, layers))

    @property
    def old(self) -> File | None:
        return self.before and self.before.file

    @property
    def new(self) -> File | None:
        return self.after and self.after.file

    def children(self) -> Iterator["Pair"]:
        """The pairs in this folder that may differ, in the order of their names."""
        before, after = (each if _is_folder(each) else None for each in (self.before, self.after))
        if before and after and before.lower == after.lower:
            old, new = (s.own.entry if isinstance(s.own, Saved) else EMPTY for s in (before, after))
            names = {name for name, _, _ in differing(old, new)}
        else:
            names = {name for each in (before, after) if each for name in each.names()}
        for name in sorted(names):
            sides = before and before.child(name), after and after.child(name)
            if any(sides):
                yield Pair((*self.path, name), *sides)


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
        old, new = (None if _is_socket(each) else each for each in (child.old, child.new))
        if old and new and not is_same(old, new):
            yield Change(child.path, "modified", old, new)
        is_implied = False
        for inner in changes(child, check):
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
    if old.size != new.size or any(_is_unread(each) for each in (old, new)):
        return False
    if isinstance(old, Saved) and isinstance(new, Saved):
        return (old.entry.chunks, old.entry.masked) == (new.entry.chunks, new.entry.masked)
    return old == new or old.fingerprint() == new.fingerprint()


def _is_unread(file: File) -> bool:
    return isinstance(file, Saved) and file.entry.chunks is None


def _is_folder(side: Merged | None) -> bool:
    return side is not None and side.kind == stat.S_IFDIR


def _is_socket(file: File | None) -> bool:
    return file is not None and stat.S_ISSOCK(file.mode)
