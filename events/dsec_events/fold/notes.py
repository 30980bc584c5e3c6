"""The fold's rules for the notes that come after a sandbox's end: one for each id, and not many."""

import zlib

import msgspec

from dsec_events.fold.verdicts import SetAside
from dsec_events.model.events import Noted
from dsec_events.model.state import Sandbox

MAX_LATE_NOTES = 256
MAX_LATE_BYTES = 1 << 20
"""For all of a sandbox's late notes together, as its events are read in one reply."""


def fingerprint(event: Noted) -> tuple[str, int, int]:
    """All that the fold keeps of a note: its id, its size and its checksum."""
    encoded = msgspec.json.encode(event.data)
    return event.call, len(encoded), zlib.crc32(encoded)


def check_note(sandbox: Sandbox, event: Noted) -> SetAside | None:
    earlier = sandbox.late_notes
    if any(id == event.call for id, _, _ in earlier):
        return SetAside.ID_TAKEN
    total = sum(size for _, size, _ in (*earlier, fingerprint(event)))
    return SetAside.OVER_QUOTA if len(earlier) == MAX_LATE_NOTES or total > MAX_LATE_BYTES else None


def apply_note(sandbox: Sandbox, event: Noted) -> SetAside | None:
    if (set_aside := check_note(sandbox, event)) is None:
        sandbox.late_notes += (fingerprint(event),)
    return set_aside
