"""The calls that bring images in: pull, import and load."""

import asyncio
import base64
import tarfile
from pathlib import Path

import msgspec
from aiohttp import web

from dsec import ImageInfo, InvalidRequest, NotFound
from dsec.images.oci.documents import MAX_DOCUMENT_BYTES, Saved
from dsec_gateways.docker import builds, uploads
from dsec_gateways.docker.events import EVENTS
from dsec_gateways.docker.image_names import (
    familiar,
    find_by_name,
    image_id,
    joined,
    set_tags,
    temporary_name,
)
from dsec_gateways.docker.parsing import Message, decode
from dsec_gateways.docker.progress import Send, streamed
from dsec_gateways.docker.state import CLIENT

routes = web.RouteTableDef()


class _RegistryAuth(Message):
    username: str = ""
    password: str = ""
    auth: str = ""


@routes.post("/images/create")
async def create(request: web.Request) -> web.StreamResponse:
    await builds.check_platform(request)
    if "fromImage" in request.query:
        return await _pull(request)
    if request.query.get("fromSrc") != "-":
        raise InvalidRequest("dsec imports no URL (`fromSrc`). Send the tar file as the body.")
    return await _import(request)


@routes.post("/images/load")
async def load(request: web.Request) -> web.StreamResponse:
    client = request.app[CLIENT]

    async def work(send: Send) -> None:
        for tags in await asyncio.to_thread(_saved_tags, archive):
            source = f"{archive}:{tags[0]}" if tags else archive
            references = [joined(each, None) for each in tags]
            image = await client.import_image(source, temporary_name())
            await set_tags(client, image, references)
            request.app[EVENTS].emit("image", "load", id := image_id(image), name=id)
            for text in [f": {each}" for each in references] or [f" ID: {id}"]:
                send({"stream": f"Loaded image{text}\n"})

    async with uploads.scratch_folder() as folder:
        archive = await uploads.save_body(request, folder)
        return await streamed(request, work)


@routes.get("/images/get")
@routes.get("/images/{name:.+}/get")
@routes.get("/images/search")
@routes.post("/images/{name:.+}/push")
async def unsupported(_: web.Request) -> web.Response:
    raise web.HTTPNotImplemented(text="dsec does not save, push or search for images")


async def _pull(request: web.Request) -> web.StreamResponse:
    client = request.app[CLIENT]
    reference = joined(request.query["fromImage"], request.query.get("tag"))
    repository, _, tag = reference.rpartition("@" if "@" in reference else ":")
    if repository == "moby/buildkit":  # what buildx turns to, and would run with privileges
        raise InvalidRequest(builds.NO_BUILDKIT)
    login = _login(request.headers.get("X-Registry-Auth", ""))

    async def work(send: Send) -> None:
        def report(text: str) -> None:
            # docker-py's `pull` overlooks an error in the stream, so the status has to wait.
            if not text.startswith(("pulling ", "pulled 0 ")):
                send({"status": text, "id": tag, "progressDetail": {}})

        before: ImageInfo | None = await find_by_name(client, reference, make=False)
        try:
            image = await client.import_image(
                f"docker://{reference}", temporary_name(), login=login, progress=report
            )
        except NotFound as error:  # clients know a missing image by these words
            raise NotFound(
                f"pull access denied for {repository}, repository does not exist or may require "
                f"'docker login': {error}"
            ) from None
        await set_tags(client, image, [reference])
        request.app[EVENTS].emit("image", "pull", reference, name=repository)
        is_same = before is not None and image_id(before) == image_id(image)
        outcome = "Image is up to date" if is_same else "Downloaded newer image"
        send({"status": f"Status: {outcome} for {familiar(reference)}"})

    return await streamed(request, work)


async def _import(request: web.Request) -> web.StreamResponse:
    references, changes = builds.references_of(request), builds.changes_of(request)

    async def work(send: Send) -> None:
        image = await request.app[CLIENT].import_image(archive, temporary_name())
        image = await builds.amend(request.app, image, changes)
        await set_tags(request.app[CLIENT], image, references)
        request.app[EVENTS].emit("image", "import", id := image_id(image), name=id)
        send({"status": id})

    async with uploads.scratch_folder() as folder:
        archive = await uploads.save_body(request, folder)
        return await streamed(request, work)


def _login(header: str) -> tuple[str, str] | None:
    """Without one, the gateway's own saved logins apply. As in Docker, a malformed one is none."""
    try:
        given = decode(base64.urlsafe_b64decode(header + "=="), _RegistryAuth)
        user, _, password = base64.b64decode(given.auth).decode().partition(":")
    except (ValueError, InvalidRequest):
        return None
    user, password = given.username or user, given.password or password
    return (user, password) if user and password else None


def _saved_tags(archive: Path) -> list[list[str]]:
    """Return the tags of each image in a `docker save` file."""
    try:
        with tarfile.open(archive) as tar:
            file = tar.extractfile("manifest.json")
            manifest = file.read(MAX_DOCUMENT_BYTES) if file else b""
        return [each.repo_tags or [] for each in msgspec.json.decode(manifest, type=list[Saved])]
    except (tarfile.TarError, EOFError, KeyError, msgspec.DecodeError) as error:
        raise InvalidRequest(f"the body is not a file of `docker save`: {error}") from None
