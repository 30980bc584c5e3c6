-- The stored tables. Any change here needs a new FORMAT in database.py; a change to a view does not.
-- Times are seconds since the Unix epoch, as in the log.
--
-- A row's `owner` is the one project that may see it. `settled` is the sequence of the message that
-- made it final, or NULL while it may change. A settled row must never change: see segments.py.

CREATE SCHEMA stored;

CREATE MACRO stored.utc(seconds) AS make_timestamp(round(seconds * 1e6)::BIGINT);

-- One row. Every format has this table and its first column.
CREATE TABLE stored.identity (format INTEGER, log VARCHAR);

-- The last message of each stream that the rows reflect.
CREATE TABLE stored.positions (stream VARCHAR, sequence BIGINT, sha256 VARCHAR);

-- The Parquet files of a project's table that survive a restart.
CREATE TABLE stored.segments (owner VARCHAR, name VARCHAR, files JSON);

-- An event about a whole group is stored once, with `group_serial`; the view repeats it per member.
CREATE TABLE stored.events (
    sequence BIGINT, index INTEGER, "at" DOUBLE, kind VARCHAR, writer VARCHAR, set_aside VARCHAR,
    project VARCHAR, sandbox_id VARCHAR, serial BIGINT, group_serial BIGINT,
    data JSON USING COMPRESSION zstd, owner VARCHAR, settled BIGINT
);

-- What a request's sandboxes share. Its serial is that of the first of them.
CREATE TABLE stored.requests (
    serial BIGINT, group_id VARCHAR, requested_at DOUBLE, resolved_at DOUBLE, admitted_at DOUBLE,
    job VARCHAR, composition VARCHAR, service VARCHAR,
    labels MAP(VARCHAR, VARCHAR), image VARCHAR, layers VARCHAR[], digests VARCHAR[],
    backend VARCHAR, cpus DOUBLE, memory_mb BIGINT, disk_mb BIGINT, pids BIGINT,
    qos VARCHAR, retention DOUBLE, idle_timeout DOUBLE, lifetime DOUBLE, owner VARCHAR, settled BIGINT
);

CREATE TABLE stored.sandboxes (
    serial BIGINT, request_serial BIGINT, owner VARCHAR, id VARCHAR, state VARCHAR,
    pause_reason VARCHAR, node VARCHAR, attempts INTEGER, vmm VARCHAR, accelerator VARCHAR,
    placed_at DOUBLE, started_at DOUBLE, ended_at DOUBLE, end_reason VARCHAR, error_code VARCHAR,
    error_message VARCHAR, metered_at DOUBLE, cpu_seconds DOUBLE, peak_memory_mb DOUBLE,
    memory_mb_seconds DOUBLE, paused_seconds DOUBLE, paused_memory_mb_seconds DOUBLE,
    main_state VARCHAR, health VARCHAR, restarts INTEGER, exit_code BIGINT, ready_at DOUBLE,
    networks STRUCT(name VARCHAR, address VARCHAR, names VARCHAR[])[],
    recoveries INTEGER, attempt_nodes VARCHAR[], settled BIGINT
);

-- A node can always join again, so its row is never final.
CREATE TABLE stored.nodes (
    name VARCHAR, state VARCHAR, joined_at DOUBLE, lost_at DOUBLE, backends VARCHAR[], cpus DOUBLE,
    memory_mb BIGINT, disk_mb BIGINT, max_sandboxes BIGINT, overcommit DOUBLE, sandboxes BIGINT,
    architecture VARCHAR, owner VARCHAR, settled BIGINT
);

-- `record` is the whole step. The other columns repeat what most queries need of it.
CREATE TABLE stored.steps (
    serial BIGINT, step BIGINT, owner VARCHAR, sandbox_id VARCHAR, node VARCHAR, id VARCHAR,
    kind VARCHAR, started_at DOUBLE, command VARCHAR, outcome VARCHAR, exit_code BIGINT,
    duration DOUBLE, record JSON USING COMPRESSION zstd, settled BIGINT
);

-- A savepoint whose `record` lists many changes has further rows, each a `part` with more of them.
CREATE TABLE stored.savepoints (
    serial BIGINT, number BIGINT, part BIGINT, step BIGINT, owner VARCHAR, sandbox_id VARCHAR,
    record JSON USING COMPRESSION zstd, settled BIGINT
);

-- From each of these on, only `node` can add to the steps and savepoints of a recovered sandbox.
CREATE TABLE stored.takeovers (
    serial BIGINT, attempt BIGINT, node VARCHAR, owner VARCHAR, sandbox_id VARCHAR, settled BIGINT
);

-- The tables below hold copies of some accepted events, so that no query has to scan all events.
CREATE TABLE stored.rewards (
    settled BIGINT, index INTEGER, "at" DOUBLE, owner VARCHAR, sandbox_id VARCHAR, serial BIGINT,
    grader VARCHAR, name VARCHAR, reward DOUBLE, outcome VARCHAR, reason VARCHAR, arrived VARCHAR[],
    dropped MAP(VARCHAR, VARCHAR), suspect MAP(VARCHAR, VARCHAR), tests MAP(VARCHAR, VARCHAR[]),
    metadata JSON, step BIGINT
);

CREATE TABLE stored.guards (
    settled BIGINT, index INTEGER, "at" DOUBLE, owner VARCHAR, sandbox_id VARCHAR, serial BIGINT,
    node VARCHAR, guard VARCHAR, detail VARCHAR, count BIGINT
);

CREATE TABLE stored.capacity (
    settled BIGINT, "at" DOUBLE, owner VARCHAR, seconds DOUBLE, node VARCHAR, cpus DOUBLE,
    memory_mb BIGINT, asked_cpus DOUBLE, asked_memory_mb DOUBLE, used_cpus DOUBLE,
    used_memory_mb DOUBLE, sandboxes DOUBLE, paused DOUBLE
);

CREATE TABLE stored.image_loads (
    settled BIGINT, "at" DOUBLE, owner VARCHAR, project VARCHAR, node VARCHAR, layer VARCHAR,
    fetched_bytes BIGINT, fetches BIGINT, fetch_seconds DOUBLE, hits BIGINT, misses BIGINT,
    wait_seconds DOUBLE
);
