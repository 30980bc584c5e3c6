"""Decides what to copy between a bind's folder on the host and its copy in a sandbox. No I/O."""

from collections.abc import Iterator
from typing import NamedTuple


class Stamp(NamedTuple):
    """What tells one version of an entry from another. A folder has only its kind and mode."""

    kind: str
    mode: int
    size: int = 0
    modified_us: int = 0
    changed_us: int = 0
    target: str | None = None


Tree = dict[str, Stamp]
"""By relative path. The top is the empty path."""
Baseline = dict[str, tuple[Stamp | None, Stamp | None]]
"""Each path's stamps on the host and in the sandbox, when the two last agreed."""


class Plan(NamedTuple):
    """Sorted paths, so a folder comes before its entries. One that its source lacks is removed."""

    to_sandbox: list[str]
    to_host: list[str]
    agreed: list[str]
    """They have changed, but are the same on both sides."""


def plan(baseline: Baseline, host: Tree, sandbox: Tree) -> Plan:
    """If both sides have changed a path, the later write wins, and any change beats a removal."""
    host_wins, agreed = dict[str, bool](), []
    for path in host.keys() | sandbox.keys() | baseline.keys():
        ours, theirs = now = host.get(path), sandbox.get(path)
        before = baseline.get(path, (None, None))
        if now == before or (ours and ours.kind == "other"):
            continue
        if ours and theirs and ours.target is not None and ours.target == theirs.target:
            agreed.append(path)
        elif ours == before[0] or theirs == before[1]:
            host_wins[path] = ours != before[0]
        elif is_copy(ours, theirs):
            agreed.append(path)
        elif ours and theirs:
            host_wins[path] = not _is_written_later(theirs, ours, before[0])
        else:
            host_wins[path] = ours is not None
    for side, tree, other in (True, host, sandbox), (False, sandbox, host):
        for path in [path for path in tree if host_wins.get(path) is side]:
            # The folders that this entry needs, and that the other side has removed or replaced.
            lost = [
                folder
                for folder in parents(path)
                if host_wins.get(folder, side) is not side and not is_folder(other.get(folder))
            ]
            if not side and any(folder in host for folder in lost):
                host_wins[path] = True
            else:
                host_wins |= dict.fromkeys(lost, side)
    paths = sorted(host_wins)
    return Plan([p for p in paths if host_wins[p]], [p for p in paths if not host_wins[p]], agreed)


def _is_written_later(theirs: Stamp, ours: Stamp, ours_before: Stamp | None) -> bool:
    """A `chmod`, a `chown` or a copy moves a change time too, but must not undo a write."""
    if theirs.kind != ours.kind or is_folder(ours):
        return False
    if ours_before and (ours.size, ours.modified_us) == (ours_before.size, ours_before.modified_us):
        return True
    return min(theirs.modified_us, theirs.changed_us) > ours.changed_us


def is_copy(one: Stamp | None, other: Stamp | None) -> bool:
    """A copy has the time of its original's content, and a change time of its own."""
    return (one and one._replace(changed_us=0)) == (other and other._replace(changed_us=0))


def is_folder(stamp: Stamp | None) -> bool:
    return stamp is not None and stamp.kind == "directory"


def parents(path: str) -> Iterator[str]:
    """The folders above a path, without the top."""
    while path := path.rpartition("/")[0]:
        yield path
