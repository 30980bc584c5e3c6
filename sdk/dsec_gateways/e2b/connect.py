"""The server's side of the Connect protocol, with its JSON codec.

A unary call is a POST of one message. A stream is a series of envelopes: a byte of flags, a length
and a message. An answer's last envelope says whether the stream ended well.
"""

import asyncio
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Annotated, TypeVar

import msgspec
from aiohttp import StreamReader, web

from dsec_gateways.e2b.errors import Code, Failure, sandbox_failure_of, unsupported
from dsec_gateways.e2b.messages import decode
from dsec_gateways.server import json_response

T = TypeVar("T")

MAX_MESSAGE_BYTES = 64 << 20
KEEPALIVE_SECONDS = 30.0
"""Less than the 50 that the SDKs ask for."""

_STREAM_TYPE = "application/connect+json"
_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2
_STATUSES = {Code.GONE: 503, Code.BUSY: 500, Code.DISK_FULL: 500}
"""Where Connect's status for a code is not that of E2B's other routes."""

Send = Callable[[object], Awaitable[None]]


def timeout_of(request: web.Request) -> float | None:
    """The seconds that the caller gives the call."""
    kind = Annotated[int, msgspec.Meta(ge=0, lt=10**10)]
    try:
        milliseconds = request.headers.get("Connect-Timeout-Ms", "0")
        return int(msgspec.convert(milliseconds, kind, strict=False)) / 1000 or None
    except (msgspec.ValidationError, UnicodeError):
        raise Failure(
            Code.INVALID, "`Connect-Timeout-Ms` is not a number of up to 10 digits"
        ) from None


async def unary(request: web.Request, answer: Callable[[], Awaitable[object]]) -> web.Response:
    try:
        _check_codec(request, "application/json")
        return json_response(await answer())
    except Exception as error:
        failure = sandbox_failure_of(error)
        return json_response(_error(failure), _STATUSES.get(failure.code, failure.code.status))


async def streaming(
    request: web.Request, answer: Callable[[Send], Awaitable[None]]
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": _STREAM_TYPE})

    async def send(message: object) -> None:
        await response.prepare(request)
        await response.write(_envelope(0, message))

    end: dict[str, object] = {}
    try:
        _check_codec(request, _STREAM_TYPE)
        async with asyncio.timeout(timeout_of(request)):
            await answer(send)
    except ConnectionError:
        return response
    except TimeoutError:
        end["error"] = _error(Failure(Code.TIMED_OUT, "the call's timeout has passed"))
    except Exception as error:
        end["error"] = _error(sandbox_failure_of(error))
    with suppress(ConnectionError):
        await response.prepare(request)
        await response.write_eof(_envelope(_END_OF_STREAM, end))
    return response


async def messages(content: StreamReader, kind: type[T]) -> AsyncIterator[T]:
    """Yield the messages of a request's stream."""
    try:
        while first := await content.read(1):
            flags, size = _ENVELOPE.unpack(first + await content.readexactly(_ENVELOPE.size - 1))
            if flags:
                raise unsupported("compressed messages")
            if size > MAX_MESSAGE_BYTES:
                raise Failure(Code.INVALID, f"a message may have {MAX_MESSAGE_BYTES:,} bytes")
            yield decode(await content.readexactly(size), kind)
    except asyncio.IncompleteReadError:
        raise Failure(Code.INVALID, "the request ends in the middle of a message") from None


async def only_message(content: StreamReader, kind: type[T]) -> T:
    async for message in messages(content, kind):
        return message
    raise Failure(Code.INVALID, "the request has no message")


def _check_codec(request: web.Request, expected: str) -> None:
    if request.content_type != expected:
        raise unsupported(f"{request.content_type[:80]} for this call; send {expected}")


def _envelope(flags: int, message: object) -> bytes:
    data = msgspec.json.encode(message)
    return _ENVELOPE.pack(flags, len(data)) + data


def _error(failure: Failure) -> dict[str, str]:
    return {"code": failure.code.connect, "message": str(failure)}
