"""Reads and writes a tar stream a member at a time, in bounded memory."""

import asyncio
import bz2
import lzma
import re
import tarfile
import zlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from tarfile import BLOCKSIZE, TarInfo
from typing import Any

from dsec.tar_headers import add_from_init
from dsec_events.files.tar_encoding import pax_header
from dsec_events.model.errors import InvalidRequest

Member = tuple[TarInfo, AsyncIterator[bytes]]
"""A header and its content, which can be read until the next member is asked for."""

END = bytes(2 * BLOCKSIZE)
MAX_EXTENSION_BYTES = 1 << 20
"""The most that long names and pax records may take for one member."""
_CHUNK_BYTES = 1 << 20
_LONG_NAMES = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_RECORD = re.compile(rb"([0-9]{1,7}) ([^=]+)=")
_TIME = re.compile(r"(-?[0-9]{1,18})(?:\.([0-9]*))?")
_COMPRESSIONS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b\x08": lambda: zlib.decompressobj(wbits=31),
    rb"BZh[1-9]1AY&SY": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lambda: lzma.LZMADecompressor(memlimit=256 << 20),
}


class _Reader:
    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._chunks = aiter(chunks)
        self._unread = memoryview(b"")
        self.offset = 0

    async def some(self, most: int) -> bytes:
        """Return up to `most` bytes, and none only at the end."""
        while not self._unread:
            if (chunk := await anext(self._chunks, None)) is None:
                return b""
            self._unread = memoryview(chunk)
        some, self._unread = self._unread[:most], self._unread[most:]
        self.offset += len(some)
        return bytes(some)

    async def until(self, offset: int) -> AsyncIterator[bytes]:
        while self.offset < offset:
            if not (some := await self.some(offset - self.offset)):
                raise _damaged("it ends early")
            yield some

    async def block(self) -> bytes:
        """Return the next block, or what is left if that is less."""
        block = b""
        while len(block) < BLOCKSIZE and (some := await self.some(BLOCKSIZE - len(block))):
            block += some
        return block


async def members(chunks: AsyncIterable[bytes]) -> AsyncIterator[Member]:
    """Yield the members of a ustar, pax or GNU archive, or raise `InvalidRequest`.

    Names are relative and have no `..`, and the top is `.`. Only files have a `size`.
    """
    reader, records, extension_bytes = _Reader(chunks), dict[str, str](), 0
    while any(block := await reader.block()):
        try:
            header = TarInfo.frombuf(block, "utf-8", "surrogateescape")
        except tarfile.HeaderError as error:
            raise _damaged(str(error)) from None
        if header.size < 0:
            raise _damaged(f"{header.name!r} has a negative size")
        if header.type in (*_LONG_NAMES, tarfile.XHDTYPE, tarfile.XGLTYPE):
            if (extension_bytes := extension_bytes + header.size) > MAX_EXTENSION_BYTES:
                raise _damaged(f"a member's headers take over {MAX_EXTENSION_BYTES:,} bytes")
            end = reader.offset + header.size
            data = b"".join([each async for each in reader.until(end)])
            if header.type in _LONG_NAMES:
                records[_LONG_NAMES[header.type]] = _text(data.partition(b"\0")[0])
            elif header.type == tarfile.XHDTYPE:
                records |= _records(data)
        else:
            if block[257:265] == tarfile.GNU_MAGIC:
                add_from_init(header, block)
            _complete(header, records)
            records, extension_bytes, end = {}, 0, reader.offset + header.size
            yield header, reader.until(end)
        async for _ in reader.until(end + -end % BLOCKSIZE):
            pass
    while await reader.some(_CHUNK_BYTES):  # its source may still fail
        pass


async def archive_of(entries: AsyncIterable[Member]) -> AsyncGenerator[bytes, None]:
    """Yield a pax archive. Small members share a chunk."""
    pending = bytearray()
    async for header, content in entries:
        pending += pax_header(header)
        async for chunk in content:
            pending += chunk
            if len(pending) >= _CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
        pending += padding(header.size)
        if len(pending) >= _CHUNK_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending) + END


def padding(size: int) -> bytes:
    return bytes(-size % BLOCKSIZE)


async def decompressed(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Undo gzip, bzip2 or xz, if the stream starts as one of those does."""
    reader = _Reader(chunks)
    data = await reader.block()
    make = next((make for magic, make in _COMPRESSIONS.items() if re.match(magic, data)), None)
    if make is None:
        while data:
            yield data
            data = await reader.some(_CHUNK_BYTES)
        return
    while data.strip(b"\0"):  # several streams may follow each other
        decoder, plain = make(), b""
        while not decoder.eof:
            if not (data or plain) and not (data := await reader.some(_CHUNK_BYTES)):
                raise _damaged("it ends early")
            try:
                plain = await asyncio.to_thread(decoder.decompress, data, _CHUNK_BYTES)
            except (zlib.error, lzma.LZMAError, OSError) as error:
                raise _damaged(str(error)) from None
            data = getattr(decoder, "unconsumed_tail", b"")  # only zlib hands input back
            yield plain
        data = decoder.unused_data or await reader.some(_CHUNK_BYTES)


def _complete(header: TarInfo, records: dict[str, str]) -> None:
    """Apply a member's pax records, of which it keeps its exact time and its attributes."""
    header.name = _relative(records.get("path", header.name))
    header.linkname = records.get("linkpath", header.linkname)
    if header.islnk():
        header.linkname = _relative(header.linkname)
    if header.type == tarfile.GNUTYPE_SPARSE or any(k.startswith("GNU.sparse") for k in records):
        raise _damaged(f"{header.name!r} is stored as a sparse file")
    for key in records.keys() & {"size", "uid", "gid"}:
        if not re.fullmatch("[0-9]{1,18}", records[key]):
            raise _damaged(f"the {key} of {header.name!r} is not a number")
        setattr(header, key, int(records[key]))
    kept = {key: value for key, value in records.items() if key.startswith("SCHILY.xattr.")}
    if time := _TIME.fullmatch(records.get("mtime", "")):
        header.mtime = int(time[1])
        kept["mtime"] = f"{time[1]}.{time[2] or '':0<9.9}"
    header.pax_headers = {**header.pax_headers, **kept}
    if header.isreg():
        header.type = tarfile.REGTYPE
    else:
        header.size = 0


def _relative(name: str) -> str:
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if ".." in parts or "\0" in name:
        raise _damaged(f"the name {name[:200]!r} has `..` or a NUL")
    return "/".join(parts) or "."


def _records(data: bytes) -> dict[str, str]:
    records, at = {}, 0
    while at < len(data) and data[at]:
        match = _RECORD.match(data, at)
        if not match or not match.end() < (at := at + int(match[1])) <= len(data):
            raise _damaged("a pax record is malformed")
        records[_text(match[2])] = _text(data[match.end() : at - 1])
    return records


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def _damaged(why: str) -> InvalidRequest:
    return InvalidRequest(f"cannot read the tar archive: {why}")
