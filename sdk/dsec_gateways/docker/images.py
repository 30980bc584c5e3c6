"""The calls that list, describe, tag and remove images."""

import asyncio
from contextlib import suppress
from fnmatch import fnmatchcase

from aiohttp import web

from dsec import AsyncClient, Conflict, Healthcheck, ImageInfo, InvalidRequest, NotFound
from dsec.images.architectures import oci_name
from dsec_gateways.docker import image_names
from dsec_gateways.docker.container import RECORD
from dsec_gateways.docker.containers import CONTAINERS
from dsec_gateways.docker.events import EVENTS
from dsec_gateways.docker.image_names import DockerImage, all_images, familiar, find_image, image_id
from dsec_gateways.docker.parsing import Filters, flag, rfc3339
from dsec_gateways.docker.state import CLIENT
from dsec_gateways.docker.translation import GATEWAY
from dsec_gateways.server import json_response

routes = web.RouteTableDef()


@routes.get("/images/json")
async def list_images(request: web.Request) -> web.Response:
    client = request.app[CLIENT]
    filters = Filters.of(request, ("before", "dangling", "label", "reference", "since", "until"))
    images = await _matching(client, filters)
    patterns = [*filters.get("reference"), *request.query.getall("filter", [])]
    shown = [(each, _references_like(each, patterns)) for each in images]
    return json_response([_summary(each, names) for each, names in shown if names or not patterns])


@routes.get("/images/{name:.+}/json")
async def inspect(request: web.Request) -> web.Response:
    image, _ = await _find(request)
    info, config = image.info, _config(image.info)
    return json_response(
        _summary(image, image.references)
        | {
            "Parent": "",
            "Comment": "",
            "Author": "",
            "DockerVersion": "",
            "Created": rfc3339(info.tagged_at),
            "Config": config,
            "Architecture": await architecture(request.app[CLIENT]),
            "Os": "linux",
            "GraphDriver": {"Name": "erofs", "Data": {}},
            "RootFS": {"Type": "layers", "Layers": info.layers},
            "Metadata": {"LastTagTime": rfc3339(image.infos[-1].tagged_at)},
        }
    )


@routes.get("/images/{name:.+}/history")
async def history(request: web.Request) -> web.Response:
    """One entry for each layer, top first. It has the ids of the images that end in that layer."""
    image, images = await _find(request)
    stack = image.info.layers
    layers = await asyncio.gather(*map(request.app[CLIENT].inspect_image, stack))
    entries = []
    for count, layer in reversed([*enumerate(layers, 1)]):
        same = [each for each in images if each.info.layers == stack[:count]]
        if count == len(stack):
            same = [image, *(each for each in same if _is_older(each, image))]
        for index, each in enumerate(same or [None]):
            entries.append(
                {
                    "Id": each.id if each else "<missing>",
                    "Created": int((each.info if each else layer).tagged_at),
                    "CreatedBy": "",
                    "Tags": (each and each.references) or None,
                    "Size": layer.size if index >= len(same) - 1 else 0,
                    "Comment": "",
                }
            )
    return json_response(entries)


@routes.post("/images/{name:.+}/tag")
async def tag(request: web.Request) -> web.Response:
    client = request.app[CLIENT]
    reference = image_names.joined(request.query.get("repo", ""), request.query.get("tag"))
    if "@" in reference:
        raise InvalidRequest("refusing to create a tag with a digest reference")
    info = await find_image(client, request.match_info["name"])
    await image_names.set_tags(client, info, [reference])
    request.app[EVENTS].emit("image", "tag", image_id(info), name=reference)
    return web.Response(status=201)


@routes.delete("/images/{name:.+}")
async def remove(request: web.Request) -> web.Response:
    name, force = request.match_info["name"], flag(request, "force")
    image, _ = await _find(request)
    short = image.id.removeprefix("sha256:")[:12]
    named = image.names_of(name)
    what = f'remove repository reference "{name}"' if named else f"delete {short}"
    if not named and not force and len({each.split(":")[0] for each in image.references}) > 1:
        raise Conflict(
            f"conflict: unable to {what} (must be forced) - "
            "image is referenced in multiple repositories"
        )
    if named and len(image.references) > 1:
        return json_response(await _remove(request.app, image, named))
    containers = await request.app[CONTAINERS].all()
    if not force and (users := [c for c in containers if c.record.image_id == image.id]):
        raise Conflict(
            f"conflict: unable to {what} (must force) - "
            f"container {users[0].id[:12]} is using its referenced image {short}"
        )
    return json_response(await _remove(request.app, image, image.infos))


@routes.post("/images/prune")
async def prune(request: web.Request) -> web.Response:
    client = request.app[CLIENT]
    filters = Filters.of(request, ("dangling", "label", "label!", "until"))
    keeps_tagged = filters.boolean("dangling") is not False
    containers = await client.list_info(labels=GATEWAY)  # of all jobs
    used = {each.annotations.get(RECORD, {}).get("image_id") for each in containers}
    deleted = []
    for image in await all_images(client):
        is_wanted = image.id in used or (keeps_tagged and image.references)
        info, foreign = image.info, image.foreign
        own = [it for it in image.infos if not it.builtin and familiar(it.name) not in foreign]
        if (
            not is_wanted
            and filters.matches_labels(info.labels)
            and filters.is_older(info.tagged_at)
        ):
            deleted += await _remove(request.app, image, own)
    freed = sum(layer.size for layer in await client.collect_layers())
    return json_response({"ImagesDeleted": deleted or None, "SpaceReclaimed": freed})


async def architecture(client: AsyncClient) -> str:
    reported = (node.capacity.architecture for node in (await client.status()).nodes)
    return oci_name(next(filter(None, reported), ""))


async def _find(request: web.Request) -> tuple[DockerImage, list[DockerImage]]:
    """Return the image that the path names, and all images."""
    info = await find_image(request.app[CLIENT], request.match_info["name"])
    id, images = image_id(info), await all_images(request.app[CLIENT])
    return next((each for each in images if each.id == id), DockerImage(id, [info])), images


async def _matching(client: AsyncClient, filters: Filters) -> list[DockerImage]:
    dangling = filters.boolean("dangling")
    before = [(await find_image(client, name)).tagged_at for name in filters.get("before")]
    since = [(await find_image(client, name)).tagged_at for name in filters.get("since")]
    return [
        image
        for image in await all_images(client)
        if dangling in (None, not image.references)
        if filters.matches_labels(image.info.labels) and filters.is_older(image.info.tagged_at)
        if all(image.infos[-1].tagged_at < time for time in before)
        if all(image.info.tagged_at > time for time in since)
    ]


def _references_like(image: DockerImage, patterns: list[str]) -> list[str]:
    """A pattern may leave the tag out, and its `*` stands for no `/`."""
    return [
        reference
        for reference in image.references
        if not patterns
        or any(
            fnmatchcase(form, pattern) and form.count("/") == pattern.count("/")
            for pattern in patterns
            for form in (reference, reference.rpartition(":")[0])
        )
    ]


def _is_older(one: DockerImage, other: DockerImage) -> bool:
    return one.info.tagged_at < other.info.tagged_at


async def _remove(
    app: web.Application, image: DockerImage, names: list[ImageInfo]
) -> list[dict[str, str]]:
    if builtin := next((each for each in names if each.builtin), None):
        raise Conflict(f"conflict: unable to remove {builtin.name}, which is built into dsec")
    for each in names:
        with suppress(NotFound):
            await app[CLIENT].remove_image(each.name)
    done = [("untag", "Untagged", each) for each in DockerImage(image.id, names).references]
    if len(names) == len(image.infos):
        done.append(("delete", "Deleted", image.id))
    for action, _, name in done:
        app[EVENTS].emit("image", action, image.id, name=name)
    return [{key: name} for _, key, name in done]


def _summary(image: DockerImage, references: list[str]) -> dict[str, object]:
    return {
        "Id": image.id,
        "ParentId": "",
        "RepoTags": [each for each in references if "@" not in each],
        "RepoDigests": [each for each in references if "@" in each],
        "Created": int(image.info.tagged_at),
        "Size": image.info.size,
        "VirtualSize": image.info.size,
        "SharedSize": -1,
        "Labels": image.info.labels or None,
        "Containers": -1,
    }


def _config(info: ImageInfo) -> dict[str, object]:
    optional: dict[str, object] = {
        "ExposedPorts": {port: {} for port in info.exposed_ports},
        "Healthcheck": info.healthcheck and _healthcheck(info.healthcheck),
        "StopSignal": info.stop_signal,
        "Shell": info.shell,
    }
    return {
        "User": info.user or "",
        "Env": [f"{name}={value}" for name, value in info.env.items()] or None,
        "Cmd": info.cmd or None,
        "Entrypoint": info.entrypoint or None,
        "WorkingDir": info.workdir or "",
        "Volumes": {path: {} for path in info.volumes} or None,
        "OnBuild": info.onbuild or None,
        "Labels": info.labels or None,
        **{key: value for key, value in optional.items() if value},
    }


def _healthcheck(check: Healthcheck) -> dict[str, object]:
    times = {
        "Interval": check.interval,
        "Timeout": check.timeout,
        "StartPeriod": check.start_period,
        "StartInterval": check.start_interval,
    }
    nanoseconds = {key: round(seconds * 1e9) for key, seconds in times.items() if seconds}
    return {"Test": check.test, **nanoseconds} | (
        {"Retries": check.retries} if check.retries else {}
    )
