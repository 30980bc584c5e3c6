"""A sandbox's steps and savepoints, read back for the node that takes it over."""

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from dsec_events.api.recovery_calls import ReadTrajectory, TrajectoryPage
from dsec_events.model.errors import Unauthorized
from dsec_events.model.savepoints import Savepoint
from dsec_projections.history import read_step_page

PAGE_STEPS = 500

_HOLDER = "SELECT arg_max(node, attempt), max(attempt) FROM stored.takeovers WHERE serial = ?"
_SAVEPOINTS = """
    SELECT json_merge_patch(record, '{"changes": null}') FROM stored.savepoints
    WHERE serial = ? AND part = 0 AND step BETWEEN ? AND ?"""


def read_trajectory(node: str, call: ReadTrajectory, cursor: Cursor) -> TrajectoryPage:
    """The node's takeover must be in the tables. So they have all that earlier nodes will add."""
    cursor.execute("BEGIN TRANSACTION READ ONLY")
    sandbox = call.sandbox
    if cursor.execute(_HOLDER, [sandbox.serial]).fetchone() != (node, sandbox.attempt):
        raise Unauthorized(f"node {node} has not taken sandbox {sandbox.id} over")
    steps, more = read_step_page(cursor, sandbox.serial, call.after_step, PAGE_STEPS)
    numbers = [steps[0].step, steps[-1].step] if steps else [None, None]
    found = cursor.execute(_SAVEPOINTS, [sandbox.serial, *numbers]).fetchall()
    savepoints = [msgspec.json.decode(record, type=Savepoint) for (record,) in found]
    return TrajectoryPage(steps, savepoints, more)
