SELECT
    count(*) AS requested,
    count(started_at) AS started,
    count(*) FILTER (state <> 'ended') AS live,
    count(*) FILTER (failed) AS failed,
    count(DISTINCT job) AS jobs,
    min(requested_at) AS first_at,
    max(requested_at) AS last_at
FROM requested
HAVING count(*) > 0
