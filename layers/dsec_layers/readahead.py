"""Guesses which chunks of a layer will be read next, so that they are fetched before they are."""

from collections.abc import Iterable
from itertools import groupby

GROUP = 4
"""Neighbours are fetched in aligned groups of this many chunks, which share a request."""
MARGIN = 2
"""How many chunks on each side of a read are fetched, at least."""
STREAK = 8
"""A reader is sequential after this many consecutive chunks."""
MAX_AHEAD = 32
_MAX_STREAKS = 64


class ReadAhead:
    """The guesses for one layer.

    A layer's files are in the order of their paths. So beside a chunk lie the rest of its file and
    the file's siblings, which a program that imports a package or includes a header reads next.
    """

    def __init__(self, chunks: int) -> None:
        self._chunks = chunks
        self.recorded: frozenset[int] = frozenset()
        """The chunks of the prefetch record, which knows better what is read beside them."""
        self._streaks: dict[int, int] = {}
        """For each recently read chunk, the length of the sequential run that ends with it."""

    def after(self, index: int) -> range:
        """Note that a chunk is being read, and return those to fetch."""
        if index in self._streaks:
            return range(0)
        streak = self._streaks[index] = self._streaks.get(index - 1, 0) + 1
        if len(self._streaks) > _MAX_STREAKS:
            del self._streaks[next(iter(self._streaks))]
        if index in self.recorded:
            return range(0)
        ahead = min(streak // 2, MAX_AHEAD) if streak % STREAK == 0 else MARGIN
        start, stop = max(index - MARGIN, 0), index + ahead
        return range(start - start % GROUP, min(stop - stop % GROUP + GROUP, self._chunks))


def in_runs(chunks: Iterable[int], length: int) -> list[int]:
    """Reorder a record's chunks into consecutive runs, so that fewer requests fetch them.

    A run has up to `length` chunks, and takes the place of the one that was read first.
    """
    rank = {chunk: place for place, chunk in enumerate(chunks)}
    runs = []
    for _, consecutive in groupby(enumerate(sorted(rank)), lambda each: each[1] - each[0]):
        run = [chunk for _, chunk in consecutive]
        runs += [run[at : at + length] for at in range(0, len(run), length)]
    runs.sort(key=lambda run: min(rank[chunk] for chunk in run))
    return [chunk for run in runs for chunk in run]
