"""Plays a schedule in a replay's sandboxes: one, or the members of a composition."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from dsec import AsyncSandbox
from dsec_events.model.errors import Error
from dsec_events.model.steps import Step
from dsec_replay.recording import Progress, Recording
from dsec_replay.rerun.composition_files import MemberFileCheck
from dsec_replay.rerun.file_check import FileCheck
from dsec_replay.rerun.player import Player
from dsec_replay.rerun.results import Difference
from dsec_replay.rerun.schedule import Begin, Finish
from dsec_replay.rerun.secrets import Secrets
from dsec_replay.timelines import describe_action

MAX_DIFFERENCES = 100
"""Later ones are counted, and have no diffs."""


@dataclass
class Part:
    """One recorded sandbox, and how far its replay has come."""

    recording: Recording
    secrets: Secrets
    sandbox: AsyncSandbox = field(init=False)
    player: Player = field(init=False)
    files: FileCheck | MemberFileCheck | None = None
    begun: int = 0
    checked: set[int] = field(default_factory=set)

    @property
    def service(self) -> str | None:
        return member.service if (member := self.recording.spec.member) else None

    @cached_property
    def stopped_at(self) -> float:
        """When the original was stopped, by the clock of its steps."""
        stops = (each for each in self.recording.events if each.accepted and each.kind == "stopped")
        return min((each.at for each in stops), default=math.inf)


async def play(
    parts: Sequence[Part], operations: list[Begin | Finish], progress: Progress, *, keep_going: bool
) -> list[Difference]:
    """Do the operations. A member that was stopped before the others is stopped again."""
    running = {part.recording.id: part for part in parts}
    done, total = 0, sum(isinstance(each, Begin) for each in operations)
    differences: list[Difference] = []
    for operation in operations:
        step = operation.step
        if (part := running.get(step.sandbox_id)) is None:
            continue
        try:
            if isinstance(operation, Begin):
                progress(f"step {(done := done + 1)} of {total}")
                await asyncio.sleep(operation.pause)
                for other in [*running.values()]:
                    if other is not part and other.stopped_at < step.started_at:
                        await other.player.check_unfinished(other.recording.steps)
                        await running.pop(other.recording.id).sandbox.stop()
                await part.player.begin(step)
                part.begun = step.step
                continue
            diffs, paths = await part.player.finish(step), list[str]()
            if diffs is not None:
                part.checked.add(step.step)
            numbers = part.player.numbers
            if part.files and (files := await part.files.after(step.step, numbers, part.checked)):
                diffs, paths = (diffs or {}) | files.diffs, files.paths
        except Error as error:
            raise _in_step(error, step) from None
        if diffs:
            shown = diffs if len(differences) < MAX_DIFFERENCES else {}
            action = describe_action(step.action)
            differences.append(
                Difference(
                    step=step.step, action=action, diffs=shown, service=part.service, paths=paths
                )
            )
            if not keep_going:
                break
    for part in running.values():
        await part.player.check_unfinished(part.recording.steps)
    return differences


def _in_step(error: Error, step: Step) -> Error:
    message = f"cannot replay step {step.step} of {step.sandbox_id}: {error}"
    return replace(error.problem(), message=message).exception()
