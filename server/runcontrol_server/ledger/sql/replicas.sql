-- name: configure
SELECT set_config(name, value, false) FROM unnest(CAST($1 AS TEXT[]), CAST($2 AS TEXT[])) AS given (name, value);

-- name: make_durable
-- Any other level is set too, so that a reload of the server's configuration cannot turn it off later.
SELECT current_setting('transaction_read_only') = 'on',
    set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false);

-- name: join
WITH joined AS (
    INSERT INTO replicas (id, expires, format) VALUES ($1, extract(epoch FROM clock_timestamp()) + $2, 2) RETURNING id
)
INSERT INTO commits (replica, number) SELECT id, 0 FROM joined;

-- name: renew
UPDATE replicas SET expires = extract(epoch FROM clock_timestamp()) + $2
WHERE id = $1 RETURNING (SELECT number FROM commits WHERE replica = $1);

-- name: fence
-- Gives no row if the lease is gone, if commit $2 is stored already, or if commit $3 has been lost.
-- Otherwise it tells whether the sessions $4 all have the events up to $5, which the commit continues.
-- Until the commit, its lock keeps the replica from being expelled, but lets it renew its lease.
WITH lease AS (SELECT id FROM replicas WHERE id = $1 FOR KEY SHARE)
UPDATE commits SET number = $2 FROM lease WHERE replica = lease.id AND number < $2 AND number >= $3
RETURNING NOT EXISTS (
    SELECT 1 FROM unnest(CAST($4 AS BIGINT[]), CAST($5 AS BIGINT[])) AS continued (key, sequence)
    WHERE continued.sequence > coalesce(
        (SELECT last FROM batches WHERE session = continued.key ORDER BY first DESC LIMIT 1), 0
    )
);

-- name: commits
SELECT number FROM commits WHERE replica = $1;

-- name: other_leases
WITH undeliverable AS (DELETE FROM mail WHERE recipient NOT IN (SELECT id FROM replicas))
SELECT id, expires FROM replicas WHERE id <> $1;

-- name: unlock
-- Ends the open transaction of a replica whose lease has passed. No timeout of the server's does,
-- if the replica froze or was cut off in the middle of sending a statement.
SELECT (
    SELECT pg_terminate_backend(a.pid) FROM pg_stat_activity a
    WHERE a.backend_xid = c.xmax AND a.usename = current_user
)
FROM replicas r JOIN commits c ON c.replica = r.id WHERE r.id = $1 AND r.expires = $2;

-- name: expel
-- With $2, only if the replica has not renewed its lease since that was read.
WITH expelled AS (
    DELETE FROM replicas WHERE id IN (
        SELECT id FROM replicas WHERE id = $1 AND expires = coalesce($2, expires) FOR UPDATE SKIP LOCKED
    ) RETURNING id
)
SELECT pg_notify($3, $4) FROM expelled;

-- name: other_callers
-- Those of a lost replica count, since their grace has yet to begin.
SELECT 1 FROM callers WHERE session = $1 AND run = $2 AND replica <> $3 LIMIT 1;
