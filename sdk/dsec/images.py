"""Import: the client reads the source and sends its bytes. No service opens a path of ours."""

import asyncio
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from dsec.connection import Connection
from dsec.tarstream import CHUNK_BYTES, tar_chunks
from dsec_events import subjects, wire
from dsec_events.errors import InvalidRequest, NotFound
from dsec_events.requests import Chunk, ImageInfo, Import, Importing, Received


async def import_image(
    connection: Connection,
    source: Path,
    name: str,
    at: str | None,
    progress: Callable[[str], None],
) -> ImageInfo:
    upload = wire.new_id()
    # Find a bad name now, and not after a long upload.
    wire.decode_call(wire.encode(Import(upload=upload, size=0, name=name, at=at)), Import)

    size = 0
    chunks = _chunks(source)
    try:
        while chunk := await asyncio.to_thread(next, chunks, b""):
            part = Chunk(upload=upload, offset=size)
            await connection.call(subjects.IMAGE_UPLOAD, part, Received, body=chunk, resend=10)
            size += len(chunk)
            progress(f"uploaded {size / 2**20:,.0f} MiB")
    except FileNotFoundError as error:
        raise NotFound(f"cannot import {error.filename}: no such folder or file") from None
    except OSError as error:
        path = os.fsdecode(error.filename or source)
        raise InvalidRequest(f"cannot import {path}: {error.strerror or error}") from None
    if size == 0:
        raise InvalidRequest(f"cannot import {source}: the file is empty")

    request = Import(upload=upload, size=size, name=name, at=at)
    while True:
        reply = await connection.call(subjects.IMAGE_IMPORT, request, Importing)
        if reply.image is not None:
            return reply.image
        progress(reply.progress)


def _chunks(source: Path) -> Iterator[bytes]:
    if source.is_dir():
        yield from tar_chunks(source)
        return
    with source.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
