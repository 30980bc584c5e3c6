"""Lists of rollouts: filtered and sorted, or grouped by task."""

import re
import time
from typing import Any

from dsec.grading.sandboxes import PURPOSE_LABEL
from dsec_cli.dashboard.panels.fragments import (
    FAILED,
    GRADED_ID,
    GRADES_THAT_COUNT,
    IS_GRADER,
    WAITING,
)
from dsec_cli.dashboard.panels.view import View, given
from dsec_cli.dashboard.source import Source
from dsec_events.model.errors import InvalidRequest

PAGE_ROWS = 50
MAX_GRADERS = 4
"""The newest graders that are shown under a rollout."""
MAX_ROLLOUTS = 32
"""The newest rollouts that are shown beside a task."""
MAX_LABEL_NAMES = 12

_STATES = {
    None: "true",
    "live": "state <> 'ended'",
    "waiting": WAITING,
    "paused": "state = 'paused'",
    "ended": "state = 'ended'",
    "failed": FAILED,
    "graders": IS_GRADER,
}
_REWARD_WORDS = {
    "": "true",
    "none": "reward IS NULL",
    "fallback": f"reward IS NOT NULL AND serial IN (SELECT serial FROM {GRADES_THAT_COUNT} "
    "WHERE fallback)",
}
_COMPARISON = re.compile(r"(<=|>=|!=|<|>|=)? *(-?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?)")
_SECONDS = "coalesce(epoch(ended_at), $1) - epoch(started_at)"
_ORDERS = {"newest": "serial", "seconds": "seconds"}


async def sandboxes(source: Source, view: View) -> object:
    """List a page of sandboxes. It selects serials first, as sorting whole rows is slower.

    Graders are listed under their rollouts, except in a node's list, which has all that it holds.
    """
    name, has_value, value = (view.label or "").partition("=")
    query = f"""
        SELECT serial, count(*) OVER () AS count, max(serial) OVER () AS newest
        FROM (SELECT *, {_SECONDS} AS seconds FROM sandboxes)
        WHERE ($2 IS NULL OR job = $2) AND ($3 IS NULL OR node = $3)
            AND ($4 IS NULL OR serial <= $4) AND ($5 = '' OR labels[$5] = coalesce($6, labels[$5]))
            AND {_STATES[view.state]} AND {_reward_filter(view.reward or "")}
            AND {"true" if view.node or view.state == "graders" else f"NOT {IS_GRADER}"}
        ORDER BY {_ORDERS.get(view.sort, view.sort)} {"ASC" if view.ascending else "DESC"}
            NULLS LAST, serial DESC
        {_page(view)}"""
    label = name, value if has_value else None
    found = await source.sql(query, time.time(), view.job, view.node, view.newest, *label)
    rows = await _rows(source, [row["serial"] for row in found]) if found else []
    first = found[0] if found else {"count": 0, "newest": None}
    return {"rows": rows, "count": first["count"], "newest": first["newest"], "size": PAGE_ROWS}


def _page(view: View) -> str:
    return f"LIMIT {PAGE_ROWS} OFFSET {(view.page - 1) * PAGE_ROWS}"


def _reward_filter(text: str) -> str:
    text = text.strip().lower()
    if match := _COMPARISON.fullmatch(text):
        return f"reward {match[1] or '='} '{match[2]}'::DOUBLE"
    if text not in _REWARD_WORDS:
        raise InvalidRequest(
            f"cannot filter by the reward {text!r:.60}. Give a number, a comparison such as <1, "
            "none or fallback."
        )
    return _REWARD_WORDS[text]


async def _rows(source: Source, serials: list[int]) -> list[dict[str, Any]]:
    query = f"""
        WITH page AS MATERIALIZED (
            FROM sandboxes WHERE serial BETWEEN $3 AND $4 AND serial IN $2::BIGINT[]
        ), graders AS (
            -- A grader names its rollout by an id, which a later sandbox may have taken.
            SELECT box.serial AS rollout, arg_max(grader, grader.serial, {MAX_GRADERS}) AS graders
            FROM (
                SELECT id, serial, {GRADED_ID} AS graded, labels['{PURPOSE_LABEL}'] AS purpose,
                    service, {FAILED} AS failed
                FROM sandboxes WHERE serial > $3 AND graded IN (SELECT id FROM page)
            ) AS grader
            ASOF JOIN (SELECT id, serial FROM sandboxes WHERE serial >= $3) AS box
                ON grader.graded = box.id AND grader.serial > box.serial
            GROUP BY rollout
        )
        SELECT id, serial, job, labels, image, node, state, end_reason, {FAILED} AS failed,
            epoch(requested_at) AS requested_at, {_SECONDS} AS seconds, cpu_seconds,
            peak_memory_mb, reward, fallback, left(reason, 300) AS reason, forked_from,
            {GRADED_ID} AS graded, graders
        FROM page
        LEFT JOIN (FROM {GRADES_THAT_COUNT} WHERE serial BETWEEN $3 AND $4) USING (serial)
        LEFT JOIN graders ON rollout = serial
        ORDER BY list_position($2::BIGINT[], serial)"""
    return await source.sql(query, time.time(), str(serials), min(serials), max(serials))


async def tasks(source: Source, view: View) -> object:
    """Group a job's rewards by a label. The lowest mean comes first."""
    job = given(view.job, "job")
    query = f"""
        SELECT labels[$2] AS task, count(*) AS rollouts, count(reward) AS graded,
            avg(reward) AS mean, count(*) FILTER (fallback) AS fallbacks,
            count(*) FILTER ({FAILED}) AS failed,
            CASE WHEN min(reward) < max(reward)
                THEN [arg_max(rollout, (reward, serial)) FILTER (reward IS NOT NULL),
                    arg_min(rollout, (reward, -serial)) FILTER (reward IS NOT NULL)]
            END AS extremes,
            arg_max(rollout, serial, {MAX_ROLLOUTS}) AS newest,
            count(*) OVER () AS count
        FROM (
            SELECT *, struct_pack(id, serial, reward, fallback) AS rollout
            FROM sandboxes LEFT JOIN {GRADES_THAT_COUNT} USING (serial)
            WHERE job = $1 AND NOT {IS_GRADER}
        )
        GROUP BY task ORDER BY mean NULLS LAST, task {_page(view)}"""
    rows = await source.sql(query, job, view.by)
    query = f"""
        SELECT name FROM (
            SELECT unnest(map_keys(labels)) AS name FROM sandboxes
            WHERE job = $1 AND NOT {IS_GRADER}
        ) WHERE NOT starts_with(name, 'dsec.')
        GROUP BY name ORDER BY count(*) DESC, name LIMIT {MAX_LABEL_NAMES}"""
    names = [row["name"] for row in await source.sql(query, job)]
    count = rows[0]["count"] if rows else 0
    return {"rows": rows, "count": count, "size": PAGE_ROWS, "labels": names}
