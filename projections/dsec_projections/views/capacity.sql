CREATE OR REPLACE VIEW capacity AS
SELECT
    stored.utc("at") AS "at", seconds, node, cpus, memory_mb,
    asked_cpus, asked_memory_mb, used_cpus, used_memory_mb, sandboxes, paused
FROM stored.capacity;
