"""A sandbox's numbered steps: each runs at most once, and is logged before it is answered."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from dsec_events.api import node_calls
from dsec_events.model import steps
from dsec_events.model.errors import (
    Conflict,
    Error,
    OutcomeUnknown,
    QuotaExceeded,
    Unavailable,
)
from dsec_events.model.main_process import MAIN
from dsec_events.model.steps import AnyAction, Ending, Step
from dsec_nodes.exec import moments, typed_input, write_ahead
from dsec_nodes.exec.context import age, count_step, failure
from dsec_nodes.exec.execution import Execution
from dsec_nodes.exec.executor import Executor
from dsec_nodes.exec.faults import check_faults
from dsec_nodes.exec.programs import client_error
from dsec_nodes.exec.savepoints import begins_early
from dsec_nodes.exec.step_kinds import KINDS
from dsec_nodes.exec.write_ahead import CannotGoOn
from dsec_nodes.guest import InitClosed, InitError, InitGone, InitViolation

logger = logging.getLogger(__name__)

MAX_STEPS = 1_000_000
MAX_STEPS_AT_ONCE = 512

_FATAL = InitClosed, InitViolation, CannotGoOn
"""What ends the sandbox, and not only the step."""


class Trajectory:
    """Gives every kind of step its number, its entry in the journal and its record in the log."""

    __slots__ = ("_context", "_executor", "_on_logged", "_on_violation", "live")

    def __init__(
        self,
        executor: Executor,
        on_logged: Callable[[], None],
        on_violation: Callable[[Exception], None],
    ) -> None:
        self.live = executor.context.live
        self._context = executor.context
        self._executor = executor
        self._on_logged = on_logged
        self._on_violation = on_violation

    async def submit(self, id: str, action: AnyAction, wait: float) -> node_calls.StepState:
        """Begin a step, unless its id has been seen, and return its state after at most `wait`."""
        recorded = typed_input.for_the_record(action)
        if (secrets := self._context.secrets) is not None:
            recorded = secrets.mask_action(recorded)
        self._context.check_open()
        known = self._context.lookup(id)
        if known is None:
            self._begin(id, action, recorded)
        elif known.action != recorded:
            raise Conflict(
                f"step {known.step} of sandbox {known.sandbox_id} has the id {id!r} and other "
                "arguments; use a new id"
            )
        if id in self.live and isinstance(action, steps.Run) and action.background:
            execution = self.live[id]
            await execution.start_logged.wait()
            # A lossless process is read to its end, so its step stands only for that, as a run's.
            is_new = known is None and not execution.result_logged.is_set()
            if is_new and not action.lossless and self._context.savepoints is not None:
                self._context.savepoints.take_after(execution.step, "start")
            wait = 0
        return await self.state(id, wait)

    async def state(self, id: str, wait: float) -> node_calls.StepState:
        latest = self._context.main_run if id == MAIN != self._context.main_run else None
        if latest and self._context.lookup(id) is None:  # a fork with memory has only later runs
            id = latest
        step, result = await self._context.wait_for_result(id, wait)
        result = result and await self._context.payloads.unmask(result)
        return node_calls.StepState(id, step, result, self._context.secrets is not None, latest)

    def take_over(self, step: Step) -> None:
        """Continue a step that an earlier agent left."""
        self._launch(step, None)
        self.live[step.id].was_overtaken = step.step < self._context.journal.count
        if isinstance(step.action, steps.Recover):
            self._context.recovering = self.live[step.id]

    def close(self, lost: str | None) -> None:
        self._context.ended = True
        for execution in self.live.values():
            if execution.step.result is None:
                self._context.node.log_interrupted(execution.step, lost)
            execution.start_logged.set()
            execution.result_logged.set()
        self.live.clear()

    def _begin(self, id: str, action: AnyAction, recorded: AnyAction) -> None:
        context, kind = self._context, KINDS[action.kind]
        sandbox, log = context.sandbox, context.node.log
        if (refusal := log.refusal) and (log.congested or not kind.urgent):
            raise refusal.exception()
        if context.journal.count >= MAX_STEPS:
            raise QuotaExceeded(f"sandbox {sandbox.id} has had its {MAX_STEPS:,} steps")
        if len(self.live) >= MAX_STEPS_AT_ONCE and not kind.urgent:
            raise QuotaExceeded(
                f"sandbox {sandbox.id} has {MAX_STEPS_AT_ONCE} steps under way, which is the "
                "limit; wait for some, or kill them"
            )
        if kind.check is not None:
            kind.check(self._executor, action)
        step = Step(
            project=sandbox.project,
            sandbox_id=sandbox.id,
            serial=sandbox.serial,
            node=context.node.name,
            step=context.journal.count + 1,
            id=id,
            started_at=round(time.time(), 6),
            action=recorded,
        )
        context.journal.write(step)
        if context.savepoints is not None:
            moments.note_begun(action, context.savepoints.under_way())
        self._launch(step, action)

    def _launch(self, step: Step, unmasked: AnyAction | None) -> None:
        """Run a step in the background. A resumed one lacks `unmasked`, its action as sent."""
        execution = self.live[step.id] = Execution(
            step,
            self._context.handle(step),
            self._executor.init,
            self._context.payloads,
            resumed=unmasked is None,
        )
        self._context.node.tasks.start(self._run(execution, unmasked))

    async def _run(self, execution: Execution, unmasked: AnyAction | None) -> None:
        try:
            await self._run_and_log(execution, unmasked)
        except _FATAL as error:
            self._on_violation(error)  # which closes the session, and so records the step

    async def _run_and_log(self, execution: Execution, unmasked: AnyAction | None) -> None:
        """Perform a step, then save its result in the journal and the log."""
        logs_ahead, result = self._context.spec.recover, execution.step.result
        if result is None and logs_ahead:
            await write_ahead.log_intent(self._context, execution.step)
        result = result or await self._result_of(execution, unmasked)
        ended_at = result.ended_at or round(time.time(), 6)
        execution.ended = True
        moment = moments.of_end(execution, result)
        if execution.step.result is None and logs_ahead:
            await write_ahead.log_files(self._context, execution.step, moment)
        if self._context.ended:
            return
        if (secrets := self._context.secrets) is not None:
            result = secrets.mask_problem(result)
        result = replace(result, ended_at=ended_at, stopped=result.stopped or execution.stopped)
        count_step(execution.step, result, self._context.spec.backend)
        step = execution.step = replace(execution.step, result=result)
        recorded = self._context.node.log.append(step)
        try:
            self._context.journal.write(step)
            journaled = True
        except Unavailable:
            journaled = False  # the step stays in memory, and its process in the init
        savepoints = None if logs_ahead else self._context.savepoints
        if savepoints is not None and begins_early(step):
            savepoints.take_after(step, moment)
        if journaled and KINDS[step.action.kind].enters:
            await self._executor.release(step)
        await recorded.wait()
        if logs_ahead:
            await write_ahead.confirm_holder(self._context)
        execution.start_logged.set()
        execution.result_logged.set()
        if savepoints is not None and not begins_early(step):
            savepoints.take_after(step, moment)
        if journaled and not self._context.ended:
            with suppress(Unavailable):  # as above, the step stays in memory
                self._context.journal.mark_logged(step.id)
                del self.live[step.id]
                if not self._context.is_main(step.id):  # its restarts are no activity
                    self._on_logged()

    async def _result_of(self, execution: Execution, unmasked: AnyAction | None) -> Ending:
        """Perform a step, and turn whatever goes wrong into its result."""
        step = execution.step
        try:
            return await self._perform(execution, unmasked or step.action)
        except _FATAL:
            raise
        except InitError as error:
            outcome = "interrupted" if isinstance(error, InitGone) else "failed"
            return failure(step, outcome, client_error(error, step.sandbox_id))
        except Error as error:
            return failure(step, "failed", error)
        except OSError as error:
            return failure(step, "failed", Unavailable(f"the node's blob store failed: {error}"))
        except Exception as error:  # a bug of ours must not leave the caller waiting for ever
            logger.exception("step %d failed", step.step, extra=self._context.sandbox.tags)
            return failure(step, "failed", Error(f"the node failed: {error!r}. Its log has more."))

    async def _perform(self, execution: Execution, action: AnyAction) -> Ending:
        step, kind = execution.step, KINDS[action.kind]
        if execution.resumed and not await kind.can_resume(self._executor, step):
            doubt = f"the node's agent restarted in step {step.step}, which may have acted"
            return failure(step, "unknown", OutcomeUnknown(doubt))
        try:
            ending = await kind.perform(self._executor, execution, action)
        except Error:
            if kind.uses_files:
                await check_faults(self._context.fault_since, step.started_at)
            raise
        if kind.uses_files:
            await check_faults(self._context.fault_since, step.started_at)
        return ending or Ending(outcome="done", duration=age(step))
