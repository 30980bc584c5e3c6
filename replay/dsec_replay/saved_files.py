"""Reads how a sandbox's files changed between the moments at which no step was under way.

Only those moments can be compared with a replay. While steps overlap, it is a race whose savepoint
gets a change.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter

from msgspec.structs import replace

from dsec import AsyncClient, savepoints
from dsec._transport.node_client import NodeClient
from dsec_events.api.savepoint_calls import FileDiff
from dsec_events.model.errors import NotFound
from dsec_events.model.savepoints import state_after
from dsec_events.model.steps import Note, Step
from dsec_replay.clients import connection_of
from dsec_replay.rerun.schedule import ended_at

MAX_EXPORTED_TEXT = 64 << 20
"""An export has this many characters of diffs. Later files have only their digests."""


def overlapping(steps: Sequence[Step]) -> Iterator[tuple[int, list[int]]]:
    """Yield each run of steps that overlap and have all ended, after the one that ended last."""
    for last, run in overlapping_steps(steps):
        yield last.step, [each.step for each in run]


def overlapping_steps(steps: Sequence[Step]) -> Iterator[tuple[Step, list[Step]]]:
    """As `overlapping`, for steps of several sandboxes, in the order of their starts."""
    run: list[Step] = []
    end = -math.inf
    for step in (each for each in steps if not isinstance(each.action, Note)):
        if run and end <= step.started_at:
            yield max(reversed(run), key=ended_at), run
            run = []
        run.append(step)
        end = max(end, ended_at(step))
    if run and end != math.inf:
        yield max(reversed(run), key=ended_at), run


class SavedFiles:
    """Goes through one sandbox's savepoints in order."""

    def __init__(self, client: AsyncClient, sandbox: str) -> None:
        self._connection = connection_of(client)
        self._node = NodeClient(self._connection, sandbox, None)
        self._delta: str | None = None

    async def changed_by(self, steps: Sequence[int]) -> list[FileDiff]:
        """What changed from the last call to the end of these steps. Raises `NotFound`."""
        found = []
        for step in steps:
            found += await savepoints.records(self._connection, self._node, step)
        latest = sorted(found, key=attrgetter("number"))[-1:]
        savepoint = state_after(self._node.sandbox, steps[-1], latest)
        before, self._delta = self._delta, savepoint.delta
        return await savepoints.changes_since(self._connection, before, savepoint)


async def for_export(
    client: AsyncClient, sandbox: str, steps: Sequence[Step]
) -> dict[int, list[FileDiff]]:
    """The changes of each run of steps by its last, for as long as the savepoints are stored."""
    saved, found, left = SavedFiles(client, sandbox), {}, MAX_EXPORTED_TEXT
    with suppress(NotFound):
        for last, run in overlapping(steps):
            found[last] = changes = await saved.changed_by(run)
            for index, change in enumerate(changes):
                if (left := left - len(change.diff or "")) < 0:
                    changes[index] = replace(change, diff=None)
    return found
