CREATE OR REPLACE VIEW image_loads AS
SELECT
    stored.utc("at") AS "at", project, node, layer,
    fetched_bytes, fetches, fetch_seconds, hits, misses, wait_seconds
FROM stored.image_loads;
