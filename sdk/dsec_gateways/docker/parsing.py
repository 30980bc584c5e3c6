"""Reads requests as the engine's Go code does: bodies, query parameters and filters."""

import functools
import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Self, TypeVar

import msgspec
from aiohttp import web
from msgspec import Struct, inspect

from dsec import InvalidRequest
from dsec.main_process import seconds_of

MAX_BODY_BYTES = 1 << 20
NEVER = "0001-01-01T00:00:00Z"
"""Go's zero time."""

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_TIMESTAMP = re.compile(r"[0-9]{1,11}(\.[0-9]{1,9})?")


class Message(Struct, rename="pascal", omit_defaults=True, kw_only=True):
    """A JSON object of the API. A field called `others` gets the keys that no other field has."""


M = TypeVar("M", bound=Message)


async def body(request: web.Request, kind: type[M]) -> M:
    data = bytearray()
    async for chunk in request.content.iter_any():
        if len(data := data + chunk) > MAX_BODY_BYTES:
            raise InvalidRequest(f"a request's JSON may have {MAX_BODY_BYTES:,} bytes at most")
    return decode(bytes(data), kind)


def decode(data: bytes, kind: type[M]) -> M:
    """A null is the field's default, a key may have any case, and an empty body is `{}`."""
    try:
        given = msgspec.json.decode(data) if data.strip() else None
        return msgspec.convert(_normalized(given or {}, _type_of(kind)), kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidRequest(f"invalid JSON: {error}") from None


_type_of = functools.cache(inspect.type_info)


def _normalized(value: Any, kind: inspect.Type) -> Any:
    match kind, value:
        case inspect.UnionType(), _:
            return functools.reduce(_normalized, kind.types, value)
        case inspect.ListType(), list():
            return [_normalized(each, kind.item_type) for each in value]
        case inspect.DictType(), dict():
            empty: Any = "" if isinstance(kind.value_type, inspect.StrType) else {}
            empty = [] if isinstance(kind.value_type, inspect.ListType) else empty
            return {
                key: _normalized(empty if each is None else each, kind.value_type)
                for key, each in value.items()
            }
        case inspect.StructType(), dict():
            fields = {each.encode_name.lower(): each for each in kind.fields}
            others: dict[str, Any] = {}
            known = {"Others": others} if fields.pop("others", None) else {}
            for key, each in value.items():
                if each is not None and (field := fields.get(key.lower())):
                    known[field.encode_name] = _normalized(each, field.type)
                elif each is not None:
                    others[key] = each
            return known
    return value


def flag(request: web.Request, name: str, *, default: bool = False) -> bool:
    if (text := request.query.get(name)) is None:
        return default
    return text.strip().lower() not in ("", "0", "no", "false", "none")


def integer(request: web.Request, name: str, default: int) -> int:
    if not (text := request.query.get(name)):
        return default
    if not _INTEGER.fullmatch(text):
        raise InvalidRequest(f"`{name}` takes a whole number, not {text[:50]!r}")
    return int(text)


def timestamp(request: web.Request, name: str) -> float | None:
    if not (text := request.query.get(name)):
        return None
    if not _TIMESTAMP.fullmatch(text):
        raise InvalidRequest(f"`{name}` takes seconds since the Unix epoch, not {text[:50]!r}")
    return float(text)


def rfc3339(seconds: float | None) -> str:
    if seconds is None:
        return NEVER
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z")


def is_found_in(pattern: str, text: str) -> bool:
    """Whether a filter's regular expression matches. A malformed one matches nothing."""
    try:
        return re.search(pattern, text) is not None
    except re.error:
        return False


class Filters:
    """The query parameter `filters`: for each name, values of which one has to match."""

    def __init__(self, values: Mapping[str, list[str]]) -> None:
        self._values = values

    @classmethod
    def of(cls, request: web.Request, allowed: Collection[str]) -> Self:
        return cls.parse(request.query.get("filters", ""), allowed)

    @classmethod
    def parse(cls, text: str, allowed: Collection[str]) -> Self:
        """Values are a list, as docker-py sends them, or the keys of an object, as Go does."""
        try:
            kind = dict[str, list[str] | dict[str, bool] | None] | None
            given = msgspec.json.decode(text or "null", type=kind) or {}
        except (msgspec.DecodeError, UnicodeError):
            raise InvalidRequest("invalid filter") from None
        if unknown := given.keys() - allowed:
            raise InvalidRequest(f"invalid filter '{min(unknown)}'")
        return cls({name: list(values or ()) for name, values in given.items()})

    def get(self, name: str) -> list[str]:
        return self._values.get(name, [])

    def matches(self, name: str, predicate: Callable[[str], object]) -> bool:
        """Whether any of the name's values satisfies the predicate, or it has none."""
        return not (values := self.get(name)) or any(map(predicate, values))

    def boolean(self, name: str) -> bool | None:
        """Return `None` if it is not given."""
        meanings = {"true": True, "1": True, "false": False, "0": False}
        values = {meanings.get(each.lower()) for each in self.get(name)}
        if None in values or len(values) > 1:
            raise InvalidRequest(f"invalid filter '{name}={self.get(name)}'")
        return values.pop() if values else None

    def is_older(self, created_at: float) -> bool:
        """Whether a time is before every `until`."""
        return all(created_at <= _instant(each) for each in self.get("until"))

    def matches_labels(self, labels: Mapping[str, str]) -> bool:
        """Whether the labels have all of `label`, and not all of `label!`."""

        def has(wanted: str) -> bool:
            name, equals, value = wanted.partition("=")
            return name in labels and (not equals or labels[name] == value)

        unwanted = self.get("label!")
        return all(map(has, self.get("label"))) and not (unwanted and all(map(has, unwanted)))


def _instant(text: str) -> float:
    """Read a Unix time, a date, or a duration before now such as `24h`."""
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError):
        return datetime.fromisoformat(text).timestamp()
    return time.time() - seconds_of("the filter `until`", text)
