"""Tells from a PostgreSQL server's files what has been done to it, without logging in."""

import struct
from collections.abc import Iterator
from contextlib import aclosing
from typing import NamedTuple, Self

from dsec import files
from dsec._transport.node_client import NodeClient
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
_RECORD = struct.Struct("<II8xBB6x")
"""A log record's length, transaction, kind and resource manager."""
_TRANSACTION, _COMMIT_WITH_FLAGS, _LONG_DATA, _DROPS_FILES = 1, 0x80, b"\xfe", 0x4
_HEAP, _DELETE = 10, 0x10


class Progress(NamedTuple):
    system: int
    checkpointed: int
    """The last transaction before the last checkpoint."""
    records: list[tuple[int, bool]]
    """The transaction of each later record of the log, and whether it deletes anything."""

    @property
    def last_transaction(self) -> int:
        return max([self.checkpointed, *(transaction for transaction, _ in self.records)])

    def wrote_since(self, earlier: Self) -> bool:
        return self.system != earlier.system or self.last_transaction > earlier.last_transaction

    def deleted_since(self, earlier: Self) -> bool:
        """Whether it is a new database, or may have lost rows or tables."""
        last = earlier.last_transaction
        has_deleted = any(deletes and transaction > last for transaction, deletes in self.records)
        return has_deleted or self.system != earlier.system or self.checkpointed > last


async def progress(node: NodeClient, folder: str) -> Progress | None:
    """Read how far a server has come. None if its files make no sense, as an agent can cause."""
    try:
        control = await files.read(node, f"{folder}/global/pg_control", "0", _PAGE)
        system, checkpoint, timeline, following = _CONTROL.unpack_from(control)
        log = await _log_from(node, f"{folder}/pg_wal", timeline, checkpoint)
    except (FileError, NotFound, ValueError, struct.error):
        return None
    return Progress(system, following - 1, [*{*records(log)}])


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


def records(log: bytes | bytearray) -> Iterator[tuple[int, bool]]:
    """Yield each record's transaction, and whether it deletes a row or a table's file."""
    offset = 0
    while offset + _RECORD.size <= len(log):
        length, transaction, info, manager = _RECORD.unpack_from(log, offset)
        if length < _RECORD.size:
            return
        body = log[offset + _RECORD.size : offset + min(length, 64)]
        if manager == _TRANSACTION and info & 0xF0 == _COMMIT_WITH_FLAGS:
            flags_at = (5 if body[:1] == _LONG_DATA else 2) + 8  # after its length and its time
            yield transaction, any(each & _DROPS_FILES for each in body[flags_at : flags_at + 1])
        else:
            yield transaction, manager == _HEAP and info & 0x70 == _DELETE
        offset += length + -length % 8
