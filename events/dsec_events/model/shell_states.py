"""A persistent shell's state: a script that gives a new shell the same, and the user to run it as.

A fork's `shells` has such scripts in its spec, which is logged. A long one is compressed there.
"""

import base64
import shlex
import zlib
from contextlib import suppress
from urllib.parse import quote, unquote

from dsec_events.model.spec import MAX_SHELL_STATE

MAX_SCRIPT_BYTES = 448 << 10
"""Once it is quoted. It has to fit in the input that a shell starts with."""
NOT_KEPT = (
    "echo 'dsec: the state of this shell was not kept, as it was too large or could not be read. "
    "The next command gets a new shell' >&2; exit 1"
)
"""The script in place of such a state. It fails the shell's start, so no command runs without."""

_USER, _PACKED = "#user ", "#zlib "


def with_user(script: str, user: str | None) -> str:
    return f"{_USER}{quote(user, safe=' :[]')}\n{script}" if user else script


def user_of(state: str) -> str | None:
    """The `user` of the command that started the shell."""
    return unquote(state.partition("\n")[0][len(_USER) :]) if state.startswith(_USER) else None


def fits(state: str) -> bool:
    is_short = len(shlex.quote(state).encode()) <= MAX_SCRIPT_BYTES
    return is_short and len(packed(state)) <= MAX_SHELL_STATE


def packed(state: str) -> str:
    if len(data := state.encode()) <= MAX_SHELL_STATE:
        return state
    return _PACKED + base64.b64encode(zlib.compress(data, 1)).decode()


def unpacked(text: str) -> str:
    if not text.startswith(_PACKED):
        return text
    with suppress(ValueError, zlib.error):
        stream = zlib.decompressobj()
        data = stream.decompress(base64.b64decode(text[len(_PACKED) :]), MAX_SCRIPT_BYTES)
        if stream.eof and b"\0" not in data:
            return data.decode()
    return NOT_KEPT
