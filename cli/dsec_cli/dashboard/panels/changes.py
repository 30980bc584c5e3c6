"""What a step changed in the files. It is read from the history, so the sandbox is left alone."""

from typing import Any

from msgspec.structs import replace

from dsec_cli.dashboard.panels.view import View, sandbox_id
from dsec_cli.dashboard.source import Source
from dsec_events.api import subjects
from dsec_events.api.savepoint_calls import FileDiffs, ReadDiffs, ReadSavepoints, Savepoints
from dsec_events.model.savepoints import state_after
from dsec_replay.jsonwriter import readable

PAGE_FILES = 50

_COUNTS = """
    SELECT step, coalesce(files, 0) AS files, bool_or(not_kept IS NOT NULL) AS not_kept
    FROM savepoints LEFT JOIN (
        SELECT step, count(DISTINCT path) AS files FROM file_changes
        WHERE serial = $1 AND step BETWEEN $2 AND $3 GROUP BY step
    ) USING (step)
    WHERE serial = $1 AND step BETWEEN $2 AND $3 GROUP BY ALL"""

Counts = dict[int, dict[str, Any]]


async def files_changed(source: Source, serial: int, first: int, last: int) -> Counts:
    """For each of these steps, how many `files` it changed, and whether they were `not_kept`."""
    return {row.pop("step"): row for row in await source.sql(_COUNTS, serial, first, last)}


async def diff(source: Source, view: View) -> object:
    """List some changes of `view.step`, or else of all steps together. `next` leads to the rest.

    A background process has a second savepoint, which is the second `view.page`.
    """
    id = sandbox_id(view.id)
    call = ReadSavepoints(id=id, step=view.step)
    found = (await source.call(subjects.SAVEPOINTS, call, Savepoints)).savepoints
    if found:
        state_after(id, found[0].step, found)  # raises if the files were not kept
    calls = [
        ReadDiffs(id=id, serial=each.serial, before=before, delta=each.delta, skip=view.skip)
        for each in found
        if (before := each.before if view.step else None) != each.delta
    ]
    if view.page > len(calls):
        return {"files": [], "next": None}
    page = await source.call(subjects.IMAGE_DIFF, calls[view.page - 1], FileDiffs)
    files = [replace(each, path=readable(each.path)) for each in page.changes[:PAGE_FILES]]
    if page.more or len(page.changes) > len(files):
        return {"files": files, "next": {"page": view.page, "skip": view.skip + len(files)}}
    return {"files": files, "next": {"page": view.page + 1} if view.page < len(calls) else None}
