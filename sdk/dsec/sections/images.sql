SELECT
    image, count(*) AS sandboxes, count(DISTINCT node) AS nodes,
    avg(epoch_us(started_at) - epoch_us(placed_at)) / 1e6 AS mean_start_seconds,
    max(requested_at) AS last_at
FROM requested
WHERE started_at IS NOT NULL
GROUP BY image
ORDER BY sandboxes DESC, image
LIMIT 100
