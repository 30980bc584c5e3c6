"""One sandbox: what it asked for, where its time went, and why it got its rewards."""

import time
from itertools import islice
from typing import Any

import msgspec
from msgspec.structs import replace

from dsec._transport import paging
from dsec.grading.run import STEP as TESTS_STEP
from dsec_cli.dashboard.panels.fragments import FAILED, GRADED_ID
from dsec_cli.dashboard.panels.messages import indented
from dsec_cli.dashboard.panels.view import View, sandbox_id
from dsec_cli.dashboard.source import Source
from dsec_events.api import subjects
from dsec_events.api.control_calls import History
from dsec_events.model.events import Graded, name_of_reward
from dsec_events.model.steps import Ending, Note, Run, Step
from dsec_replay import summary
from dsec_replay.rewards import reward_record, rewards_in
from dsec_replay.summaries import SHARES

MAX_TIMED_STEPS = 20_000
"""A sandbox with more steps gets no breakdown of its time."""
MAX_REWARDS = 20
MAX_LISTED = 200
"""The most failed tests, and dropped files, that are listed for one reward."""

_SPEC_FIELDS = ("image", "layers", "backend", "cpus", "memory_mb", "job", "labels", "savepoints")
_FACTS = f"""
    SELECT node, reward, end_reason, {FAILED} AS failed, forked_from, forked_at_step,
        {GRADED_ID} AS graded, epoch(requested_at) AS requested_at
    FROM sandboxes WHERE serial = $1"""
_TIMES = f"""
    SELECT step, epoch(started_at) AS started_at, duration, kind,
        kind = 'run' AND (action ->> 'background') IS NOT NULL AS background
    FROM steps WHERE serial = $1 ORDER BY step DESC LIMIT {MAX_TIMED_STEPS + 1}"""
_TEST_RUNS = f"""
    SELECT sandbox_id AS id, serial, step FROM steps
    WHERE serial > $1 AND steps.id = '{TESTS_STEP}' AND sandbox_id IN $2::JSON::VARCHAR[]
    ORDER BY serial DESC"""


async def events_of(source: Source, id: str | None, serial: int | None) -> History:
    """Read the history of the latest sandbox with this id, up to `serial`, without its steps."""
    return await source.call(subjects.HISTORY, paging.events_only(sandbox_id(id), serial), History)


async def sandbox(source: Source, view: View) -> object:
    history = await events_of(source, view.id, view.serial)
    (facts,) = await source.sql(_FACTS, history.serial)
    times = await source.sql(_TIMES, history.serial)
    whole = summary(replace(history, steps=[*map(_timed_step, times)]), now=time.time())
    spec = history.events[0].data["spec"]
    return facts | {
        "serial": history.serial,
        "spec": {name: spec.get(name) for name in _SPEC_FIELDS},
        "summary": whole if len(times) <= MAX_TIMED_STEPS else replace(whole, spent=[]),
        "shares": SHARES,
        "steps": times[0]["step"] if times else 0,
        "rewards": await _rewards(source, history),
    }


def _timed_step(row: dict[str, Any]) -> Step:
    """Make as much of a step as `summary` reads. Whole records would bring all their output."""
    run = Run(command="", max_output=0, background=row["background"])
    return Step(
        project="",
        sandbox_id="",
        serial=0,
        node="",
        id="",
        step=row["step"],
        started_at=row["started_at"],
        action=run if row["kind"] == "run" else Note(data=None),
        result=None if row["duration"] is None else Ending(outcome="", duration=row["duration"]),
    )


async def _rewards(source: Source, history: History) -> list[dict[str, Any]]:
    """The sandbox's rewards, and those of its steps that have reasons, each with its tests' step.

    Its own come first: those named `grade`, and then the newest.
    """
    newest = reversed(rewards_in(history))
    rewards = [each for each in newest if each.step is None or each.explanation or each.metadata]
    rewards.sort(key=lambda e: (e.step is not None, name_of_reward(e.name, e.grader) != "grade"))
    del rewards[MAX_REWARDS:]
    if not rewards:
        return []
    graders = msgspec.json.encode([each.grader for each in rewards]).decode()
    runs = await source.sql(_TEST_RUNS, history.serial, graders)
    by_grader = {run["id"]: run for run in runs}
    return [_reward(each) | {"run": by_grader.get(each.grader)} for each in rewards]


def _reward(reward: Graded) -> dict[str, Any]:
    record = reward_record(reward, None)
    tests, dropped = record.pop("tests"), record["dropped"]
    outcomes = [*tests.values()]
    return record | {
        "step": reward.step,
        "fallback": reward.outcome != "scored",
        "counts": {outcome: outcomes.count(outcome) for outcome in sorted({*outcomes})},
        "failed": [test for test, outcome in tests.items() if outcome == "failed"][:MAX_LISTED],
        "dropped": dict(islice(dropped.items(), MAX_LISTED)),
        "metadata": reward.metadata and indented(reward.metadata),
    }
