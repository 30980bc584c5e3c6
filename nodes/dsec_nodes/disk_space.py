"""Shares a node's disk among its sandboxes' sparse disks, and notices when it fails one of them.

A sandbox may hold a third of what the others leave. Past that, its own file system refuses its
writes, so the host's disk does not fill, and the sandbox that takes the most is refused first.
If something else fills the host's disk, a sandbox that writes meanwhile has no more results.

Many sandboxes together can outgrow the pool, as each is guaranteed some room. On a disk that also
holds the log, those that then grow into the log's reserve are evicted.
"""

import asyncio
import logging
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from msgspec import Struct

from dsec_events.errors import Error
from dsec_layers.limits import SANDBOX_FLOOR, LogReserve
from dsec_nodes.backend import Disk
from dsec_nodes.container.disk import MIN_HOST_FREE_MB
from dsec_nodes.kernel_log import KernelLog

logger = logging.getLogger(__name__)

PARTS = 3
"""Of the room: one for a sandbox, one for its snapshot in the store, and one for its neighbours."""
MAX_GUARANTEED_BYTES = 1 << 30
GUARANTEED_PART = 1 / 16
"""No sandbox is limited to less than this part of the host's disk, or that many bytes."""
FULL_BYTES = 4 << 20
"""With less than this free, writes to the host's disk are taken to fail."""
OVERDRAWN_PART = 7 / 8
"""Once sandboxes hold this much of the pool, one that still grows past its limit is killed."""
SLACK_BYTES = 8 << 20
RELEASE_SECONDS = 3.0
"""For so long an evicted sandbox's space counts as free, though the kernel may still hold it."""
EVICTED = "its node's disk was short, and what is left is kept for the log"
MIN_GAP_SECONDS = 0.02
MAX_GAP_SECONDS = 2.0
FULL_GAP_SECONDS = 0.1
"""Between two measurements of all disks; and at most between two of the host's free space."""
_FASTEST_BYTES_PER_SECOND = 8 << 30
_MAX_TIME_PART = 0.03
_MEASURED_AT_ONCE = 128
_RESIZE_PART = 1 / 16
_FILE_CLOCK_SECONDS = 0.02
_FAILED = stat.S_ISVTX
"""Marks the file of a disk that lost a write. To set a mode takes no space, unlike a note."""


class Baseline(Struct, frozen=True, gc=False):
    """How the node's disk stood when a sandbox started."""

    pool_bytes: int
    log_position: int


def limit_bytes(pool: int, held_by_others: int, sandboxes: int, disk_total: int) -> int:
    """The most that a sandbox may hold. The `pool` is the room for all sandboxes together."""
    guaranteed = min(int(disk_total * GUARANTEED_PART), MAX_GUARANTEED_BYTES)
    return max((pool - held_by_others) // PARTS, pool // (PARTS * sandboxes), guaranteed)


@dataclass(slots=True, eq=False)
class _Share:
    disk: Disk
    size: int
    baseline: Baseline
    limit: int | None
    """As last set: `size` for no limit, and None if an earlier agent or a parent set it."""
    held: int = 0
    allocated: int = 0
    overdrawn_at: int | None = None
    """`held + allocated` when it was found over its limit, on a node with no room."""
    held_with_room: int | None = None
    """`held` when the log last had all of its reserve."""
    evicted: bool = False
    change: asyncio.Task[None] | None = None
    failure: str | None = None


class DiskSpace:
    def __init__(self, folder: Path, log: LogReserve, evict: Callable[[str, str], bool]) -> None:
        """`evict` ends the sandbox of that name, for that reason, and says whether it could."""
        self._folder = folder
        self._evict = evict
        self._log_reserve = log.bytes_on(folder)
        self._kept_free = max(MIN_HOST_FREE_MB << 20, int(self._log_reserve * SANDBOX_FLOOR))
        self._log = KernelLog()
        self._shares: dict[str, _Share] = {}
        self._held = self._allocated = self._free = self._total = 0
        self._full = False
        self._had_room_at = 0.0
        self._evicted_at, self._space_at_eviction = -RELEASE_SECONDS, 0
        self._changed = asyncio.Event()

    async def add(
        self, name: str, disk: Disk, size_mb: int, baseline: Baseline | None, *, fresh: bool
    ) -> Baseline:
        """Watch a disk. One that an earlier agent watched comes with the baseline from then."""
        self._look_at_host()
        baseline = baseline or Baseline(self._pool, self._log.position)
        size = size_mb << 20
        share = self._shares[name] = _Share(disk, size, baseline, size if fresh else None)
        share.held_with_room = 0 if fresh else None
        if not fresh:
            self._measure(share)
            self._changed.set()  # its limit depends on the others, which may be yet to come
        elif (limit := self._new_limit(share)) is not None:
            await self._set_limit(share, limit)
            self._changed.set()
        elif len(self._shares) == 1:
            self._changed.set()
        return baseline

    def remove(self, name: str) -> None:
        if share := self._shares.pop(name, None):
            self._held -= share.held
            self._allocated -= share.allocated
            if share.change is not None:
                share.change.cancel()

    def failure(self, name: str) -> str | None:
        """How the host's disk has failed this sandbox, if it ever has."""
        if (share := self._shares.get(name)) is None:
            return None
        self._look_at_host()
        if self._full:
            self._suspect(share)
        if share.failure is None and (device := share.disk.loop_device) is not None:
            kind = self._log.failure_after(device, share.baseline.log_position)
            if kind is not None:
                self._fail(share, f"the kernel reported: {kind}")
        return share.failure

    async def run(self) -> NoReturn:
        due = rested = 0.0
        while True:
            if not self._shares:
                await self._changed.wait()
            self._look_at_host()
            if (began := time.monotonic()) >= (rested if self._changed.is_set() else due):
                self._changed.clear()
                cost = await self._share_out()
                rested = began + cost / _MAX_TIME_PART
                seconds_left = (self._pool - self._held) / _FASTEST_BYTES_PER_SECOND
                due = max(began + min(seconds_left, MAX_GAP_SECONDS), rested)
            gap = min(due - time.monotonic(), FULL_GAP_SECONDS)
            await asyncio.sleep(max(gap, MIN_GAP_SECONDS))

    def close(self) -> None:
        self._log.close()

    @property
    def _pool(self) -> int:
        return self._free + self._allocated - self._kept_free

    def _look_at_host(self) -> None:
        self._log.catch_up()
        now, space = time.time(), os.statvfs(self._folder)
        self._free, self._total = space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize
        was_full, self._full = self._full, self._free < FULL_BYTES
        if self._full:
            return
        if was_full:
            for share in self._shares.values():
                self._suspect(share)
        self._had_room_at = now

    def _suspect(self, share: _Share) -> None:
        """The host's disk is or was full. A write moves its file's time even if it then fails."""
        with suppress(FileNotFoundError):  # it is ending
            if os.stat(share.disk.file).st_mtime > self._had_room_at - _FILE_CLOCK_SECONDS:
                self._fail(share, "it was full")

    def _fail(self, share: _Share, how: str) -> None:
        if share.failure is None:
            share.failure = (
                f"the node's disk, which holds {self._folder}, failed under the sandbox ({how}), "
                "so its files cannot be trusted. Create a new sandbox"
            )
            with suppress(OSError):
                os.chmod(share.disk.file, stat.S_IMODE(os.stat(share.disk.file).st_mode) | _FAILED)

    async def _share_out(self) -> float:
        """Measure all disks, and correct their limits. Returns the CPU time that it took."""
        shares, cost, began = list(self._shares.items()), 0.0, time.thread_time()
        for number, (name, share) in enumerate(shares, start=1):
            if self._shares.get(name) is share:
                self._measure(share)
                if self._full:
                    self._suspect(share)
            if number % _MEASURED_AT_ONCE == 0:
                cost += time.thread_time() - began
                await asyncio.sleep(0)
                began = time.thread_time()
        self._look_at_host()
        if self._log_reserve:
            self._protect_log()
        for name, share in self._shares.items():
            if share.evicted or (share.change is not None and not share.change.done()):
                continue
            if self._is_overdrawing(share):
                logger.warning("killing the commands of %s, which is filling the disk", name)
                share.change = asyncio.create_task(self._kill(share))
            elif (limit := self._new_limit(share)) is not None:
                share.change = asyncio.create_task(self._set_limit(share, limit))
        return cost + time.thread_time() - began

    def _protect_log(self) -> None:
        """Evict the sandboxes that have grown most since the log's reserve was last whole.

        One that is over its limit stays: it can grow no more, and that is its own result.
        """
        staying = {name: share for name, share in self._shares.items() if not share.evicted}
        space, now = self._free + self._allocated, time.monotonic()
        if now < self._evicted_at + RELEASE_SECONDS:
            space = max(space, self._space_at_eviction)
        room = space - sum(share.held for share in staying.values())
        growth = {}
        for name, share in staying.items():
            if room >= self._log_reserve or share.held_with_room is None:
                share.held_with_room = share.held
            elif share.held_with_room < share.held <= self._limit(share) + SLACK_BYTES:
                growth[name] = share.held - share.held_with_room
        grown = sum(growth.values())
        for name in sorted(growth, key=growth.__getitem__, reverse=True):
            if room >= self._log_reserve or grown <= SLACK_BYTES:
                return
            if self._evict(name, EVICTED):
                logger.warning("evicted %s, which was growing into the log's disk space", name)
                staying[name].evicted = True
                self._evicted_at, self._space_at_eviction = now, space
                room, grown = room + staying[name].held, grown - growth[name]

    def _measure(self, share: _Share) -> None:
        with suppress(OSError):  # it is ending
            file = os.stat(share.disk.file)
            allocated = file.st_blocks << 9
            held = max(allocated, share.disk.used_bytes())
            self._held += held - share.held
            self._allocated += allocated - share.allocated
            share.held, share.allocated = held, allocated
            if file.st_mode & _FAILED:
                self._fail(share, "as an earlier agent found")

    def _pool_of(self, share: _Share) -> int:
        """What others than sandboxes have taken since its start is not held against a sandbox."""
        return max(self._pool, share.baseline.pool_bytes)

    def _limit(self, share: _Share) -> int:
        others = self._held - share.held
        allowed = limit_bytes(self._pool_of(share), others, len(self._shares), self._total)
        return min(allowed, share.size)

    def _new_limit(self, share: _Share) -> int | None:
        """None if the one in force is near enough."""
        limit, old = self._limit(share), share.limit
        if old is None or (limit == share.size) != (old == share.size):
            return limit
        return limit if abs(limit - old) > old * _RESIZE_PART else None

    def _is_overdrawing(self, share: _Share) -> bool:
        """No limit stops writes to space that was reserved before, or to the table of inodes."""
        crowded = self._held > self._pool_of(share) * OVERDRAWN_PART
        if not crowded or share.held <= (share.limit or share.size) + SLACK_BYTES:
            share.overdrawn_at = None
            return False
        extent = share.held + share.allocated
        grew = share.overdrawn_at is not None and extent > share.overdrawn_at + SLACK_BYTES
        if grew or share.overdrawn_at is None:
            share.overdrawn_at = extent
        return grew

    async def _set_limit(self, share: _Share, limit: int) -> None:
        with suppress(OSError, Error):  # it is ending or asleep, and the next round tries again
            await share.disk.limit(None if limit == share.size else limit)
            share.limit = limit

    async def _kill(self, share: _Share) -> None:
        with suppress(OSError, Error):  # as above
            await share.disk.kill_workload()
