CREATE OR REPLACE VIEW nodes AS
SELECT
    name, state, stored.utc(joined_at) AS joined_at, stored.utc(lost_at) AS lost_at, backends,
    architecture, cpus, memory_mb, disk_mb, max_sandboxes, overcommit, sandboxes
FROM stored.nodes;
