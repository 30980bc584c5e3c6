-- One row for each sandbox itself, and one for each of its ancestors.
CREATE OR REPLACE VIEW lineage AS
WITH RECURSIVE links AS MATERIALIZED (FROM forks), ancestors AS (
    SELECT *, 1 AS depth FROM links
    UNION ALL
    SELECT
        fork.sandbox_id, fork.serial, fork.project,
        links.parent_id, links.parent_serial, links.parent_step, depth + 1
    FROM ancestors AS fork JOIN links ON links.serial = fork.parent_serial
)
SELECT
    id AS sandbox_id, serial, owner AS project,
    id AS ancestor_id, serial AS ancestor_serial, NULL::BIGINT AS last_step, 0 AS depth
FROM stored.sandboxes
UNION ALL
FROM ancestors;
