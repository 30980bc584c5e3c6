"""Import: the client reads the source and sends its bytes. No service opens a path of ours."""

import os
from collections.abc import Iterator
from pathlib import Path

from dsec import layers
from dsec.connection import Connection
from dsec.tarstream import CHUNK_BYTES, tar_chunks
from dsec_events import wire
from dsec_events.errors import InvalidRequest, NotFound
from dsec_events.requests import ImageInfo, NameImage
from dsec_events.spec import Image


async def import_image(
    connection: Connection,
    source: str | os.PathLike[str],
    name: str,
    at: str | None,
    progress: layers.Progress,
) -> ImageInfo:
    # Find a bad name now, and not after a long upload.
    wire.decode_call(wire.encode(NameImage(name=name)), NameImage)
    try:
        layer = await layers.pack(connection, _chunks(Path(source)), at=at, progress=progress)
    except FileNotFoundError as error:
        raise NotFound(f"cannot import {error.filename}: no such folder or file") from None
    except OSError as error:
        path = os.fsdecode(error.filename or source)
        raise InvalidRequest(f"cannot import {path}: {error.strerror or error}") from None
    return await layers.tag(connection, name, Image(layers=(layer.digest,)))


def _chunks(source: Path) -> Iterator[bytes]:
    if source.is_dir():
        yield from tar_chunks(source)
        return
    with source.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
