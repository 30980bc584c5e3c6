"""Admits function calls as CPUs come free. A call's timeout does not run while it is queued."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from dsec_events.model.errors import Error
from dsec_nodes.host.contention import CpuTimes
from dsec_nodes.host.cpu_priority import try_cpu_weight
from dsec_nodes.isolation import node_limits

CALLS_PER_CORE = 2
"""One-CPU calls admitted for each core. The second runs while the first is being replaced."""
REVIEW_SECONDS = 0.05
BUSY_FRACTION = 0.25
"""A call is idle if it ran or waited for a CPU for less than this much of a review interval."""
MAX_HELD_CPU_SECONDS = 2.0
MAX_HELD_SECONDS = 10.0
"""After either limit, a call gives up its slot. It runs on, as a container's command does."""
MAX_STARTING_SECONDS = 0.5
"""How long an admitted call keeps its slot while it has no container."""


@dataclass(slots=True, eq=False)
class Ticket:
    """One call in the queue, whether waiting or admitted."""

    project: str
    cpus: float
    cpu_times: Callable[[], CpuTimes] | None = None
    set_cpu_weight: Callable[[float], None] = lambda _: None
    weight: float = 1
    """How many sandboxes' CPU weight its container gets."""
    admitted: asyncio.Event = field(default_factory=asyncio.Event)
    admitted_at: float = 0.0
    reading: tuple[float, CpuTimes] | None = None

    def attach(
        self, cpu_times: Callable[[], CpuTimes], set_cpu_weight: Callable[[float], None]
    ) -> None:
        """Give an admitted call its container."""
        self.cpu_times, self.set_cpu_weight = cpu_times, set_cpu_weight
        if self.weight > 1:
            try_cpu_weight(set_cpu_weight, self.weight)


class CallQueue:
    """A fair queue: the project with the fewest admitted CPUs goes next, and equals take turns.

    Waiting calls lend their CPU weight to running ones. So beside busy sandboxes, the calls
    together get what they would if all ran at once, and each finishes sooner.
    """

    def __init__(self, cores: int | None = None) -> None:
        self._cores = cores or node_limits.cores()
        self._waiting: dict[str, deque[Ticket]] = {}  # the longest unserved project first
        self._holding: set[Ticket] = set()
        self._timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def cpu_slot(self, ticket: Ticket) -> AsyncIterator[None]:
        """Wait until the call is admitted, or withdrawn."""
        self._waiting.setdefault(ticket.project, deque()).append(ticket)
        try:
            self._admit()
            await ticket.admitted.wait()
            yield
        finally:
            self.withdraw(ticket)

    def withdraw(self, ticket: Ticket) -> None:
        if not ticket.admitted.is_set():
            self._dequeue(ticket)
        self._holding.discard(ticket)
        self._admit()

    def _dequeue(self, ticket: Ticket) -> None:
        """Release a waiting call, and move its project to the back of the queue."""
        tickets = self._waiting.pop(ticket.project)
        tickets.remove(ticket)
        if tickets:
            self._waiting[ticket.project] = tickets
        ticket.admitted.set()

    def _admit(self) -> None:
        while self._waiting:
            held: Counter[str] = Counter()
            for each in self._holding:  # in thousandths, which add up exactly
                held[each.project] += round(min(each.cpus, self._cores) * 1000)
            if held.total() >= self._cores * CALLS_PER_CORE * 1000:
                break
            ticket = self._waiting[min(self._waiting, key=held.__getitem__)][0]
            self._dequeue(ticket)
            self._holding.add(ticket)
            ticket.admitted_at = time.monotonic()
            ticket.weight = 1 + sum(map(len, self._waiting.values())) / len(self._holding)
        has_lent = any(each.weight > 1 for each in self._holding)
        if self._timer is None and (self._waiting or has_lent):
            self._timer = asyncio.get_running_loop().call_later(REVIEW_SECONDS, self._review)

    def _review(self) -> None:
        self._timer = None
        for ticket in [each for each in self._holding if not _keeps_slot(each)]:
            self._holding.remove(ticket)
            if ticket.weight > 1:
                ticket.weight = 1
                try_cpu_weight(ticket.set_cpu_weight, 1)
        self._admit()


def _keeps_slot(ticket: Ticket) -> bool:
    """Whether an admitted call is still busy, and within the limits on holding a slot."""
    if ticket.cpu_times is None:
        return time.monotonic() - ticket.admitted_at < MAX_STARTING_SECONDS
    try:
        now, times = time.monotonic(), ticket.cpu_times()
    except (OSError, Error):  # its container has failed, which the call will report
        return False
    earlier, ticket.reading = ticket.reading, (now, times)
    if times.used > MAX_HELD_CPU_SECONDS or now - ticket.admitted_at > MAX_HELD_SECONDS:
        return False
    if earlier is None:
        return True
    at, last = earlier
    return times.used - last.used + times.waited_since(last) >= BUSY_FRACTION * (now - at)
