-- The cluster's row has the mean of its busy nodes, and the peak of any one.
SELECT
    node,
    sum(asked_cpus * seconds) / sum(cpus * seconds) AS cpu_ratio,
    max(asked_cpus / cpus) AS peak_cpu_ratio,
    sum(used_cpus * seconds) / nullif(sum(asked_cpus * seconds), 0) AS cpu_used_share,
    sum(asked_memory_mb * seconds) / sum(memory_mb * seconds) AS memory_ratio,
    max(asked_memory_mb / memory_mb) AS peak_memory_ratio,
    sum(used_memory_mb * seconds) / nullif(sum(asked_memory_mb * seconds), 0) AS memory_used_share
FROM readings
GROUP BY ROLLUP (node)
HAVING count(*) > 0
ORDER BY node IS NOT NULL, peak_memory_ratio DESC, node
