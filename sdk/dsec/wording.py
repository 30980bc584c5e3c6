"""Formats text, numbers and image names for people to read."""

import re
from collections.abc import Mapping, Sequence

from dsec_events.model.steps import FORKED_FROM

Scale = tuple[tuple[float, str], ...]
"""Pairs of a unit's size and its name, smallest first."""

UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
"""Control characters, what reorders or breaks a line, and what cannot be encoded."""

_TIME: Scale = ((1e-3, "ms"), (1, "s"), (60, "min"), (3600, "h"), (86400, "d"))
_DIGEST = "sha256:"


def printable(text: str) -> str:
    """Escape the characters that could control a terminal, or break or reorder a line."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def visible(text: str) -> str:
    """Like `printable`, but escape every character that has no glyph. For diffs and commands."""
    return "".join(
        each if each.isprintable() else each.encode("unicode_escape").decode() for each in text
    )


def number(value: float) -> str:
    """Format with three significant digits, or with all the digits before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{round(value, 3):.3g}"


def scaled(scale: Scale, value: float) -> str:
    size, unit = max((each for each in scale if each[0] <= abs(value)), default=scale[0])
    return f"{number(value / size)} {unit}"


def duration(seconds: float) -> str:
    return scaled(_TIME, seconds)


def short_digest(digest: str) -> str:
    return digest.removeprefix(_DIGEST)[:12]


def origin(image: str, layers: Sequence[str], labels: Mapping[str, str]) -> str:
    """Say what a sandbox was made from. Forks, graders and replays name their layers by digest."""
    if FORKED_FROM in labels:
        return f"fork of {labels[FORKED_FROM][:64]}"
    names = [image, *layers]
    if layers and all(name.startswith(_DIGEST) for name in names):
        return f"{short_digest(layers[-1])} ({len(names)} layers)"
    return "+".join(short_digest(name) if name.startswith(_DIGEST) else name for name in names)


def place(path: str, service: str | None, volume: str | None) -> str:
    """A changed file's path. In a composition, it follows the name of its service or volume."""
    if volume is not None:
        return f"volume {volume}:{path}"
    return path if service is None else f"{service}:{path}"
