-- For a sandbox, a grader's first reward counts, and for a step its latest. So a client that resends
-- its reward adds no row.
CREATE OR REPLACE MACRO stored.rewards_of_sandboxes() AS TABLE
FROM stored.rewards
WHERE step IS NULL
QUALIFY row_number() OVER (PARTITION BY serial, grader ORDER BY settled, index) = 1;

CREATE OR REPLACE MACRO stored.rewards_of_steps() AS TABLE
FROM stored.rewards
WHERE step IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY serial, step, grader ORDER BY settled DESC, index DESC) = 1;

CREATE OR REPLACE VIEW rewards AS
SELECT
    sandbox_id, serial, owner AS project, grader, name, reward, outcome, reason, arrived, dropped,
    suspect, metadata, stored.utc("at") AS "at", settled AS sequence, index, composition, service,
    step AS call_step, call_labels
FROM (
    SELECT *, NULL AS call_labels
    FROM stored.rewards_of_sandboxes()
    UNION ALL
    SELECT given.*, stored.call_labels(record)
    FROM stored.rewards_of_steps() AS given
    LEFT JOIN stored.steps USING (owner, serial, step)
)
LEFT JOIN (
    SELECT sandbox.serial, composition, service
    FROM stored.requests AS request
    JOIN stored.sandboxes AS sandbox ON sandbox.request_serial = request.serial
    WHERE composition IS NOT NULL
) USING (serial);
