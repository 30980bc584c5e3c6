"""Meters each sandbox's CPU and memory use. The kernel totals CPU time, but memory is sampled.

A sample holds until the next. They come fast after a call begins or ends, when memory is most
likely to change, and ever more slowly from then on.
"""

import asyncio
import heapq
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NoReturn, cast

import msgspec
from msgspec.structs import astuple

from dsec_events.files.private import write_private
from dsec_events.model.errors import Error
from dsec_events.model.events import Metered, Reading
from dsec_events.model.spec import MAX_AMOUNT, Usage
from dsec_nodes.agent.local_sandbox import LocalSandbox

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.1
MAX_PER_TICK = 100
"""The most samples in one tick. On a busy node they get further apart, and cost no more."""
BUSY_SECONDS = 1.0
IDLE_SECONDS = 15.0
"""The longest gaps between samples, with and without a call under way."""
MAX_IDLE_PER_SECOND = 100
"""The most samples a second of sandboxes that have been idle for long. Their gaps grow instead."""
BACKOFF = 0.25
"""Below those limits, a gap is this fraction of the time since a call began or ended."""
ROUND_SECONDS = 10.0
READING_SECONDS = 300.0
"""A live sandbox's usage is logged once it is a round old, and then at least this often."""
MAX_PER_ROUND = 500
"""The most readings in one round, which is enough for 14,500 sandboxes."""


_Figure = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
"""Bounded, so that a damaged file can put nothing in an event that JSON cannot carry."""


class Meter(msgspec.Struct, array_like=True, gc=False):
    """One sandbox's totals up to the time `at`. Resuming an old copy counts nothing twice."""

    began: _Figure
    at: _Figure
    memory_mb: _Figure | None = None
    paused: bool = False
    cpu_seconds: _Figure = 0.0
    peak_memory_mb: _Figure = 0.0
    memory_mb_seconds: _Figure = 0.0
    paused_seconds: _Figure = 0.0
    paused_memory_mb_seconds: _Figure = 0.0

    def sample(self, now: float, memory_mb: float, paused: bool) -> None:
        """Add the time since the last sample.

        The first sample also stands for the time before it.
        """
        seconds = max(now - self.at, 0.0)
        held = memory_mb if self.memory_mb is None else self.memory_mb
        if self.paused:
            self.paused_seconds += seconds
            self.paused_memory_mb_seconds += held * seconds
        else:
            self.memory_mb_seconds += held * seconds
        self.at, self.memory_mb, self.paused = now, memory_mb, paused

    def total(self, now: float, counted: Usage) -> Usage:
        """Combine the samples with the backend's counters, which are zero if it is broken."""
        self.cpu_seconds = max(self.cpu_seconds, counted.cpu_seconds)
        self.peak_memory_mb = max(self.peak_memory_mb, counted.peak_memory_mb)
        held = self.peak_memory_mb if self.memory_mb is None else self.memory_mb
        self.sample(now, held, self.paused)
        figures = (
            round(self.cpu_seconds, 6),
            round(self.peak_memory_mb, 3),
            round(counted.memory_mb_seconds or self.memory_mb_seconds, 4),
            round(self.paused_seconds, 3),
            round(self.paused_memory_mb_seconds, 3),
        )
        # One figure out of bounds would have the whole message disregarded, with others' reports.
        return Usage(*(min(figure, MAX_AMOUNT) for figure in figures))


class _Saved(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    meters: dict[str, Meter]


@dataclass(slots=True, eq=False)
class _Tracked:
    """A meter, and when its next sample and its next reading are due."""

    meter: Meter
    reading_due: float
    changed_at: float
    sample_due: float = 0.0


class Meters:
    """The meters of a node. They use the host's clock, so the next agent resumes from the file."""

    def __init__(self, node: str, path: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self._node = node
        self._path = path
        self._clock = clock
        self._recovered = _load(path)
        self._tracked: dict[LocalSandbox, _Tracked] = {}
        self._queue: list[tuple[float, int, LocalSandbox]] = []
        self._sequence = itertools.count()

    def open(self, sandbox: LocalSandbox) -> None:
        now, began = self._clock(), sandbox.record.began
        meter = self._recovered.pop(sandbox.name, None)
        if meter is None or meter.began != began:  # another log's sandbox may have had its name
            meter = Meter(began, began)
        tracked = self._tracked[sandbox] = _Tracked(
            meter,
            reading_due=min(began, now) + ROUND_SECONDS,  # a reboot sets the clock back
            changed_at=now - BUSY_SECONDS / BACKOFF,  # nothing runs until a call comes
        )
        self._schedule(sandbox, tracked, now)

    def close(self, sandbox: LocalSandbox, counted: Usage) -> Usage:
        tracked = self._tracked.pop(sandbox, None)
        return counted if tracked is None else tracked.meter.total(self._clock(), counted)

    def sample_soon(self, sandbox: LocalSandbox) -> None:
        """Sample often from now on, as a call or a pause has begun or ended."""
        if (tracked := self._tracked.get(sandbox)) is None:
            return
        tracked.changed_at = now = self._clock()
        # A sample from this tick stays: it makes up for the short calls that no tick falls in.
        if now - tracked.meter.at > TICK_SECONDS or tracked.meter.paused != sandbox.paused:
            _sample(sandbox, tracked.meter, now)
        if tracked.sample_due > now:
            self._schedule(sandbox, tracked, now)

    def tick(self) -> None:
        now, budget = self._clock(), MAX_PER_TICK
        idle_gap = max(IDLE_SECONDS, len(self._tracked) / MAX_IDLE_PER_SECOND)
        while budget and self._queue and self._queue[0][0] <= now:
            due, _, sandbox = heapq.heappop(self._queue)
            tracked = self._tracked.get(sandbox)
            if tracked is None or tracked.sample_due != due:
                continue
            budget -= 1
            _sample(sandbox, tracked.meter, now)
            busy = sandbox.session is not None and sandbox.session.idle_since is None
            longest = BUSY_SECONDS if busy and not sandbox.paused else idle_gap
            gap = min((now - tracked.changed_at) * BACKOFF, longest)
            self._schedule(sandbox, tracked, now + max(gap, TICK_SECONDS / 2))

    def take_readings(self) -> list[Metered]:
        """Take the readings that are due, and save all meters."""
        now = self._clock()
        due = [each for each in self._tracked.items() if each[1].reading_due <= now]
        readings: defaultdict[str, list[Reading]] = defaultdict(list)
        for sandbox, tracked in heapq.nsmallest(MAX_PER_ROUND, due, lambda e: e[1].reading_due):
            tracked.reading_due = now + READING_SECONDS - ROUND_SECONDS
            assert sandbox.instance is not None
            ref = sandbox.ref
            with suppress(OSError, Error):  # it is ending, and its last report has its usage
                usage = tracked.meter.total(now, sandbox.instance.usage())
                readings[ref.project].append(cast(Reading, (ref.serial, *astuple(usage))))
        if self._tracked:
            self._save()
        return [Metered(project, self._node, tuple(some)) for project, some in readings.items()]

    async def keep_sampling(self) -> NoReturn:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.tick()

    async def keep_reporting(self, append: Callable[[list[Metered]], Awaitable[None]]) -> NoReturn:
        while True:
            await asyncio.sleep(ROUND_SECONDS)
            await append(self.take_readings())

    def _schedule(self, sandbox: LocalSandbox, tracked: _Tracked, due: float) -> None:
        tracked.sample_due = due
        heapq.heappush(self._queue, (due, next(self._sequence), sandbox))

    def _save(self) -> None:
        meters = {each.name: tracked.meter for each, tracked in self._tracked.items()}
        try:
            write_private(self._path, msgspec.msgpack.encode(_Saved(meters=meters)))
        except OSError as error:  # the next agent carries on from an older copy
            logger.warning("could not save the meters to %s: %s", self._path, error)


def _sample(sandbox: LocalSandbox, meter: Meter, now: float) -> None:
    if sandbox.pause is not None and sandbox.instance is not None:  # else it is ending
        with suppress(OSError):
            meter.sample(now, sandbox.instance.memory_mb(), sandbox.paused)


def _load(path: Path) -> dict[str, Meter]:
    try:
        return msgspec.msgpack.decode(path.read_bytes(), type=_Saved).meters
    except FileNotFoundError:
        return {}
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        logger.warning("estimating past memory use, as %s cannot be read: %s", path, error)
        return {}
