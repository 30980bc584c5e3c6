WITH
placings AS (
    SELECT image, node, count(*) AS sandboxes, max(requested_at) AS last_at,
        sum(epoch(started_at) - epoch(placed_at)) AS seconds
    FROM requested WHERE started_at IS NOT NULL GROUP BY ALL
)
SELECT
    image, sum(sandboxes)::BIGINT AS sandboxes, count(*) AS nodes,
    sum(seconds) / sum(sandboxes) AS mean_start_seconds, max(last_at) AS last_at
FROM placings
GROUP BY image
ORDER BY 2 DESC, image
LIMIT 100
