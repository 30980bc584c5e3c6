-- A note that came after its sandbox's end is an event, and has no step. One that was sent just as
-- the sandbox ended may be both, and counts once.
CREATE OR REPLACE VIEW notes AS
SELECT
    sandbox_id, serial, project, step, id,
    row_number() OVER (PARTITION BY sandbox_id, serial ORDER BY step NULLS LAST, sequence, index)
        AS note_number,
    stored.utc("at") AS "at", note
FROM (
    SELECT
        sandbox_id, serial, owner AS project, step, id, started_at AS "at",
        record -> '$.action.data' AS note, NULL AS sequence, NULL AS index
    FROM stored.steps
    WHERE kind = 'note'
    UNION ALL
    SELECT
        sandbox_id, serial, owner, NULL, data ->> '$.call', "at", data -> '$.data', sequence, index
    FROM stored.events AS late
    WHERE kind = 'noted' AND set_aside IS NULL AND NOT EXISTS (
        FROM stored.steps
        WHERE kind = 'note' AND serial = late.serial AND id = (late.data ->> '$.call')
    )
);
