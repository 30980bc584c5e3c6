-- A composition's own volumes have no event for their removal: they go with its last member.
CREATE OR REPLACE VIEW volumes AS
SELECT
    created.project, created.data ->> 'name' AS name, created.data ->> 'key' AS id,
    created.data ->> 'composition' AS composition, (created.data ->> 'size_mb')::BIGINT AS size_mb,
    created.data ->> 'layer' AS layer, stored.utc(created."at") AS created_at,
    stored.utc(removed."at") AS removed_at,
    coalesce((created.data -> 'labels')::MAP(VARCHAR, VARCHAR), MAP {}) AS volume_labels
FROM stored.events AS created
LEFT JOIN (
    SELECT data ->> 'key' AS key, "at" FROM stored.events
    WHERE kind = 'volume_removed' AND set_aside IS NULL
) AS removed ON removed.key = (created.data ->> 'key')
WHERE created.kind = 'volume_created' AND created.set_aside IS NULL;
