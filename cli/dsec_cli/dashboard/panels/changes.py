"""What a step changed in the files. It is read from the history, so the sandbox is left alone."""

import stat
from typing import Any

from msgspec.structs import asdict, replace

from dsec.wording import place
from dsec_cli.dashboard.panels.view import View, sandbox_id
from dsec_cli.dashboard.source import Source
from dsec_events.api import savepoint_diffs, subjects
from dsec_events.api.savepoint_calls import FileDiff, FileDiffs, ReadSavepoints, Savepoints
from dsec_events.api.savepoint_diffs import Whose
from dsec_events.model.savepoints import Savepoint, state_after
from dsec_layers.submission.names import CACHES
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
    found = await _kept(source, view, view.step)
    if view.step is None:
        start = await _kept(source, view, 0) if found and found[0].members else []
        calls = savepoint_diffs.in_all(found, next(iter(start), None))
    else:
        calls = savepoint_diffs.of_step(found if view.step else [])
    if view.page > len(calls):
        return {"files": [], "next": None}
    whose, call = calls[view.page - 1]
    page = await source.call(subjects.IMAGE_DIFF, replace(call, skip=view.skip), FileDiffs)
    files = [_file(each, whose) for each in page.changes[:PAGE_FILES]]
    if page.more or len(page.changes) > len(files):
        return {"files": files, "next": {"page": view.page, "skip": view.skip + len(files)}}
    return {"files": files, "next": {"page": view.page + 1} if view.page < len(calls) else None}


def _file(change: FileDiff, whose: Whose) -> dict[str, object]:
    return asdict(change) | {
        "path": readable(place(change.path, *whose)),
        "mode": stat.filemode(change.mode),
        "is_cache": any(map(CACHES.match, change.path.encode().split(b"/"))),
    }


async def _kept(source: Source, view: View, step: int | None) -> list[Savepoint]:
    call = ReadSavepoints(id=sandbox_id(view.id), step=step, max_serial=view.serial)
    found = (await source.call(subjects.SAVEPOINTS, call, Savepoints)).savepoints
    if found:
        state_after(call.id, found[0].step, found)  # raises if the files were not kept
    return found
