"""Compares what a step changed in the files with what its replay did. No I/O."""

import re
import stat
from collections import defaultdict
from collections.abc import Container, Iterable
from typing import NamedTuple

from dsec.wording import visible
from dsec_events.api.node_calls import unescape
from dsec_events.api.savepoint_calls import FileDiff
from dsec_events.masking.shared import without_names
from dsec_replay.rerun.diffs import diff
from dsec_replay.rerun.noise import IGNORED, Noise

MAX_LISTED = 20
MAX_WITH_TEXT = 5

_CACHE = re.compile(
    r"/(__pycache__|\.(pytest|mypy|ruff)_cache)(/|\Z)|\.py[co]\Z|/\.git/(.+/)?index\Z"
)
"""What tools derive from other files, and fill with those files' times and inode numbers."""
_MASKED = re.compile(rb"\*{4,}")


class FileDifferences(NamedTuple):
    paths: list[str]
    diffs: dict[str, str]


class _File(NamedTuple):
    change: FileDiff
    text: bytes | None
    """Without noise: a new file's content, or else the hunks of its diff."""


def compare_files(
    recorded: Iterable[FileDiff],
    replayed: Iterable[FileDiff],
    noise: Noise,
    *,
    has_secrets: bool,
    skipped: Container[str] = (),
) -> FileDifferences:
    """`skipped` are `paths` of earlier results."""
    old, new = (_by_path(each, noise, has_secrets) for each in (recorded, replayed))
    paths = [path for path in sorted({*old, *new}) if not _are_same(old[path], new[path])]
    paths = [path for path in paths if visible(path) not in skipped]
    if not paths:
        return FileDifferences([], {})
    lines, diffs = [], dict[str, str]()
    for path in paths[:MAX_LISTED]:
        for sign, files in ("-", old[path]), ("+", new[path]):
            lines.append(f"{sign}{visible(path)}: {_describe(files)}")
        one, other = (files[0].text if files else b"" for files in (old[path], new[path]))
        if one is not None and other is not None and one != other and len(diffs) < MAX_WITH_TEXT:
            diffs[f"changes to {visible(path)}"] = "\n".join(diff(one, other))
    if len(paths) > MAX_LISTED:
        lines.append(f"... and {len(paths) - MAX_LISTED:,} more paths")
    return FileDifferences([*map(visible, paths)], {"files": "\n".join(lines)} | diffs)


def _by_path(
    changes: Iterable[FileDiff], noise: Noise, has_secrets: bool
) -> defaultdict[str, list[_File]]:
    """Several files share a path if their names differ only in noise."""
    found = defaultdict[str, list[_File]](list)
    for change in changes:
        name = noise.hide(without_names(unescape(change.path)).encode(errors="surrogateescape"))
        path = name.decode(errors="backslashreplace")
        if path == IGNORED or _CACHE.search(path):
            continue
        if whose := change.service or (change.volume and f"volume {change.volume}"):
            path = f"{whose}:{path}"
        if change.diff is None:
            found[path].append(_File(change, None))
            continue
        hunks = change.diff.encode().split(b"\n")[2:]
        if has_secrets:  # a new value may have another length
            hunks = [_MASKED.sub(b"[secret]", line) for line in hunks]
        lines = [(line[:1], noise.hide(line[1:])) for line in hunks]
        hidden = [sign + line for sign, line in lines]
        removed, added = ([line for sign, line in lines if sign == each] for each in (b"-", b"+"))
        if change.kind == "added":
            text = b"\n".join(added) + b"\n" * (bool(added) and not hunks[-2].startswith(b"\\"))
        elif removed and removed == added and hidden != hunks:
            continue  # only noise changed, which the other run may have left as it was
        else:
            text = b"\n".join(hidden)
        found[path].append(_File(change, text))
    return found


def _are_same(old: list[_File], new: list[_File]) -> bool:
    def exactly(files: list[_File]) -> list[object]:
        return [*sorted((c.kind, c.mode, c.size, c.digest or "") for c, _ in files)]

    def as_text(files: list[_File]) -> list[object]:
        return [*sorted((c.kind, c.mode, text or b"") for c, text in files)]

    have_text = all(each.text is not None for each in (*old, *new))
    return exactly(old) == exactly(new) or (have_text and as_text(old) == as_text(new))


def _describe(files: list[_File]) -> str:
    if len(files) != 1:
        return f"{len(files):,} files changed" if files else "unchanged"
    if (change := files[0].change).kind == "deleted":
        return "deleted"
    digest = f", digest {change.digest[:8]}" if change.digest else ""
    return visible(f"{change.kind}, {stat.filemode(change.mode)}, {change.size:,} bytes{digest}")
