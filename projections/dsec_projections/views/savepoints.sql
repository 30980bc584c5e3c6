-- One row for each savepoint, also for one whose files were not kept.
CREATE OR REPLACE VIEW savepoints AS
SELECT
    sandbox_id, serial, owner AS project, step,
    stored.utc((record ->> 'at')::DOUBLE) AS saved_at,
    (record ->> 'duration')::DOUBLE AS duration,
    (record ->> 'size')::BIGINT AS stored_bytes,
    record ->> '$.problem.message' AS not_kept
FROM stored.savepoints
WHERE part = 0;
