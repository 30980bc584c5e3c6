CREATE OR REPLACE VIEW network_members AS
WITH changes AS (
    SELECT kind, serial, data, data ->> 'network' AS network, "at", sequence * 65536 + index AS place
    FROM stored.events WHERE kind IN ('network_joined', 'network_left') AND set_aside IS NULL
), joins AS (
    SELECT serial, attached.name AS network, attached.address, attached.names, started_at AS "at", 0 AS place
    FROM (SELECT serial, started_at, unnest(networks) AS attached FROM stored.sandboxes)
    UNION ALL
    SELECT serial, network, data ->> 'address', (data -> 'names')::VARCHAR[], "at", place
    FROM changes WHERE kind = 'network_joined'
)
SELECT
    sandbox.owner AS project, composition, joins.network, id AS sandbox_id,
    sandbox.serial, joins.address, joins.names, node,
    stored.utc(joins."at") AS joined_at, stored.utc(coalesce(leaves."at", ended_at)) AS left_at
FROM joins
ASOF LEFT JOIN (FROM changes WHERE kind = 'network_left') AS leaves
    ON leaves.serial = joins.serial AND leaves.network = joins.network AND leaves.place > joins.place
JOIN stored.sandboxes AS sandbox ON sandbox.serial = joins.serial
JOIN stored.requests AS request ON request.serial = sandbox.request_serial;
