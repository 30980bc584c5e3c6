CREATE OR REPLACE VIEW networks AS
SELECT
    created.project, created.data ->> 'name' AS network, created.data ->> 'key' AS network_id,
    created.data ->> 'subnet' AS subnet,
    (created.data -> 'labels')::MAP(VARCHAR, VARCHAR) AS network_labels,
    stored.utc(created."at") AS created_at, stored.utc(removed."at") AS removed_at
FROM stored.events AS created
ASOF LEFT JOIN (
    SELECT project, data ->> 'key' AS key, "at" FROM stored.events
    WHERE kind = 'network_removed' AND set_aside IS NULL
) AS removed
    ON removed.project = created.project AND removed.key = (created.data ->> 'key')
    AND removed."at" >= created."at"
WHERE created.kind = 'network_created' AND created.set_aside IS NULL;
