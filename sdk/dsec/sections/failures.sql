SELECT
    end_reason, error_code, count(*) AS sandboxes,
    count(*) / (SELECT count(*) FROM requested) AS requested_share,
    max(ended_at) AS last_at,
    arg_max(id, (ended_at, serial)) AS last_id,
    arg_max_null(error_message, (ended_at, serial)) AS last_message
FROM requested
WHERE failed AND state = 'ended'
GROUP BY end_reason, error_code
ORDER BY sandboxes DESC, end_reason, error_code
