"""The calls about volumes, which are the project's own."""

import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

import dsec
from dsec.compose import syntax
from dsec.compose.mounts import mebibytes
from dsec_gateways.docker import ownership
from dsec_gateways.docker.events import EVENTS
from dsec_gateways.docker.parsing import Filters, Message, body, flag, is_found_in, rfc3339
from dsec_gateways.docker.state import CLIENT
from dsec_gateways.docker.translation import colocation
from dsec_gateways.server import json_response

ANONYMOUS = "com.docker.volume.anonymous"
MAX_DEFAULT_MB, MIN_DEFAULT_MB = 64 * 1024, 128
QUOTA_SHARE = 64
"""Docker's volumes have no size. Under a quota, one gets this part of what is still free."""
BIND_PREFIX = "dsec-bind-"

routes = web.RouteTableDef()


class Driver(Message):
    name: str = ""
    options: dict[str, str] = {}


class _Create(Message):
    name: str = ""
    driver: str = ""
    driver_opts: dict[str, str] = {}
    labels: dict[str, str] = {}


@routes.post("/volumes/create")
async def create(request: web.Request) -> web.Response:
    given = await body(request, _Create)
    driver = Driver(name=given.driver, options=given.driver_opts)
    return json_response(
        _document(await ensure(request.app, given.name, driver, given.labels)), 201
    )


@routes.get("/volumes")
async def list_volumes(request: web.Request) -> web.Response:
    filters = Filters.of(request, ("dangling", "driver", "label", "name"))
    dangling = filters.boolean("dangling")
    documents = [
        _document(each)
        for each in await _all(request.app)
        if dangling in (None, not each.sandboxes) and filters.matches("driver", "local".__eq__)
        if filters.matches("name", partial(is_found_in, text=ownership.shown_name(each)))
        if filters.matches_labels(each.labels)
    ]
    return json_response({"Volumes": documents, "Warnings": None})


@routes.get("/volumes/{name}")
async def inspect(request: web.Request) -> web.Response:
    return json_response(_document(await find(request.app, request.match_info["name"])))


@routes.delete("/volumes/{name}")
async def remove(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    try:
        await remove_volume(request.app, await find(request.app, name))
    except dsec.Conflict as error:
        raise dsec.Conflict(f"remove {name}: volume is in use - {error}") from None
    except dsec.NotFound:
        if not flag(request, "force"):
            raise
    return web.Response(status=204)


@routes.post("/volumes/prune")
async def prune(request: web.Request) -> web.Response:
    filters, deleted = Filters.of(request, ("all", "label", "label!")), []
    takes_named = filters.boolean("all")
    for each in await _all(request.app):
        is_unused = ownership.is_own(request.app, each) and not each.sandboxes
        if (
            is_unused
            and (takes_named or ANONYMOUS in each.labels)
            and filters.matches_labels(each.labels)
        ):
            with suppress(dsec.Conflict, dsec.NotFound):
                await remove_volume(request.app, each)
                deleted.append(ownership.shown_name(each))
    return json_response({"VolumesDeleted": deleted, "SpaceReclaimed": 0})


async def ensure(
    app: web.Application, name: str, driver: Driver, labels: Mapping[str, str]
) -> dsec.VolumeInfo:
    """Return the volume, which is created if need be. Without a name, it is a new anonymous one."""
    client, size_mb = app[CLIENT], _size_mb(driver)
    if name:
        with suppress(dsec.NotFound):
            return await find(app, name)
    else:
        name, labels = secrets.token_hex(32), {**labels, ANONYMOUS: ""}
    size_mb = size_mb or default_size_mb(await client.status())
    labels = ownership.stored_labels(app, {**labels, **colocation(labels)})
    try:
        stored = ownership.stored_name(app, name)
        info = await client.create_volume(stored, size_mb=size_mb, labels=labels)
    except dsec.Conflict:  # another client was first
        return await find(app, name)
    app[EVENTS].emit("volume", "create", name, driver="local")
    return info


async def remove_volume(app: web.Application, info: dsec.VolumeInfo) -> None:
    await app[CLIENT].remove_volume(info.name)
    app[EVENTS].emit("volume", "destroy", ownership.shown_name(info), driver="local")


def default_size_mb(status: dsec.Status) -> int:
    if status.quota.stored_mb is None:
        return MAX_DEFAULT_MB
    share = (status.quota.stored_mb - (status.held.stored_mb or 0)) // QUOTA_SHARE
    return max(MIN_DEFAULT_MB, min(MAX_DEFAULT_MB, share))


def _size_mb(driver: Driver) -> int | None:
    if driver.name not in ("", "local"):
        raise dsec.InvalidRequest(f"dsec cannot honour the volume driver {driver.name}")
    if refused := sorted(driver.options.keys() - {"size"}):
        raise dsec.InvalidRequest(
            f"dsec cannot honour the volume option {refused[0]}: the only one is `size`"
        )
    try:
        return mebibytes(syntax.size(driver.options.get("size")))
    except ValueError as error:
        raise dsec.InvalidRequest(f"the volume option `size`: {error}") from None


async def _all(app: web.Application) -> list[dsec.VolumeInfo]:
    listed = (each for each in await app[CLIENT].list_volumes() if ownership.is_visible(app, each))
    return [each for each in listed if not each.name.startswith(BIND_PREFIX)]


async def find(app: web.Application, name: str) -> dsec.VolumeInfo:
    if info := await ownership.find(app, app[CLIENT].get_volume, name):
        return info
    raise dsec.NotFound(f"get {name}: no such volume")


def _document(info: dsec.VolumeInfo) -> dict[str, Any]:
    """It has no `Mountpoint`, as its files are on a node."""
    return {
        "Name": ownership.shown_name(info),
        "Driver": "local",
        "Mountpoint": "",
        "CreatedAt": rfc3339(info.created_at),
        "Labels": ownership.shown_labels(info) or None,
        "Options": None,
        "Scope": "local",
    }
