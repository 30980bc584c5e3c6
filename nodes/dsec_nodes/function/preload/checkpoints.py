"""A node's cache of checkpoints."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field

from dsec_nodes.function.preload.checkpoint import Checkpoint

MAX_BYTES = 1 << 30
MIN_BYTES = 4 << 20
"""What a checkpoint counts as at least, which bounds their number."""
ROTATION = 8
"""Like calls take turns among this many checkpoints, as each has one hash seed and one layout."""
MAX_CALLS = 256
"""A checkpoint is replaced after this many calls, which spreads the cost of making it."""
UNUSED_SECONDS = 300.0
MAX_WAIT_SECONDS = 60.0
"""For another sandbox, which may be paused, to make a checkpoint. Then the call runs cold."""

Make = Callable[[], Awaitable[Checkpoint | None]]


@dataclass(slots=True)
class _Entry:
    """One checkpoint, which the first of its calls makes."""

    calls: int = 0
    making: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_made: bool = False
    checkpoint: Checkpoint | None = None

    @property
    def size(self) -> int:
        return max(self.checkpoint.size if self.checkpoint else 0, MIN_BYTES)


@dataclass(slots=True)
class _Rotation:
    """The checkpoints of one key."""

    project: str
    used_at: float = 0.0
    entries: deque[_Entry] = field(default_factory=lambda: deque([_Entry()]))
    """The least recently used first."""
    missing: int = field(default_factory=lambda: ROTATION - 1)
    """How many more it may add."""
    is_warm: bool = False
    """Whether the first one could be made."""

    def take_turn(self) -> _Entry:
        if self.missing and self.entries[0].calls:
            self.missing -= 1
            entry = _Entry()
        elif (entry := self.entries.popleft()).calls >= MAX_CALLS:
            entry = _Entry()
            self.missing = ROTATION - 1 - len(self.entries)  # there may be room again
        entry.calls += 1
        self.entries.append(entry)
        return entry


class Checkpoints:
    """When it is full, the project that holds the most loses some, the least recently used first.

    Its keys lose their last checkpoints only once none has several.
    """

    def __init__(self) -> None:
        self._rotations: dict[Hashable, _Rotation] = {}

    async def get(self, project: str, key: Hashable, make: Make) -> Checkpoint | None:
        """The checkpoint for one call, or `None` if it must run cold."""
        if (rotation := self._rotations.get((project, key))) is None:
            rotation = self._rotations[project, key] = _Rotation(project)
        rotation.used_at = time.monotonic()
        if not rotation.is_warm:
            if await self._made(rotation.entries[0], make) is None:
                return None
            rotation.is_warm = True
        return await self._made(rotation.take_turn(), make)

    def drain(self) -> None:
        """Drop those that no call has used for a while."""
        before = time.monotonic() - UNUSED_SECONDS
        self._rotations = {k: each for k, each in self._rotations.items() if each.used_at > before}

    async def _made(self, entry: _Entry, make: Make) -> Checkpoint | None:
        """One caller makes what is missing while others wait. If it fails, the next one tries."""
        if not entry.is_made:
            with suppress(TimeoutError):
                async with asyncio.timeout(MAX_WAIT_SECONDS) as waiting, entry.making:
                    waiting.reschedule(None)
                    try:
                        if not entry.is_made:
                            entry.checkpoint, entry.is_made = await make(), True
                    finally:
                        self._evict()
        return entry.checkpoint

    def _evict(self) -> None:
        held: Counter[str] = Counter()
        for rotation in self._rotations.values():
            held[rotation.project] += sum(entry.size for entry in rotation.entries)
        while held.total() > MAX_BYTES:
            [(project, _)] = held.most_common(1)
            key, rotation = min(
                (item for item in self._rotations.items() if item[1].project == project),
                key=lambda item: (len(item[1].entries) == 1, item[1].used_at),
            )
            held[project] -= rotation.entries[0].size
            rotation.missing = 0
            if len(rotation.entries) > 1:
                rotation.entries.popleft()
            else:
                del self._rotations[key]
