"""Takes a savepoint after each step of a sandbox, and logs it.

The step's reply does not wait for it, but the next step does. A savepoint that fails is logged with
its cause, and fails no step. Its changes are then part of the next one.
"""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from dsec_events.api import savepoint_calls, subjects
from dsec_events.api.control_calls import Call
from dsec_events.api.node_calls import escape
from dsec_events.api.savepoint_calls import (
    FindHeldSecrets,
    FindSavepoints,
    HeldSecrets,
    ReserveSpace,
)
from dsec_events.masking.masks import NO_MASK, Mask
from dsec_events.model import shell_states, steps
from dsec_events.model.errors import Error, FileError, SandboxEnded, Unavailable
from dsec_events.model.savepoints import CHANGES_PER_PART, FileChange, Moment, Savepoint
from dsec_events.model.spec import DEFAULT_PATH, MAX_SHELLS
from dsec_events.model.steps import Step
from dsec_layers.fair_executor import Yielding
from dsec_layers.savepoints import secrets
from dsec_layers.savepoints.deltas import Deltas, State
from dsec_layers.savepoints.tree import joined
from dsec_nodes.backend import Layered
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.programs import SHELL_STATE, SHELLS, handle_of, printable
from dsec_nodes.exec.savepoint_workers import MAX_SECONDS, Waiter
from dsec_nodes.exec.tasks import wait_at_most
from dsec_nodes.guest import InitClient, InitError, NoShell
from dsec_nodes.savepoints import shells
from dsec_nodes.savepoints.tracker import Taken, Tracker, Work

if TYPE_CHECKING:
    from dsec_nodes.exec.context import SessionContext

logger = logging.getLogger(__name__)

T = TypeVar("T")
Save = Callable[[asyncio.AbstractEventLoop, bool], T]
"""One attempt at a savepoint, in a thread. The flag says whether it has to be quick."""

QUICK_CPU_SECONDS, QUICK_SECONDS, QUICK_BYTES = 0.05, 0.5, 4 << 20
"""A savepoint that needs more starts again among the slow ones, which take turns by project."""
PATIENCE_SECONDS = 30.0
"""How long to wait for the image service."""
MIB = 1 << 20


class _NotQuick(Exception):
    pass


def begins_early(step: Step) -> bool:
    """Whether a savepoint begins while its step is logged, or else once that has been answered.

    A shell's first waits for the shell. A rewind's is long, and the next step follows at once.
    Any other would only compete with the reply.
    """
    is_in_shell = isinstance(step.action, steps.Run) and step.action.shell is not None
    return is_in_shell or isinstance(step.action, steps.Rewind)


class Savepoints:
    """The savepoints of one sandbox. They are taken one at a time, in the order of the calls."""

    def __init__(self, context: "SessionContext", init: InitClient) -> None:
        self._context = context
        self._shell_reader = shells.StateReader(init, SHELL_STATE, context.node.tasks.start)
        self._workers = context.node.savepoints
        self._records = context.journal.savepoints
        self._latest = self._records.latest()
        self._stored = self._reserved = self._records.stored_bytes()
        self._tracker: Tracker | None = None
        self._turn = asyncio.Lock()
        self._waiter = Waiter(self._workers, self._close_trackers)
        self._limit: asyncio.Task[None] | None = None
        self._pending = 0
        self._closed = False
        self._logged: asyncio.Event | None = None
        saved = self._records.shells()
        self.shells = self._first_shells if saved is None else saved
        """The state that each persistent shell had at the last savepoint."""

    @property
    def is_busy(self) -> bool:
        return self._pending > 0

    def recover(self) -> None:
        """Finish what an earlier agent left: log its savepoints, and take those that it did not."""
        for record in self._records.unlogged():
            self._log(record)
        # With `recover`, a step has its savepoint before it has a result.
        for step in () if self._context.spec.recover else self._records.steps_without():
            was_killed = step.result is not None and step.result.outcome != "exited"
            is_server = was_killed and bool(self._records.of_step(step.step))
            self.take_after(step, "stop" if is_server else "end")

    def under_way(self) -> Iterable[Execution]:
        """The steps whose changes a savepoint would have."""
        return self._context.live.values()

    def take_after(self, step: Step, moment: Moment) -> None:
        if not self._context.ended:
            self._pending += 1
            self._context.node.tasks.start(self._take(step, moment, time.monotonic()))

    async def settle(self) -> None:
        """Wait until the next step may begin."""
        await self.wait_for_all()

    async def wait_for_all(self) -> None:
        """Wait until every step that has been answered has its savepoint."""
        if self.is_busy:
            await asyncio.sleep(0)  # its task may not have asked for its turn yet
            async with self._turn:
                pass

    async def flush(self, seconds: float | None = PATIENCE_SECONDS) -> None:
        """Wait until the log has those savepoints too, so that they outlast the sandbox."""
        await self.wait_for_all()
        if self._logged is not None:
            await (self._logged.wait() if seconds is None else wait_at_most(seconds, self._logged))

    async def find(self, call: FindSavepoints) -> savepoint_calls.Savepoints:
        await self.settle()
        self._context.check_open()
        latest = [self._latest] if self._latest else []
        found = latest if call.step is None else self._records.of_step(call.step)
        return savepoint_calls.Savepoints(found, self._context.spec.network)

    async def held_secrets(self, call: FindHeldSecrets) -> HeldSecrets:
        deltas = Deltas(self._context.node.payloads.store, self._context.sandbox.serial)
        held = await self._workers.slow.run(
            self._context.sandbox.project,
            lambda: secrets.held(deltas.load(call.delta), with_shells=True),
        )
        self._context.check_open()
        values = secrets.values_for(held, self._mask_for(call) or NO_MASK)
        return HeldSecrets({each.name: value.decode() for each, value in values.items()})

    def _mask_for(self, call: FindHeldSecrets) -> Mask | None:
        return self._context.mask

    async def restore(self, delta: str | None, *, needs_secrets: bool = False) -> None:
        """Put back the files and the shells' state of a savepoint. No process may live."""
        async with self._turn:
            check, mask = Yielding(self._check()), self._context.mask
            try:
                if needs_secrets:
                    await self._slowly(lambda: self._open().state.require_secrets(mask))
                found = await self._slowly(lambda: self._open().restore(delta, mask, check))
            except OSError as error:
                raise Unavailable(f"cannot put the files back: {printable(error)}") from error
            self._set_shells(self._first_shells if found is None else found)

    def begin_ending(self) -> None:
        """From now until `close`, savepoints that wait for a hung store are logged as not kept."""
        self._limit = self._limit or self._context.node.tasks.start(self._waiter.limit())

    async def close(self) -> None:
        """Abort the savepoints under way, and let go of the sandbox's disk."""
        self._closed = True
        async with self._turn:
            self._leave()
            await self._close_trackers()
            if self._limit is not None:
                self._limit.cancel()
                await asyncio.wait([self._limit])

    def _leave(self) -> None:
        """Only a composition's member has anything to leave."""

    async def _close_trackers(self) -> None:
        """The next savepoint opens them again."""
        if (tracker := self._tracker) is not None:
            self._tracker = None
            await asyncio.to_thread(tracker.close)

    async def _take(self, step: Step, moment: Moment, began: float) -> None:
        try:
            async with self._turn:
                if not self._closed:
                    taken = (
                        Taken() if self._is_idle(step) else await self._attempt(step, self._save)
                    )
                    self._record(step, moment, taken, began)
        except Unavailable as error:
            logger.warning("lost a savepoint: %s", error, extra=self._context.sandbox.tags)
        finally:
            self._pending -= 1

    def _is_idle(self, step: Step) -> bool:
        """Most steps change nothing, which is quicker to see than to hand to a thread."""
        if self._tracker is None or (isinstance(step.action, steps.Run) and step.action.shell):
            return False
        with suppress(Error, OSError):  # the attempt then meets it too, and records it
            return self._tracker.is_idle(self.shells, self._context.mask)
        return False

    async def _attempt(self, step: Step | None, save: Save[T]) -> T | Error:
        try:
            if step and isinstance(step.action, steps.Run) and step.action.shell is not None:
                await self._read_shell(step.action.shell, step.action.user)
            loop = asyncio.get_running_loop()
            with suppress(_NotQuick):
                quickly = partial(loop.run_in_executor, self._workers.quick, save, loop, True)
                return await self._waiter.wait_for(quickly)
            return await self._slowly(partial(save, loop, False))
        except Error as error:
            return error
        except OSError as error:
            return Unavailable(f"cannot read or store the changes: {printable(error)}")
        except Exception as error:  # a bug of ours must not stop the sandbox's steps
            logger.exception("a savepoint failed", extra=self._context.sandbox.tags)
            return Error(f"the node failed: {printable(repr(error))}. Its log has more.")

    async def _slowly(self, work: Callable[[], T]) -> T:
        project = self._context.sandbox.project
        return await self._waiter.wait_for(partial(self._workers.slow.run, project, work))

    def _save(self, loop: asyncio.AbstractEventLoop, is_quick: bool) -> Taken:
        """Runs in a thread."""
        return self._open().save(self.shells, self._context.mask, self._work(loop, is_quick))

    def _work(self, loop: asyncio.AbstractEventLoop, is_quick: bool) -> Work:
        check, store = self._check(), self._context.node.payloads.store
        began, cpu_began = time.monotonic(), time.thread_time()

        def check_is_quick() -> None:
            check()
            is_slow = time.thread_time() - cpu_began > QUICK_CPU_SECONDS
            if is_slow or time.monotonic() - began > QUICK_SECONDS:
                raise _NotQuick

        def will_read(size: int) -> None:
            if size > QUICK_BYTES:
                if is_quick:
                    raise _NotQuick
                store.require_free_space(size)

        def will_store(size: int) -> None:
            check()
            if (total := self._stored + size) > self._reserved:
                asyncio.run_coroutine_threadsafe(self._reserve(total), loop).result()
            self._workers.note_progress(to_store=size)

        return Work(Yielding(check_is_quick if is_quick else check), will_read, will_store)

    def _check(self) -> Callable[[], None]:
        began, check_is_wanted = list[float](), self._waiter.checker()

        def check() -> None:
            check_is_wanted()
            began[:] = began or [time.monotonic()]  # not while it waits for a thread
            if self._closed or self._workers.is_closing:
                raise SandboxEnded("the sandbox ended first")
            if time.monotonic() - began[0] > MAX_SECONDS:
                raise FileError(f"its files took over {MAX_SECONDS:g} s", reason="ETIMEDOUT")

        return check

    def _open(self) -> Tracker:
        if self._tracker is None:
            context = self._context
            assert isinstance(context.instance, Layered)
            deltas, state = self._load(self._last_delta, context.mask)
            state = state if state.delta else State(shells=self._first_shells)
            self._tracker = Tracker(context.instance, deltas, state)
        return self._tracker

    def _load(self, delta: str | None, mask: Mask | None) -> tuple[Deltas, State]:
        check_is_wanted = self._waiter.checker()
        deltas = Deltas(self._context.node.payloads.store, self._context.sandbox.serial)
        state = deltas.load(delta, mask)
        check_is_wanted()
        return deltas, state

    @property
    def _last_delta(self) -> str | None:
        return self._latest.delta if self._latest else None

    @property
    def _first_shells(self) -> Mapping[str, str]:
        given = self._context.spec.shells or {}
        return {name: shell_states.unpacked(each) for name, each in given.items()}

    async def _reserve(self, size: int) -> None:
        """Hold quota for `size` bytes in all, and a little more so that few savepoints must ask."""
        context, sandbox = self._context, self._context.sandbox
        if size > context.spec.disk_mb * MIB:
            raise FileError(
                f"all of a sandbox's savepoints take at most its `disk_mb`, {context.spec.disk_mb}",
                reason="EFBIG",
            )
        size = -(-(size + size // 8) // MIB) * MIB
        request = ReserveSpace(sandbox.project, sandbox.id, sandbox.serial, size)
        subject = subjects.reserve(context.node.name)
        await context.node.bus.call(subject, request, Call, patience=PATIENCE_SECONDS)
        self._reserved = size

    async def _read_shell(self, name: str, user: str | None) -> None:
        context, script = self._context, None
        env = {"PATH": DEFAULT_PATH, **context.image.env, **context.spec.env}
        env |= context.secrets.values if context.secrets else {}
        try:
            async with asyncio.timeout(3 * shells.PATIENCE_SECONDS):
                script = await self._shell_reader.read(handle_of(name, SHELLS), env)
        except NoShell:
            pass
        except (InitError, TimeoutError):  # it is busy, so it keeps its last state
            return
        known = {each: self.shells[each] for each in self.shells if each != name}
        if script is not None:
            if name in self.shells:  # else this step has started it
                user = shell_states.user_of(self.shells[name])
            state = shell_states.with_user((context.mask or NO_MASK).exact_text(script), user)
            known[name] = state if shell_states.fits(state) else shell_states.NOT_KEPT
        self._set_shells(dict(list(known.items())[-MAX_SHELLS:]))

    def _set_shells(self, states: Mapping[str, str]) -> None:
        if states != self.shells:
            self.shells = states
            self._records.save_shells(states)

    def _record(self, step: Step, moment: Moment, outcome: Taken | Error, began: float) -> None:
        context, latest = self._context, self._latest
        taken = Taken() if isinstance(outcome, Error) else outcome
        if not taken.size and self._has_record(step.step, moment):
            return
        hide = context.mask.text if context.mask else str
        problem = outcome.problem() if isinstance(outcome, Error) else None
        before = latest.delta if latest else None
        self._stored += taken.size
        self._latest = record = Savepoint(
            project=step.project,
            sandbox_id=step.sandbox_id,
            serial=step.serial,
            node=context.node.name,
            step=step.step,
            number=latest.number + 1 if latest else 1,
            at=round(time.time(), 6),
            moment=moment,
            duration=round(time.monotonic() - began, 6),
            before=before,
            delta=self._tracker.state.delta if self._tracker else before,
            size=taken.size,
            network=context.journal.network(),
            problem=problem and replace(problem, message=hide(problem.message)),
            keys=context.journal.key_sources(),
        )
        changes = tuple(
            FileChange(escape(hide(os.fsdecode(joined(path)))), kind, size)
            for path, kind, size in taken.changes
        )
        self._records.add(record, changes)
        self._log(replace(record, changes=changes))

    def _has_record(self, step: int, moment: Moment) -> bool:
        """An earlier agent may have taken it."""
        return any(each.moment == moment for each in self._records.of_step(step))

    def _log(self, record: Savepoint) -> None:
        async def confirm(logged: asyncio.Event) -> None:
            await logged.wait()
            with suppress(Unavailable):  # the next agent logs it again
                self._records.mark_logged(record.number)

        starts = range(0, len(record.changes) or 1, CHANGES_PER_PART)
        for part, start in reversed([*enumerate(starts)]):
            changes = record.changes[start : start + CHANGES_PER_PART]
            self._logged = self._workers.log.append(replace(record, changes=changes, part=part))
        assert self._logged is not None
        self._context.node.tasks.start(confirm(self._logged))
