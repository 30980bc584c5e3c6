"""Shares a node's disk among its sandboxes' sparse disks, and notices when it fails one of them.

Each sandbox has a limit that is fixed at its start and does not depend on its neighbours. Only at
that limit does its file system refuse writes, so `ENOSPC` is always its own result. The limits can
add up to more than the disk has: when it runs short, the sandboxes that hold the most are evicted,
and have no result. If the disk fills all the same, neither has a sandbox that writes meanwhile.
"""

import asyncio
import logging
import os
import stat
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from dsec_events.model.errors import Error, Unavailable
from dsec_layers.limits import SANDBOX_FLOOR, LogReserve
from dsec_nodes.backend import Disk
from dsec_nodes.host.kernel_log import KernelLog
from dsec_nodes.isolation.disk import MIN_HOST_FREE_MB

logger = logging.getLogger(__name__)

SHARES = 3
"""Shares of the pool: one for a sandbox, one for its stored snapshot, one for its neighbours."""
MAX_GUARANTEED_BYTES = 1 << 30
GUARANTEED_FRACTION = 1 / 16
"""The lowest limit is the smaller of that many bytes and this fraction of the host's disk."""
FULL_BYTES = 4 << 20
"""With less than this free, writes to the host's disk are taken to fail."""
RUNAWAY_SHARES = 2
"""A sandbox that evades its limit is a runaway beyond this many shares. Its commands are killed."""
SLACK_BYTES = 8 << 20
RELEASE_SECONDS = 3.0
"""For so long an evicted sandbox's space counts as free, though the kernel may still hold it."""
EVICTED = "its node's disk was short of space, and it held the most"
MIN_GAP_SECONDS = 0.02
MAX_GAP_SECONDS = 2.0
"""The longest gap between two measurements of all sandboxes' disks."""
HOST_GAP_SECONDS = 0.1
"""The longest gap between two measurements of the host's free space."""
_FASTEST_BYTES_PER_SECOND = 8 << 30
_MAX_TIME_FRACTION = 0.03
_AT_REST_TIME_FRACTION = 0.003
_AT_REST_UNTIL = 15 / 16
"""Disks that did not grow are measured seldom, until the host has this much of that space left."""
_MEASURED_AT_ONCE = 128
_MIN_DISCARD_BYTES = 1 << 20
_FILE_CLOCK_SECONDS = 0.02
_FAILED = stat.S_ISVTX
"""The mode bit that marks a disk file that lost a write. Setting it needs no free space."""


class Baseline(Struct, frozen=True, gc=False):
    """The node's pool of disk space and the kernel log's position when a sandbox started."""

    pool_bytes: int
    log_position: int


@dataclass(slots=True, eq=False)
class _Usage:
    """One sandbox's disk, with its limit and its latest measurement."""

    disk: Disk
    baseline: Baseline
    share: int
    """The most that the node lets one sandbox hold, as of this one's start."""
    limit: int | None
    """None if its whole disk fits in its `share`."""
    kept: int = 0
    """What a volume held before this use. It is outside the pool, and no other field counts it."""
    limit_is_set: bool = False
    discards: bool = False
    used: int = 0
    allocated: int = 0
    runaway_extent: int | None = None
    """`held + allocated` when it was found to be a runaway."""
    evicted: bool = False
    change: asyncio.Task[None] | None = None
    failure: str | None = None

    @property
    def held(self) -> int:
        return max(self.used, self.allocated)

    @property
    def is_runaway(self) -> bool:
        """Whether it evaded its limit: by inodes, a guest's own disk, or unfreed blocks."""
        return self.held > RUNAWAY_SHARES * self.share


class DiskSpace:
    """Sets each sandbox's limit. The pool is the disk space that sandboxes can have in all."""

    def __init__(self, folder: Path, log: LogReserve, evict: Callable[[str, str], bool]) -> None:
        """`evict` ends the sandbox of that name, for that reason, and says whether it could."""
        self._folder = folder
        self._evict = evict
        reserve, least = log.bytes_on(folder), MIN_HOST_FREE_MB << 20
        self._kept_free = max(least, int(reserve * SANDBOX_FLOOR))
        self._evict_below = max(least, reserve) + 2 * SLACK_BYTES
        """Just above the free space at which the node refuses new sandboxes, such as graders."""
        self._log = KernelLog()
        self._usages: dict[str, _Usage] = {}
        self._held = self._allocated = self._free = self._total = 0
        self._largest_pool = 0
        """It never shrinks, so nothing that sandboxes store lowers a later one's limit."""
        self._held_before_shortage = 0
        """`_held` when the disk was last not short."""
        self._full = False
        self._not_full_at = 0.0
        self._evicted_at, self._space_at_eviction = -RELEASE_SECONDS, 0
        self._changed = asyncio.Event()

    async def add(
        self,
        name: str,
        disk: Disk,
        size_mb: int,
        baseline: Baseline | None,
        *,
        fresh: bool,
        is_kept: bool = False,
    ) -> Baseline:
        """Watch a disk. One that an earlier agent watched comes with the baseline from then.

        One that `is_kept` outlives its users, so only what it gains from now on counts.
        """
        self._measure_host()
        baseline = baseline or Baseline(self._largest_pool, self._log.position)
        self._largest_pool = max(self._largest_pool, baseline.pool_bytes)
        guaranteed = min(int(self._total * GUARANTEED_FRACTION), MAX_GUARANTEED_BYTES)
        share, size = max(baseline.pool_bytes // SHARES, guaranteed), size_mb << 20
        kept = 0
        if is_kept:
            kept = (file := os.stat(disk.file)).st_blocks << 9
            if fresh and file.st_mode & _FAILED:  # those who lost the write have been told
                os.chmod(disk.file, stat.S_IMODE(file.st_mode) & ~_FAILED)
            size -= kept
        usage = _Usage(disk, baseline, share, share if share < size else None, kept)
        if fresh:
            self._require_space(min(share, size))
            usage.limit_is_set = usage.limit is None
        else:
            self._measure(usage)
            self._held_before_shortage += usage.held
        self._usages[name] = usage
        if not fresh or len(self._usages) == 1:
            self._changed.set()
        if fresh and not usage.limit_is_set:
            await _ignore_failure(self._set_limit(usage))
        return baseline

    def limit_mb(self, name: str) -> int | None:
        """The sandbox's limit, if that is less than its `disk_mb`."""
        limit = self._usages[name].limit
        return None if limit is None else limit >> 20

    def remove(self, name: str) -> None:
        if usage := self._usages.pop(name, None):
            self._held -= usage.held
            self._allocated -= usage.allocated
            if usage.change is not None:
                usage.change.cancel()

    def failure(self, name: str) -> str | None:
        """How the host's disk has failed this sandbox, if it ever has."""
        if (usage := self._usages.get(name)) is None:
            return None
        self._measure_host()
        if self._full:
            self._fail_if_written(usage)
        if usage.failure is None and (device := usage.disk.loop_device) is not None:
            kind = self._log.failure_after(device, usage.baseline.log_position)
            if kind is not None:
                self._fail(usage, f"the kernel reported: {kind}")
        return usage.failure

    async def run(self) -> NoReturn:
        due = earliest = rest_until = least_spare = 0.0
        while True:
            if not self._usages:
                await self._changed.wait()
            self._measure_host()
            next_round = max(due, rest_until) if self._spare > least_spare else due
            if (began := time.monotonic()) >= (earliest if self._changed.is_set() else next_round):
                self._changed.clear()
                held, cost = self._held, await self._enforce_limits()
                earliest = began + cost / _MAX_TIME_FRACTION
                seconds_left = (self._pool - self._held) / SHARES / _FASTEST_BYTES_PER_SECOND
                due = max(began + min(seconds_left, MAX_GAP_SECONDS), earliest)
                rest = cost / _AT_REST_TIME_FRACTION
                rest_until = began + rest if self._held <= held and rest > MAX_GAP_SECONDS else 0.0
                least_spare = max(self._spare * _AT_REST_UNTIL, 0)
            gap = min(max(due, rest_until) - time.monotonic(), HOST_GAP_SECONDS)
            await asyncio.sleep(max(gap, MIN_GAP_SECONDS))

    def close(self) -> None:
        self._log.close()

    @property
    def _pool(self) -> int:
        return self._free + self._allocated - self._kept_free

    @property
    def _spare(self) -> int:
        """The host's free space beyond what sandboxes have yet to write out, and a margin."""
        return self._free + self._allocated - self._held - self._evict_below

    def _require_space(self, limit: int) -> None:
        """Refuse a sandbox that could get itself evicted with no neighbour at all."""
        if limit > (space := self._free + self._allocated - self._evict_below):
            raise Unavailable(
                f"{self._folder} has {max(space, 0) >> 20} MiB for sandboxes, and could not hold "
                f"the {limit >> 20} MiB of this one; make room there, or lower `disk_mb`"
            )

    def _measure_host(self) -> None:
        self._log.catch_up()
        now, space = time.time(), os.statvfs(self._folder)
        self._free, self._total = space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize
        self._largest_pool = max(self._largest_pool, self._free - self._kept_free)
        was_full, self._full = self._full, self._free < FULL_BYTES
        if self._full:
            return
        if was_full:
            for usage in self._usages.values():
                self._fail_if_written(usage)
        self._not_full_at = now

    def _fail_if_written(self, usage: _Usage) -> None:
        """Fail a disk written to while the host's was full. Failed writes update mtime too."""
        with suppress(FileNotFoundError):  # it is ending
            if os.stat(usage.disk.file).st_mtime > self._not_full_at - _FILE_CLOCK_SECONDS:
                self._fail(usage, "it was full")

    def _fail(self, usage: _Usage, how: str) -> None:
        if usage.failure is None:
            usage.failure = (
                f"the node's disk, which holds {self._folder}, failed under the sandbox ({how}), "
                "so its files cannot be trusted. Create a new sandbox"
            )
            with suppress(OSError):
                os.chmod(usage.disk.file, stat.S_IMODE(os.stat(usage.disk.file).st_mode) | _FAILED)

    async def _enforce_limits(self) -> float:
        """Measure all disks, and act on what they hold. Returns the CPU time that it took."""
        usages, cost, began = list(self._usages.items()), 0.0, time.thread_time()
        for number, (name, usage) in enumerate(usages, start=1):
            if self._usages.get(name) is usage:
                self._measure(usage)
                if self._full:
                    self._fail_if_written(usage)
            if number % _MEASURED_AT_ONCE == 0:
                cost += time.thread_time() - began
                await asyncio.sleep(0)
                began = time.thread_time()
        self._measure_host()
        self._evict_if_short()
        crowded = self._held > self._pool // SHARES
        for name, usage in self._usages.items():
            if usage.evicted or (usage.change is not None and not usage.change.done()):
                continue
            if not usage.limit_is_set:
                change = self._set_limit(usage)
            elif crowded and not usage.discards and usage.held > usage.used + _MIN_DISCARD_BYTES:
                change = self._start_discarding(usage)
            elif self._is_growing_runaway(usage):
                logger.warning("killing the commands of %s, which is filling the disk", name)
                change = usage.disk.kill_workload()
            else:
                continue
            usage.change = asyncio.create_task(_ignore_failure(change))
        return cost + time.thread_time() - began

    def _evict_if_short(self) -> None:
        """If sandboxes have grown while the disk is short, evict those that hold the most.

        A runaway stays: its commands are killed, and that is its own result.
        """
        remaining = {name: usage for name, usage in self._usages.items() if not usage.evicted}
        space, now = self._free + self._allocated, time.monotonic()
        if now < self._evicted_at + RELEASE_SECONDS:
            space = max(space, self._space_at_eviction)
        held = sum(usage.held for usage in remaining.values())
        if space - held >= self._evict_below:
            self._held_before_shortage = held
            return
        most = max(space - self._evict_below, self._held_before_shortage + SLACK_BYTES)
        for name, usage in sorted(remaining.items(), key=lambda each: -each[1].held):
            if held <= most:
                return
            if usage.is_runaway:
                held -= usage.held - RUNAWAY_SHARES * usage.share
            elif self._evict(name, EVICTED):
                logger.warning("evicted %s, which held the most of a disk that is short", name)
                usage.evicted, held = True, held - usage.held
                self._evicted_at, self._space_at_eviction = now, space

    def _measure(self, usage: _Usage) -> None:
        with suppress(OSError):  # it is ending
            file = os.stat(usage.disk.file)
            used, allocated = usage.disk.used_bytes(), file.st_blocks << 9
            used, allocated = max(used - usage.kept, 0), max(allocated - usage.kept, 0)
            self._held += max(used, allocated) - usage.held
            self._allocated += allocated - usage.allocated
            usage.used, usage.allocated = used, allocated
            if file.st_mode & _FAILED:
                self._fail(usage, "as an earlier agent found")

    def _is_growing_runaway(self, usage: _Usage) -> bool:
        """Whether a runaway has grown since it was last found to be one."""
        if not usage.is_runaway:
            usage.runaway_extent = None
            return False
        extent = usage.held + usage.allocated
        grew = usage.runaway_extent is not None and extent > usage.runaway_extent + SLACK_BYTES
        if grew or usage.runaway_extent is None:
            usage.runaway_extent = extent
        return grew

    async def _set_limit(self, usage: _Usage) -> None:
        await usage.disk.limit(None if usage.limit is None else usage.kept + usage.limit)
        usage.limit_is_set = True

    async def _start_discarding(self, usage: _Usage) -> None:
        await usage.disk.start_discarding()
        usage.discards = True


async def _ignore_failure(change: Awaitable[None]) -> None:
    with suppress(OSError, Error):  # the sandbox is ending or asleep; the next round tries again
        await change
