"""The wire format of calls and replies: a JSON object, then optionally a NUL and raw bytes.

The raw body spares bulk data the cost of base64. JSON never holds a NUL, so the split is certain.
"""

import re
import secrets
from functools import cache
from typing import TypeVar

import msgspec

from dsec_events.model.errors import Error, InvalidRequest, Problem

MAX_MESSAGE_BYTES = 8 << 20
"""The server's `max_payload`."""

T = TypeVar("T")

_encode = msgspec.json.Encoder().encode
_FAILURE = b'{"error":'

# msgspec quotes the pattern that a string failed to match. People want the rule in words.
_RULES = {
    "(/[A-Za-z0-9]": "a project's name (up to 32 letters, digits, `_` or `-`), or a path of them",
    "{0,127}": "up to 128 letters, digits, `_`, `.` or `-`, the first a letter or digit",
    "{0,31}": "up to 32 letters, digits, `_` or `-`, the first a letter or digit",
    "{1,512}": "1 to 512 characters, without control characters",
    "$2[ab]": "a bcrypt hash of cost 4",
    "A-Za-z0-9_-": "1 to 64 letters, digits, `_` or `-`",
    "A-Za-z0-9._/:@-": "an image name (letters, digits and `._/:@-`, at most 255)",
    "^/": "an absolute path without NUL",
    "[^=": "a variable's name, without `=` or NUL",
    "x00": "text without NUL",
}


class _Failure(msgspec.Struct):
    error: Problem


def new_id() -> str:
    """A fresh id. In hex, because one that starts with `-` would be read as a flag."""
    return secrets.token_hex(8)


def encode(message: object, body: bytes | memoryview = b"") -> bytes:
    """Write a call or a reply. An `Error` becomes `{"error": {"code", "message"}}`."""
    if isinstance(message, Error):
        message = _Failure(message.problem())
    try:
        head = _encode(message)
    except (TypeError, UnicodeEncodeError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"the request cannot be written as JSON: {error}") from None
    return b"".join((head, b"\0", body)) if body else head


def split(data: bytes) -> tuple[bytes, memoryview]:
    """Split a message into its JSON head and its body, without copying the body."""
    end = data.find(b"\0")
    return (data, memoryview(b"")) if end < 0 else (data[:end], memoryview(data)[end + 1 :])


def decode_call(head: bytes, kind: type[T]) -> T:
    """Read a client's request, or raise an error that says what is wrong with it."""
    try:
        return msgspec.json.decode(head.removeprefix(b"\xef\xbb\xbf") or b"{}", type=kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"invalid request: {_in_words(str(error))}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"the request must be a JSON object in UTF-8: {error}") from None


def is_failure(reply: bytes) -> bool:
    return reply.startswith(_FAILURE)


def decode_reply(head: bytes, kind: type[T]) -> T:
    """Read a reply, raising the error that it carries if it is one."""
    if is_failure(head):
        raise msgspec.json.decode(head, type=_Failure).error.exception()
    return msgspec.json.decode(head, type=kind)


@cache
def keep_chunks_in_the_heap() -> None:
    """Avoid most page faults of large transfers, at a cost of at most 32 MiB of memory.

    glibc gives the pages of each chunk back to the kernel and faults them in again for the next,
    until it has seen a larger block freed: see the dynamic threshold in mallopt(3).
    """
    bytes(16 << 20)


def _in_words(message: str) -> str:
    """Replace a regex in a validation error by the rule that it stands for."""

    def rule(match: re.Match[str]) -> str:
        return next((words for mark, words in _RULES.items() if mark in match[0]), match[0])

    return re.sub(r"`str` matching regex '.*\\Z'", rule, message[:1000])
