"""Checks the files of a composition's replay, as far as only steps can have changed them.

A service writes at times of its own. So a member's files, or a volume, are compared between two
savepoints only if every main process that could write there was idle, in both runs. A path that
came to differ while one was not is left out from then on.
"""

import asyncio
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from dsec import AsyncClient, savepoints
from dsec._transport.node_client import NodeClient
from dsec.wording import visible
from dsec_events.api import savepoint_diffs
from dsec_events.api.savepoint_calls import FileDiff
from dsec_events.api.savepoint_diffs import Whose
from dsec_events.model.errors import NotFound
from dsec_events.model.main_process import restarts_before
from dsec_events.model.savepoints import Savepoint, state_after
from dsec_events.model.spec import Spec
from dsec_events.model.steps import Note, Step
from dsec_replay.clients import connection_of
from dsec_replay.rerun.file_diffs import FileDifferences, compare_files
from dsec_replay.rerun.noise import Noise
from dsec_replay.saved_files import overlapping_steps


class Member(NamedTuple):
    spec: Spec
    replay: str
    """The id of the sandbox that replays it."""
    has_main: bool


class _Timeline:
    """Goes through the savepoints of one composition in order."""

    def __init__(self, client: AsyncClient) -> None:
        self._connection = connection_of(client)
        self._nodes: dict[str, NodeClient] = {}
        self._last: Savepoint | None = None

    async def advance(self, steps: Sequence[tuple[str, int]]) -> tuple[list[FileDiff], set[str]]:
        """What changed until the end of these steps, and the services that were not idle."""
        before = self._last or await self._after([(steps[0][0], 0)])
        self._last = now = await self._after(steps)
        later = {name: each.activity for name, each in now.members.items()}
        active = {
            name
            for name, each in before.members.items()
            if each.ports or each.activity is None or each.activity != later.get(name)
        }
        comparisons = savepoint_diffs.in_all([now], before)
        return await savepoints.read_changes(self._connection, comparisons), active

    async def _after(self, steps: Sequence[tuple[str, int]]) -> Savepoint:
        found = []
        for id, step in steps:
            node = self._nodes.setdefault(id, NodeClient(self._connection, id, None))
            found += await savepoints.records(self._connection, node, step)
        return state_after(*steps[-1], sorted(found, key=attrgetter("at"))[-1:])


class CompositionFileCheck:
    def __init__(
        self,
        client: AsyncClient,
        members: Mapping[str, Member],
        steps: Sequence[Step],
        noise: Noise,
        *,
        has_secrets: bool,
    ) -> None:
        """`members` are by their recorded ids, and `steps` are those of all, in order."""
        self._members = members
        self._compare = partial(compare_files, noise=noise, has_secrets=has_secrets)
        self._timelines = _Timeline(client), _Timeline(client)
        sent = [
            each for each in steps if not (self._is_main(each) or isinstance(each.action, Note))
        ]
        runs = [*overlapping_steps(sent)]
        self._runs = {(last.sandbox_id, last.step): run for last, run in runs}
        rest = sent[sum(len(run) for _, run in runs) :]
        self._gave_up = (rest[0], "a step was always under way") if rest else None
        self._progress: dict[str, tuple[Mapping[int, int], Container[int]]] = {}
        self._left_out: set[Whose] = set()
        self._skipped: set[str] = set()

    async def after(
        self, id: str, step: int, numbers: Mapping[int, int], checked: Container[int]
    ) -> FileDifferences | None:
        """As `FileCheck.after`, for a step of the member that was recorded as `id`."""
        self._progress[id] = numbers, checked
        if (run := self._runs.get((id, step))) is None:
            return None
        if not all(each.sandbox_id in self._progress for each in run):  # one was stopped in it
            return None
        old = [(each.sandbox_id, each.step) for each in run]
        new = [(self._members[id].replay, self._progress[id][0][step]) for id, step in old]
        try:
            recorded, was_active = await self._timelines[0].advance(old)
            replayed, is_active = await self._timelines[1].advance(new)
        except NotFound as error:
            self._runs, self._gave_up = {}, (run[0], visible(str(error)))
            return None
        written = self._written_by(was_active | is_active)
        theirs = [[c for c in each if _whose(c) in written] for each in (recorded, replayed)]
        ours = [[c for c in each if _whose(c) not in written] for each in (recorded, replayed)]
        self._left_out.update(_whose(change) for each in theirs for change in each)
        self._skipped.update((await asyncio.to_thread(self._compare, *theirs)).paths)
        if not all(step in self._progress[id][1] for id, step in old):
            return None
        return await asyncio.to_thread(self._compare, *ours, skipped=self._skipped)

    def notes(self, id: str, begun: int) -> list[str]:
        notes = []
        if names := sorted(each.service or f"the volume {each.volume}" for each in self._left_out):
            notes.append(
                f"changes to the files of {', '.join(names)} were not compared where a main "
                "process or a health check may have made them"
            )
        if self._gave_up and (step := self._gave_up[0]).sandbox_id == id and step.step <= begun:
            service, why = _service(self._members[id].spec), self._gave_up[1]
            notes.append(f"files were not compared from step {step.step} of {service} on: {why}")
        return notes

    def _is_main(self, step: Step) -> bool:
        return self._members[step.sandbox_id].has_main and restarts_before(step.id) is not None

    def _written_by(self, services: Container[str]) -> set[Whose]:
        specs = [each.spec for each in self._members.values() if _service(each.spec) in services]
        mounts = (mount for each in specs for mount in each.volume_mounts() if not mount.read_only)
        return {*(Whose(_service(each)) for each in specs), *(Whose(None, m.name) for m in mounts)}


@dataclass(frozen=True, slots=True)
class MemberFileCheck:
    """One member's view of the check, which is used as a `FileCheck` is."""

    whole: CompositionFileCheck
    id: str

    async def after(
        self, step: int, numbers: Mapping[int, int], checked: Container[int]
    ) -> FileDifferences | None:
        return await self.whole.after(self.id, step, numbers, checked)

    def notes(self, begun: int) -> list[str]:
        return self.whole.notes(self.id, begun)


def _whose(change: FileDiff) -> Whose:
    return Whose(change.service, change.volume)


def _service(spec: Spec) -> str:
    assert spec.member
    return spec.member.service
