"""The tree of forks that a sandbox belongs to."""

from typing import Any

from dsec_cli.dashboard.panels.fragments import FAILED, GRADES_THAT_COUNT
from dsec_cli.dashboard.panels.view import View, given
from dsec_cli.dashboard.source import Source

MAX_FORKS = 200

# The view `lineage` would work out the ancestors of all sandboxes.
_ANCESTORS = """
    WITH RECURSIVE links AS MATERIALIZED (
        SELECT serial, parent_serial AS parent, parent_step AS step FROM forks
    ), line AS (
        SELECT $1::BIGINT AS serial, NULL::BIGINT AS until
        UNION ALL SELECT parent, step FROM links JOIN line USING (serial)
    )"""
# A tree search grades steps, and gives the sandboxes themselves no reward.
_BEST_STEPS = """
    SELECT serial, arg_max(
        struct_pack(step := call_step, reward, fallback := outcome <> 'scored'),
        (reward, -call_step)
    ) AS best
    FROM (
        FROM rewards WHERE call_step IS NOT NULL AND name = 'grade'
            AND serial IN (SELECT serial FROM shown)
        QUALIFY row_number()
            OVER (PARTITION BY serial, call_step ORDER BY sequence DESC, index DESC) = 1
    ) GROUP BY serial"""
# A parent's serial is below its forks', so the limit leaves no fork without its parent.
_TREE = f"""{_ANCESTORS}, tree AS (
        SELECT min(serial) AS serial, NULL::BIGINT AS parent, NULL::BIGINT AS step FROM line
        UNION ALL SELECT links.* FROM links JOIN tree ON links.parent = tree.serial
    ), shown AS (
        SELECT *, count(*) OVER () AS count FROM tree
        ORDER BY serial IN (SELECT serial FROM line) DESC, parent IS NOT DISTINCT FROM $1 DESC,
            serial
        LIMIT {MAX_FORKS}
    )
    SELECT shown.*, id, state, end_reason, {FAILED} AS failed, reward, fallback,
        left(reason, 300) AS reason, best
    FROM shown JOIN sandboxes USING (serial) LEFT JOIN {GRADES_THAT_COUNT} USING (serial)
    LEFT JOIN ({_BEST_STEPS}) USING (serial)
    ORDER BY step, serial"""


async def forks(source: Source, view: View) -> object:
    """List the tree. Of a large one, the sandbox's ancestors and its own forks come first."""
    rows = await source.sql(_TREE, given(view.serial, "sandbox"))
    return {"rows": rows, "count": rows[0]["count"] if rows else 0}


async def lineage(source: Source, serial: int) -> list[dict[str, Any]]:
    """A sandbox's ancestors and then itself. `until` is the step at which the next was forked."""
    return await source.sql(f"{_ANCESTORS} FROM line ORDER BY serial", serial)
