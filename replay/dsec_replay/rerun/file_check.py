"""Checks a replay's files against the savepoints of its original."""

import asyncio
from collections.abc import Container, Mapping

from dsec import AsyncClient
from dsec.wording import visible
from dsec_events.api.savepoint_calls import FileDiff
from dsec_events.model.errors import NotFound
from dsec_events.model.steps import Note
from dsec_replay.recording import Recording, file_of
from dsec_replay.rerun.file_diffs import FileDifferences, compare_files
from dsec_replay.rerun.noise import Noise
from dsec_replay.saved_files import SavedFiles, overlapping


class FileCheck:
    def __init__(
        self,
        client: AsyncClient,
        recording: Recording,
        replay: str,
        noise: Noise,
        *,
        has_secrets: bool,
    ) -> None:
        self._steps, self._file = recording.steps, file_of(recording)
        self._noise, self._has_secrets = noise, has_secrets
        self._runs = dict(overlapping(recording.steps))
        self._recorded = SavedFiles(client, recording.id)
        self._replayed = SavedFiles(client, replay)
        self._gave_up: tuple[int, str] | None = None
        last = max((run[-1] for run in self._runs.values()), default=0)
        if rest := [each for each in self._steps[last:] if not isinstance(each.action, Note)]:
            self._gave_up = rest[0].step, "a step was always under way"
        if recording.spec.member:  # else it is a `MemberFileCheck`
            self._runs, self._gave_up = {}, (1, "the export of a member does not have them")

    async def after(
        self, step: int, numbers: Mapping[int, int], checked: Container[int]
    ) -> FileDifferences | None:
        """Compare the files, if no step is under way now. `numbers` are the replay's of steps."""
        if (run := self._runs.get(step)) is None:
            return None
        try:
            recorded = await self._read_recorded(step, run)
            replayed = await self._replayed.changed_by([numbers[each] for each in run])
        except NotFound as error:
            self._runs, self._gave_up = {}, (run[0], visible(str(error)))
            return None
        if not all(each in checked for each in run):
            return None
        return await asyncio.to_thread(
            compare_files, recorded, replayed, self._noise, has_secrets=self._has_secrets
        )

    def notes(self, begun: int) -> list[str]:
        if self._gave_up is None or self._gave_up[0] > begun:
            return []
        return ["files were not compared from step {} on: {}".format(*self._gave_up)]

    async def _read_recorded(self, step: int, run: list[int]) -> list[FileDiff]:
        if (file := self._file) is None:
            return await self._recorded.changed_by(run)
        if (found := (await asyncio.to_thread(lambda: file.files)).get(step)) is None:
            raise NotFound("the export does not have them")
        return found
