-- A burst is a job's requests, up to the next five whole seconds in which it makes none.
WITH
ticks AS (
    SELECT job, epoch_ms(requested_at) // 1000 AS tick, count(*) AS sandboxes,
        min(requested_at) AS first_at, max(started_at) AS ready_at
    FROM requested GROUP BY ALL
),
numbered AS (
    SELECT *, count(*) FILTER (quiet >= 5) OVER (PARTITION BY job ORDER BY tick) AS burst
    FROM (SELECT *, tick - 1 - lag(tick) OVER (PARTITION BY job ORDER BY tick) AS quiet FROM ticks)
),
bursts AS (
    SELECT sum(sandboxes)::BIGINT AS size, max(sandboxes) AS per_second,
        epoch(max(ready_at) - min(first_at)) AS ready
    FROM numbered GROUP BY job, burst
)
SELECT
    min(size) AS smallest, max(size) AS largest, count(*) AS bursts, sum(size)::BIGINT AS sandboxes,
    max(per_second) AS peak_per_second,
    quantile_disc(ready, 0.5) AS p50_ready_seconds, max(ready) AS max_ready_seconds
FROM bursts
GROUP BY floor(log10(size))
ORDER BY smallest
