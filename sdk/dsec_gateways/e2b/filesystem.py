"""envd's `Filesystem` service, apart from watching."""

import posixpath
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta

import dsec
from dsec.concurrency import gather
from dsec_gateways.e2b.accounts import ROOT
from dsec_gateways.e2b.entries import describe, entry_at, learn_owners
from dsec_gateways.e2b.errors import Code, Failure
from dsec_gateways.e2b.messages import Message
from dsec_gateways.e2b.routes import Call, Routes

MAX_ENTRIES = 100_000
ENTRIES_AT_ONCE = 16
SCRIPT_SECONDS = 600.0

_MAKE_FOLDERS = (
    "PATH=/usr/bin:/bin; owner=$1; "
    'make() { [ -d "$1" ] || { make "$(dirname "$1")" && mkdir -p "$1" && chown $owner "$1"; }; }; '
    'make "$2"'
)
_MOVE = _MAKE_FOLDERS + ' && mv -fT "$3" "$4"'

routes = Routes()


class AtPath(Message, frozen=True):
    path: str = ""


class ListDir(AtPath, frozen=True):
    depth: Annotated[int, Meta(ge=0)] = 1


class Move(Message, frozen=True):
    source: str = ""
    destination: str = ""


@routes.unary("filesystem.Filesystem/Stat", AtPath)
async def stat(call: Call, asked: AtPath) -> object:
    return {"entry": await entry_at(call.sandbox, await call.resolve(asked.path))}


@routes.unary("filesystem.Filesystem/ListDir", ListDir)
async def list_dir(call: Call, asked: ListDir) -> object:
    """Each folder is followed by what it holds."""
    sandbox, count = call.sandbox, 0

    async def walk(folder: str, depth: int) -> list[dict[str, Any]]:
        nonlocal count
        entries = await sandbox.handle.list(folder, user=ROOT, attributes=True)
        if (count := count + len(entries)) > MAX_ENTRIES:
            raise Failure(Code.INVALID, f"a listing may have {MAX_ENTRIES:,} entries")
        await learn_owners(sandbox, entries)
        listed = []
        for at in range(0, len(entries), ENTRIES_AT_ONCE):
            some = entries[at : at + ENTRIES_AT_ONCE]
            paths = [posixpath.join(folder, entry.name) for entry in some]
            found = await gather(map(describe, [sandbox] * len(some), paths, some))
            for path, entry, described in zip(paths, some, found, strict=True):
                listed.append(described)
                if entry.kind == "directory" and depth > 1:
                    with suppress(dsec.NotFound):  # it has just been removed
                        listed += await walk(path, depth - 1)
        return listed

    return {"entries": await walk(await call.resolve(asked.path), min(asked.depth, 256))}


@routes.unary("filesystem.Filesystem/MakeDir", AtPath)
async def make_dir(call: Call, asked: AtPath) -> object:
    path = await call.resolve(asked.path)
    try:
        await call.sandbox.handle.stat(f"{path}/", user=ROOT)
    except dsec.NotFound:
        await _run(call, _MAKE_FOLDERS, path)
        return {"entry": await entry_at(call.sandbox, path)}
    raise Failure(Code.EXISTS, f"directory already exists: {path}")


@routes.unary("filesystem.Filesystem/Move", Move)
async def move(call: Call, asked: Move) -> object:
    source, target = await call.resolve(asked.source), await call.resolve(asked.destination)
    await call.sandbox.handle.stat(source, user=ROOT)
    if source != target:
        await _run(call, _MOVE, posixpath.dirname(target), source, target)
    return {"entry": await entry_at(call.sandbox, target)}


@routes.unary("filesystem.Filesystem/Remove", AtPath)
async def remove(call: Call, asked: AtPath) -> object:
    try:
        await call.sandbox.handle.remove(await call.resolve(asked.path), recursive=True, user=ROOT)
    except dsec.NotFound as error:
        if error.reason != "ENOENT":
            raise
    return {}


async def _run(call: Call, script: str, *paths: str) -> None:
    argv = ["/bin/sh", "-c", script, "sh", (await call.account()).owner, *paths]
    result = await call.sandbox.handle.run(argv, user=ROOT, cwd="/", timeout=SCRIPT_SECONDS)
    if result.exit_code != 0:
        raise Failure(Code.INTERNAL, result.text.strip()[-1000:] or result.outcome)
