"""Takes over a sandbox whose node was lost, by filling its journal from the log.

The journal then looks as if an earlier agent had left it, with a `Recover` step under way. So the
usual code answers repeated ids, numbers the next step and restarts the main process.
"""

import asyncio
import time
from typing import Any

from msgspec.structs import replace

from dsec_events.api import subjects, wire
from dsec_events.api.assignments import AttemptRef
from dsec_events.api.node_calls import key_source
from dsec_events.api.recovery_calls import ReadTrajectory, TrajectoryPage
from dsec_events.log.appender import Appender
from dsec_events.log.stream import TRAJECTORIES
from dsec_events.masking.keys import key_labels
from dsec_events.model.errors import InvalidRequest, OutcomeUnknown
from dsec_events.model.main_process import MAX_RESTARTS, MainStatus, allowed_restarts, run_id
from dsec_events.model.recovery import Takeover
from dsec_events.model.savepoints import Savepoint
from dsec_events.model.spec import Spec
from dsec_events.model.steps import Recover, Run, Step
from dsec_nodes.exec.context import NodeContext, failure
from dsec_nodes.exec.journal import Journal
from dsec_nodes.exec.secrets import MAX_PASSED_KEYS

MAX_AT_ONCE = 8
PATIENCE_SECONDS = 60.0
"""How long to wait for the projector."""


class Takeovers:
    def __init__(self, node: NodeContext) -> None:
        self._node = node
        self.log = Appender(node.bus, TRAJECTORIES, node.name)
        """Its own, as a message holds only one kind of record."""
        self._reading = asyncio.Semaphore(MAX_AT_ONCE)

    async def take(self, sandbox: AttemptRef, spec: Spec, journal: Journal) -> None:
        """Fill an empty journal. Raises `InvalidRequest` if it would lack a step's work."""
        node = self._node
        # An earlier attempt may have run here, and its records must not pass for the new one's.
        await node.log.flush()
        await node.savepoints.log.flush()
        whose: dict[str, Any] = {"project": sandbox.project, "sandbox_id": sandbox.id}
        whose |= {"serial": sandbox.serial, "node": node.name}
        await self.log.append(Takeover(**whose, attempt=sandbox.attempt)).wait()
        async with self._reading:
            interrupted = await self._copy_past(sandbox, journal)
        saved = _last_savepoint(journal)
        if sources := _key_sources(spec, saved, interrupted):
            journal.save_key_sources(sources)  # only the clients that sent them have the values
        if status := _main_status(spec, journal):
            journal.save_main_status(status)
        numbers = tuple(step.step for step in interrupted)
        journal.write(
            Step(
                **whose,
                step=journal.count + 1,
                id=f"recover-{wire.new_id()}",
                started_at=round(time.time(), 6),
                action=Recover(to=saved.step if saved else 0, interrupted=numbers),
            )
        )

    async def _copy_past(self, sandbox: AttemptRef, journal: Journal) -> list[Step]:
        """Copy the steps and the savepoints, and return the steps that this loss cut short."""
        node, interrupted, more = self._node, list[Step](), True
        while more:
            call = ReadTrajectory(sandbox, after_step=journal.count)
            subject = subjects.trajectory(node.name)
            page = await node.bus.call(subject, call, TrajectoryPage, patience=PATIENCE_SECONDS)
            for step in page.steps:
                if step.step != journal.count + 1:
                    raise InvalidRequest(f"the log lacks its step {journal.count + 1}")
                if isinstance(step.action, Recover) and not _is_cut_short(step):
                    interrupted.clear()
                if _is_cut_short(step):
                    interrupted.append(step)
                    journal.write(_with_unknown_outcome(step, node.name))
                else:
                    journal.write(step)
                if step.result is not None:
                    journal.mark_logged(step.id)
            for savepoint in page.savepoints:
                journal.savepoints.add(savepoint, ())
                journal.savepoints.mark_logged(savepoint.number)
            more = page.more
        return interrupted


def _is_cut_short(step: Step) -> bool:
    """Whether it has no result, or only one that says that its sandbox went away under it."""
    return step.result is None or step.result.outcome == "interrupted"


def _with_unknown_outcome(step: Step, node: str) -> Step:
    doubt = OutcomeUnknown(
        f"step {step.step} was under way when sandbox {step.sandbox_id} lost its node. The sandbox "
        "goes on from its last savepoint, which may have none or only some of the step's changes. "
        "The step does not run again; to repeat it, use a new id",
        reason="recovered",
    )
    return replace(step, node=node, result=failure(step, "interrupted", doubt))


def _last_savepoint(journal: Journal) -> Savepoint | None:
    """The savepoint to go on from. It must have the work of every step that gave a result."""
    latest = journal.savepoints.latest()
    if latest and latest.problem:
        why = latest.problem.message
        raise InvalidRequest(f"its files after step {latest.step} were not kept: {why}")
    for step in journal.savepoints.steps_without():
        assert step.result is not None
        is_later = latest is None or (step.result.ended_at or 0) > latest.at
        if is_later and not _is_cut_short(step):
            raise InvalidRequest(f"its files after step {step.step} were not kept")
    return latest


def _key_sources(spec: Spec, saved: Savepoint | None, interrupted: list[Step]) -> dict[str, str]:
    """The savepoint's, and then those of the commands that were cut short before they had one."""
    sources = dict(saved.keys if saved else {})
    for step in interrupted:
        labels = key_labels(step.action.env) if isinstance(step.action, Run) else {}
        for label, name in labels.items():
            if label not in spec.secret_names and len(sources) < MAX_PASSED_KEYS:
                sources.setdefault(label, key_source(step.id, name))
    return sources


def _main_status(spec: Spec, journal: Journal) -> MainStatus | None:
    """Have the main process start again, unless it had exited for good."""
    last, restarts = None, -1
    while restarts < MAX_RESTARTS and (run := journal.find(run_id(restarts + 1), logged=False)):
        last, restarts = run, restarts + 1
    if last is None or last.result is None or not (spec.command or spec.entrypoint):
        return None
    code = last.result.exit_code
    is_over = not _is_cut_short(last) and restarts >= allowed_restarts(spec, failed=code != 0)
    if is_over or restarts == MAX_RESTARTS:
        return MainStatus(state="exited", ready=True, restarts=restarts, exit_code=code)
    return MainStatus(state="restarting", restarts=restarts + 1, exit_code=code)
