WITH
spans AS (
    SELECT
        backend, count(*) AS sandboxes,
        quantile_disc(epoch_us(resolved_at) - epoch_us(requested_at), [0.5, 0.9, 0.99, 1]) AS resolve,
        quantile_disc(epoch_us(admitted_at) - epoch_us(resolved_at), [0.5, 0.9, 0.99, 1]) AS admit,
        quantile_disc(epoch_us(placed_at) - epoch_us(admitted_at), [0.5, 0.9, 0.99, 1]) AS place,
        quantile_disc(epoch_us(started_at) - epoch_us(placed_at), [0.5, 0.9, 0.99, 1]) AS start,
        quantile_disc(epoch_us(started_at) - epoch_us(requested_at), [0.5, 0.9, 0.99, 1]) AS total
    FROM requested WHERE started_at IS NOT NULL GROUP BY backend
)
SELECT
    backend, stage, sandboxes,
    microseconds[1] / 1e6 AS p50_seconds, microseconds[2] / 1e6 AS p90_seconds,
    microseconds[3] / 1e6 AS p99_seconds, microseconds[4] / 1e6 AS max_seconds
FROM spans UNPIVOT (microseconds FOR stage IN (resolve, admit, place, start, total))
ORDER BY backend, list_position(['resolve', 'admit', 'place', 'start', 'total'], stage)
