"""Reads an upper folder into a tree, at a cost that depends on the changes and not on its size."""

import os
import stat
import time
from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from msgspec.structs import replace

from dsec_events.model.errors import FileError
from dsec_layers.erofs.nodes import Ranges
from dsec_layers.savepoints.tree import (
    ABSENT,
    EMPTY,
    WHITEOUT,
    Entry,
    Names,
    differing,
    growth,
    joined,
)
from dsec_layers.stack import OPAQUE, REDIRECT
from dsec_layers.upper.files import File

MAX_ENTRIES = 250_000
"""The most files and folders that a sandbox with savepoints may have changed."""
MAX_DEPTH = 200
CLOCK_TICK_NS = 20_000_000
"""A file that changed this recently may change again, and keep its ctime."""
LARGE_BYTES = 4 << 20
"""For a larger file, it is cheaper to wait out that time than to read the file again later."""

_Hints: TypeAlias = "dict[bytes, _Hints]"
"""The names in a folder that may have changed, or that lead to such a name."""


class Inodes:
    """The latest tree, with the paths of each inode in it. The kernel reports changes by inode."""

    def __init__(self, root_inode: int) -> None:
        self.tree = EMPTY
        self.count = 0
        self._paths: dict[int, list[Names]] = {root_inode: [()]}

    def paths_of(self, inode: int) -> list[Names]:
        return self._paths.get(inode, [])

    def entry_of(self, inode: int) -> Entry | None:
        return next((self.tree.find(path) for path in self.paths_of(inode)), None)

    def require_room_for(self, tree: Entry, most_added: int) -> None:
        if self.count + most_added > MAX_ENTRIES:
            _require_few(self.count + growth(self.tree, tree))

    def advance(self, tree: Entry) -> None:
        self._update(self.tree, tree, ())
        self.tree = tree

    def _update(self, old: Entry, new: Entry, folder: Names) -> None:
        for name, before, after in differing(old, new):
            path = (*folder, name)
            self.count += (before is ABSENT) - (after is ABSENT)
            if before.inode != after.inode:
                if before.inode:
                    self._paths[before.inode].remove(path)
                    if not self._paths[before.inode]:
                        del self._paths[before.inode]
                if after.inode:
                    self._paths.setdefault(after.inode, []).append(path)
            if before.entries or after.entries:
                self._update(before, after, path)


class Scan:
    """One pass over the upper folder. It reads no file's data, and leaves `known` as it is."""

    def __init__(
        self,
        upper: File,
        known: Inodes,
        changed: Iterable[Names] | None,
        *,
        is_mapped: Callable[[File], bool],
        excluded: Collection[Names],
        check: Callable[[], None],
        restored: Entry = EMPTY,
    ) -> None:
        """`changed` has every path that may have changed. Without it, all are looked at.

        A file that `is_mapped` can be written to with no effect on its ctime. `restored` is a tree
        that was put back, if nothing has been written since: its files need not be read again.
        """
        self._known = known
        self._is_mapped = is_mapped
        self._excluded = excluded
        self._check = check
        self._restored = restored
        self._settled_before = time.time_ns() - CLOCK_TICK_NS
        self._files: dict[int, Entry] = {}
        self.seen = 0
        self._must_wait = False
        self.unread: list[tuple[Names, File, Ranges, Entry]] = []
        """The files whose entries still lack their `chunks`."""
        hints = None if changed is None else _hints_for(changed)
        self.tree = replace(EMPTY, entries=self._entries(upper, known.tree, hints, ()))
        if self._must_wait:
            time.sleep(CLOCK_TICK_NS / 1e9)

    def _entries(
        self, folder: File, old: Entry, hints: "_Hints | None", path: Names
    ) -> dict[bytes, Entry]:
        if len(path) > MAX_DEPTH:
            where = os.fsdecode(joined(path))[:200]
            raise FileError(f"{where!r} has over {MAX_DEPTH} levels", reason="E2BIG")
        entries = {} if hints is None else dict(old.entries)
        for name in folder.names() if hints is None else hints:
            self._check()
            inner = (*path, name)
            if inner in self._excluded or (file := folder.child(name)) is None:
                entries.pop(name, None)
                continue
            self.seen += 1
            _require_few(self.seen)
            if file.is_whiteout:
                entries[name] = WHITEOUT
            elif file.is_folder:
                before = old.entries.get(name, ABSENT)
                is_same = before.is_folder and before.inode == file.inode
                below = hints[name] if hints is not None and is_same else None
                inside = self._entries(file, before, below, inner)
                is_unchanged = is_same and before.ctime_ns == file.ctime_ns
                entries[name] = replace(
                    before if is_unchanged else self._folder(file), entries=inside
                )
            else:
                entries[name] = self._files.get(file.inode) or self._file(file, inner)
        return entries

    def _folder(self, file: File) -> Entry:
        entry = _described(file)
        entry.ctime_ns = file.ctime_ns if file.ctime_ns < self._settled_before else 0
        return entry

    def _file(self, file: File, path: Names) -> Entry:
        is_mapped, entry = self._is_mapped(file), self._known.entry_of(file.inode)
        if entry is None or entry.ctime_ns != file.ctime_ns or is_mapped:
            entry = (None if is_mapped else self._as_restored(file, path)) or self._anew(file, path)
            entry.links = file.links
            if not is_mapped and (file.ctime_ns < self._settled_before or file.size > LARGE_BYTES):
                entry.ctime_ns = file.ctime_ns
                self._must_wait |= file.ctime_ns >= self._settled_before
        if file.links > 1:
            self._files[file.inode] = entry
        return entry

    def _as_restored(self, file: File, path: Names) -> Entry | None:
        then = self._restored.find(path)
        if then is None or then.masked:  # the file may have its secrets back, or lack them
            return None
        is_same = (then.mode, then.size, then.mtime_ns) == (file.mode, file.size, file.mtime_ns)
        return replace(then, inode=file.inode, ctime_ns=0) if is_same else None

    def _anew(self, file: File, path: Names) -> Entry:
        entry = _described(file)
        if stat.S_ISLNK(file.mode):
            entry.size, entry.target = file.size, file.target()
        elif stat.S_ISREG(file.mode) and file.size:
            entry.size, entry.chunks = file.size, None
            self.unread.append((path, file, file.ranges(), entry))
        return entry


def _require_few(count: int) -> None:
    if count > MAX_ENTRIES:
        raise FileError(
            f"the sandbox has changed over {MAX_ENTRIES:,} files and folders",
            reason="E2BIG",
        )


def _described(file: File) -> Entry:
    uid, gid, mode, kept = file.attributes()
    of_overlay = {
        name: value for name, value in file.xattrs().items() if name in (OPAQUE, REDIRECT)
    }
    return Entry(mode, uid, gid, file.mtime_ns, file.inode, xattrs={**kept, **of_overlay})


def _hints_for(paths: Iterable[Names]) -> _Hints:
    root: _Hints = {}
    for path in paths:
        hints = root
        for name in path:
            hints = hints.setdefault(name, {})
    return root
