-- One row for each path that a step changed, in sandboxes with savepoints.
CREATE OR REPLACE VIEW file_changes AS
SELECT
    sandbox_id, serial, owner AS project, step,
    change ->> 0 AS path, change ->> 1 AS kind, (change ->> 2)::BIGINT AS size,
    change ->> 3 AS in_service, change ->> 4 AS in_volume
FROM (SELECT *, unnest(json_extract(record, '$.changes[*]')) AS change FROM stored.savepoints);
