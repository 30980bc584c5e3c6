CREATE OR REPLACE VIEW steps AS
SELECT
    sandbox_id, serial, owner AS project, node, step, id, kind, command,
    record ->> '$.action.path' AS path,
    record ->> '$.result.layer.digest' AS layer,
    outcome, exit_code, stored.utc(started_at) AS started_at, duration,
    record ->> '$.result.problem.code' AS error_code,
    record ->> '$.result.problem.message' AS error_message,
    record -> '$.action' AS action,
    record -> '$.result' AS result
FROM stored.steps;
