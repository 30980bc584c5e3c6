"""Two rollouts side by side, from where they part.

A rollout's steps begin with those of its ancestors. They are compared in turns: a step that acts
on the sandbox, with the notes before it. Notes do not count, as their ids always differ.
"""

from itertools import chain, groupby, zip_longest
from operator import itemgetter
from typing import Any

from dsec_cli.dashboard.panels.changes import files_changed
from dsec_cli.dashboard.panels.forks import lineage
from dsec_cli.dashboard.panels.rollout import events_of
from dsec_cli.dashboard.panels.steps import read_steps, rewards_by_step, row_of
from dsec_cli.dashboard.panels.view import View
from dsec_cli.dashboard.source import Source
from dsec_events.model.errors import InvalidRequest

PAGE_TURNS = 25
MAX_NOTES = 5
"""The last notes of a turn that are shown."""
MAX_STEPS = 20_000

Turn = list[dict[str, Any]]

# A snapshot is how a fork or a grade reads the files, and not something that the agent did.
_FINGERPRINTS = f"""
    SELECT sandbox_id, serial, step, kind,
        hash(kind, command, path, action ->> ['content', 'stdin', 'archive', 'files', 'to']) AS did,
        hash(outcome, exit_code, result ->> ['stdout', 'stderr', 'files']) AS got
    FROM steps JOIN (SELECT unnest($1::BIGINT[]) AS serial, unnest($2::BIGINT[]) AS until)
        USING (serial)
    WHERE serial BETWEEN $3 AND $4 AND step <= until AND kind <> 'snapshot'
    ORDER BY serial, step LIMIT {MAX_STEPS + 1}"""


async def comparison(source: Source, view: View) -> object:
    left = await _turns(source, view.id, view.serial)
    right = await _turns(source, view.other, view.other_serial)
    pairs = [*zip_longest(left, right, fillvalue=Turn())]
    verdicts = [_verdict(*pair) for pair in pairs]
    shared = next((n for n, verdict in enumerate(verdicts) if verdict != "same"), len(pairs))
    start = shared + (view.page - 1) * PAGE_TURNS
    page = slice(start, start + PAGE_TURNS)
    sides = [await _rows(source, turns[page]) for turns in (left, right)]
    return {
        "shared": sum(turn[-1]["kind"] != "note" for turn in left[:shared]),
        "turns": [*zip_longest(*sides, fillvalue=Turn())],
        "verdicts": verdicts[page],
        "count": len(pairs) - shared,
        "size": PAGE_TURNS,
    }


async def _turns(source: Source, id: str | None, serial: int | None) -> list[Turn]:
    history = await events_of(source, id, serial)
    assert history.serial is not None
    line = await lineage(source, history.serial)
    serials = [each["serial"] for each in line]
    ends = [1 << 62 if each["until"] is None else each["until"] for each in line]
    found = await source.sql(_FINGERPRINTS, str(serials), str(ends), serials[0], serials[-1])
    if len(found) > MAX_STEPS:
        raise InvalidRequest(f"sandbox {id} has over {MAX_STEPS:,} steps, too many to compare")
    turns = [Turn()]
    for row in found:
        turns[-1].append(row)
        if row["kind"] != "note":
            turns.append([])
    return [turn[-MAX_NOTES - 1 :] for turn in turns if turn]


def _verdict(left: Turn, right: Turn) -> str:
    """Say whether two turns are the `same`, differ in their `result` alone, or are `other`."""
    if not (left and right) or left[-1]["did"] != right[-1]["did"]:
        return "other"
    if left[-1]["kind"] == "note":  # the last words of each
        return "same" if left == right else "other"
    return "same" if left[-1]["got"] == right[-1]["got"] else "result"


async def _rows(source: Source, turns: list[Turn]) -> list[Turn]:
    """Read the steps of these turns, from each sandbox that has some."""
    rows = {}
    for (id, serial), group in groupby(chain(*turns), itemgetter("sandbox_id", "serial")):
        numbers = [row["step"] for row in group]
        files = await files_changed(source, serial, numbers[0], numbers[-1])
        rewards = rewards_by_step(await events_of(source, id, serial))
        for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0]):  # consecutive
            span = [number for _, number in run]
            for step in await read_steps(source, serial, span[0], span[-1]):
                rows[serial, step.step] = row_of(step, files, rewards)
    return [[rows[row["serial"], row["step"]] for row in turn] for turn in turns]
