"""Names the secrets that a composition's members mask for each other. No I/O.

Such a secret is called `SERVICE.NAME#TAG`. The tag is random, so that no member can write
the placeholder of another's secret.
"""

import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from secrets import token_hex

from dsec_events.masking.keys import MARK

Place = tuple[str, bytes, int]
"""A secret's name, its value, and the origin by which tables of runs refer to it."""

SHARED_ORIGIN = 3 << 30
"""Where the origins of these secrets start."""

_TAG = re.compile(r"#[0-9a-f]{16}(?=\]|\Z)")
_ORIGINS = 1 << 29


def origin_of(name: str) -> int:
    """It follows from the name, so that a replay need not know in which order secrets arrived."""
    return SHARED_ORIGIN + zlib.crc32(name.encode()) % _ORIGINS


def new_place(name: str, value: bytes, taken: Iterable[Place]) -> Place:
    """Tag a secret's name, and give it an origin at which it overlaps none of the `taken`."""
    origin = origin_of(name)
    for start, end in sorted((start, start + len(each)) for _, each, start in taken):
        if start < origin + len(value) and origin < end:
            origin = end
    return f"{name}#{token_hex(8)}", value, origin


def untagged(name: str) -> str:
    return _TAG.sub("", name)


def without_tags(text: str) -> str:
    """Take the tags out of the placeholders in a text."""
    return re.sub(rf"({re.escape(MARK)}[^]]*){_TAG.pattern}", r"\1", text)


def without_names(text: str) -> str:
    """Make all placeholders `[secret]`. Which of a value's names is recorded varies among runs."""
    return re.sub(rf"{re.escape(MARK)}[^]/]*\]", "[secret]", text)


def given_to(service: str, given: Mapping[str, str], services: Collection[str]) -> dict[str, str]:
    """The secrets for one of the `services`: all plain names, and its own `SERVICE.NAME`."""
    plain = {name: given[name] for name in given if name.rpartition(".")[0] not in services}
    own = (name.rpartition(".") for name in given)
    return plain | {name: given[f"{whose}.{name}"] for whose, _, name in own if whose == service}
