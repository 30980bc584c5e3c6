"""Transfers files and folders to and from a sandbox, a chunk at a time."""

import asyncio
import errno
import logging
import os
import stat
import tarfile
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
)
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from dsec._transport.node_client import NodeClient, Source, as_bytes
from dsec.arguments import check
from dsec.extraction import Extraction
from dsec.tar_headers import capability_of, describe_exactly, for_init
from dsec.tar_members import END, decompressed, members, padding
from dsec.tarstream import file_chunks, in_chunks, padded_content, tar_chunks
from dsec_events.api import node_calls, wire
from dsec_events.api.node_calls import Entry, PipeChunk, escape, unescape
from dsec_events.model.errors import Error, FileError, InvalidRequest, UploadLost, file_error

logger = logging.getLogger(__name__)

_MAX_LINKS_IN_WARNING = 20
AnyPath = str | os.PathLike[str]
Chunks = Iterable[bytes] | AsyncIterable[bytes]

MAX_READ_BYTES = 1 << 30
MAX_DOWNLOAD_BYTES = 64 << 30
_CLOSE_SECONDS = 2.0


def remote(path: AnyPath) -> str:
    """Return a path in the escaped form that a node takes."""
    return escape(os.fsdecode(path))


async def pull(node: NodeClient, opening: node_calls.Read) -> AsyncGenerator[memoryview, None]:
    """Open a pipe on the node, and yield its bytes until they end."""
    wire.keep_chunks_in_the_heap()
    closed, offset = False, 0
    try:
        header, data = await node.call(opening, PipeChunk)
        closed = header.closed
        while True:
            yield data
            if header.last:
                return
            offset += len(data)
            call = node_calls.Pull(sandbox=node.sandbox, pipe=opening.pipe, offset=offset)
            header, data = await node.call(call, PipeChunk)
    finally:
        if not closed:
            await close_pipe(node, opening.pipe)


async def close_pipe(node: NodeClient, pipe: str) -> None:
    with suppress(Error, TimeoutError):  # the node closes an abandoned pipe by itself
        async with asyncio.timeout(_CLOSE_SECONDS):
            await node.call(node_calls.Close(sandbox=node.sandbox, pipe=pipe), node_calls.Done)


async def read(node: NodeClient, path: AnyPath, user: str | None, max_bytes: int) -> bytes:
    parts: list[memoryview] = []
    size = 0
    call = node_calls.Read(sandbox=node.sandbox, path=remote(path), user=user)
    async with aclosing(pull(node, call)) as chunks:
        async for chunk in chunks:
            size += len(chunk)
            _check_size(path, size, max_bytes)
            parts.append(chunk)
    return b"".join(parts)


async def download(
    node: NodeClient,
    path: AnyPath,
    local: Path,
    user: str | None,
    max_bytes: int,
    outside_links: bool,
) -> list[str]:
    """Extract a sandbox's file or folder to `local`, and return the links that were left out."""
    call = node_calls.Read(sandbox=node.sandbox, path=remote(path), archive=True, user=user)
    extraction = Extraction(local, outside_links=outside_links)
    writing: asyncio.Future[None] | None = None  # one chunk is written while the next is fetched
    size = 0
    with _local_errors("write", local):
        try:
            async with aclosing(pull(node, call)) as chunks:
                async for chunk in chunks:
                    size += len(chunk)
                    _check_size(path, size, max_bytes)
                    if writing is not None:
                        await asyncio.shield(writing)
                    writing = asyncio.create_task(asyncio.to_thread(extraction.feed, chunk))
        finally:
            try:
                if writing is not None:
                    await writing
            finally:
                extraction.close()
    extraction.finish()
    return extraction.left_out


def warn_of_links(local: Path, links: list[str]) -> None:
    more = (
        f" and {len(links) - _MAX_LINKS_IN_WARNING:,} more"
        if len(links) > _MAX_LINKS_IN_WARNING
        else ""
    )
    logger.warning(
        "dsec left out symlinks that may lead out of %s: %s%s. `outside_links=True` keeps them.",
        local,
        ", ".join(map(repr, links[:_MAX_LINKS_IN_WARNING])),
        more,
    )


async def upload(node: NodeClient, local: Path, path: AnyPath, user: str | None, id: str) -> None:
    with _local_errors("read", local):
        mode = (await asyncio.to_thread(local.stat)).st_mode
    target = remote(path)
    if stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and capability_of(local)):  # a write has none
        unpack = node_calls.Unpack(sandbox=node.sandbox, path=target, user=user, id=id)
        await node.run_step(unpack, _source(local, _archive_chunks))
    elif stat.S_ISREG(mode):
        write = node_calls.Write(
            sandbox=node.sandbox, path=target, mode=stat.S_IMODE(mode), user=user, id=id
        )
        await node.run_step(write, _source(local, file_chunks))
    else:
        raise InvalidRequest(f"cannot upload {local}: it is neither a file nor a folder")


async def read_chunks(
    node: NodeClient, path: AnyPath, user: str | None, *, archive: bool = False
) -> AsyncGenerator[bytes, None]:
    call = node_calls.Read(
        sandbox=node.sandbox, path=remote(path), archive=archive, exact=archive, user=user
    )
    async with aclosing(pull(node, call)) as chunks:
        async for chunk in chunks:
            if chunk:
                yield bytes(chunk)


async def write_chunks(node: NodeClient, call: node_calls.InputCall, chunks: Chunks) -> None:
    """Take a step whose input can be read only once. A small input goes with the call."""
    rest = _resized(as_async(chunks))
    first, is_spent = await anext(rest, b""), False

    async def source() -> AsyncIterator[bytes]:
        nonlocal is_spent
        if is_spent:
            raise UploadLost("the upload was broken off, and its chunks cannot be read again")
        is_spent = True
        yield first
        async for chunk in rest:
            yield chunk

    await node.run_step(call, source if len(first) == node_calls.CHUNK_BYTES else first)


async def write_archive(
    node: NodeClient, path: AnyPath, archive: Chunks, user: str | None, id: str
) -> None:
    async def for_the_init() -> AsyncIterator[bytes]:
        async for header, content in members(decompressed(as_async(archive))):
            yield for_init(header)
            async for chunk in content:
                yield chunk
            yield padding(header.size)
        yield END

    call = node_calls.Unpack(sandbox=node.sandbox, path=remote(path), exact=True, user=user, id=id)
    await write_chunks(node, call, for_the_init())


async def as_async(chunks: Chunks) -> AsyncIterator[bytes]:
    """A plain iterable is read in a thread, as it may block."""
    if isinstance(chunks, AsyncIterable):
        async for chunk in chunks:
            yield chunk
    else:
        iterator = iter(chunks)
        while (found := await asyncio.to_thread(next, iterator, None)) is not None:
            yield found


async def _resized(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the same bytes in chunks of the size that a message holds."""
    size, pending = node_calls.CHUNK_BYTES, bytearray()
    async for chunk in chunks:
        pending += as_bytes(chunk)
        while len(pending) >= size:
            yield bytes(memoryview(pending)[:size])
            del pending[:size]
    if pending:
        yield bytes(pending)


async def entries(
    node: NodeClient,
    path: AnyPath,
    user: str | None,
    *,
    children: bool,
    tree: bool = False,
    attributes: bool = False,
) -> list[Entry]:
    """Describe a path or, with `children`, each entry of the folder there."""
    call = node_calls.Stat(
        sandbox=node.sandbox,
        path=remote(path),
        children=children,
        tree=tree,
        attributes=attributes,
        user=user,
    )
    listing, _ = await node.call(call, node_calls.Listing)
    if not children and len(listing.entries) != 1:
        raise FileError(f"the sandbox's description of {path!r} is damaged", reason="EBADMSG")
    return [
        replace(each, name=unescape(each.name), target=each.target and unescape(each.target))
        for each in listing.entries
    ]


def _source(local: Path, reader: Callable[[Path], Iterator[bytes]]) -> Source:
    async def chunks() -> AsyncIterator[bytes]:
        iterator = reader(local)
        with _local_errors("read", local):
            while chunk := await asyncio.to_thread(next, iterator, b""):
                yield chunk

    return chunks


def _archive_chunks(local: Path) -> Iterator[bytes]:
    """Yield an archive whose member `.` is this folder or file."""
    status, itself = local.stat(), tarfile.TarInfo(".")
    itself.mode = stat.S_IMODE(status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        itself.type, chunks = tarfile.DIRTYPE, tar_chunks(local, for_init)
    else:
        itself.size, chunks = status.st_size, in_chunks(padded_content(local, status.st_size))
    describe_exactly(itself, local, status)
    yield for_init(itself) + next(chunks)
    yield from chunks


def _check_size(path: AnyPath, size: int, max_bytes: int) -> None:
    check("max_bytes", max_bytes)
    if size > max_bytes:
        raise FileError(
            f"{os.fspath(path)!r} is larger than max_bytes, {max_bytes:,}",
            reason=errno.errorcode[errno.EFBIG],
        )


@contextmanager
def _local_errors(verb: str, local: Path) -> Iterator[None]:
    """Turn an `OSError` on this machine into a `FileError` that names the local path."""
    try:
        yield
    except OSError as error:
        path = os.fsdecode(error.filename2 or error.filename or local)
        message = f"cannot {verb} the local {path!r}: {error.strerror or error}"
        raise file_error(error.errno or 0, message) from error
