-- What every section reads: the views, cut to since ($1), until ($2) and job ($3).
WITH
requested AS NOT MATERIALIZED (
    SELECT *, end_reason IN ('rejected', 'start_timeout', 'failed', 'group_failed', 'lost') AS failed
    FROM sandboxes
    WHERE ($1::TIMESTAMP IS NULL OR requested_at >= $1::TIMESTAMP)
      AND ($2::TIMESTAMP IS NULL OR requested_at < $2::TIMESTAMP)
      AND ($3::VARCHAR IS NULL OR job = $3::VARCHAR)
),
started AS NOT MATERIALIZED (
    FROM usage
    WHERE ($1::TIMESTAMP IS NULL OR started_at >= $1::TIMESTAMP)
      AND ($2::TIMESTAMP IS NULL OR started_at < $2::TIMESTAMP)
      AND ($3::VARCHAR IS NULL OR job = $3::VARCHAR)
),
-- Jobs share nodes, so these are never cut to one.
readings AS NOT MATERIALIZED (
    FROM capacity
    WHERE ($1::TIMESTAMP IS NULL OR "at" >= $1::TIMESTAMP)
      AND ($2::TIMESTAMP IS NULL OR "at" < $2::TIMESTAMP)
)
