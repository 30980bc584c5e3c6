"""An upper folder as an immutable tree, and the patches between such trees. No I/O."""

import stat
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

Names = tuple[bytes, ...]
"""A path, from the root."""
Chunk = tuple[int, bytes]
"""An offset in a file, and the SHA-256 of the data there."""


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    """A file, folder, link or whiteout, in the sandbox's ids. Deltas store fields by position."""

    mode: int
    uid: int = 0
    gid: int = 0
    mtime_ns: int = 0
    inode: int = 0
    """Its number on the sandbox's disk. Hard links share it."""
    links: int = 1
    ctime_ns: int = 0
    """While the inode has this ctime, it is unchanged. 0 if it may change without a new one."""
    size: int = 0
    chunks: tuple[Chunk, ...] | None = ()
    """A file's data, without what is all zeros. `None` if it has not been read."""
    entries: dict[bytes, "Entry"] = {}
    target: bytes = b""
    xattrs: dict[bytes, bytes] = {}
    masked: bytes = b""
    """If secrets in its data were replaced by `*`: the table by which their values restore it."""

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def find(self, path: Names) -> "Entry | None":
        entry: Entry | None = self
        for name in path:
            entry = entry and entry.entries.get(name)
        return entry


EMPTY = Entry(stat.S_IFDIR | 0o755)
"""The root of a sandbox that has changed nothing."""
WHITEOUT = Entry(stat.S_IFCHR)
"""Hides what the image has at its path."""
ABSENT = Entry(0)
"""In a patch, it removes an entry."""


def differing(old: Entry, new: Entry) -> Iterator[tuple[bytes, Entry, Entry]]:
    """The names at which two folders differ, each with both entries. Either may be `ABSENT`."""
    before, after = old.entries, new.entries
    for name, entry in after.items():
        if (other := before.get(name, ABSENT)) is not entry and other != entry:
            yield name, other, entry
    for name in before.keys() - after.keys():
        yield name, before[name], ABSENT


def patch_between(old: Entry, new: Entry) -> Entry:
    """Return `new` without the entries that `old` has too, at any depth."""
    if not new.is_folder:
        return new
    return replace(new, entries={name: patch_between(*pair) for name, *pair in differing(old, new)})


def patched(old: Entry, patch: Entry) -> Entry:
    """Apply a patch. The result shares with `old` all that the patch does not name."""
    if not patch.is_folder:
        return patch
    entries = dict(old.entries)
    for name, inner in patch.entries.items():
        if inner.mode == ABSENT.mode:
            entries.pop(name, None)
        else:
            entries[name] = patched(entries.get(name, ABSENT), inner)
    return replace(patch, entries=entries)


def growth(old: Entry, new: Entry) -> int:
    """How many more entries `new` has than `old`, at any depth."""
    count = len(new.entries) - len(old.entries)
    for _, one, two in differing(old, new):
        if one.entries or two.entries:
            count += growth(one, two)
    return count


def walk(entry: Entry, path: Names = ()) -> Iterator[tuple[Names, Entry]]:
    yield path, entry
    for name, inner in entry.entries.items():
        yield from walk(inner, (*path, name))


def map_text(entry: Entry, change: Callable[[bytes], bytes]) -> Entry:
    """Apply `change` to all that the workload wrote outside of files' data."""
    return replace(
        entry,
        entries={change(name): map_text(inner, change) for name, inner in entry.entries.items()},
        target=change(entry.target),
        xattrs={change(name): change(value) for name, value in entry.xattrs.items()},
    )


def joined(path: Names) -> bytes:
    return b"/" + b"/".join(path)
