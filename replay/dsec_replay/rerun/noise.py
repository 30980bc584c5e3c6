"""Hides noise: output that may differ between two runs without counting as a difference. No I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from dsec_events.model.errors import InvalidRequest

_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-6]\d(?:[.,]\d+)?"
_ZONE = r"(?:Z| ?[+-]\d\d:?\d\d| (?:UTC|GMT|[A-Z]{1,2}[SD]?T))"
_DAY = "(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_TIMES = (
    rf"\d{{4}}-[01]\d-[0-3]\d(?:[T ]{_CLOCK}{_ZONE}?)?",  # ISO 8601
    rf"(?:{_DAY} )?{_MONTH} [ 0-3]?\d {_CLOCK}{_ZONE}?(?: \d{{4}})?{_ZONE}?",  # date, git, syslog
    rf"(?:{_DAY}, )?[0-3]?\d[ /]{_MONTH}[ /]\d{{4}}[ :]{_CLOCK}{_ZONE}?",  # HTTP, and its logs
    rf"{_MONTH} [ 0-3]?\d [0-2]\d:[0-5]\d",  # ls -l
    rf"(?<!:){_CLOCK}(?!:\w)",
    r"(?<!\.)(?:1[5-9]|2[01])\d{8}(?:\.\d+|(?:\d{3}){1,3})?",  # since the epoch: 2017 to 2039
)
_UNIT = r"(?:[nuµm]?s|(?:nano|micro|milli)?sec(?:ond)?s?|min(?:ute)?s?)"
_DURATION = rf"(?<!\.)(?:\d+h ?)?(?:\d+m ?)?\d+(?:\.\d+)? ?{_UNIT}(?: \(\d+:\d\d:\d\d\))?"
_TEMP = r"\btmp\.[A-Za-z0-9]{6,10}\b|(?<=/tmp/)tmp[a-z0-9_]{8}\b|(?<=/)pytest-\d+(?=/)"
_MIN_UNIQUE_ID_LENGTH = 12  # a shorter id may be part of a word by chance

_PATTERNS = {
    "times": (re.compile(rf"\b(?:{'|'.join(_TIMES)})\b"), "<time>"),
    "durations": (re.compile(rf"\b{_DURATION}(?!\w)"), "<duration>"),
    "addresses": (re.compile(r"\b0x[0-9a-fA-F]{8,16}\b"), "<address>"),
    "temp": (re.compile(_TEMP), "<temp>"),
}
KINDS = (*_PATTERNS, "id", "files", "output")
"""What `ignore` takes, beside `noise`, which stands for all but the last two."""
IGNORED = "<ignored>"
"""What takes the place of a pattern's match."""


@dataclass(frozen=True, slots=True)
class Noise:
    """The kinds of noise and the patterns that a replay ignores."""

    kinds: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()
    ids: tuple[str, ...] = ()
    """The ids of the original sandbox and of its replay."""

    @classmethod
    def parse(cls, ignore: Iterable[str] | str, patterns: Iterable[str] | str) -> "Noise":
        kinds = set(_listed(ignore))
        if unknown := sorted(kinds - {*KINDS, "noise"}):
            raise InvalidRequest(f"cannot ignore {unknown[0]!r}; use {', '.join(KINDS)} or noise")
        if "noise" in kinds:
            kinds |= {*_PATTERNS, "id"}
        return cls(frozenset(kinds), tuple(map(_compile, _listed(patterns))))

    @property
    def hides_output(self) -> bool:
        return "output" in self.kinds

    @property
    def hides_files(self) -> bool:
        return self.hides_output or "files" in self.kinds

    def hide(self, data: bytes) -> bytes:
        """Return `data` with a word such as `<time>` in place of each piece of noise."""
        if not self.kinds and not self.patterns:
            return data
        text = data.decode(errors="surrogateescape")
        for pattern in self.patterns:
            text = pattern.sub(lambda found: found[0] and IGNORED, text)
        if "id" in self.kinds:
            for id in sorted(self.ids, key=len, reverse=True):  # one may hold the other
                word = rf"(?<![A-Za-z0-9]){re.escape(id)}(?![A-Za-z0-9])"
                text = re.sub(
                    word if len(id) < _MIN_UNIQUE_ID_LENGTH else re.escape(id), "<id>", text
                )
        for kind, (pattern, word) in _PATTERNS.items():
            if kind in self.kinds:
                text = pattern.sub(word, text)
        return text.encode(errors="surrogateescape")


def _listed(words: Iterable[str] | str) -> Iterable[str]:
    return (words,) if isinstance(words, str) else words


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.MULTILINE)
    except (re.error, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"{pattern[:200]!r} is no regular expression: {error}") from None
