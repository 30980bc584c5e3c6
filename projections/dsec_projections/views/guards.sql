CREATE OR REPLACE VIEW guards AS
SELECT
    sandbox_id, serial, owner AS project, node, guard, detail, count, stored.utc("at") AS "at",
    settled AS sequence, index
FROM stored.guards;
