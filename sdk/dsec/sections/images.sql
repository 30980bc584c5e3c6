WITH
most_used AS (
    SELECT image, count(*) AS sandboxes, max(requested_at) AS last_at,
        avg(epoch_us(started_at) - epoch_us(placed_at)) / 1e6 AS mean_start_seconds
    FROM requested WHERE started_at IS NOT NULL
    GROUP BY image ORDER BY sandboxes DESC, image LIMIT 100
),
spread AS (
    SELECT image, count(DISTINCT node) AS nodes
    FROM requested SEMI JOIN most_used USING (image) WHERE started_at IS NOT NULL GROUP BY image
)
SELECT image, sandboxes, nodes, mean_start_seconds, last_at
FROM most_used JOIN spread USING (image)
ORDER BY sandboxes DESC, image
