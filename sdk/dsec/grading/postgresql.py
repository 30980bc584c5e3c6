"""Tells from a PostgreSQL server's files whether anything has written to it, without logging in."""

import struct
from collections.abc import Iterator
from contextlib import aclosing
from typing import NamedTuple

from dsec import files
from dsec._transport.node_client import NodeClient
from dsec.concurrency import gather
from dsec_events.api import node_calls
from dsec_events.model.errors import FileError, NotFound

MAX_LOG_BYTES = 256 << 20
_PAGE = 8192
_CONTROL = struct.Struct("<Q24xQ8xI12xI")
"""In `pg_control` since version 11: the system's id, and its last checkpoint's position, timeline
and next transaction."""
_PAGE_HEADER = struct.Struct("<2xH4xQ")
"""A log page's flags and position."""
_LONG_HEADER_FLAG = 2
_RECORD = struct.Struct("<II")
"""A log record's length and transaction."""


class Progress(NamedTuple):
    system: int
    last_transaction: int


async def was_written(original: NodeClient, copy: NodeClient, folder: str) -> bool:
    """Whether the copy is a new database or has further transactions. True if that is unclear."""
    try:
        before, after = await gather(_progress(each, folder) for each in (original, copy))
    except (FileError, NotFound, ValueError, struct.error):  # an agent can cause any of these
        return True
    return after.system != before.system or after.last_transaction > before.last_transaction


async def _progress(node: NodeClient, folder: str) -> Progress:
    control = await files.read(node, f"{folder}/global/pg_control", "0", _PAGE)
    system, checkpoint, timeline, following = _CONTROL.unpack_from(control)
    log = await _log_from(node, f"{folder}/pg_wal", timeline, checkpoint)
    return Progress(system, max([following - 1, *transactions(log)]))


async def _log_from(node: NodeClient, folder: str, timeline: int, start: int) -> bytearray:
    """Read the write-ahead log from the record at `start` on, without the pages' headers."""
    entries = await files.entries(node, folder, "0", children=True)
    sizes = {each.name: each.size for each in entries if len(each.name) == 24}
    if not _PAGE <= (size := max(sizes.values())) <= MAX_LOG_BYTES:
        raise ValueError("the log's segments have no usual size")
    log = bytearray()
    for first in range(start - start % size, start + MAX_LOG_BYTES, size):
        if (name := f"{timeline:08X}{first >> 32:08X}{first % (1 << 32) // size:08X}") not in sizes:
            return log
        read = node_calls.Read(
            sandbox=node.sandbox, path=files.remote(f"{folder}/{name}"), user="0"
        )
        pending, position = bytearray(), first
        async with aclosing(files.pull(node, read)) as chunks:
            async for chunk in chunks:
                pending += chunk
                while len(pending) >= _PAGE and position < first + size:
                    flags, address = _PAGE_HEADER.unpack_from(pending)
                    if address != position:  # the page is empty, or from an earlier use of the file
                        return log
                    header = 40 if flags & _LONG_HEADER_FLAG else 24
                    log += pending[max(header, start - position) : _PAGE]
                    del pending[:_PAGE]
                    position += _PAGE
                if position == first + size:
                    break
    raise ValueError("the log is too long")


def transactions(log: bytes | bytearray) -> Iterator[int]:
    offset = 0
    while offset + _RECORD.size <= len(log):
        length, transaction = _RECORD.unpack_from(log, offset)
        if length < 24:
            return
        yield transaction
        offset += length + -length % 8
