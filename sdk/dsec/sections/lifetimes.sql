WITH
lives AS (
    SELECT
        backend, count(*) AS ended,
        quantile_disc(epoch(ended_at) - epoch(started_at), [0.5, 0.9, 0.99, 1]) AS seconds,
        coalesce(sum(paused_seconds), 0) / nullif(sum(epoch(ended_at) - epoch(started_at)), 0)
            AS paused_share
    FROM requested WHERE started_at IS NOT NULL AND ended_at IS NOT NULL GROUP BY backend
)
SELECT
    backend, ended, seconds[1] AS p50_seconds, seconds[2] AS p90_seconds,
    seconds[3] AS p99_seconds, seconds[4] AS max_seconds, paused_share
FROM lives
ORDER BY backend
