"""Pauses and resumes one sandbox, following assignments and calls in the order of their arrival."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from dsec_events.api.assignments import Assignment, AttemptRef
from dsec_events.model.errors import Error, Unavailable
from dsec_events.model.events import Paused, Resumed
from dsec_nodes.agent.outbox import Entry, Outbox
from dsec_nodes.backend import PageOutResult, StillRunning
from dsec_nodes.exec import Journal, Session
from dsec_nodes.exec.vm_connection import Pausable

logger = logging.getLogger(__name__)

MAX_PAGING_OUT = 4
"""The most page-outs at once on a node. Other sandboxes wait, already frozen."""
JUST_ACTIVE_SECONDS = 0.5
"""A sandbox that has been idle for less is too busy for an automatic pause."""
CALL_GRACE_SECONDS = 2.0
"""How long a pause waits for the calls that came before it to get under way."""
_CALL_POLL_SECONDS = 0.005

Spawn = Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]]


@dataclass(frozen=True, slots=True)
class PauseContext:
    """What all of a node's `PauseController`s share."""

    node: str
    outbox: Outbox
    spawn: Spawn
    page_outs: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(MAX_PAGING_OUT))


@dataclass(slots=True, eq=False)
class PauseController:
    """One sandbox's pause state.

    Its last report is in the journal, so the next agent knows which assignments have been applied.
    """

    context: PauseContext
    ref: AttemptRef
    instance: Pausable
    session: Session
    journal: Journal
    on_broken: Callable[[str], None]
    idle_since: Callable[[], float | None]
    generation: int = 0
    paused: bool = False
    """Whether it is paused or being paused."""
    explicit_since: float | None = None
    """When a user or a job paused it, if one did. Such a pause is not idle time."""
    on_change: Callable[[], None] | None = None
    """Is called whenever `paused` has been set."""
    _last_report: Paused | Resumed | None = None
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _task: asyncio.Task[None] | None = None
    """The latest pause or resume, until it is done."""

    @property
    def needs_waking(self) -> bool:
        """Whether `wake` has anything to do or to wait for."""
        return self.paused or self._task is not None

    async def recover(self) -> None:
        """Restore the last reported state. An agent may die in a pause, a resume or a snapshot."""
        self._last_report = self.journal.pause()
        self.generation = self._last_report.generation if self._last_report else 0
        self.paused = isinstance(self._last_report, Paused)
        await (self.instance.freeze() if self.paused else self.instance.thaw())

    def apply(self, assignment: Assignment, *, reconciling: bool = False) -> None:
        """Pause or resume. Reconciling lists every sandbox, so it reports only differences."""
        pause = assignment.want == "paused"
        if assignment.generation < self.generation:
            return
        if assignment.generation == self.generation:
            if self.paused and pause:
                self._set_explicit(assignment.on_purpose, assignment.requested)
            if not reconciling or pause != self.paused:
                self._report_again()
            return
        self.generation = assignment.generation
        if pause and (assignment.on_purpose or self.paused or not self._busy()):
            self._change(self._pause(assignment.generation), paused=True)
            self._set_explicit(assignment.on_purpose, assignment.requested)
        elif pause or self.paused or not reconciling:
            self._change(self._resume(assignment.generation, "busy" if pause else "ordered"))

    def wake(self) -> Awaitable[None]:
        """Begin to resume the sandbox for a call. Await the result to wait until it runs."""
        if self.paused:
            self._change(self._resume(self.generation, "call"))
        return self._settled()

    async def _settled(self) -> None:
        if self._task is not None:
            await asyncio.wait([self._task])

    async def close(self) -> None:
        """Cancel any pause or resume, as the sandbox is ending."""
        if self._task is not None:
            self._task.cancel()
            async with self._lock:
                self.paused = False

    def _busy(self) -> bool:
        since = self.idle_since()
        return since is None or time.monotonic() - since < JUST_ACTIVE_SECONDS

    def _set_explicit(self, explicit: bool, requested: bool = False) -> None:
        self.session.paused_with_job = explicit and not requested
        if explicit:
            self.explicit_since = self.explicit_since or time.monotonic()
        elif self.explicit_since is not None:
            self.session.discount_idle_time(self.explicit_since)
            self.explicit_since = None

    def _change(self, change: Coroutine[Any, Any, None], *, paused: bool = False) -> None:
        """Start a pause or resume. It cancels a pause, but not a resume, which a call may await."""
        if self.paused and self._task is not None:
            self._task.cancel()
        self._set_paused(paused)
        self._task = self.context.spawn(change)
        self._task.add_done_callback(self._clear_task)

    def _set_paused(self, paused: bool) -> None:
        self.paused = paused
        if not paused:
            self._set_explicit(False)
        if self.on_change is not None:
            self.on_change()

    def _clear_task(self, task: asyncio.Task[None]) -> None:
        if self._task is task:
            self._task = None

    async def _pause(self, generation: int) -> None:
        async with self._lock:
            if isinstance(self._last_report, Paused):
                self._report(replace(self._last_report, generation=generation, freed_mb=0.0))
                return
            for _ in range(round(CALL_GRACE_SECONDS / _CALL_POLL_SECONDS)):
                if not self.session.delays_pause():
                    break
                await asyncio.sleep(_CALL_POLL_SECONDS)
            try:
                await self.instance.freeze()
                freed = await self._page_out()
            except (OSError, Error) as error:
                logger.warning(
                    "could not pause sandbox %s: %s",
                    self.ref.id,
                    error,
                    extra=self.ref.tags,
                )
                self._set_paused(False)
                await self._thaw(generation, "busy")
                return
            freed_mb, kept_mb = round(freed.freed_mb, 1), round(freed.kept_mb, 1)
            self._report(
                Paused(*self._event_fields(), generation, freed_mb, kept_mb, freed.shortfall)
            )

    async def _page_out(self) -> PageOutResult:
        async with self.context.page_outs:
            try:
                return await self.instance.page_out()
            except StillRunning:
                raise
            except (OSError, Error) as error:
                return PageOutResult(0.0, self.instance.memory_mb(), str(error))

    async def _resume(self, generation: int, reason: str) -> None:
        async with self._lock:
            await self._thaw(generation, reason)

    async def _thaw(self, generation: int, reason: str) -> None:
        try:
            await self.instance.thaw()
        except (OSError, Error) as error:
            self.on_broken(f"it could not be woken ({error})")
        else:
            self._report(Resumed(*self._event_fields(), generation, reason))

    def _event_fields(self) -> tuple[str, str, str, int]:
        return self.ref.project, self.ref.id, self.context.node, self.ref.attempt

    def _report(self, report: Paused | Resumed) -> None:
        self._last_report = report
        try:
            self.journal.save_pause(report)
        except Unavailable as error:  # the next agent's reconciling makes up for it
            logger.warning(
                "could not journal the pause of %s: %s",
                self.ref.id,
                error,
                extra=self.ref.tags,
            )
        self.context.outbox.post(Entry(self.ref.serial, report))

    def _report_again(self) -> None:
        """Answer a repeated assignment, unless the last report may still be on its way."""
        if self._task is None and self.ref.serial not in self.context.outbox:
            if self._last_report is not None and self._last_report.generation == self.generation:
                self._report(replace(self._last_report))
            else:
                self._report(Resumed(*self._event_fields(), self.generation, "ordered"))
