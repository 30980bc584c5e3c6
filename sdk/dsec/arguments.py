"""Refuse the arguments that JSON would silently change.

JSON has neither NaN nor bytes. NaN would arrive as `null`, which means no limit, and bytes would
arrive as base64 text.
"""

import math
from collections.abc import Iterable
from typing import TypeVar

import msgspec

from dsec_events.api import wire
from dsec_events.model.errors import InvalidRequest

T = TypeVar("T")

_UNCHECKED = frozenset({"input", "files", "cases", "data"})
"""The fields that hold bytes, and a note, which has checks of its own."""
_PLAIN = frozenset({str, int, bool, type(None), msgspec.UnsetType})


def encode_call(call: object, body: bytes | memoryview = b"") -> bytes:
    """Check a call that holds a caller's values, and encode it. Infinity stands for no limit."""
    data = wire.encode(call, body)  # first, as it refuses what is nested too deeply
    for name, value in _fields(call):
        if type(value) in _PLAIN or name in _UNCHECKED:
            continue
        if name == "metadata":
            _check_metadata(value)
        else:
            check(name, value)
    return data


def validated(call: object, kind: type[T]) -> T:
    """Return `call` as its receiver would decode it, or raise the same `InvalidRequest`."""
    return wire.decode_call(encode_call(call), kind)


def check(name: object, value: object) -> None:
    """Refuse the argument `name` if it is or holds NaN, minus infinity or bytes."""
    pending = [value]
    while pending:
        match pending.pop():
            case float() as number if not number > -math.inf:
                raise InvalidRequest(f"`{name}` cannot be {number}. Give it a number.")
            case bytes() | bytearray() | memoryview():
                raise InvalidRequest(f"`{name}` cannot hold bytes. Give it text.")
            case list() | tuple() | set() | frozenset() as items:
                pending += [each for each in items if type(each) not in _PLAIN]
            case dict() as nested:
                pending += tuple(nested), tuple(nested.values())
            case msgspec.Struct() as nested:
                pending.append(msgspec.structs.astuple(nested))


def _check_metadata(metadata: object) -> None:
    """Refuse NaN and both infinities: in a reward's metadata, infinity is data and not a limit."""
    pending = [msgspec.to_builtins(metadata)]
    while pending:
        match pending.pop():
            case float() as number if not math.isfinite(number):
                raise InvalidRequest(
                    f"`metadata` cannot hold {number}, which JSON lacks. Give it as text, or None."
                )
            case list() | tuple() as items:
                pending += items
            case dict() as nested:
                pending += nested.values()


def _fields(value: object) -> Iterable[tuple[object, object]]:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value).items()
    return value.items() if isinstance(value, dict) else ()
