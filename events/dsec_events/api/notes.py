"""The limits on a note, and the call for one that comes after its sandbox's end."""

import math
from typing import Any

from msgspec import field

from dsec_events.api import wire
from dsec_events.api.control_calls import Call
from dsec_events.model.errors import InvalidRequest
from dsec_events.model.spec import Id, StepId

MAX_NOTE_BYTES = 1 << 20
MAX_NOTE_DEPTH = 64


class LateNote(Call, frozen=True, kw_only=True):
    """`dsec.sandbox.note`: keep a note for a sandbox that has ended. Answered with `{}`."""

    id: Id
    data: Any
    call: StepId = field(default_factory=wire.new_id)
    """The note's id."""
    masked: bool = False
    """The caller has masked the secrets, whose values ended with the sandbox."""


def check_note(data: object, what: str = "a note") -> None:
    """Refuse a note that is too large or too deep, or that JSON would change."""
    if (size := len(wire.encode(data))) > MAX_NOTE_BYTES:
        raise InvalidRequest(
            f"{what} may have {MAX_NOTE_BYTES:,} bytes of JSON, and this has {size:,}. Split it."
        )
    level = [data]
    for _ in range(MAX_NOTE_DEPTH + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, dict | list | tuple):
                below += value.values() if isinstance(value, dict) else value
            elif isinstance(value, float) and not math.isfinite(value):
                raise InvalidRequest(
                    f"{what} cannot hold {value}, which JSON lacks. Give it as text, or None."
                )
            elif not isinstance(value, str | int | float | None):
                raise InvalidRequest(
                    f"{what} holds only JSON, and no {type(value).__name__}. Convert it first."
                )
        if not (level := below):
            return
    raise InvalidRequest(f"{what} may be nested {MAX_NOTE_DEPTH} levels deep at most")
