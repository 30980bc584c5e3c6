"""Finds the rollout's changes that a copy's start has overwritten, and puts them back.

Many main processes seed their data or copy their settings at each start. An agent can touch such
a file too, so nothing here raises an error that would let it escape its reward.
"""

import asyncio
import hashlib
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from dsec import files
from dsec._transport.node_client import NodeClient
from dsec.concurrency import gather
from dsec.grading.composed.postgresql import Progress, progress
from dsec.members import digest_of, size_of
from dsec_events.api import grading_calls, node_calls
from dsec_events.api.grading_calls import ChangedFile, FileVersion, ServiceState
from dsec_events.api.node_calls import Entry, unescape
from dsec_events.model.errors import FileError, NotFound
from dsec_events.model.steps import Ending
from dsec_events.model.volumes import Mount, path_parts

MAX_AT_ONCE = 8
MAX_NAMED = 5
_SAME_TIME_SECONDS = 1e-5
"""A stat cuts a time to whole microseconds, and a float rounds it again."""
_UNREADABLE = FileVersion("", 0, 0.0)

Nodes = Mapping[str, NodeClient]
"""The members of a composition, by service."""


@dataclass(frozen=True, slots=True, eq=False)
class Change:
    """A changed file or a database of the rollout."""

    paths: Mapping[str, str]
    """Where each service sees it. Those that can write to it come first."""
    volume: str | None
    file: ChangedFile | None
    """None for the folder of a PostgreSQL database."""
    is_unlogged: bool = False
    """Whether that has a table which a recovery empties."""
    reached: Progress | None = None
    """How far it had come when it was saved. It goes on by itself, as with autovacuum."""

    def place(self, nodes: Nodes) -> tuple[NodeClient, str]:
        """The first of these members that sees it, and its path there."""
        return next((nodes[name], path) for name, path in self.paths.items() if name in nodes)

    def __str__(self) -> str:
        return ":".join(next(iter(self.paths.items())))


class Rewrite(Enum):
    """What a start did to a change."""

    UNDONE = auto()
    """The file is again as the task's first start left it, or the database has lost rows."""
    ALTERED = auto()
    """The start may have undone it, or have worked on from it, as a database's recovery does."""


Rewrites = Mapping[Change, Rewrite]


class Original(NamedTuple):
    """A file as the rollout left it, or None and no content if the rollout removed it."""

    entry: Entry | None
    content: bytes


async def changes_in(
    rollout: Nodes,
    before: Ending,
    after: Ending,
    mounts: Sequence[tuple[str, Mount]],
) -> list[Change]:
    """Compare two snapshots of a service's files, or of a volume."""
    mounts = sorted(mounts, key=lambda each: each[1].read_only)
    old, new = digest_of(before), digest_of(after)
    if not (size_of(before) or size_of(after)):
        return []
    node, base = rollout[mounts[0][0]], after.base or ()
    call = grading_calls.CompareLayers(sandbox=node.sandbox, base=base, before=old, after=new)
    found, _ = await node.call(call, grading_calls.ComparedLayers)
    changes = []
    listed = {each.path: each for each in found.files} | dict.fromkeys(found.databases)
    for name, file in listed.items():
        parts, paths = path_parts(unescape(name)), dict[str, str]()
        for who, at in mounts:
            if parts[: len(at.subpath)] == at.subpath:
                paths.setdefault(who, posixpath.join(at.target, *parts[len(at.subpath) :]))
        if paths:
            change = Change(paths, mounts[0][1].name or None, file, name in found.unlogged)
            if not file:
                change = replace(change, reached=await progress(*change.place(rollout)))
            changes.append(change)
    return changes


async def find(changes: Iterable[Change], copy: Nodes) -> Rewrites:
    """Return the changes that a copy no longer has, once it has started."""
    turns = asyncio.Semaphore(MAX_AT_ONCE)

    async def check(change: Change) -> Rewrite | None:
        async with turns:
            if change.file:
                return await _check_file(*change.place(copy), change.file)
            old, new = change.reached, await progress(*change.place(copy))
            if not (old and new) or new.deleted_since(old):
                return Rewrite.UNDONE
            return Rewrite.ALTERED if new.wrote_since(old) else None

    seen = [each for each in changes if each.paths.keys() & copy.keys()]
    found = zip(seen, await gather(map(check, seen)), strict=True)
    return {change: how for change, how in found if how}


async def _check_file(node: NodeClient, path: str, file: ChangedFile) -> Rewrite | None:
    entry, after = await _stat(node, path), file.after
    if entry and after and _is_from(entry, after.modified_at) and entry.mode == after.mode:
        return None
    found = await _version(node, path, entry)
    if _same(found, after):
        return None
    return Rewrite.UNDONE if file.before and _same(found, file.before) else Rewrite.ALTERED


def can_put_back(change: Change, how: Rewrite, states: Mapping[str, ServiceState]) -> bool:
    """Not where a server has recovered its files as after a crash, and works on with them."""
    is_in_use = any(
        files.remote(posixpath.dirname(path)) in states[name].written_folders
        for name, path in change.paths.items()
    )
    return change.file is not None and not (how is Rewrite.ALTERED and is_in_use)


async def originals(
    rewrites: Rewrites, rollout: Nodes, states: Mapping[str, ServiceState]
) -> dict[Change, Original]:
    """Read the files to put back, if the rollout still has them as they were reviewed."""
    found = {}
    for change, how in rewrites.items():
        if change.file and can_put_back(change, how, states):
            node, path = change.place(rollout)
            entry, content = await _stat(node, path), bytearray()
            if _same(await _version(node, path, entry, content.extend), change.file.after):
                found[change] = Original(entry, bytes(content))
    return found


async def put_back(kept: Mapping[Change, Original], copy: Nodes) -> None:
    """Write with no more rights than the start had, as that may have left a link on the way."""
    for change, (entry, content) in kept.items():
        node, path = change.place(copy)
        there, path = await _stat(node, path), files.remote(path)
        with suppress(FileError, NotFound):
            if entry is None:
                await node.run_step(node_calls.Remove(sandbox=node.sandbox, path=path))
            elif there is None or there.kind == "file":  # one that is replaced keeps its owner
                user = f"{entry.uid}:{entry.gid}" if entry.uid and there is None else None
                write = node_calls.Write(
                    sandbox=node.sandbox, path=path, mode=entry.mode, user=user
                )
                await node.run_step(write, content)


def notes(rewrites: Rewrites) -> Iterator[str]:
    if paths := named(each for each in rewrites if each.file):
        yield (
            f"The start of the services overwrote the rollout's {paths}. If a fix belongs "
            "there, make the task's start keep files that exist."
        )
    if paths := named(each for each in rewrites if not each.file):
        yield (
            f"The start of the services wrote to the database in {paths}. If a fix belongs there, "
            "make the task's start keep rows that exist."
        )


def named(changes: Iterable[Change]) -> str:
    paths = [repr(str(each)) for each in changes]
    return ", ".join(paths[:MAX_NAMED]) + " and more" * (len(paths) > MAX_NAMED)


def _is_from(entry: Entry, time: float) -> bool:
    return abs(entry.modified_at - time) < _SAME_TIME_SECONDS


def _same(one: FileVersion | None, two: FileVersion | None) -> bool:
    return one.equals(two) if one and two else one is two


async def _stat(node: NodeClient, path: str) -> Entry | None:
    with suppress(FileError, NotFound):
        return (await files.entries(node, path, "0", children=False))[0]
    return None


async def _version(
    node: NodeClient,
    path: str,
    entry: Entry | None,
    keep: Callable[[memoryview], None] = lambda _: None,
) -> FileVersion | None:
    """Read the file that `entry` describes, and pass its content to `keep`."""
    if entry is None:
        return None
    if entry.kind != "file" or entry.size > grading_calls.MAX_COMPARED_BYTES:
        return _UNREADABLE
    call = node_calls.Read(sandbox=node.sandbox, path=files.remote(path), user="0")
    digest, size = hashlib.sha256(), 0
    try:
        async with aclosing(files.pull(node, call)) as chunks:
            async for chunk in chunks:
                if (size := size + len(chunk)) > entry.size:
                    return _UNREADABLE
                digest.update(chunk)
                keep(chunk)
    except (FileError, NotFound):
        return _UNREADABLE
    return FileVersion(digest.hexdigest(), entry.mode, entry.modified_at)
