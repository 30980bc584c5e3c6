"""Reads requests and writes answers in the forms that all of E2B's routes share."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web

from dsec_gateways.e2b.errors import Code, Failure
from dsec_gateways.server import json_response

T = TypeVar("T")

ENVD_VERSION = "0.6.4"
"""The SDKs choose their features by the version of the guest agent. This one enables all."""


class Message(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of all requests. As in E2B, an unknown field is ignored."""


class PageQuery(Message, frozen=True):
    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 100
    next_token: str | None = None


def decode(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data or b"{}", type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Failure(Code.INVALID, f"the request is malformed: {error}") from None


async def body(request: web.Request, kind: type[T]) -> T:
    return decode(await request.read(), kind)


def query(request: web.Request, kind: type[T]) -> T:
    """Read the query. A repeated parameter is joined with commas."""
    given = {name: ",".join(request.query.getall(name)) for name in request.query}
    try:
        return msgspec.convert(given, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Failure(Code.INVALID, f"the query is malformed: {error}") from None


def timestamp(seconds: float) -> str:
    """A time in RFC 3339. A file's may be outside the years that it can express."""
    moment = datetime.fromtimestamp(min(max(seconds, 0), 253402300799), UTC)
    return moment.isoformat().replace("+00:00", "Z")


def page(
    items: Iterable[T],
    asked: PageQuery,
    key: Callable[[T], tuple[float, str]],
    describe: Callable[[T], object],
    *,
    newest_first: bool = True,
) -> web.Response:
    """Answer with one page. Its token is a time and a name, so it outlives the items around it."""

    def token(item: T) -> str:
        return "{:020.6f}_{}".format(*key(item))

    rest = sorted(items, key=token, reverse=newest_first)
    if after := asked.next_token:
        if not after[:13].isdecimal():
            raise Failure(Code.INVALID, "`nextToken` is not one that a page has given")
        rest = [it for it in rest if (token(it) < after if newest_first else token(it) > after)]
    response = json_response([describe(item) for item in rest[: asked.limit]])
    if len(rest) > asked.limit:
        response.headers["X-Next-Token"] = token(rest[asked.limit - 1])
    return response
