"""Keeps a request's tar file on disk, for the SDK's calls that take a path."""

import asyncio
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web

from dsec import InvalidRequest

MAX_BYTES = 64 << 30


@asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    folder = TemporaryDirectory(prefix="dsec-docker-")
    try:
        yield Path(folder.name)
    finally:
        await asyncio.to_thread(folder.cleanup)


async def save_body(request: web.Request, folder: Path) -> Path:
    with (path := folder / "upload.tar").open("wb") as file:
        async for chunk in request.content.iter_any():
            if max(file.tell() + len(chunk), request.content_length or 0) > MAX_BYTES:
                raise InvalidRequest(f"an upload may have {MAX_BYTES >> 30} GiB")
            await asyncio.to_thread(file.write, chunk)
    return path


async def unpack_body(request: web.Request, folder: Path) -> Path:
    """Return a new folder with the files. In an empty one, GNU tar writes through no link."""
    archive = await save_body(request, folder)
    (target := folder / "context").mkdir()
    command = ["tar", "--extract", "--no-same-owner", "--same-permissions", "--file", str(archive)]
    done = await asyncio.to_thread(
        subprocess.run, command, cwd=target, capture_output=True, text=True, errors="replace"
    )
    archive.unlink()
    if done.returncode != 0:
        raise InvalidRequest(f"cannot unpack the build context: {done.stderr[:500].strip()}")
    return target
