-- How many of a job's sandboxes have the very same layers. An image counts once for each job.
WITH
uses AS (
    SELECT count(*) AS sandboxes FROM requested WHERE digests IS NOT NULL GROUP BY job, hash(digests)
)
SELECT
    min(sandboxes) AS fewest, max(sandboxes) AS most,
    count(*) AS images, count(*) / sum(count(*)) OVER () AS images_share,
    sum(sandboxes)::BIGINT AS sandboxes,
    sum(sandboxes) / sum(sum(sandboxes)) OVER () AS sandboxes_share
FROM uses
GROUP BY len(list_filter([1, 3, 10, 100, 1000], lambda bound: uses.sandboxes > bound))
ORDER BY fewest
