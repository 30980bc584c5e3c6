"""The records of a sandbox's savepoints, read back from the tables."""

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from dsec_events.api.savepoint_calls import ReadSavepoints, Savepoints
from dsec_events.model.savepoints import Savepoint

_RECORDS = """
    SELECT json_merge_patch(record, '{"changes": null}') FROM stored.savepoints
    WHERE serial = (
        SELECT max(serial) FROM stored.sandboxes
        WHERE owner = $project AND id = $id AND serial <= coalesce($max_serial, serial)
    ) AND part = 0 AND step = coalesce($step, step)
    ORDER BY number DESC LIMIT $limit"""


def read_savepoints(project: str, call: ReadSavepoints, cursor: Cursor) -> Savepoints:
    limit = 1 if call.step is None else None
    arguments = {"project": project, "limit": limit} | msgspec.structs.asdict(call)
    found = cursor.execute(_RECORDS, arguments).fetchall()
    return Savepoints([msgspec.json.decode(record, type=Savepoint) for (record,) in found[::-1]])
