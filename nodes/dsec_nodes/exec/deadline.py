"""Enforces a command's `timeout` and `cpu_timeout`, leaving out what the platform made it wait."""

import asyncio
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from dsec_events.api.node_calls import VOID
from dsec_events.model import steps
from dsec_events.model.errors import Error, Unavailable
from dsec_events.model.spec import MACHINES, Spec
from dsec_nodes.guest import Exit, InitClient, InitError, InitFull, Program, Times, UnknownHandle
from dsec_nodes.host.contention import CORES, MAX_SPREAD, Contention, CpuTimes
from dsec_nodes.host.cpu_priority import CpuPriority, PriorityRequest, try_cpu_weight

UNCOUNTED_FACTOR = 10
UNCOUNTED_SECONDS = 600.0
"""A command's uncounted time is at most this, plus that factor times its `timeout`."""
FETCHING_FACTOR = 3
FETCHING_SECONDS = 30.0
"""The same limit for waits that a workload can prolong: for a working layer cache, or for swap."""
LATE_FRACTION = 0.05
"""A command that has waited for a CPU for this fraction of its `timeout` asks for priority."""
READINGS = 10
"""How often the sandbox's counters are read in one `timeout`, within the gaps below."""
MIN_GAP_SECONDS = 0.1
MAX_GAP_SECONDS = 2.0
_MIN_SLEEP_SECONDS = 0.025  # PSI loses what lasts less than one of the kernel's ticks
_KILLED = int(signal.SIGKILL)

LayerWaitSeconds = Callable[[], tuple[float, float]]
"""How long a sandbox has waited for a layer cache that was fetching, and for one that stalled."""


class Deadline:
    """The time limits of one command.

    The init has the command's clock, which stands still in a pause, and ends the command when it is
    asked to. Whether it timed out is decided from its final times, whenever that was.
    """

    def __init__(
        self,
        run: steps.Run,
        init: InitClient,
        handle: int,
        *,
        spec: Spec,
        cpu_times: Callable[[], CpuTimes],
        set_cpu_weight: Callable[[float], None],
        priority: CpuPriority,
        layer_wait: LayerWaitSeconds,
        unwatched: float,
        frozen_seconds: Callable[[], float] = float,
    ) -> None:
        """`unwatched` is how long it has run under an earlier agent, or in a fork's parent."""
        self._init, self._handle, self._unwatched = init, handle, unwatched
        self._timeout = math.inf if run.timeout is None else run.timeout
        self._cpu_timeout = run.cpu_timeout
        self._max_uncounted = UNCOUNTED_SECONDS + UNCOUNTED_FACTOR * self._timeout
        self._max_fetching = FETCHING_SECONDS + FETCHING_FACTOR * self._timeout
        self._gap = min(max(self._timeout / READINGS, MIN_GAP_SECONDS), MAX_GAP_SECONDS)
        self._read = cpu_times
        # A guest's kernel holds the workload to its quota, and the host sees only the VMM.
        self._cpus = CORES if spec.backend in MACHINES else spec.cpus
        self._contention: Contention | None = None
        self._priority, self._request = priority, PriorityRequest(self._timeout, set_cpu_weight)
        if self.taken_over:
            try_cpu_weight(set_cpu_weight, 1)  # an earlier agent may have given it priority
        self._estimated = 0.0
        self._layer_wait, self._earlier_layer_wait = layer_wait, layer_wait()
        self._frozen_seconds = frozen_seconds
        self._frozen_before = 0.0 if self.taken_over else frozen_seconds()
        self._began = time.monotonic()
        self.uncounted()

    @property
    def taken_over(self) -> bool:
        """Whether the command began under an earlier agent, or in a fork's parent."""
        return self._unwatched > 0

    def limit(self, program: Program) -> Program:
        """Give a program a backstop: the init's own timeout, in case no agent ends it."""
        backstop = self._timeout + self._max_uncounted
        return replace(program, backstop=backstop, count_cpu=self._cpu_timeout is not None)

    def uncounted(self) -> float:
        """How many seconds the platform has made the command wait so far."""
        with suppress(OSError, Error):  # the sandbox is ending, as its session will notice
            now, times = time.monotonic(), self._read()
            if self._contention is not None:
                self._contention.add(now, times)
            else:
                self._contention = Contention(self._cpus, now, times)
                # The most that it can have lost unwatched: any of the sandbox's waits so far.
                waited = times.waited_since(CpuTimes()) - times.throttled
                self._estimated = min(max(waited, 0.0) * min(CORES, MAX_SPREAD), self._unwatched)
        lost = self._frozen_seconds() - self._frozen_before
        if self._contention is not None:
            lost += self._contention.lost + min(self._contention.swapping_in, self._max_fetching)
        return min(self._estimated + lost + sum(self._waited_for_layers()), self._max_uncounted)

    def _waited_for_layers(self) -> tuple[float, float]:
        fetching, stalled = self._layer_wait()
        fetched_before, stalled_before = self._earlier_layer_wait
        return min(fetching - fetched_before, self._max_fetching), stalled - stalled_before

    @contextmanager
    def enforced(self) -> Iterator[None]:
        watching = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watching.cancel()
            self._priority.withdraw(self._request)

    async def evaluate(self, ending: Exit) -> tuple[Exit, float, float | None]:
        """Decide whether it timed out. Returns its exit, uncounted seconds and CPU time."""
        cpu_seconds = None
        brief = ending.duration < min(MIN_GAP_SECONDS, self._timeout) and self._cpu_timeout is None
        uncounted = 0.0 if brief else min(self.uncounted(), ending.duration)
        over = ending.duration - uncounted >= self._timeout
        if self._cpu_timeout is not None:
            with suppress(UnknownHandle):  # its shell did not start
                if times := await self._init.expire(self._handle, math.inf):
                    cpu_seconds = round(self._host_cpu_seconds(times.cpu_seconds), 6)
                    over |= cpu_seconds >= self._cpu_timeout
        # A command that polls for ever must time out, even if its sleeps were mistaken for waits.
        asleep = self._contention.uncertain if self._contention else 0.0
        starved = uncounted >= self._max_uncounted and asleep < uncounted / UNCOUNTED_FACTOR
        if ending.timed_out and starved:
            raise Unavailable(
                f"the command waited {uncounted:.0f} s for its overloaded node, which is the "
                "limit, so it has no result; try again, with fewer busy sandboxes on the node",
                reason=VOID,
            )
        stalled = 0.0 if brief else self._waited_for_layers()[1]
        in_doubt = stalled and ending.duration - uncounted + stalled >= self._timeout
        if in_doubt and not (over or ending.timed_out or ending.killed):
            # What it did meanwhile may have needed that time too, stall or no stall.
            raise Unavailable(
                f"the node's layer cache held the command up for {stalled:.1f} s, without which it "
                "may or may not have ended in time, so it has no result; try again",
                reason=VOID,
            )
        if over and not (ending.timed_out or ending.killed):
            ending = replace(ending, timed_out=True, signal=_KILLED, exit_code=128 + _KILLED)
        self._check_unwatched(ending, uncounted)
        return ending, round(uncounted, 6), cpu_seconds

    def _check_unwatched(self, ending: Exit, uncounted: float) -> None:
        """Void a command that is in time only by waits that were estimated, not measured."""
        counted = ending.duration - max(uncounted - self._estimated, 0.0)
        if self._estimated and counted >= self._timeout and not (ending.timed_out or ending.killed):
            raise Unavailable(
                "the command ended past its timeout, and how much of that it spent waiting for a "
                "CPU was lost in a restart of the node's agent or in a fork; try again",
                reason=VOID,
            )

    async def _watch(self) -> None:
        """Read the counters now and then, and ask the init once a limit may have been reached."""
        known, known_at = Times(0.0, 0.0), -math.inf if self._unwatched else self._began
        limit, shortest = self._timeout, _MIN_SLEEP_SECONDS

        def left() -> float:
            soonest = min(limit - known.elapsed, self._cpu_due(known.cpu_seconds))
            return known_at + soonest - time.monotonic()

        with suppress(InitError):  # whoever waits for the command gets the error too
            while True:
                await asyncio.sleep(max(min(left(), self._gap), shortest))
                limit = self._timeout + self.uncounted()
                self._ask_for_priority()
                if left() > 0:
                    continue
                try:
                    times = await self._init.expire(self._handle, limit)
                except (UnknownHandle, InitFull):  # its shell is starting, or calls crowd the init
                    continue
                if times is None or times.elapsed >= limit:
                    return
                if self._cpu_due(times.cpu_seconds) <= 0:
                    await self._init.expire(self._handle, 0)
                    return
                paused = times.elapsed == known.elapsed
                shortest = min(2 * shortest, MAX_GAP_SECONDS) if paused else _MIN_SLEEP_SECONDS
                known, known_at = times, time.monotonic()

    def _ask_for_priority(self) -> None:
        if self._contention and self._contention.lost >= LATE_FRACTION * self._timeout:
            self._request.cpus_in_use = self._contention.cpus_in_use
            self._priority.request(self._request)

    def _cpu_due(self, cpu_seconds: float) -> float:
        """The least time in which the command can use up the rest of its `cpu_timeout`."""
        if self._cpu_timeout is None:
            return math.inf
        return (self._cpu_timeout - self._host_cpu_seconds(cpu_seconds)) / math.ceil(self._cpus)

    def _host_cpu_seconds(self, cpu_seconds: float) -> float:
        """Cap CPU time at the host's figure: a guest may count its waits for the host's CPU."""
        if self._contention is None or self._unwatched:
            return cpu_seconds
        return min(cpu_seconds, self._contention.used)
