-- One row for each test of each grade.
CREATE OR REPLACE VIEW test_results AS
SELECT
    sandbox_id, serial, owner AS project, grader, name, unnest(entry.value) AS test,
    entry.key AS outcome, stored.utc("at") AS "at", step AS call_step
FROM (
    SELECT *, unnest(map_entries(tests)) AS entry
    FROM (FROM stored.rewards_of_sandboxes() UNION ALL FROM stored.rewards_of_steps())
);
