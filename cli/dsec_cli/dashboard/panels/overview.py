"""The counts and charts of a whole project or job. Graders are counted apart."""

import asyncio
import time

from dsec_cli.dashboard.panels.fragments import FAILED, IS_GRADER, START_SECONDS, WAITING
from dsec_cli.dashboard.panels.view import View
from dsec_cli.dashboard.source import Source
from dsec_events.api import subjects
from dsec_events.api.control_calls import Call, Status
from dsec_events.model.errors import NotFound, Unavailable

POINTS = 60
"""The number of points in a chart."""
USAGE_DELAY_SECONDS = 35
"""Nodes report their usage every 30 s, so the usage chart ends this long ago."""
STATUS_SECONDS = 3.0
MAX_JOBS = 100

_ALIVE_SINCE = "(ended_at IS NULL OR epoch(ended_at) >= $1)"
_IS_NEW = f"epoch(requested_at) >= $1 AND NOT {IS_GRADER}"
_COUNTED = {
    "sandboxes": "true",
    "running": "state IN ('running', 'stopping')",
    "paused": "state = 'paused'",
    "waiting": WAITING,
    "ended": "state = 'ended'",
    "failed": FAILED,
}
_COUNTS = f"avg(reward) AS reward, count(*) FILTER ({IS_GRADER}) AS graders, " + ", ".join(
    f"count(*) FILTER ({test} AND NOT {IS_GRADER}) AS {name}" for name, test in _COUNTED.items()
)
_LEVELS = ("asked_cpus", "used_cpus", "asked_memory_mb", "used_memory_mb")


async def status(source: Source, _: View) -> object:
    """Tell whether the cluster is there. This waits behind no other panel."""
    try:
        async with asyncio.timeout(STATUS_SECONDS):
            found = await (await source.connect()).call(subjects.STATUS, Call(), Status)
    except TimeoutError:
        raise Unavailable(
            f"no answer in {STATUS_SECONDS:g} s: the cluster is busy or down. Still trying."
        ) from None
    root = found.project == subjects.DEFAULT_PROJECT
    return {"project": found.project, "root": root, "nodes": found.nodes}


async def totals(source: Source, view: View) -> object:
    """Count the sandboxes of the time window, or of a job's whole life."""
    query = f"""
        SELECT {_COUNTS}, count(reward) AS graded, count(*) FILTER ({_IS_NEW}) AS requested,
            quantile_cont({START_SECONDS}, [0.5, 0.95]) FILTER ({_IS_NEW}) AS start
        FROM sandboxes WHERE {_ALIVE_SINCE} AND ($2 IS NULL OR job = $2)"""
    since = 0 if view.job else _start(view)
    (found,) = await source.sql(query, since, view.job)
    if view.job and not (found["sandboxes"] or found["graders"]):
        raise NotFound(f"no sandbox has had the job {view.job}. The page Jobs lists them.")
    return found


async def capacity(source: Source, view: View) -> object:
    """Chart the requested and the used resources.

    Each row is an average over its own interval, so it is split among the points that it overlaps.
    """
    shares = ", ".join(
        f"sum({name} * (least(last, point + 1) - greatest(first, point))) AS {name}"
        for name in _LEVELS
    )
    query = f"""
        SELECT point, {shares} FROM (
            SELECT *, (epoch("at") - $1) / $2 AS last, last - seconds / $2 AS first,
                unnest(range(floor(first)::BIGINT, ceil(last)::BIGINT)) AS point
            FROM capacity WHERE epoch("at") > $1 AND ($3 IS NULL OR node = $3)
        ) GROUP BY point"""
    step = view.window / POINTS
    since = (time.time() - USAGE_DELAY_SECONDS) // 5 * 5 - view.window
    return await _chart(source, query, since, step, view.node)


async def activity(source: Source, view: View) -> object:
    query = f"""
        SELECT floor((epoch(requested_at) - $1) / $2)::BIGINT AS point,
            count(*) AS requested, count(*) FILTER ({FAILED}) AS failed
        FROM sandboxes WHERE {_IS_NEW} GROUP BY point"""
    return await _chart(source, query, _start(view), view.window / POINTS)


def _start(view: View) -> float:
    """The window's start, moved by whole bars so they keep their heights and sum to the tile."""
    step = view.window / POINTS
    return (time.time() // step + 1) * step - view.window


async def _chart(
    source: Source, query: str, since: float, step: float, *more: str | None
) -> object:
    """Run a query, and return a series for each column. A `point` without a row is 0."""
    found = await source.sql(query, since, step, *more)
    rows = {row["point"]: row for row in found}
    series = {
        name: [rows[point][name] if point in rows else 0 for point in range(POINTS)]
        for name in found.columns
        if name != "point"
    }
    return {"since": since, "step": step, **series}


async def jobs(source: Source, view: View) -> object:
    query = f"""
        FROM (
            SELECT job, {_COUNTS}, sum(cpu_seconds) AS cpu_seconds,
                epoch(max(requested_at)) AS last_at
            FROM sandboxes WHERE {_ALIVE_SINCE} GROUP BY job
        ) ORDER BY ended < sandboxes DESC, sandboxes DESC, job LIMIT {MAX_JOBS + 1}"""
    rows = await source.sql(query, _start(view))
    return {"rows": rows[:MAX_JOBS], "more": len(rows) > MAX_JOBS}
