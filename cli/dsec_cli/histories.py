"""Prints histories and past states in a terminal."""

import heapq
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from itertools import zip_longest
from typing import Any

import typer
from msgspec.structs import replace

from dsec.wording import duration, origin, visible
from dsec_cli import output
from dsec_events.api.control_calls import History, SandboxInfo
from dsec_events.api.past_calls import PastState
from dsec_replay import JobHistory, Moment, Share, Summary, timeline
from dsec_replay.summaries import SHARES
from dsec_replay.wording import cut

BAR_CELLS = 24
SHOWN_CHANGES = 3

_COLOURS = {
    **dict.fromkeys(("rejected", "failed", "lost", "blocked"), "red"),
    **dict.fromkeys(("delayed", "refused", "paused"), "yellow"),
    **dict.fromkeys(("started", "resumed", "graded"), "green"),
}


def print_sandbox(
    history: History, summary: Summary, changes: Sequence[Mapping[str, Any]] = ()
) -> None:
    _print_timeline(f"Sandbox {history.id}", {"": _with_changes(timeline(history), changes)})
    requests = (each for each in history.events if each.kind == "requested")
    if labels := next((each.data["spec"].get("labels") for each in requests), None):
        _heading("Labels")
        _print_table(None, [(visible(name), visible(cut(labels[name]))) for name in labels])
    _heading("Where the time went")
    _print_time_shares(summary.spent)
    _heading(_end_of(summary))


def print_composition(
    id: str, members: Mapping[str, History], summaries: Mapping[str, Summary]
) -> None:
    _print_timeline(f"Composition {id}", {name: timeline(members[name]) for name in members})
    _heading("Its members. `dsec history ID` says where the time of each went")
    _print_table(None, [(name, members[name].id, _end_of(summaries[name])) for name in members])


def _with_changes(moments: list[Moment], changes: Sequence[Mapping[str, Any]]) -> list[Moment]:
    """Add the first few files that each step changed to its line."""
    by_step = defaultdict[int | None, list[str]](list)
    for each in changes:
        by_step[each["step"]].append(visible(cut(f"{each['kind']} {each['path']}")))
    for index, moment in enumerate(moments):
        if files := by_step.get(moment.step):
            hidden = len(files) - SHOWN_CHANGES
            shown = ", ".join(files[:SHOWN_CHANGES]) + f" and {hidden:,} more" * (hidden > 0)
            moments[index] = replace(moment, detail=f"{moment.detail}; {shown}")
    return moments


def _print_timeline(title: str, histories: Mapping[str, list[Moment]]) -> None:
    """Print the timelines as one table. If they have names, those are its column of services."""
    timelines = ([(each, name) for each in histories[name]] for name in histories)
    moments = list(heapq.merge(*timelines, key=lambda each: each[0].at))
    since = f", requested {_day_and_time(moments[0][0].at)}" if moments else ""
    _heading(f"{title}{since}", first=True)
    named = any(histories)
    _print_table(
        ["TIME", "ELAPSED", "POSITION", "STEP", *["SERVICE"] * named, "WHAT", "DETAIL"],
        [
            (
                _clock(each.at),
                _elapsed(each.elapsed),
                ".".join(map(str, each.position or ())),
                each.step or "",
                *[service] * named,
                each.kind,
                each.detail,
            )
            for each, service in moments
        ],
        right={1, 2, 3},
        colours=[_colour_of(each) for each, _ in moments],
    )


def _end_of(summary: Summary) -> str:
    if summary.why is None:
        return f"Still {summary.state} after {duration(summary.seconds)}"
    return f"{summary.state.capitalize()} after {duration(summary.seconds)}: {summary.why}"


def print_job(job: JobHistory) -> None:
    _heading(f"Job {job.job}, first requested {_day_and_time(job.requested_at.timestamp())}", True)
    fields = {"sandboxes": _counts(job.states), "lasted": duration(job.seconds)}
    if job.median_start_seconds is not None and job.longest_start_seconds is not None:
        median, longest = map(duration, (job.median_start_seconds, job.longest_start_seconds))
        fields["time to start"] = f"{median} at the median, {longest} at most"
    if job.mean_reward is not None:
        fields["reward"] = f"{job.mean_reward:.3g} on average, of {job.graded:,} graded"
    fields["longest"] = ", ".join(f"{each.id} ({duration(each.seconds)})" for each in job.longest)
    output.print_fields(fields)

    _heading(f"Timeline, in periods of {duration(job.periods[0].seconds)}")
    most = max(each.live for each in job.periods)
    _print_table(
        ["FROM", "REQUESTED", "STARTED", "COMMANDS", "ENDED", "LIVE", ""],
        [
            (
                output.local_time(each.at.timestamp()),
                *(f"{n:,}" for n in (each.requested, each.started, each.commands, each.ended)),
                f"{each.live:,}",
                _bar(each.live, most),
            )
            for each in job.periods
        ],
        right={1, 2, 3, 4, 5},
    )
    _heading("Where the time went, summed over its sandboxes")
    _print_time_shares(job.spent)
    if job.causes:
        _heading("What happened, and why")
        _print_table(
            ["WHAT", "SANDBOXES", "TIMES", "SUCH AS", "REASON"],
            [
                (
                    each.kind,
                    f"{each.sandboxes:,}",
                    f"{each.times:,}",
                    each.example,
                    cut(each.reason),
                )
                for each in job.causes
            ],
            right={1, 2},
        )


def print_state(state: PastState) -> None:
    sequence, index = state.position
    _heading(f"At {_day_and_time(state.at)}, position {sequence}.{index}", first=True)
    if state.sandbox is not None:
        output.print_fields(_fields(state.sandbox, state))
    if state.held is not None:
        asked = f"{state.held.cpus:,g} CPU, {state.held.memory_mb:,} MiB"
        output.print_fields({"sandboxes": _counts(state.held.states), "asked for": asked})
    if state.nodes:
        print()
        _print_table(
            ["NODE", "STATE", "CPUS ASKED", "MiB ASKED", "SANDBOXES"],
            [
                (
                    each.name,
                    each.state,
                    f"{each.held.cpus:,g} of {each.capacity.cpus:,g}",
                    f"{each.held.memory_mb:,} of {each.capacity.memory_mb:,}",
                    _counts(each.held.states),
                )
                for each in state.nodes
            ],
            right={2, 3},
        )
    if state.sandboxes:
        print()
        _print_table(["ID", "STATE", "NODE"], [(s.id, s.state, s.node) for s in state.sandboxes])
        if state.more:
            print(f"The oldest {len(state.sandboxes):,} are listed. --limit lists more.")


def _fields(sandbox: SandboxInfo, state: PastState) -> dict[str, object]:
    under_way = f", with {', '.join(map(str, state.under_way))} under way" * bool(state.under_way)
    fields: dict[str, object] = {
        "id": sandbox.id,
        "state": sandbox.state,
        "waiting": sandbox.waiting,
        "pause reason": sandbox.pause_reason,
        "end reason": sandbox.end_reason,
        "problem": sandbox.problem and sandbox.problem.message,
        "node": sandbox.node,
        "image": origin(sandbox.image, sandbox.layers, sandbox.labels),
        "size": f"{sandbox.backend}, {sandbox.cpus:g} CPU, {sandbox.memory_mb} MiB",
        "job": sandbox.job,
        "labels": sandbox.labels or None,
        "requested": output.local_time(sandbox.requested_at),
        "started": output.local_time(sandbox.started_at),
        "deadline": output.local_time(sandbox.deadline),
        "kept until": output.local_time(sandbox.retained_until),
        "ended": output.local_time(sandbox.ended_at),
        "steps begun": f"{state.steps:,}{under_way}",
    }
    return {name: value for name, value in fields.items() if value is not None}


def _print_time_shares(spent: Sequence[Share]) -> None:
    total = sum(each.seconds for each in spent)
    rows = [
        (
            SHARES[each.name],
            duration(each.seconds),
            f"{each.seconds / (total or 1):.0%}",
            _bar(each.seconds, total),
            "; ".join(each.reasons),
        )
        for each in spent
    ]
    _print_table(None, rows, right={1, 2})


def _print_table(
    headers: Sequence[str] | None,
    rows: Sequence[Sequence[object]],
    right: Collection[int] = (),
    colours: Sequence[str | None] = (),
) -> None:
    lines = output.aligned([headers, *rows] if headers else rows, right)
    if headers:
        print(_styled(next(lines), colour="bright_black"))
    for line, colour in zip_longest(lines, colours):
        print(_styled(line, colour))


def _heading(text: str, first: bool = False) -> None:
    print(("" if first else "\n") + _styled(output.printable(text), bold=True))


def _styled(text: str, colour: str | None = None, bold: bool | None = None) -> str:
    wanted = (colour or bold) and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return typer.style(text, fg=colour, bold=bold) if wanted else text


def _colour_of(moment: Moment) -> str | None:
    if moment.step is None:
        return _COLOURS.get(moment.kind)
    return "red" if moment.failed else "cyan"


def _bar(part: float, whole: float) -> str:
    block = "█" if sys.stdout.encoding.lower().startswith("utf") else "#"
    return block * round(BAR_CELLS * part / whole) if whole > 0 else ""


def _counts(states: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in states.items()) or "none"


def _day_and_time(at: float) -> str:
    return f"{datetime.fromtimestamp(at).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def _clock(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%H:%M:%S.%f}"[:-3]


def _elapsed(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:+.3f}"
    minutes, rest = divmod(int(seconds), 60)
    return f"+{minutes // 60}:{minutes % 60:02}:{rest:02}"
