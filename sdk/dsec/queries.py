"""SQL queries over the bus, with the result as rows or as a Parquet file."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Mapping, Sequence, Set
from contextlib import asynccontextmanager, suppress
from typing import BinaryIO

from msgspec.structs import replace

from dsec._transport.connection import Connection
from dsec.atomic import replacing
from dsec.rows import Rows, rows_of
from dsec_events.api import control_calls, subjects, wire
from dsec_events.api.control_calls import DownloadChunk, ReadParquet, Sql, Table
from dsec_events.model.errors import Error, InvalidRequest

Parameters = Sequence[str | float | bool | None]

_RESEND_SECONDS = 5.0


async def select(
    connection: Connection, query: str, parameters: Parameters, *, exact: bool = False
) -> Rows:
    call = Sql(query=query, parameters=_checked(parameters), id=wire.new_id(), exact=exact)
    async with _cancelled_if_abandoned(connection, call):
        table = await connection.call(subjects.SQL, call, Table, resend=_RESEND_SECONDS)
    return rows_of(table)


async def to_parquet(
    connection: Connection,
    query: str,
    parameters: Parameters,
    target: str | os.PathLike[str] | BinaryIO,
) -> int:
    if isinstance(target, str | os.PathLike):
        with replacing(target) as file:
            return await to_parquet(connection, query, parameters, file)
    bus = await connection.bus()
    call = ReadParquet(query=query, parameters=_checked(parameters), id=wire.new_id())
    async with _cancelled_if_abandoned(connection, call):
        while True:
            reply = await bus.exchange(
                subjects.public(subjects.PARQUET),
                wire.encode(call),
                patience=control_calls.PARQUET_SECONDS + connection.patience,
                resend=_RESEND_SECONDS,
            )
            head, body = wire.split(reply)
            more = wire.decode_reply(head, DownloadChunk).more
            await asyncio.to_thread(target.write, body)
            call = replace(call, offset=call.offset + len(body))
            if not more:
                return call.offset


def _checked(parameters: Parameters) -> list[str | int | float | bool | None]:
    """Refuse the values that JSON would turn into others."""
    if isinstance(parameters, Mapping | Set | str | bytes):  # its keys, or its characters
        raise InvalidRequest(
            f"SQL parameters cannot be a {type(parameters).__name__}. Give a list, with one value "
            "for each `?`."
        )
    values = [*parameters]
    for number, value in enumerate(values, 1):
        if isinstance(value, float) and not math.isfinite(value):
            advice = f"Give the text '{value}', and write `?::DOUBLE`"
        elif isinstance(value, bytes | bytearray | memoryview):
            advice = "Give its `.hex()`, and write `unhex(?)`"
        else:
            continue
        raise InvalidRequest(f"SQL parameter {number} cannot be {value!r:.40}. {advice}.")
    return values


@asynccontextmanager
async def _cancelled_if_abandoned(connection: Connection, call: Sql) -> AsyncIterator[None]:
    """Cancel the query if its caller gives up. If that message is lost, its time limit ends it."""
    assert call.id is not None
    bus = await connection.bus()
    try:
        yield
    except (asyncio.CancelledError, OSError):
        with suppress(Error):
            cancel = wire.encode(control_calls.SandboxRef(id=call.id))
            await bus.publish(subjects.public(subjects.CANCEL), cancel)
        raise
