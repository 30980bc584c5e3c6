"""A container's files as tar archives: `docker cp` in both directions, and `docker export`."""

import base64
import json
import posixpath
import tarfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from aiohttp import web

import dsec
from dsec.tar_members import Member, archive_of, decompressed, members
from dsec_gateways.docker import binds
from dsec_gateways.docker.container import Container
from dsec_gateways.docker.containers import find
from dsec_gateways.docker.inspection import describe
from dsec_gateways.docker.parsing import flag, rfc3339
from dsec_gateways.docker.paths import ROOT, resolve
from dsec_gateways.responses import streamed

_KERNEL_FOLDERS = frozenset({"/dev", "/proc", "/sys"})
_TAR = {"Content-Type": "application/x-tar"}
# Go's `FileMode`
_KIND_BITS = {"file": 0, "directory": 1 << 31, "symlink": 1 << 27, "other": 1 << 19}
_MODE_BITS = {0o4000: 1 << 23, 0o2000: 1 << 22, 0o1000: 1 << 20}

routes = web.RouteTableDef()


@routes.head("/containers/{id}/archive")
@routes.get("/containers/{id}/archive")
async def get(request: web.Request) -> web.StreamResponse:
    container, path = await find(request), _path(request)
    container.report_failed_exec()
    await binds.send_changes(request.app, container)
    entry, name = await _stat(request, container, path), posixpath.basename(path.rstrip("/"))
    target = await resolve(container.sandbox, path) if entry.kind == "symlink" else ""
    special = sum(bit for unix, bit in _MODE_BITS.items() if entry.mode & unix)
    stat = {
        "name": name or "/",
        "size": entry.size,
        "mode": _KIND_BITS[entry.kind] | special | entry.mode & 0o777,
        "mtime": rfc3339(entry.modified_at),
        "linkTarget": target,
    }
    headers = {"X-Docker-Container-Path-Stat": base64.b64encode(json.dumps(stat).encode()).decode()}
    if request.method == "HEAD":
        return web.Response(headers=headers)
    is_root = posixpath.normpath(path) == "/"
    tree = _tree(container.sandbox, "/" if is_root else path, entry, name or ".", _KERNEL_FOLDERS)
    return await streamed(request, archive_of(tree), headers | _TAR)


@routes.put("/containers/{id}/archive")
async def put(request: web.Request) -> web.Response:
    container, path = await find(request), _path(request)
    await binds.send_changes(request.app, container)
    try:
        await _stat(request, container, f"{path}/.")
    except dsec.NotADirectory:
        raise dsec.InvalidRequest("extraction point is not a directory") from None
    owner = await _owner(container) if flag(request, "copyUIDGID") else None

    async def received() -> AsyncIterator[Member]:
        async for header, content in members(decompressed(request.content.iter_any())):
            header.uid, header.gid = owner or (header.uid, header.gid)
            if header.name != ".":  # the folder keeps its own mode
                yield header, content

    await container.sandbox.write_archive(path, archive_of(received()), user=ROOT)
    await binds.synchronize(request.app, container)
    return web.Response()


@routes.get("/containers/{id}/export")
async def export(request: web.Request) -> web.StreamResponse:
    container = await find(request)
    sandbox, mounts = container.sandbox, describe(request.app, container)["Mounts"]
    targets = [*(each["Destination"] for each in mounts), *container.config.host_config.tmpfs]
    emptied = _KERNEL_FOLDERS | set(map(posixpath.normpath, targets))
    tree = _tree(sandbox, "/", await sandbox.stat("/", user=ROOT), "", emptied)
    return await streamed(request, archive_of(tree), _TAR)


@routes.get("/containers/{id}/changes")
async def changes(request: web.Request) -> web.Response:
    await find(request)
    raise web.HTTPNotImplemented(text="dsec does not list a container's changes")


def _path(request: web.Request) -> str:
    """A relative path starts at the root. A final `/` or `/.` follows a link."""
    if not (path := request.query.get("path")):
        raise dsec.InvalidRequest("bad parameter: path cannot be empty")
    ending = next((each for each in ("/.", "/") if f"/{path}".endswith(each)), "")
    return posixpath.normpath("/" + path.lstrip("/")).rstrip("/") + ending or "/"


async def _stat(request: web.Request, container: Container, path: str) -> dsec.Entry:
    try:
        return await container.sandbox.stat(path, user=ROOT)
    except dsec.NotFound:
        file, name = request.query["path"], request.match_info["id"]
        raise dsec.NotFound(f"Could not find the file {file} in container {name}") from None


async def _tree(
    sandbox: dsec.AsyncSandbox, path: str, entry: dsec.Entry, name: str, emptied: frozenset[str]
) -> AsyncGenerator[Member, None]:
    """Yield all at `path`, as `name`. Of the `emptied` paths below it, only their headers."""
    is_split = entry.kind == "directory" and any(
        each.startswith(posixpath.join(path, "")) for each in emptied
    )
    if entry.kind == "symlink" or is_split:
        if name:
            yield _header_only(name, entry)
        for child in await sandbox.list(path, user=ROOT) if is_split else ():
            below, renamed = posixpath.join(path, child.name), posixpath.join(name, child.name)
            if below in emptied:
                yield _header_only(renamed, child)
            elif child.kind != "other":
                async with aclosing(_tree(sandbox, below, child, renamed, emptied)) as rest:
                    async for member in rest:
                        yield member
        return
    async with aclosing(sandbox.read_archive(path, user=ROOT)) as chunks:
        async for header, content in members(chunks):
            header.name = name if header.name == "." else f"{name}/{header.name}"
            if header.islnk():
                header.linkname = f"{name}/{header.linkname}"
            yield header, content


def _header_only(name: str, entry: dsec.Entry) -> Member:
    async def nothing() -> AsyncIterator[bytes]:
        yield b""

    header, types = (
        tarfile.TarInfo(name),
        {"directory": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE},
    )
    header.type, header.linkname = types.get(entry.kind, tarfile.REGTYPE), entry.target or ""
    header.mode, header.uid, header.gid = entry.mode, entry.uid, entry.gid
    header.mtime = int(entry.modified_at)
    return header, nothing()


async def _owner(container: Container) -> tuple[int, int] | None:
    """The ids of the container's user. Whatever looks at /proc/self has its own there."""
    if not container.config.user:
        return None
    entry = await container.sandbox.stat("/proc/self/.")
    return entry.uid, entry.gid
