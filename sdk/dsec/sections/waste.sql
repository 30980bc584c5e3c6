-- Memory is the scarce thing, so the jobs that left most of theirs unused come first.
WITH
metered AS (
    SELECT
        job, count(*) AS sandboxes,
        sum(asked_cpu_seconds) AS asked_cpu, sum(used_cpu_seconds) AS used_cpu,
        sum(asked_memory_mb_seconds) AS asked_memory, sum(used_memory_mb_seconds) AS used_memory
    FROM started WHERE used_cpu_seconds IS NOT NULL GROUP BY job
),
ends AS (
    SELECT job, count(*) FILTER (end_reason IN ('idle_timeout', 'retention')) AS abandoned,
        max(peak_memory_mb) AS peak_memory_mb
    FROM requested GROUP BY job
)
SELECT
    metered.job, sandboxes, coalesce(abandoned, 0) AS abandoned,
    greatest(asked_cpu - used_cpu, 0) AS unused_cpu_seconds,
    used_cpu / nullif(asked_cpu, 0) AS cpu_used_share,
    greatest(asked_memory - used_memory, 0) AS unused_memory_mb_seconds,
    used_memory / nullif(asked_memory, 0) AS memory_used_share,
    peak_memory_mb
FROM metered
LEFT JOIN ends ON ends.job IS NOT DISTINCT FROM metered.job
ORDER BY unused_memory_mb_seconds DESC, metered.job
LIMIT 100
