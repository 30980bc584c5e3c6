"""Lists the files in which a rollout differs from its task's first start.

It leaves out what a server keeps for itself, as every start rightly rewrites that.
"""

import hashlib
import os
import stat
from collections import deque
from collections.abc import Iterator

from dsec_events.api.grading_calls import (
    MAX_COMPARED_BYTES,
    ChangedFile,
    ComparedLayers,
    FileVersion,
)
from dsec_events.api.node_calls import escape
from dsec_layers.stack import Found, Stack
from dsec_layers.submission import names

MAX_FILES = 500
"""The limit on the files that are listed as added, and that on the others."""
MAX_HASHED_BYTES = 1 << 30
MAX_SEARCHED = 100_000
MAX_DATABASES = 16
_MAX_PATH_BYTES = 1024


def compare(before: Stack, after: Stack, tops: list[Stack]) -> ComparedLayers:
    """`tops` are the layers that the two stacks do not share."""
    added: list[ChangedFile] = []
    others: list[ChangedFile] = []
    databases: list[str] = []
    unlogged: list[str] = []
    bytes_left = MAX_HASHED_BYTES
    for path, *pair in _candidates(before, after, tops):
        if pair[1] and pair[1].is_folder:
            if len(databases) < MAX_DATABASES and pair[1].child(b"PG_VERSION"):
                databases.append(_text(path))
                unlogged += [_text(path)] * _has_unlogged_table(pair[1])
            continue
        listed = others if pair[0] else added
        sizes = [each.inode.size for each in pair if each]
        if (
            len(listed) < MAX_FILES
            and max(sizes) <= MAX_COMPARED_BYTES
            and sum(sizes) <= bytes_left
        ):
            bytes_left -= sum(sizes)
            old, new = (_version(each) if each else None for each in pair)
            if not (old and new and old.equals(new)):
                listed.append(ChangedFile(_text(path), old, new))
    return ComparedLayers(others + added, databases, unlogged)


def _has_unlogged_table(folder: Found) -> bool:
    """Such a table has an `_init` file beside its own."""
    base = folder.child(b"base")
    databases = filter(None, map(base.child, base.names())) if base else ()
    return any(name.endswith(b"_init") for each in databases for name in each.names())


def _candidates(
    before: Stack, after: Stack, tops: list[Stack]
) -> Iterator[tuple[bytes, Found | None, Found | None]]:
    """Yield the regular files that may differ and the folders of databases, shallowest first."""
    pending, seen = deque([(b"", before.root, after.root, [each.root for each in tops])]), 0
    while pending and seen < MAX_SEARCHED:
        folder, old, new, changed = pending.popleft()
        if is_database := any(_child(new, name) for name in names.DATABASE_MARKS):
            yield folder, old, new
        listed = changed if old and new else (old, new)
        for name in sorted({name for each in listed if each for name in each.names()}):
            if is_database and not name.endswith(b".conf"):
                continue
            seen, path = seen + 1, folder + b"/" + name
            one, two = _child(old, name), _child(new, name)
            found = [each for each in (one, two) if each]
            if not found or len(path) > _MAX_PATH_BYTES or names.SERVER_RECORDS.match(path):
                continue
            if all(each.is_folder for each in found):
                pending.append((path, one, two, [_child(each, name) for each in changed]))
            elif all(each.is_file for each in found) and _look(one) != _look(two):
                yield path, one, two


def _text(path: bytes) -> str:
    return escape(os.fsdecode(path or b"/"))


def _child(folder: Found | None, name: bytes) -> Found | None:
    return folder and folder.child(name)


def _look(file: Found | None) -> tuple[int, int, int] | None:
    return (file.inode.size, file.inode.mode, file.inode.mtime_ns) if file else None


def _version(file: Found) -> FileVersion:
    inode, digest = file.inode, hashlib.sha256()
    for piece in file.content():
        digest.update(piece)
    return FileVersion(digest.hexdigest(), stat.S_IMODE(inode.mode), inode.mtime_ns / 1e9)
