"""The paths that a snapshot leaves as they are in the image."""

import os
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Self

from dsec_events.errors import InvalidRequest

MAX_PATTERN_NAMES = 32
MAX_LINKS = 40
_ANY_FOLDERS = "**"

Names = tuple[str, ...]


class Exclusions:
    """What is left to match of each pattern at some path. False if nothing there can match."""

    def __init__(self, patterns: Iterable[Names], only: "Exclusions | None" = None) -> None:
        """Given `only`, all that neither matches it nor leads to a match is excluded too."""
        self._only = None if only is None or only.match else only
        self._patterns: set[Names] = set()
        for names in patterns:
            self._patterns.add(names)
            while len(names) > 1 and names[0] == _ANY_FOLDERS:  # which may stand for none
                self._patterns.add(names := names[1:])

    @classmethod
    def parse(cls, patterns: Iterable[str]) -> Self:
        """Absolute paths, whose names may be the shell's globs, or `**` for any folders."""
        return cls(map(_names, patterns))

    def and_all_but(self, patterns: Iterable[str]) -> "Exclusions":
        return Exclusions(self._patterns, Exclusions(_names(each, "include") for each in patterns))

    def __bool__(self) -> bool:
        return bool(self._patterns) or self.on_the_way

    def __or__(self, other: "Exclusions") -> "Exclusions":
        """`other` gives only its patterns."""
        return Exclusions(self._patterns | other._patterns, self._only)

    @property
    def match(self) -> bool:
        """This very path is excluded, and with it all that is below."""
        return () in self._patterns or (self._only is not None and not self._only)

    @property
    def on_the_way(self) -> bool:
        """This path is not included itself, though some below it may be."""
        return self._only is not None

    def enter(self, name: bytes) -> "Exclusions":
        if not self or self.match:
            return self
        text = os.fsdecode(name)
        deeper = [names for names in self._patterns if names[0] == _ANY_FOLDERS]
        # Equality too, so that a real name with brackets in it needs no quoting.
        deeper += (n[1:] for n in self._patterns if text == n[0] or fnmatchcase(text, n[0]))
        return Exclusions(deeper, None if self._only is None else self._only.enter(name))

    def through(self, link_at: Callable[[Names], str | None]) -> "Exclusions":
        """Add where each pattern leads, if a folder in it is a link, as /bin often is."""
        led = {_resolve(names, link_at) for names in self._patterns}
        only = None if self._only is None else self._only.through(link_at)
        return Exclusions(self._patterns | led, only)


def _resolve(pattern: Names, link_at: Callable[[Names], str | None]) -> Names:
    done: Names = ()
    rest, links = pattern, 0
    while len(rest) > 1:
        name, rest = rest[0], rest[1:]
        if name == "..":
            done = done[:-1]
        elif (target := link_at((*done, name))) is None:
            done = (*done, name)
        elif (links := links + 1) > MAX_LINKS:
            return pattern
        else:
            done, rest = () if target.startswith("/") else done, _split(target) + rest
    return done + rest


def _split(path: str) -> Names:
    return tuple(name for name in path.split("/") if name not in ("", "."))


def _names(pattern: str, verb: str = "exclude") -> Names:
    names = _split(pattern)
    if not pattern.startswith("/"):
        fault = "is not an absolute path; for a name anywhere, begin it with /**/"
    elif ".." in names:
        fault = "has '..' in it"
    elif len(names) > MAX_PATTERN_NAMES:
        fault = f"has over {MAX_PATTERN_NAMES} levels"
    else:
        return names
    raise InvalidRequest(f"cannot {verb} {pattern[:200]!r}, which {fault}")
