"""A sandbox's numbered steps: each is done at most once, and recorded before it is answered."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from dsec_events import calls, steps, wire
from dsec_events.errors import (
    Conflict,
    Error,
    InvalidRequest,
    NotFound,
    OutcomeUnknown,
    QuotaExceeded,
    SandboxEnded,
    Unavailable,
)
from dsec_events.keys import is_key
from dsec_events.network import Network
from dsec_events.steps import AnyAction, Ending, Payload, Step
from dsec_nodes.function.instance import StatelessSandbox
from dsec_nodes.guest import GuestClosed, GuestError, GuestGone, GuestViolation, UnknownHandle
from dsec_nodes.guest.wire import MAX_WAIT_SECONDS
from dsec_nodes.sessions import console, forks, function, keyboard
from dsec_nodes.sessions.berth import Berth, age, count, failure
from dsec_nodes.sessions.capture import locate
from dsec_nodes.sessions.execution import Execution
from dsec_nodes.sessions.faults import check_faults
from dsec_nodes.sessions.masked import MaskedPayloads
from dsec_nodes.sessions.programs import explain
from dsec_nodes.sessions.secrets import Secrets, is_masked

logger = logging.getLogger(__name__)

MAX_STEPS = 1_000_000
MAX_STEPS_AT_ONCE = 512


class Trajectory:
    __slots__ = ("_berth", "_closed", "_on_settled", "_on_violation", "live", "payloads")

    def __init__(
        self,
        berth: Berth,
        on_settled: Callable[[], None],
        on_violation: Callable[[GuestError], None],
    ) -> None:
        self.live: dict[str, Execution] = {}
        """The steps whose results the log does not have yet."""
        self.payloads = berth.recorder.payloads
        if berth.defaults.secrets is not None:
            self.payloads = MaskedPayloads(self.payloads, berth.defaults.secrets)
        self._berth = berth
        self._on_settled = on_settled
        self._on_violation = on_violation
        self._closed = False

    def resume(self, step: Step) -> None:
        """Take up a step that an earlier agent left."""
        self._launch(step, None)

    def close(self, lost: str | None) -> None:
        self._closed = True
        for execution in self.live.values():
            if execution.step.result is None:
                self._berth.recorder.abandon(execution.step, lost)
            execution.begun.set()
            execution.settled.set()
        self.live.clear()

    def knows(self, id: str) -> bool:
        return id in self.live or self._berth.journal.find(id) is not None

    def mask_keys(self, env: dict[str, str]) -> None:
        """Keep the keys among a command's variables out of all that is recorded from now on."""
        if not (keys := {name: value for name, value in env.items() if is_key(name, value)}):
            return
        self._check_open()
        defaults = self._berth.defaults
        if defaults.secrets is None:
            defaults.secrets = Secrets(self._berth.identity.id, (), self._berth.journal)
            self.payloads = MaskedPayloads(self.payloads, defaults.secrets)
            for execution in self.live.values():
                execution.payloads = self.payloads
        defaults.secrets.add_keys(keys)

    async def withholds(self, call: calls.Feed | calls.WriteConsole) -> bool:
        """Whether typed input stays out of the record. A repeat gets the first call's answer."""
        terminal, process = None, None
        if isinstance(call, calls.Feed) and (process := self.live.get(call.process)):
            await process.begun.wait()
            terminal = await self._berth.guest.terminal(self._handle(process.step))
        if self.knows(call.id):
            return keyboard.is_withheld(self._find(call.id).action)
        run = process.step.action if process else None
        return not (isinstance(run, steps.Run) and keyboard.is_shown(run, terminal))

    async def take(self, id: str, action: AnyAction, wait: float) -> calls.StepState:
        """Begin a step, unless its id has been seen, and say how it stands."""
        recorded = keyboard.for_the_record(action)
        if (secrets := self._berth.defaults.secrets) is not None:
            recorded = secrets.mask_action(recorded)
        self._check_open()
        known = self.live[id].step if id in self.live else self._berth.journal.find(id)
        if known is None:
            self._begin(id, action, recorded)
        elif known.action != recorded:
            raise Conflict(
                f"step {known.step} of sandbox {known.sandbox_id} has the id {id!r} and other "
                "arguments; use a new id"
            )
        if id in self.live and isinstance(action, steps.Run) and action.background:
            execution = self.live[id]
            await execution.begun.wait()
            wait = 0
        return await self.state(id, wait)

    async def state(self, id: str, wait: float) -> calls.StepState:
        step, result = await self._standing(id, wait)
        return calls.StepState(id, step, result and await self.payloads.reveal(result))

    async def _standing(self, id: str, wait: float) -> tuple[int, Ending | None]:
        """A step's number, and its result if the log has that."""
        if (execution := self.live.get(id)) is None:
            step = self._find(id)
            return step.step, step.result
        await _at_most(wait, execution.settled)
        self._check_open()
        result = execution.step.result if execution.settled.is_set() else None
        return execution.step.step, result

    async def output(self, call: calls.Output) -> bytes:
        if execution := self.live.get(call.id):
            _check_command(execution.step)
            await _at_most(call.wait, execution.begun)
            if execution.begun.is_set() and not execution.ended:
                with suppress(UnknownHandle):  # it has just ended
                    progress = await execution.read(call.stdout, call.stderr, call.wait)
                    out, err = progress.stdout, progress.stderr
                    if out.data or err.data or progress.exit is None:
                        return _spans((out.offset, out.data), (err.offset, err.data), last=False)
        result = (await self._standing(call.id, call.wait))[1]
        if result is None:
            return _spans((call.stdout, b""), (call.stderr, b""), last=False)
        if result.problem is not None:
            raise result.problem.exception()
        stdout = await self._kept(call.stdout, result.stdout, result.stdout_size, result.stdout_cut)
        stderr = await self._kept(call.stderr, result.stderr, result.stderr_size, result.stderr_cut)
        ends = (stdout[0] + len(stdout[1]), stderr[0] + len(stderr[1]))
        return _spans(stdout, stderr, last=ends == (result.stdout_size, result.stderr_size))

    def network(self) -> Network:
        """The policy that is in force."""
        changed = self._berth.journal.network()
        return self._berth.defaults.spec.network if changed is None else changed

    async def resize(self, call: calls.Resize) -> None:
        with suppress(UnknownHandle):  # it has ended
            await self._berth.guest.resize(
                self._handle(self._find(call.id)), call.rows, call.columns
            )

    def _begin(self, id: str, action: AnyAction, recorded: AnyAction) -> None:
        sandbox = self._berth.identity
        log = self._berth.recorder.log
        if (refusal := log.refusal) and (log.congested or not isinstance(action, steps.Signal)):
            raise refusal.exception()
        if self._berth.journal.count >= MAX_STEPS:
            raise QuotaExceeded(f"sandbox {sandbox.id} has had its {MAX_STEPS:,} steps")
        if len(self.live) >= MAX_STEPS_AT_ONCE and not isinstance(action, steps.Signal):
            raise QuotaExceeded(
                f"sandbox {sandbox.id} has {MAX_STEPS_AT_ONCE} steps under way, which is the "
                "limit; wait for some, or kill them"
            )
        if isinstance(action, steps.Feed | steps.Signal):
            _check_command(self._find(action.process))
        elif isinstance(action, steps.Snapshot):
            forks.check(self._berth, action)
        elif isinstance(action, steps.WriteConsole):
            console.check_input(self._berth, action.content.size)
        step = Step(
            project=sandbox.project,
            sandbox_id=sandbox.id,
            serial=sandbox.serial,
            node=self._berth.recorder.node,
            step=self._berth.journal.count + 1,
            id=id,
            started_at=round(time.time(), 6),
            action=recorded,
        )
        self._berth.journal.write(step)
        self._launch(step, action)

    def _launch(self, step: Step, asked: AnyAction | None) -> None:
        """`asked` is the action as the client sent it, which a resumed step no longer has."""
        execution = self.live[step.id] = Execution(
            step, self._handle(step), self._berth.guest, self.payloads
        )
        self._berth.recorder.tasks.start(self._carry_out(execution, asked))

    async def _carry_out(self, execution: Execution, asked: AnyAction | None) -> None:
        try:
            result = execution.step.result or await self._attempt(execution, asked)
        except (GuestClosed, GuestViolation) as error:
            self._on_violation(error)  # which closes the session, and so records the step
            return
        if self._closed:
            return
        if (secrets := self._berth.defaults.secrets) is not None:
            result = secrets.mask_problem(result)
        result = replace(result, ended_at=result.ended_at or round(time.time(), 6))
        count(execution.step, result, self._berth.defaults.spec.backend)
        step = execution.step = replace(execution.step, result=result)
        execution.ended = True
        recorded = self._berth.recorder.log.append(step)
        try:
            self._berth.journal.write(step)
            journaled = True
        except Unavailable:
            journaled = False  # the step stays in memory, and its process in the init
        if journaled and self._berth.tether is None:
            await self._release(step)
        elif journaled:  # the result must not wait for a machine that sleeps, or has no agent
            self._berth.recorder.tasks.start(self._release(step))
        await recorded.wait()
        execution.begun.set()
        execution.settled.set()
        if journaled and not self._closed:
            with suppress(Unavailable):  # as above, the step stays in memory
                self._berth.journal.settle(step.id)
                del self.live[step.id]
                self._on_settled()

    async def _release(self, step: Step) -> None:
        with suppress(GuestError):  # the session hears of a broken init by itself
            await self._berth.guest.release(self._handle(step))

    async def _attempt(self, execution: Execution, asked: AnyAction | None) -> Ending:
        step = execution.step
        action = asked or step.action
        try:
            if asked is None and not await self._can_resume(step):
                doubt = f"the node's agent restarted in step {step.step}, which may have acted"
                return failure(step, "unknown", OutcomeUnknown(doubt))
            if isinstance(action, steps.Feed | steps.Signal):
                await self._control(action)
                return Ending(outcome="done", duration=age(step))
            if isinstance(action, steps.WriteConsole):
                typed = await self.payloads.read(action.content, 0, action.content.size)
                await console.write(self._berth, typed)
                return Ending(outcome="done", duration=age(step))
            if isinstance(action, steps.SetNetwork):
                await self._change_network(step.step, action.network)
                return Ending(outcome="done", duration=age(step))
            try:
                if isinstance(action, steps.Snapshot):
                    self._announce(execution)
                    # Before too, or a layer of spoilt files would be stored, under a build's key.
                    await check_faults(self._berth.fault_since, step.started_at)
                    ending = await forks.snapshot(self._berth, step, action, self.live)
                    await check_faults(self._berth.fault_since, step.started_at)
                    return ending
                if isinstance(self._berth.instance, StatelessSandbox):
                    execution.ended = True  # its output is read from the result alone
                    announce = partial(self._announce, execution)
                    return await function.perform(
                        self._berth, self.payloads, step, action, announce
                    )
                ending = await execution.perform(
                    self._berth.defaults.program(action),
                    partial(self._announce, execution),
                    partial(self._berth.deadline, unwatched=0.0 if asked else age(step)),
                )
                if execution.was_refused:
                    for refusal in await self._berth.guest.refusals():
                        self._berth.recorder.audit.note(self._berth.identity, *refusal)
            except Error:
                await check_faults(self._berth.fault_since, step.started_at)
                raise
            await check_faults(self._berth.fault_since, step.started_at)
            return ending
        except (GuestClosed, GuestViolation):
            raise
        except GuestError as error:
            outcome = "interrupted" if isinstance(error, GuestGone) else "failed"
            return failure(step, outcome, explain(error, step.sandbox_id))
        except Error as error:
            return failure(step, "failed", error)
        except OSError as error:
            return failure(step, "failed", Unavailable(f"the node's blob store failed: {error}"))
        except Exception as error:  # a bug of ours must not leave the caller waiting for ever
            logger.exception("step %d failed", step.step, extra=self._berth.identity.tags)
            return failure(step, "failed", Error(f"the node failed: {error!r}. Its log has more."))

    async def _can_resume(self, step: Step) -> bool:
        if isinstance(self._berth.instance, StatelessSandbox):  # its cell has been ended
            return False
        if isinstance(step.action, steps.Feed | steps.Signal | steps.Snapshot | steps.WriteConsole):
            return False
        if isinstance(step.action, steps.SetNetwork):
            return True
        secrets, tether = self._berth.defaults.secrets, self._berth.tether
        if secrets is not None:
            await secrets.wait(MAX_WAIT_SECONDS)  # a fork has steps before it has its own secrets
        # Masked text must never run. Nor must a command again, in a guest that has rebooted.
        if (secrets and is_masked(step.action)) or (tether and tether.machine.own_disk):
            return self._handle(step) in await self._berth.guest.handles()
        return True

    async def _change_network(self, number: int, network: Network) -> None:
        """Changes take effect in the order of their steps, so the history's last one holds."""
        for other in list(self.live.values()):
            if isinstance(other.step.action, steps.SetNetwork) and other.step.step < number:
                await other.settled.wait()
        self._check_open()
        try:
            await self._berth.set_network(network)
        except OSError as error:
            raise Unavailable(f"the node could not change the network: {error}") from error
        self._check_open()
        self._berth.journal.note_network(network)

    async def _control(self, action: steps.Feed | steps.Signal) -> None:
        """Act on another step's process. Once that has ended, only a kill has anything to do."""
        if (target := self.live.get(action.process)) is not None:
            await self._control_live(target, action)
        if isinstance(action, steps.Signal) and action.signal is None:
            await self._berth.guest.sweep(self._handle(self._find(action.process)))

    async def _control_live(self, target: Execution, action: steps.Feed | steps.Signal) -> None:
        await target.begun.wait()
        with suppress(UnknownHandle):
            if isinstance(action, steps.Feed):
                await target.feed(action.content, close=action.close)
            elif action.signal is not None:
                await self._berth.guest.signal(self._handle(target.step), action.signal)
            else:
                await self._berth.guest.kill(self._handle(target.step))
                await target.settled.wait()

    def _announce(self, execution: Execution) -> None:
        async def confirm(recorded: asyncio.Event) -> None:
            await recorded.wait()
            execution.begun.set()

        self._berth.recorder.tasks.start(confirm(self._berth.recorder.log.append(execution.step)))

    async def _kept(
        self, offset: int, kept: Payload | None, size: int, cut: int | None
    ) -> tuple[int, bytes]:
        start, at, length = locate(offset, size, kept.size if kept else 0, cut)
        if kept is None or length == 0:
            return start, b""
        return start, await self.payloads.read(kept, at, min(length, calls.CHUNK_BYTES))

    def _handle(self, step: Step) -> int:
        return self._berth.lineage.handle(step.step)

    def _find(self, id: str) -> Step:
        self._check_open()
        step = self.live[id].step if id in self.live else self._berth.journal.find(id)
        if step is None:
            raise NotFound(f"sandbox {self._berth.identity.id} has had no step with the id {id!r}")
        return step

    def _check_open(self) -> None:
        if self._closed:
            raise SandboxEnded(f"sandbox {self._berth.identity.id} has ended")


async def _at_most(seconds: float, event: asyncio.Event) -> None:
    if seconds and not event.is_set():
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()


def _check_command(step: Step) -> None:
    if not isinstance(step.action, steps.Run):
        raise InvalidRequest(f"step {step.id!r} of sandbox {step.sandbox_id} is not a command")


def _spans(stdout: tuple[int, bytes], stderr: tuple[int, bytes], *, last: bool) -> bytes:
    out, err = (calls.Span(offset, len(data)) for offset, data in (stdout, stderr))
    return wire.encode(calls.Spans(out, err, last), stdout[1] + stderr[1])
