"""Writes JSON in which a step's large payloads are text, without holding one in memory."""

import asyncio
import codecs
from collections.abc import Callable

import msgspec

from dsec import AsyncClient
from dsec_events.api.node_calls import unescape
from dsec_events.model.steps import Payload, Step
from dsec_replay.recording import fetch_blob

_encode = msgspec.json.Encoder().encode


class StoredText:
    """Stands for the text of one of a step's payloads, which is in the blob store."""

    def __init__(self, step: Step, blob: str) -> None:
        self.step, self.blob = step, blob


def text_of(step: Step, payload: Payload | None) -> str | StoredText | None:
    if payload is None:
        return None
    return StoredText(step, payload.blob) if payload.blob else payload.data.decode(errors="replace")


def readable(escaped: str | None) -> str | None:
    """A path or a command of the log as text, with U+FFFD for bytes that are not UTF-8."""
    return escaped and unescape(escaped).encode(errors="surrogateescape").decode(errors="replace")


async def write_json(client: AsyncClient, value: object, write: Callable[[bytes], object]) -> None:
    """Write a value whose dicts and lists may hold `StoredText`."""
    try:
        encoded = _encode(value)
    except TypeError:  # it holds some
        await _write_parts(client, value, write)
    else:
        write(encoded)


async def _write_parts(
    client: AsyncClient, value: object, write: Callable[[bytes], object]
) -> None:
    match value:
        case StoredText():
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            write(b'"')
            async for chunk in fetch_blob(client, value.step, value.blob):
                await asyncio.to_thread(write, _encode(decoder.decode(chunk))[1:-1])
            write(_encode(decoder.decode(b"", final=True))[1:])
        case dict():
            for n, (name, each) in enumerate(value.items()):
                write((b"," if n else b"{") + _encode(name) + b":")
                await write_json(client, each, write)
            write(b"}")
        case list():
            for n, each in enumerate(value):
                write(b"," if n else b"[")
                await write_json(client, each, write)
            write(b"]")
        case _:
            raise TypeError(f"cannot write {type(value).__name__} as JSON")
