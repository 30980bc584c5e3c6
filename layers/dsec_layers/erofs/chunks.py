"""Chooses how a sparse file is stored.

EROFS cuts such a file into chunks of one size, and keeps a map with 4 bytes for each. A chunk with
no data takes no more than that, and any other is stored whole. Small chunks make the map large, and
large ones store zeros, so each file gets the size that costs least.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from dsec_layers.erofs import format as erofs
from dsec_layers.erofs.nodes import Ranges

_MAP_PART = 1 << 16  # chunks


class Chunks(NamedTuple):
    shift: int
    total: int
    spans: Ranges
    """The parts of the file that are stored, one after the other: whole chunks, but for its end."""

    @property
    def map_bytes(self) -> int:
        return self.total * erofs.CHUNK.size

    @property
    def stored_bytes(self) -> int:
        return sum(end - start for start, end in self.spans)

    def encode_map(self, block: int) -> Iterator[bytes]:
        """The map in parts, for spans that are stored from this block on."""
        chunk_bytes, done = erofs.BLOCK_BYTES << self.shift, 0
        for start, end in self.spans:
            yield from _nulls(start // chunk_bytes - done)
            blocks = (end - start) // erofs.BLOCK_BYTES
            yield from map(erofs.CHUNK.pack, range(block, block + blocks, 1 << self.shift))
            block, done = block + blocks, -(-end // chunk_bytes)
        yield from _nulls(self.total - done)


def choose_chunks(size: int, ranges: Ranges, check: Callable[[], None]) -> Chunks | None:
    """`None` if the file takes no more room with its holes stored as zeros."""
    if not size or (len(ranges) == 1 and ranges[0] == (0, size)):
        return None
    end = erofs.round_up(size, erofs.BLOCK_BYTES)
    best, least = None, end
    for shift in range(erofs.MAX_CHUNK_SHIFT + 1):
        chunk_bytes = erofs.BLOCK_BYTES << shift
        ranges = _widen(ranges, chunk_bytes, end, check)
        chunks = Chunks(shift, -(-size // chunk_bytes), ranges)
        if (stored := chunks.stored_bytes) >= least:  # and it only grows
            break
        if stored + chunks.map_bytes < least:
            best, least = chunks, stored + chunks.map_bytes
    return best


def _widen(ranges: Ranges, unit: int, limit: int, check: Callable[[], None]) -> Ranges:
    spans: list[tuple[int, int]] = []
    for start, end in ranges:
        check()
        start -= start % unit
        if spans and spans[-1][1] >= start:
            start = spans.pop()[0]
        spans.append((start, min(erofs.round_up(end, unit), limit)))
    return spans


def _nulls(count: int) -> Iterator[bytes]:
    for done in range(0, count, _MAP_PART):
        yield erofs.NULL_CHUNK * min(count - done, _MAP_PART)
