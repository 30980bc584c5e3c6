CREATE OR REPLACE VIEW sandboxes AS
SELECT
    id, sandbox.serial, sandbox.owner AS project, group_id, job, labels, image, layers, digests, backend,
    cpus, memory_mb, disk_mb, pids, qos, idle_timeout, lifetime, retention,
    node, attempts, vmm, accelerator, state, pause_reason, end_reason, error_code, error_message,
    stored.utc(requested_at) AS requested_at,
    stored.utc(resolved_at) AS resolved_at,
    stored.utc(admitted_at) AS admitted_at,
    stored.utc(placed_at) AS placed_at,
    stored.utc(started_at) AS started_at,
    stored.utc(ended_at) AS ended_at,
    stored.utc(metered_at) AS metered_at,
    cpu_seconds, peak_memory_mb, memory_mb_seconds, paused_seconds,
    labels['dsec.forked_from'] AS forked_from,
    TRY_CAST(labels['dsec.forked_at_step'] AS BIGINT) AS forked_at_step,
    reward, composition, service,
    main_state, health, restarts, exit_code AS main_exit_code, stored.utc(ready_at) AS ready_at,
    coalesce(recoveries, 0) AS recoveries
FROM stored.sandboxes AS sandbox
JOIN stored.requests AS request ON request.serial = sandbox.request_serial
LEFT JOIN (
    -- The latest reward named `grade`, or else the latest if all have the same name.
    SELECT serial, coalesce(
        arg_max(reward, place) FILTER (name = 'grade'),
        CASE WHEN min(name) = max(name) THEN arg_max(reward, place) END
    ) AS reward
    FROM (
        SELECT serial, name, reward, (settled::HUGEINT << 32) + index AS place
        FROM stored.rewards_of_sandboxes()
    )
    GROUP BY serial
) AS graded ON graded.serial = sandbox.serial;
