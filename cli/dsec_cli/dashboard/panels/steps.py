"""A page of a sandbox's timeline: one row for each step, message and event."""

import math
import shlex
from typing import Any

from msgspec.structs import replace

from dsec_cli.dashboard.panels.changes import Counts, files_changed
from dsec_cli.dashboard.panels.messages import message_of, shortened
from dsec_cli.dashboard.panels.rollout import events_of
from dsec_cli.dashboard.panels.view import View
from dsec_cli.dashboard.source import Source
from dsec_events.api import subjects
from dsec_events.api.control_calls import History
from dsec_events.api.past_calls import ReadSteps, Steps
from dsec_events.model.events import name_of_reward
from dsec_events.model.steps import Note, Run, Step
from dsec_replay import timeline
from dsec_replay.jsonwriter import readable
from dsec_replay.rewards import rewards_in
from dsec_replay.timelines import describe_action

PAGE_STEPS = 100
MAX_EVENTS = 200
"""The most events on one page. The first and the last half are kept."""
TITLE_CHARACTERS = 300
MESSAGE_CHARACTERS = 1200
"""How much of a message a row has. The opened step has all."""

StepRewards = dict[int | None, dict[str, object]]


async def read_steps(source: Source, serial: int, first: int, last: int) -> list[Step]:
    """Read the steps with these numbers, and those between them."""
    found: list[Step] = []
    while first <= last:
        call = ReadSteps(serials=(serial,), after=(serial, first - 1), limit=last - first + 1)
        page = await source.call(subjects.STEPS, call, Steps)
        found += (each for each in page.steps if each.step <= last)
        if not page.more:
            break
        first = page.steps[-1].step + 1
    return found


def command_of(run: Run) -> str:
    return readable(run.command if isinstance(run.command, str) else shlex.join(run.command)) or ""


def rewards_by_step(history: History) -> StepRewards:
    """Each step's latest reward of each name."""
    rewards: StepRewards = {}
    for each in rewards_in(history):
        reward = {"reward": each.reward, "fallback": each.outcome != "scored"}
        rewards.setdefault(each.step, {})[name_of_reward(each.name, each.grader)] = reward
    return rewards


def row_of(step: Step, files: Counts, rewards: StepRewards) -> dict[str, Any]:
    """Describe a step before it is opened."""
    action, result = step.action, step.result
    row = {"id": step.sandbox_id, "serial": step.serial, "step": step.step, "kind": action.kind}
    row["rewards"] = rewards.get(step.step)
    if isinstance(action, Note):
        return row | {"message": shortened(message_of(action.data), MESSAGE_CHARACTERS)}
    title = command_of(action) if isinstance(action, Run) else describe_action(action)
    lines = title.strip().split("\n")
    return row | {
        "title": lines[0][:TITLE_CHARACTERS],
        **files.get(step.step, {}),
        "lines": len(lines),
        "outcome": result and result.outcome,
        "exit_code": result and result.exit_code,
        "failed": bool(result and (result.exit_code or result.problem)),
        "seconds": result and result.duration,
    }


async def steps(source: Source, view: View) -> object:
    """List the page that has the step `view.step`, or else `view.page`."""
    history = await events_of(source, view.id, view.serial)
    assert history.serial is not None
    page = math.ceil(view.step / PAGE_STEPS) if view.step else view.page
    first, last = (page - 1) * PAGE_STEPS + 1, page * PAGE_STEPS
    # With the next page's first step, which says where this page's events end.
    found = {each.step: each for each in await read_steps(source, history.serial, first, last + 1)}
    since = -math.inf if page == 1 else next((e.started_at for e in found.values()), math.inf)
    until = found.pop(last + 1).started_at if last + 1 in found else math.inf
    # A step's rewards are in its row. Step 0 has no row, so its rewards stay events.
    events = [
        each
        for each in history.events
        if since <= each.at < until and not (each.kind == "graded" and each.data.get("step"))
    ]
    if omitted := max(0, len(events) - MAX_EVENTS):
        del events[MAX_EVENTS // 2 : -MAX_EVENTS // 2]

    rewards = rewards_by_step(history)
    notes = {(e.sequence, e.index): e.data["data"] for e in events if e.kind == "noted"}
    has_savepoints = history.events[0].data["spec"].get("savepoints")
    files = await files_changed(source, history.serial, first, last) if has_savepoints else {}
    rows = []
    for moment in timeline(replace(history, events=events, steps=[*found.values()])):
        row: dict[str, Any] = {"kind": moment.kind, "detail": moment.detail}
        if moment.step is not None:
            row = row_of(found[moment.step], files, rewards)
        elif moment.position in notes:
            row["message"] = message_of(notes[moment.position])
        rows.append(row | {"at": moment.at, "elapsed": moment.at - history.events[0].at})
    return {"rows": rows, "page": page, "size": PAGE_STEPS, "omitted": omitted}
