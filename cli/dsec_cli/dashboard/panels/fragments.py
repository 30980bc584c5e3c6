"""The SQL that several panels share."""

from dsec_events.model.spec import GRADES

WAITING = "state IN ('requested', 'resolved', 'admitted', 'placed')"
FAILED = "end_reason IN ('rejected', 'start_timeout', 'failed', 'group_failed', 'lost')"
GRADED_ID = f"labels['{GRADES}']"
"""For a grader, the id of its rollout. `NULL` for any other sandbox."""
IS_GRADER = f"({GRADED_ID} IS NOT NULL)"
START_SECONDS = "epoch(started_at) - epoch(requested_at)"

GRADES_THAT_COUNT = """(
    SELECT serial, arg_max(outcome, place) <> 'scored' AS fallback,
        arg_max_null(reason, place) AS reason
    FROM (SELECT *, (name = 'grade', sequence, index) AS place FROM rewards WHERE call_step IS NULL)
    GROUP BY serial)"""
"""What lies behind each sandbox's `reward`."""
