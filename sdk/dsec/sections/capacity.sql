-- Nodes report out of step, so the cluster's peak is that of its busiest minute.
WITH
by_node AS (
    SELECT node, date_trunc('minute', "at") AS minute,
        max(sandboxes) AS sandboxes, max(used_cpus) AS cpus, max(used_memory_mb) AS memory_mb
    FROM readings GROUP BY ALL
),
peaks AS (
    SELECT node, max(sandboxes) AS sandboxes, max(cpus) AS cpus, max(memory_mb) AS memory_mb
    FROM (
        FROM by_node
        UNION ALL
        SELECT NULL, minute, sum(sandboxes), sum(cpus), sum(memory_mb) FROM by_node GROUP BY minute
    )
    GROUP BY node
),
sizes AS (
    SELECT name AS node, state, sandboxes, cpus, memory_mb FROM nodes
    UNION ALL
    SELECT NULL, NULL, sum(sandboxes)::BIGINT,
        coalesce(sum(cpus) FILTER (state = 'up'), 0),
        coalesce(sum(memory_mb) FILTER (state = 'up'), 0)::BIGINT
    FROM nodes HAVING count(*) > 0
)
SELECT
    size.node, state, size.sandboxes AS live, ceil(peak.sandboxes)::BIGINT AS peak_live,
    size.cpus, peak.cpus AS peak_cpus, size.cpus - coalesce(peak.cpus, 0) AS spare_cpus,
    size.memory_mb, peak.memory_mb AS peak_memory_mb,
    size.memory_mb - coalesce(peak.memory_mb, 0) AS spare_memory_mb
FROM sizes AS size
LEFT JOIN peaks AS peak ON peak.node IS NOT DISTINCT FROM size.node
ORDER BY size.node IS NOT NULL, spare_memory_mb / size.memory_mb, size.node
