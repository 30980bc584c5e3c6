"""Imports an image.

The client reads the source and uploads it: no service opens a client's path.
"""

import asyncio
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from dsec._transport.connection import Connection
from dsec.arguments import validated
from dsec.images import disks, layers
from dsec.images.architectures import nodes_architecture
from dsec.images.oci import registry
from dsec.images.oci.bundle import open_bundle
from dsec.images.oci.contents import Contents, read_bundle
from dsec.images.oci.pull import IsStored, pull
from dsec.images.oci.spool import MAX_BYTES
from dsec.images.oci.upload import upload
from dsec.tarstream import file_chunks, tar_chunks
from dsec_events.api import control_calls, subjects, wire
from dsec_events.api.control_calls import ImageInfo, ImageRef, SandboxInfo
from dsec_events.model.errors import InvalidRequest, NotFound
from dsec_events.model.spec import Image

Source = str | os.PathLike[str]

_TRANSPORT = re.compile(r"^(oci|oci-archive|docker-archive):")
_ARCHIVE_ENDINGS = (".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")


async def import_image(
    connection: Connection,
    source: Source,
    name: str,
    at: str | None,
    progress: layers.Progress,
    *,
    scrub: bool = False,
    no_cache: bool = False,
    disk: bool = False,
    owner: str | None = None,
    login: registry.Login | None = None,
) -> ImageInfo:
    request = _image_ref(name)  # find a bad name now, and not after a long upload
    try:
        if disk:
            if at is not None or scrub or owner is not None:
                raise InvalidRequest(
                    "a disk is taken whole, so `at`, `owner` and `scrub` do not apply"
                )
            image = await disks.upload(connection, Path(source), progress)
        else:
            image = await _upload(
                connection, source, name, at, _ids(owner), progress, no_cache, login
            )
    except InvalidRequest as error:
        raise InvalidRequest(f"cannot import {os.fsdecode(source)}: {error}") from None
    except FileNotFoundError as error:
        raise NotFound(f"cannot import {error.filename}: no such folder or file") from None
    except OSError as error:
        path = os.fsdecode(error.filename or source)
        raise InvalidRequest(f"cannot import {path}: {error.strerror or error}") from None
    return await layers.tag(connection, request.name, image, scrub=scrub)


async def _upload(
    connection: Connection,
    source: Source,
    name: str,
    at: str | None,
    owner: tuple[int, int] | None,
    progress: layers.Progress,
    no_cache: bool,
    login: registry.Login | None,
) -> Image:
    async def is_stored(key: str) -> bool:
        return await layers.find(connection, key) is not None

    with ExitStack() as resources:
        if at is None:
            source = await asyncio.to_thread(_rereadable, source, resources)
            wanted, stored = await nodes_architecture(connection), None if no_cache else is_stored
            if contents := await _open_image(
                source, name, wanted, resources, progress, stored, login
            ):
                if owner is not None:
                    raise InvalidRequest("`owner` is for a folder or a tar file, and not an image")
                return await upload(connection, contents, wanted, progress, no_cache=no_cache)
        layer = await layers.pack(
            connection, _chunks(Path(source)), at=at, owner=owner, progress=progress
        )
        return Image(layers=(layer.digest,))


async def pull_if_missing(
    connection: Connection, reference: str, progress: layers.Progress
) -> ImageInfo:
    """Return the cluster's image of that name, after pulling it from its registry if need be."""
    try:
        return await connection.call(subjects.IMAGE_INSPECT, _image_ref(reference), ImageInfo)
    except NotFound as error:
        if error.reason == "not_built":
            progress(f"making the built-in image {reference} (first use only)")
            return await _make_builtin(connection, reference)
        if not registry.is_reference(reference):
            raise
    return await import_image(connection, registry.PREFIX + reference, reference, None, progress)


async def add_name(connection: Connection, source: str, target: str) -> ImageInfo:
    """Point `target` at the image `source`, which is made first if it is built in."""
    request = control_calls.AddImageName(source=source, target=target)

    async def call() -> ImageInfo:
        return await connection.call(
            subjects.IMAGE_ADD_NAME, request, ImageInfo, extra_timeout=layers.CHECK_SECONDS
        )

    try:
        return await call()
    except NotFound as error:
        if error.reason != "not_built":
            raise
    await _make_builtin(connection, source)
    return await call()


async def _make_builtin(connection: Connection, name: str) -> ImageInfo:
    """Make a built-in image, by creating its first sandbox."""
    create = control_calls.Create(image=name, id=(id := wire.new_id()), lifetime=60)
    await connection.call(subjects.CREATE, create, SandboxInfo, extra_timeout=create.start_timeout)
    await connection.call(subjects.STOP, control_calls.SandboxRef(id=id), SandboxInfo)
    return await connection.call(subjects.IMAGE_INSPECT, _image_ref(name), ImageInfo)


def _ids(owner: str | None) -> tuple[int, int] | None:
    """Read `UID[:GID]`. As with `COPY --chown`, a uid alone is also the gid."""
    if owner is None:
        return None
    if not (ids := re.fullmatch("([0-9]{1,10})(?::([0-9]{1,10}))?", str(owner))):
        raise InvalidRequest(f"`owner` takes numbers, as UID or UID:GID, and not {owner!r}")
    return int(ids[1]), int(ids[2] or ids[1])


def _image_ref(name: str) -> ImageRef:
    return validated(ImageRef(name=name), ImageRef)


async def _open_image(
    source: Source,
    name: str,
    architecture: str,
    resources: ExitStack,
    progress: layers.Progress,
    is_stored: IsStored | None,
    login: registry.Login | None,
) -> Contents | None:
    """Open or pull a container image. Return `None` for a plain folder or tar file, or nothing."""
    text = os.fsdecode(source)
    if not text.startswith(registry.PREFIX):
        if contents := await asyncio.to_thread(_open_local, text, name, architecture, resources):
            return contents
        if not isinstance(source, str) or _is_path(text):
            return None
    reference = text.removeprefix(registry.PREFIX)
    return await pull(
        reference, architecture, _temporary_folder(resources), progress, is_stored, login
    )


def _temporary_folder(resources: ExitStack) -> Path:
    return Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="dsec-import-")))


def _rereadable(source: Source, resources: ExitStack) -> Source:
    """Copy a pipe to a temporary file.

    Only its end tells whether a tar file is an image, and a pipe can be read just once.
    """
    if not Path(source).is_fifo():
        return source
    with (copy := _temporary_folder(resources) / "source").open("wb") as file:
        for chunk in _chunks(Path(source)):
            if file.tell() + len(chunk) > MAX_BYTES:
                raise InvalidRequest(f"it is over {MAX_BYTES:,} bytes")
            file.write(chunk)
    return copy


def _is_path(text: str) -> bool:
    return (
        os.path.lexists(text)
        or text.partition(":")[0].endswith(_ARCHIVE_ENDINGS)
        or bool(_TRANSPORT.match(text))
        or not registry.is_reference(text)
    )


def _open_local(source: str, name: str, architecture: str, resources: ExitStack) -> Contents | None:
    """Open a local image at PATH or PATH:TAG. Either part may have colons of its own."""
    parts = (source if os.path.lexists(source) else _TRANSPORT.sub("", source)).split(":")
    for split in range(len(parts), 0, -1):
        path, tag = ":".join(parts[:split]), ":".join(parts[split:])
        if os.path.isdir(path) or os.path.isfile(path):
            bundle = resources.enter_context(open_bundle(Path(path)))
            return read_bundle(bundle, tag or None, name, architecture)
    return None


def _chunks(source: Path) -> Iterator[bytes]:
    yield from tar_chunks(source) if source.is_dir() else file_chunks(source)
