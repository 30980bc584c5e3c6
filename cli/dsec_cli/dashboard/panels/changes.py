"""What a step changed in the files. It is read from the history, so the sandbox is left alone."""

from typing import Any

from msgspec.structs import replace

from dsec.wording import place
from dsec_cli.dashboard.panels.view import View, sandbox_id
from dsec_cli.dashboard.source import Source
from dsec_events.api import savepoint_diffs, subjects
from dsec_events.api.savepoint_calls import FileDiffs, ReadSavepoints, Savepoints
from dsec_events.model.savepoints import Savepoint, state_after
from dsec_replay.jsonwriter import readable

PAGE_FILES = 50

_COUNTS = """
    SELECT step, coalesce(files, 0) AS files, bool_or(not_kept IS NOT NULL) AS not_kept
    FROM savepoints LEFT JOIN (
        SELECT step, count(DISTINCT (in_service, in_volume, path)) AS files FROM file_changes
        WHERE serial = $1 AND step BETWEEN $2 AND $3 GROUP BY step
    ) USING (step)
    WHERE serial = $1 AND step BETWEEN $2 AND $3 GROUP BY ALL"""

Counts = dict[int, dict[str, Any]]


async def files_changed(source: Source, serial: int, first: int, last: int) -> Counts:
    """For each of these steps, how many `files` it changed, and whether they were `not_kept`."""
    return {row.pop("step"): row for row in await source.sql(_COUNTS, serial, first, last)}


async def diff(source: Source, view: View) -> object:
    """List some changes of `view.step`, or else of all steps together. `next` leads to the rest.

    A background process has a second savepoint, which is the second `view.page`. In a
    composition, each service and volume that changed has a page.
    """
    id = sandbox_id(view.id)
    found = await _kept(source, id, view.step)
    if view.step is None:
        start = await _kept(source, id, 0) if found and found[0].members else []
        calls = savepoint_diffs.in_all(found, next(iter(start), None))
    else:
        calls = savepoint_diffs.of_step(found if view.step else [])
    if view.page > len(calls):
        return {"files": [], "next": None}
    whose, call = calls[view.page - 1]
    page = await source.call(subjects.IMAGE_DIFF, replace(call, skip=view.skip), FileDiffs)
    shown = page.changes[:PAGE_FILES]
    files = [replace(each, path=readable(place(each.path, *whose))) for each in shown]
    if page.more or len(page.changes) > len(files):
        return {"files": files, "next": {"page": view.page, "skip": view.skip + len(files)}}
    return {"files": files, "next": {"page": view.page + 1} if view.page < len(calls) else None}


async def _kept(source: Source, id: str, step: int | None) -> list[Savepoint]:
    call = ReadSavepoints(id=id, step=step)
    found = (await source.call(subjects.SAVEPOINTS, call, Savepoints)).savepoints
    if found:
        state_after(id, found[0].step, found)  # raises if the files were not kept
    return found
