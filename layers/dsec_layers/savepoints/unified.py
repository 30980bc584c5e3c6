"""Writes the change to a text file as a unified diff, which `git apply` and `patch -p1` accept."""

import difflib
import os
from collections.abc import Iterator

CONTEXT_LINES = 3
MAX_COMPARISONS = 5_000_000
"""Finding the fewest changed lines can take cubic time. Past this, the rest is replaced whole."""


def unified_diff(path: str, old: bytes | None, new: bytes | None) -> str | None:
    """Return the diff, or `None` unless both sides are text. An absent file is given as `None`."""
    before, after = _lines(old or b""), _lines(new or b"")
    if before is None or after is None:
        return None
    if before == after:
        return ""
    source = "/dev/null" if old is None else _quoted(f"a{path}")
    target = "/dev/null" if new is None else _quoted(f"b{path}")
    return f"--- {source}\n+++ {target}\n{''.join(_hunks(before, after))}"


def _lines(data: bytes) -> list[str] | None:
    try:
        *lines, last = data.decode().split("\n")
    except UnicodeDecodeError:
        return None
    unended = [f"{last}\n\\ No newline at end of file\n"] if last else []
    return None if b"\0" in data else [*(f"{line}\n" for line in lines), *unended]


def _quoted(path: str) -> str:
    if path.isprintable() and not set(path) & set(' "\\'):
        return path
    safe = set(range(32, 127)) - set(b'"\\')
    return '"' + "".join(chr(b) if b in safe else f"\\{b:03o}" for b in os.fsencode(path)) + '"'


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for hunk in _BoundedMatcher(old, new).get_grouped_opcodes(CONTEXT_LINES):
        (_, i, _, j, _), (_, _, i_end, _, j_end) = hunk[0], hunk[-1]
        yield f"@@ -{_span(i, i_end)} +{_span(j, j_end)} @@\n"
        for tag, i, i_end, j, j_end in hunk:
            yield from ((" " if tag == "equal" else "-") + line for line in old[i:i_end])
            yield from ("+" + line for line in new[j:j_end] if tag != "equal")


def _span(start: int, end: int) -> str:
    return f"{end}" if end - start == 1 else f"{start + (end > start)},{end - start}"


class _BoundedMatcher(difflib.SequenceMatcher[str]):
    """Gives up after `MAX_COMPARISONS`, as a workload chooses the text."""

    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__(None, old, new)
        places: dict[str, list[int]] = vars(self)["b2j"]
        self._costs = [1 + len(places.get(line, ())) for line in old]
        self._left = MAX_COMPARISONS

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> difflib.Match:
        self._left -= sum(self._costs[alo:ahi])
        if self._left < 0:
            return difflib.Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)
