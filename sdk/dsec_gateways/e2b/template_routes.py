"""The REST API's routes for templates, their builds and tags, and snapshots."""

import math
import secrets
import time
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, field

from dsec_gateways.e2b.builds import Build
from dsec_gateways.e2b.credentials import has_expired, matches
from dsec_gateways.e2b.errors import Code, Failure, unsupported
from dsec_gateways.e2b.lifecycle import running_sandbox
from dsec_gateways.e2b.messages import (
    ENVD_VERSION,
    Message,
    PageQuery,
    body,
    page,
    query,
    timestamp,
)
from dsec_gateways.e2b.recipes import FILES_HASH, Recipe
from dsec_gateways.e2b.routes import Routes
from dsec_gateways.e2b.state import BUILDS, CLIENT, CREDENTIALS, TEMPLATES, UPLOADS
from dsec_gateways.e2b.templates import BASE, DEFAULT_TAG, Template, image_name, split
from dsec_gateways.server import json_response

UPLOAD_URL_SECONDS = 3600

_FILES = f"/templates/{{name}}/files/{{hash:{FILES_HASH}}}"
_Tags = Annotated[tuple[str, ...], Meta(max_length=100)]

routes = Routes()


class NewBuild(Message, frozen=True):
    name: str = ""
    alias: str = ""
    tags: _Tags | None = None
    cpu_count: Annotated[int, Meta(ge=1)] = 2
    memory_mb: Annotated[int, Meta(ge=128)] = field(default=1024, name="memoryMB")


class LogQuery(Message, frozen=True):
    logs_offset: Annotated[int, Meta(ge=0)] = 0
    limit: Annotated[int, Meta(ge=0, le=100)] = 100


class SignedUpload(Message, frozen=True):
    signature: str = ""
    expires: int = 0


class AssignTags(Message, frozen=True):
    target: str
    tags: _Tags


class RemoveTags(Message, frozen=True):
    name: str
    tags: _Tags


class NewSnapshot(Message, frozen=True):
    name: str | None = None
    memory: bool = False


class SnapshotQuery(PageQuery, frozen=True):
    sandbox_id: str | None = field(default=None, name="sandboxID")
    name: str | None = None


# Builds


@routes.rest("POST", "/v3/templates")
async def request_build(request: web.Request) -> web.Response:
    asked = await body(request, NewBuild)
    name, tag = split(asked.name or asked.alias)
    tags = list(dict.fromkeys([*filter(None, [tag]), *(asked.tags or ())])) or [DEFAULT_TAG]
    for each in tags:
        image_name(name, each)  # a bad tag fails now
    request.app[BUILDS].add(build := Build(name, tags, asked.cpu_count, asked.memory_mb))
    return json_response(_names(name) | {"buildID": build.id, "tags": tags}, 202)


@routes.rest("GET", _FILES)
async def upload_link(request: web.Request) -> web.Response:
    files_hash, expires = request.match_info["hash"], int(time.time()) + UPLOAD_URL_SECONDS
    signature = request.app[CREDENTIALS].upload_signature(files_hash, expires)
    url = str(request.url.with_query(signature=signature, expires=expires))
    return json_response({"present": request.app[UPLOADS].has(files_hash), "url": url}, 201)


@routes.plain("PUT", _FILES)
async def upload(request: web.Request) -> web.Response:
    asked, files_hash = query(request, SignedUpload), request.match_info["hash"]
    expected = request.app[CREDENTIALS].upload_signature(files_hash, asked.expires)
    if not matches(asked.signature, expected) or has_expired(asked.expires):
        raise Failure(Code.UNAUTHENTICATED, "the upload's signature is wrong or has expired")
    await request.app[UPLOADS].receive(files_hash, request.content.iter_chunked(1 << 20))
    return web.Response()


@routes.rest("POST", "/v2/templates/{name}/builds/{build}")
async def start_build(request: web.Request) -> web.Response:
    recipe = await body(request, Recipe)
    if (build := request.app[BUILDS].get(request.match_info["build"])) is None:
        raise Failure(Code.NOT_FOUND, "build not found; the gateway may have restarted")
    request.app[BUILDS].start(build, recipe)
    return web.Response(status=202)


@routes.rest("GET", "/templates/{name}/builds/{build}/status")
async def build_status(request: web.Request) -> web.Response:
    asked, name, id = (
        query(request, LogQuery),
        request.match_info["name"],
        request.match_info["build"],
    )
    if (build := request.app[BUILDS].get(id)) is None:
        build = Build(name, (), 0, 0, id, "ready")
        if all(each.settings.build != id for each in await request.app[TEMPLATES].list(name)):
            build.status, build.error = "error", "the build is unknown, or the gateway restarted"
    lines = build.log[asked.logs_offset :][: asked.limit]
    status: dict[str, Any] = {
        "templateID": name,
        "buildID": id,
        "status": build.status,
        "logs": [message for _, message in lines],
        "logEntries": [
            {"timestamp": timestamp(at), "level": "info", "message": message}
            for at, message in lines
        ],
    }
    if build.error:
        status["reason"] = {"message": build.error, "step": build.step}
    return json_response(status)


# Templates and their tags


@routes.rest("GET", "/templates/aliases/{name}")
async def check_alias(request: web.Request) -> web.Response:
    name, templates = request.match_info["name"], request.app[TEMPLATES]
    if name != BASE and not await templates.list(name):
        name = (await templates.find(name)).id
    return json_response(_names(name))


@routes.rest("GET", "/templates")
async def list_all(request: web.Request) -> web.Response:
    return json_response([*map(_describe, await _newest(request))])


@routes.rest("GET", "/v2/templates")
async def list_pages(request: web.Request) -> web.Response:
    return page(await _newest(request), query(request, PageQuery), _position, _describe)


@routes.rest("GET", "/v2/templates/{name}")
async def get_info(request: web.Request) -> web.Response:
    tags = await _tags(request, request.match_info["name"])
    default = [{"defaultBuild": _describe(each)} for each in tags if each.tag == DEFAULT_TAG]
    return json_response(_describe(tags[0]) | (default[0] if default else {}))


@routes.rest("GET", "/templates/{name}/builds")
async def list_builds(request: web.Request) -> web.Response:
    """Only builds that succeeded and still have a tag are kept."""
    tags = await _tags(request, request.match_info["name"])
    statuses, wanted = (",".join(request.query.getall(it, [])) for it in ("statuses", "tags"))
    builds = {
        each.settings.build: each
        for each in tags
        if (not statuses or "ready" in statuses) and (not wanted or each.tag in wanted.split(","))
    }

    def describe(build: Template) -> object:
        own = [each.tag for each in tags if each.settings.build == build.settings.build]
        return _describe(build) | {"tags": own}

    return page(builds.values(), query(request, PageQuery), _position, describe)


@routes.rest("DELETE", "/templates/{name}")
async def delete(request: web.Request) -> web.Response:
    """Only E2B's own templates can be deleted, and never another image of the project."""
    name, tag = split(request.match_info["name"])
    for each in await _tags(request, name, tag):
        await request.app[CLIENT].remove_image(each.image)
    return web.Response(status=204)


@routes.rest("GET", "/templates/{name}/tags")
async def list_tags(request: web.Request) -> web.Response:
    return json_response(
        [
            {"tag": each.tag, "buildID": each.settings.build, "createdAt": timestamp(each.made_at)}
            for each in await _tags(request, request.match_info["name"])
        ]
    )


@routes.rest("POST", "/templates/tags")
async def assign_tags(request: web.Request) -> web.Response:
    asked = await body(request, AssignTags)
    template = await request.app[TEMPLATES].find(asked.target)
    for image in [image_name(split(asked.target)[0], tag) for tag in asked.tags]:
        await request.app[CLIENT].tag_image(template.image, image)
    return json_response({"tags": asked.tags, "buildID": template.settings.build}, 201)


@routes.rest("DELETE", "/templates/tags")
async def remove_tags(request: web.Request) -> web.Response:
    asked = await body(request, RemoveTags)
    for each in await _tags(request, asked.name):
        if each.tag in asked.tags:
            await request.app[CLIENT].remove_image(each.image)
    return web.Response(status=204)


# Snapshots, which are templates too


@routes.rest("POST", "/sandboxes/{id}/snapshots")
async def create_snapshot(request: web.Request) -> web.Response:
    asked, sandbox = await body(request, NewSnapshot), await running_sandbox(request)
    if asked.memory:
        raise unsupported("a snapshot with memory; it keeps the files")
    name, tag = split(asked.name or f"snapshot-{secrets.token_hex(8)}")
    image = image_name(name, tag)
    await request.app[BUILDS].snapshot(sandbox.handle, image, sandbox.record.settings)
    return json_response(_snapshot(name, tag or DEFAULT_TAG), 201)


@routes.rest("GET", "/snapshots")
async def list_snapshots(request: web.Request) -> web.Response:
    asked = query(request, SnapshotQuery)
    snapshots = [
        each
        for each in await request.app[TEMPLATES].list()
        if each.settings.snapshot_of and asked.sandbox_id in (None, each.settings.snapshot_of)
        if asked.name in (None, each.id, f"{each.id}:{each.tag}")
    ]
    return page(snapshots, asked, _position, lambda each: _snapshot(each.id, each.tag))


async def _tags(request: web.Request, name: str, tag: str | None = None) -> list[Template]:
    found = [it for it in await request.app[TEMPLATES].list(name) if tag in (None, it.tag)]
    if not found:
        raise Failure(Code.NOT_FOUND, f"template {name[:200]!r} not found")
    return found


async def _newest(request: web.Request) -> list[Template]:
    """The newest tag of each template that is no snapshot."""
    found = reversed(await request.app[TEMPLATES].list())
    return list({each.id: each for each in found if not each.settings.snapshot_of}.values())


def _position(template: Template) -> tuple[float, str]:
    return template.made_at, template.image


def _snapshot(name: str, tag: str) -> dict[str, Any]:
    return {"snapshotID": f"{name}:{tag}", "names": [f"{name}:{tag}"]}


def _names(name: str) -> dict[str, Any]:
    return {"templateID": name, "names": [name], "aliases": [name], "public": False}


def _describe(template: Template) -> dict[str, Any]:
    """The fields of a template, and of its build."""
    settings, made_at = template.settings, timestamp(template.made_at)
    return _names(template.id) | {
        "buildID": settings.build,
        "status": "ready",
        "buildStatus": "ready",
        "cpuCount": math.ceil(settings.cpus),
        "memoryMB": settings.memory_mb,
        "diskSizeMB": math.ceil((template.info.size if template.info else 0) / 2**20),
        "envdVersion": ENVD_VERSION,
        "createdAt": made_at,
        "updatedAt": made_at,
        "isDefault": template.id == BASE,
        # The history has these, and the gateway does not count them.
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
        "buildCount": 1,
    }
