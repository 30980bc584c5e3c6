"""Takes secrets out of what is recorded, and puts them back for the caller. No I/O.

Masked bytes keep their length, so every offset stays true. Beside them goes a table of runs: where
each lies, and which part of which secret it was. The table tells nothing without the secrets.
"""

import re
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, count
from typing import Self
from urllib.parse import unquote

from dsec_events.masking.keys import MARK, could_be_key, credentials_in, placeholder
from dsec_events.masking.shared import Place, untagged

MIN_MASKED_BYTES = 4
"""A shorter secret is not masked: the text around it would give it away, and be ruined too."""
PART = ":part"
"""Follows a secret's name in the placeholder of a token or a password inside its value."""
OF_LAYER = "layer:"
"""Precedes the name of a secret that a layer's files hold."""
ESCAPED_MARK = placeholder("")
"""Stands for a `MARK` that the text had by itself, which must not become a secret's value."""

RUN = struct.Struct("<QII")
"""A run's offset, its length, and its offset in the values, joined in the order of `secrets`."""
DECODED_ORIGIN = 1 << 30
"""Added to the last of these for a URL's password without its percent-encoding."""
LAYER_ORIGIN = 1 << 31
"""Where the values of the layers' secrets start, apart from the others, which may grow."""


class Mask:
    """Masks and unmasks the secrets of one sandbox."""

    def __init__(
        self,
        secrets: Mapping[str, str],
        inherited: Iterable[tuple[str, str]] = (),
        passed: Iterable[tuple[str, str]] = (),
        of_layers: Iterable[tuple[str, str]] = (),
        shared: Iterable[Place] = (),
    ) -> None:
        self.secrets = (*inherited, *sorted(secrets.items()), *passed)
        """Inherited ones first and commands' keys last, so that older tables stay valid."""
        whole = list(_joined(self.secrets, 0))
        parts = (part for each in whole for part in _parts(*each))
        below = _joined(_layer_names(of_layers), LAYER_ORIGIN)
        others = sorted(shared, key=lambda place: not place[0].startswith(OF_LAYER))
        self._set_places([*others, *below, *parts, *whole])

    @classmethod
    def of_places(cls, places: Iterable[Place]) -> Self:
        """A mask with some of another one's `places`, which undoes what that did to those."""
        mask = cls({})
        mask._set_places(list(places))
        return mask

    def _set_places(self, places: list[Place]) -> None:
        self._names: dict[bytes, str] = {}
        self._origins: dict[bytes, int] = {}
        self.places = places
        """The name, value and origin of all that is masked. Of equal values, the last is used."""
        for name, value, origin in self.places:
            if len(value) >= MIN_MASKED_BYTES:
                self._names[value], self._origins[value] = name, origin
        self._by_origin = sorted((origin, len(value), value) for _, value, origin in self.places)
        values = sorted(self._names, key=len, reverse=True)  # of two that begin alike, the longer
        self._pattern = re.compile(b"|".join(map(re.escape, values)) or b"(?!)")
        self._longest = len(values[0]) if values else 1

    @property
    def values(self) -> list[bytes]:
        """The secrets' values that are long enough to be masked."""
        return list(self._names)

    def name_of(self, value: bytes) -> str:
        """The name of one of `values`, as its first sandbox knew it."""
        name = untagged(self._names[value])
        return name.removeprefix(OF_LAYER).rpartition(".")[2] if name.startswith(OF_LAYER) else name

    def finds(self, data: bytes) -> bool:
        return any(value in data for value in self._names)

    def text(self, text: str) -> str:
        """Replace each secret by a placeholder. This is for text, whose length may change."""
        data = text.encode(errors="surrogateescape")
        data = self._pattern.sub(lambda found: f"{MARK}{self._names[found[0]]}]".encode(), data)
        return data.decode(errors="surrogateescape")

    def exact_text(self, text: str) -> str:
        """Like `text`, for one that a workload wrote and will get back."""
        data = text.encode(errors="surrogateescape")
        between = (part.decode(errors="surrogateescape") for part in self._pattern.split(data))
        marks = [*(placeholder(self._names[value]) for value in self._pattern.findall(data)), ""]
        pairs = zip(between, marks, strict=True)
        return "".join(part.replace(MARK, ESCAPED_MARK) + mark for part, mark in pairs)

    def unmask_text(self, text: str) -> str:
        """Undo `text`. It also fills in placeholders that were there before."""
        return self._unmask_text(text, {})

    def unmask_exact_text(self, text: str) -> str:
        return self._unmask_text(text, {ESCAPED_MARK: MARK})

    def _unmask_text(self, text: str, escapes: dict[str, str]) -> str:
        if MARK not in text:
            return text
        values = {placeholder(name): value.decode() for name, value, _ in self.places} | escapes
        pattern = "|".join(map(re.escape, values)) or "(?!)"
        return re.sub(pattern, lambda found: values[found[0]], text)

    def cut_text(self, text: str) -> str:
        """Like `text`, for one whose end was cut off, perhaps in the middle of a secret."""
        data = self.text(text).encode(errors="surrogateescape")
        for start, length, _ in self.partial_matches(data, len(data)):
            data = data[:start] + b"*" * length
        return data.decode(errors="surrogateescape")

    def mask_chunks(
        self, chunks: Iterable[bytes], offset: int = 0
    ) -> Iterator[tuple[bytes, bytes]]:
        """Mask a stream of chunks, and yield each masked part with its part of the table."""
        rest = b""
        for chunk in chunks:
            rest += chunk
            masked, table = self._cover(rest, offset, len(rest) - self._longest + 1)
            rest, offset = rest[len(masked) :], offset + len(masked)
            yield masked, table
        yield self._cover(rest, offset, len(rest))

    def partial_matches(self, data: bytes, cut: int) -> list[tuple[int, int, int]]:
        """The runs for the pieces of secrets on both sides of a `cut` where bytes were dropped."""
        before = after = (0, 0)
        for value, origin in self._origins.items():
            view = memoryview(value)
            for size in range(MIN_MASKED_BYTES, len(value) + 1):
                if data.endswith(view[:size], 0, cut):
                    before = max(before, (size, origin))
                if data.startswith(view[-size:], cut):
                    after = max(after, (size, origin + len(value) - size))
        return [run for run in ((cut - before[0], *before), (cut, *after)) if run[1]]

    def unmask(
        self, masked: bytes, offset: int, runs: int, read: Callable[[int, int], bytes]
    ) -> bytes:
        """Restore the bytes from `offset`. `read(offset, length)` reads a table of so many runs."""

        def start_of(index: int) -> int:
            return int(RUN.unpack(read(index * RUN.size, RUN.size))[0])

        data, end = bytearray(masked), offset + len(masked)
        first = max(bisect_right(range(runs), offset, key=start_of) - 1, 0)
        last = bisect_right(range(runs), end, key=start_of)
        table = read(first * RUN.size, (last - first) * RUN.size)
        for start, length, origin in RUN.iter_unpack(table):
            if (low := max(start, offset)) < (high := min(start + length, end)):
                data[low - offset : high - offset] = self._bytes_at(
                    origin + low - start, high - low
                )
        return bytes(data)

    def can_unmask(self, table: bytes) -> bool:
        """Whether it has the values of all the runs in a table."""
        runs = RUN.iter_unpack(table)
        return all(self._bytes_at(origin, size) != b"*" * size for _, size, origin in runs)

    def _bytes_at(self, origin: int, size: int) -> bytes:
        """The bytes of a run. They stay masked if no value has them."""
        after = bisect_right(self._by_origin, origin, key=lambda place: place[0])
        for index in reversed(range(after)):
            start, length, value = self._by_origin[index]
            if origin + size <= start + length:
                return value[origin - start : origin - start + size]
        return b"*" * size

    def _cover(self, data: bytes, offset: int, limit: int) -> tuple[bytes, bytes]:
        """Mask the secrets that begin before `limit`. A later one may go on in the next chunk."""
        masked, table, end = bytearray(data), bytearray(), max(limit, 0)
        for found in self._pattern.finditer(data):
            start, stop = found.span()
            if start >= limit:
                break
            masked[start:stop] = b"*" * (stop - start)
            table += RUN.pack(offset + start, stop - start, self._origins[found[0]])
            end = max(end, stop)
        return bytes(masked[:end]), bytes(table)


def shared_name(service: str, name: str) -> str:
    """What a composition calls a member's secret: `SERVICE.NAME`, or `layer:SERVICE.NAME`."""
    return f"{OF_LAYER * name.startswith(OF_LAYER)}{service}.{name.removeprefix(OF_LAYER)}"


def _joined(secrets: Iterable[tuple[str, str]], origin: int) -> Iterator[Place]:
    """Yield each name and value with its origin, as if the values were joined from `origin` on."""
    for name, text in secrets:
        yield name, (value := text.encode()), origin
        origin += len(value)


def _parts(name: str, value: bytes, origin: int) -> Iterator[Place]:
    """Yield the tokens and passwords inside a value, which a program may print on their own."""
    text = value.decode()
    for number, (index, part) in enumerate(credentials_in(text), start=1):
        label = f"{name}{PART}{number if number > 1 else ''}"
        start = origin + len(text[:index].encode())
        yield label, part.encode(), start
        if (decoded := unquote(part)) != part and could_be_key(decoded):
            yield f"{label}:decoded", decoded.encode(), DECODED_ORIGIN + start


def _layer_names(secrets: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Give each distinct value a name of its own. A name's second value is NAME_2."""
    named: dict[str, str] = {}
    for name, value in secrets:
        if value not in named.values():
            labels = chain([name], (f"{name}_{n}" for n in count(2)))
            named[next(label for label in labels if label not in named)] = value
    return [(OF_LAYER + name, value) for name, value in named.items()]


NO_MASK = Mask({})
