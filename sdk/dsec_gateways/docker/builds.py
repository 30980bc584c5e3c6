"""The calls that make images: the classic builder, and commit."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

import dsec
from dsec import ImageInfo, InvalidRequest
from dsec.images.architectures import oci_name
from dsec_gateways.docker import uploads
from dsec_gateways.docker.config import Config
from dsec_gateways.docker.containers import CONTAINERS
from dsec_gateways.docker.events import EVENTS
from dsec_gateways.docker.image_names import image_id, joined, set_tags, temporary_name
from dsec_gateways.docker.images import architecture
from dsec_gateways.docker.parsing import body, flag, integer
from dsec_gateways.docker.progress import Send, streamed
from dsec_gateways.docker.state import CLIENT, JOB
from dsec_gateways.server import json_response

_NETWORKS = {"": "open", "default": "open", "bridge": "open", "none": "none"}
_CHANGES = ("CMD", "ENTRYPOINT", "ENV", "EXPOSE", "HEALTHCHECK", "LABEL", "ONBUILD", "STOPSIGNAL",
            "USER", "VOLUME", "WORKDIR")  # fmt: skip
NO_BUILDKIT = "dsec has only Docker's classic builder. Set DOCKER_BUILDKIT=0."

routes = web.RouteTableDef()


@routes.post("/build")
async def build(request: web.Request) -> web.StreamResponse:
    client = request.app[CLIENT]
    references = [joined(each, None) for each in request.query.getall("t", []) if each]
    options = _options(request, references)
    await check_platform(request)

    async def work(send: Send) -> None:
        def report(line: str) -> None:
            send({"stream": f"{line.removeprefix('| ')}\n"})

        try:
            image = await client.build_image(
                context, temporary_name(), file=dockerfile, progress=report, **options
            )
        except dsec.Error as error:
            error.args = (str(error).replace(f"{context}/", ""),)
            raise
        await set_tags(client, image, references)
        for leak in image.leaks:
            report(f"warning: the image may give answers away. {leak}")
        send({"aux": {"ID": (id := image_id(image))}})
        report(f"Successfully built {id.removeprefix('sha256:')[:12]}")
        for reference in references:
            request.app[EVENTS].emit("image", "tag", id, name=reference)
            report(f"Successfully tagged {reference}")

    async def work_quietly(send: Send) -> None:
        def send_id(message: dict[str, Any]) -> None:
            if "aux" in message:
                send({"stream": f"{message['aux']['ID']}\n"})

        await work(send_id)

    async with uploads.scratch_folder() as folder:
        context = await uploads.unpack_body(request, folder)
        dockerfile = _dockerfile(context, request.query.get("dockerfile") or "Dockerfile")
        return await streamed(request, work_quietly if flag(request, "q") else work)


@routes.post("/build/prune")
async def prune(request: web.Request) -> web.Response:
    freed = sum(layer.size for layer in await request.app[CLIENT].collect_layers())
    return json_response({"CachesDeleted": None, "SpaceReclaimed": freed})


@routes.post("/session")
@routes.post("/grpc")
async def buildkit(_: web.Request) -> web.Response:
    raise web.HTTPNotImplemented(text=NO_BUILDKIT)


@routes.post("/commit")
async def commit(request: web.Request) -> web.Response:
    references, changes = references_of(request), changes_of(request)
    container = await request.app[CONTAINERS].find(request.query.get("container", ""))
    given, own = await body(request, Config), container.config
    lines, values = _instructions(given, own)
    image = await container.sandbox.snapshot(temporary_name())
    labels = {**own.labels, **given.labels}
    image = await amend(request.app, image, [*lines, *changes], values, labels)
    await set_tags(request.app[CLIENT], image, references)
    container.emit("commit", imageID=image_id(image))
    return json_response({"Id": image_id(image)}, 201)


async def amend(
    app: web.Application,
    untagged: ImageInfo,
    instructions: Sequence[str],
    values: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
) -> ImageInfo:
    """Apply a Dockerfile's instructions to a new image. `values` are their build arguments."""
    values = dict(values or {})
    lines = [f"FROM {untagged.name}"]
    for index, (name, value) in enumerate((labels or {}).items()):
        values |= {f"label{index}": name, f"text{index}": value}
        lines.append(f"LABEL $label{index}=$text{index}")
    lines[1:1] = (f"ARG {name}" for name in values)
    try:
        async with uploads.scratch_folder() as folder:
            (folder / "Dockerfile").write_text("\n".join([*lines, *instructions]))
            return await app[CLIENT].build_image(
                folder, untagged.name, build_args=values, job=app[JOB]
            )
    except dsec.Error:
        with suppress(dsec.Error):
            await app[CLIENT].remove_image(untagged.name)
        raise


def references_of(request: web.Request) -> list[str]:
    repository = request.query.get("repo")
    return [joined(repository, request.query.get("tag"))] if repository else []


def changes_of(request: web.Request) -> list[str]:
    changes = request.query.getall("changes", [])
    lines = [line for change in changes for line in change.splitlines() if line.strip()]
    for line in lines:
        if (instruction := line.split()[0].upper()) not in _CHANGES:
            raise InvalidRequest(f"{instruction[:100].lower()} is not a valid change command")
    return lines


async def check_platform(request: web.Request) -> None:
    if platform := request.query.get("platform"):
        wanted = oci_name(platform.removeprefix("linux").strip("/").partition("/")[0])
        if wanted and wanted != (own := await architecture(request.app[CLIENT])):
            raise InvalidRequest(f"the platform {platform[:100]} is not the nodes', linux/{own}")


def _options(request: web.Request, references: list[str]) -> dict[str, Any]:
    """Return the arguments of `build_image`."""
    query = request.query
    if query.get("version", "1") != "1":
        raise InvalidRequest(NO_BUILDKIT)
    for name in ("remote", "extrahosts", "outputs"):
        if query.get(name, "") not in ("", "null", "[]"):
            raise InvalidRequest(f"dsec does not support `{name}` in a build")
    if (network := _NETWORKS.get(query.get("networkmode", ""))) is None:
        raise InvalidRequest("a build's `networkmode` can be default, bridge or none")
    options: dict[str, Any] = {
        "build_args": _strings(request, "buildargs"),
        "labels": _strings(request, "labels"),
        "target": query.get("target") or None,
        "no_cache": flag(request, "nocache"),
        "network": network,
        "job": request.app[JOB] or f"build:{references[0] if references else 'untagged'}"[:256],
    }
    if (memory := integer(request, "memory", 0)) > 0:
        options["memory_mb"] = memory >> 20
    if (quota := integer(request, "cpuquota", 0)) > 0:
        options["cpus"] = quota / (integer(request, "cpuperiod", 0) or 100_000)
    return options


def _strings(request: web.Request, name: str) -> dict[str, str]:
    """Read a parameter that is a JSON object. A null is a value that was not given."""
    try:
        text = request.query.get(name) or "null"
        given = msgspec.json.decode(text, type=dict[str, str | None] | None) or {}
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequest(f"error reading `{name}`: {error}") from None
    return {key: value for key, value in given.items() if value is not None}


def _dockerfile(context: Path, name: str) -> Path:
    for each in (name, "dockerfile") if name == "Dockerfile" else (name,):
        with suppress(ValueError):
            path = context / each.lstrip("/")
            if Path(os.path.realpath(path)).is_relative_to(context.resolve()) and path.is_file():
                return path
    raise web.HTTPInternalServerError(text=f"Cannot locate specified Dockerfile: {name}")


def _instructions(given: Config, own: Config) -> tuple[list[str], dict[str, str]]:
    """Return what a commit sets and a snapshot does not. Text goes as build arguments, unquoted."""
    command = given.cmd or (() if given.entrypoint else own.cmd)
    lines = [
        f"ENTRYPOINT {json.dumps(given.entrypoint or own.entrypoint or [])}",
        f"CMD {json.dumps(command or [])}",
    ]
    values = {
        "USER": given.user,
        "WORKDIR": given.working_dir,
        "EXPOSE": " ".join([*own.exposed_ports, *given.exposed_ports]),
    }
    lines += (f"{name} ${name}" for name, value in values.items() if value)
    for index, variable in enumerate(given.env):
        values[f"name{index}"], _, values[f"value{index}"] = variable.partition("=")
        lines.append(f"ENV $name{index}=$value{index}")
    return lines, values
