"""The formats of Docker's streams: frames, lines and detach keys. No I/O."""

import re
import struct

from dsec import InvalidRequest

MAX_LINE_BYTES = 16 << 10
"""As in the engine, a longer line of a log comes in parts."""

_FRAME = struct.Struct(">BxxxI")
_STREAMS = {"stdout": 1, "stderr": 2, "error": 3}
_LINE = re.compile(rb"[^\n]{0,%d}\n|[^\n]{%d}" % (MAX_LINE_BYTES - 1, MAX_LINE_BYTES))
_KEY = re.compile(r"ctrl-([a-z@\[\\\]^_])|([!-~])")


def content_type(*, tty: bool) -> str:
    return f"application/vnd.docker.{'raw' if tty else 'multiplexed'}-stream"


def framed(source: str, data: bytes, *, tty: bool) -> bytes:
    """A terminal has one stream, and so no frames."""
    return data if tty else _FRAME.pack(_STREAMS[source], len(data)) + data


def split_lines(data: bytes) -> tuple[list[bytes], bytes]:
    """Return the complete lines, and the rest."""
    end = data.rfind(b"\n") + 1
    end += (len(data) - end) // MAX_LINE_BYTES * MAX_LINE_BYTES
    return _LINE.findall(data, 0, end), data[end:]


class DetachKeys:
    """Finds the keys that end an attach, such as `ctrl-p,ctrl-q`, in a terminal's input."""

    def __init__(self, text: str) -> None:
        keys = [_KEY.fullmatch(each) for each in (text or "ctrl-p,ctrl-q").split(",")]
        if not all(keys):
            raise InvalidRequest(f"Invalid detach keys ({text[:100]}) provided")
        self._keys = bytes(ord(key[1]) & 0x1F if key[1] else ord(key[2]) for key in keys if key)
        self._held = b""
        self.were_pressed = False

    def filter(self, data: bytes) -> bytes:
        """Return what is input. What may be the start of the keys is held back."""
        data, found, _ = (self._held + data).partition(self._keys)
        self.were_pressed = bool(found)
        sizes = () if found else range(len(self._keys) - 1, 0, -1)
        held = next((size for size in sizes if data.endswith(self._keys[:size])), 0)
        self._held = data[len(data) - held :]
        return data[: len(data) - held]
