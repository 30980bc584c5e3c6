"""Finds the rollout's changes that a copy's start has overwritten, and puts them back.

Many main processes seed their data or copy their settings at each start. An agent can touch such
a file too, so nothing here raises an error that would let it escape its reward.
"""

import asyncio
import hashlib
import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from dsec import files
from dsec._transport.node_client import NodeClient
from dsec.concurrency import gather
from dsec.grading import postgresql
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
    """A changed file or a database of the rollout, at the path where one service sees it."""

    service: str
    path: str
    file: ChangedFile | None
    """None for the folder of a PostgreSQL database."""
    seen_by: frozenset[str]
    """All services that mount it."""
    rollout: NodeClient = field(repr=False)


class Rewrite(Enum):
    """What a start did to a change."""

    RESET = auto()
    """The file is again exactly as the task's first start left it, so the change was undone."""
    ALTERED = auto()
    """The start may have undone it, or have worked on from it, as a database's recovery does."""
    DISCARDED = auto()
    """A database has been written to, and its rows cannot be put back under its server."""


Rewrites = Sequence[tuple[Change, Rewrite]]


async def changes_in(
    rollout: Nodes, before: Ending, after: Ending, mounts: Sequence[tuple[str, Mount]]
) -> list[Change]:
    """Compare two snapshots. Each change is at a mount that has it, if possible a writable one."""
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
        parts = path_parts(unescape(name))
        if seen := [(who, at) for who, at in mounts if parts[: len(at.subpath)] == at.subpath]:
            (service, mount), services = seen[0], frozenset(who for who, _ in seen)
            path = posixpath.join(mount.target, *parts[len(mount.subpath) :])
            changes.append(Change(service, path, file, services, rollout[service]))
    return changes


async def find(changes: Sequence[Change], copy: Nodes) -> Rewrites:
    """Return the changes that a copy no longer has, once it has started."""
    turns = asyncio.Semaphore(MAX_AT_ONCE)

    async def check(change: Change) -> Rewrite | None:
        async with turns:
            node = copy[change.service]
            if change.file:
                return await _check_file(node, change.path, change.file)
            was_written = await postgresql.was_written(change.rollout, node, change.path)
            return Rewrite.DISCARDED if was_written else None

    found = zip(changes, await gather(map(check, changes)), strict=True)
    return [(change, how) for change, how in found if how]


async def _check_file(node: NodeClient, path: str, file: ChangedFile) -> Rewrite | None:
    entry, after = await _stat(node, path), file.after
    if entry and after and _is_from(entry, after.modified_at) and entry.mode == after.mode:
        return None
    found = await _version(node, path, entry)
    if _same(found, after):
        return None
    return Rewrite.RESET if file.before and _same(found, file.before) else Rewrite.ALTERED


async def put_back(rewrites: Rewrites, copy: Nodes, states: Mapping[str, ServiceState]) -> None:
    """Copy files from the rollout, if it still has them as they were reviewed.

    It writes with no more rights than the start had, as that may have left a link on the way.
    """
    for change, how in rewrites:
        folder = files.remote(posixpath.dirname(change.path))
        # There, a server has recovered its files as after a crash, and works on with them.
        is_in_use = any(folder in states[each].written_folders for each in change.seen_by)
        if change.file is None or (how is Rewrite.ALTERED and is_in_use):
            continue
        node, path = copy[change.service], files.remote(change.path)
        entry = await _stat(change.rollout, change.path)
        content = bytearray()
        found = await _version(change.rollout, change.path, entry, content.extend)
        if not _same(found, change.file.after):
            continue
        there = await _stat(node, change.path)
        with suppress(FileError, NotFound):
            if entry is None:
                await node.run_step(node_calls.Remove(sandbox=node.sandbox, path=path))
            elif there is None or there.kind == "file":  # one that is replaced keeps its owner
                user = f"{entry.uid}:{entry.gid}" if entry.uid and there is None else None
                write = node_calls.Write(
                    sandbox=node.sandbox, path=path, mode=entry.mode, user=user
                )
                await node.run_step(write, bytes(content))


def notes(rewrites: Rewrites) -> Iterator[str]:
    def named(*kinds: Rewrite) -> str:
        paths = [
            f"{each.service}:{each.path}" for kind in kinds for each, how in rewrites if how is kind
        ]
        return ", ".join(map(repr, paths[:MAX_NAMED])) + " and more" * (len(paths) > MAX_NAMED)

    if paths := named(Rewrite.RESET, Rewrite.ALTERED):
        yield (
            f"The start of the services overwrote the rollout's {paths}. If a fix belongs "
            "there, make the task's start keep files that exist."
        )
    if paths := named(Rewrite.DISCARDED):
        yield (
            f"The start of the services wrote to the database in {paths}. If a fix belongs there, "
            "make the task's start keep rows that exist."
        )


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
