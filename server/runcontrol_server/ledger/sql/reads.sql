-- A word after @ stands for a list of columns, which database.py gives.

-- name: session
SELECT @session FROM sessions s LEFT JOIN batches b ON @last_batch WHERE tenant = $1 AND session_id = $2
UNION ALL
SELECT @session FROM sessions s LEFT JOIN batches b ON @last_batch
WHERE alias = $3 AND NOT (tenant = $1 AND session_id = $2);

-- name: last_sequence
-- It gives no row for a session that is deleted.
SELECT coalesce((SELECT last FROM batches WHERE session = key ORDER BY first DESC LIMIT 1), 0)
FROM sessions WHERE key = $1;

-- name: existing_sessions
SELECT key FROM sessions WHERE key IN ({numbers});

-- name: sessions_by_key
SELECT @session FROM sessions s LEFT JOIN batches b ON @last_batch WHERE key IN ({numbers});

-- name: initial_write_count
SELECT write_count FROM sessions WHERE key = $1;

-- name: run_by_id
SELECT @run, r.record FROM runs r WHERE session + 0 = $1 AND run_id = $2
UNION ALL
SELECT @run, r.record FROM runs r WHERE alias = $3 AND NOT (session = $1 AND run_id = $2);

-- name: run_by_number
SELECT @run, r.record FROM runs r WHERE session = $1 AND number = $2;

-- name: receipt
SELECT * FROM receipts WHERE session = $1 AND name = $2 UNION ALL SELECT * FROM receipts WHERE alias = $3;

-- name: batch_index
-- From the batch that holds the event after $2, to the one that holds event $3.
SELECT length(data), session, first, last, run, final, checksum FROM batches
WHERE session = $1 AND first >= coalesce(
    (SELECT first FROM batches WHERE session = $1 AND first <= $2 + 1 ORDER BY first DESC LIMIT 1), 0
) AND first <= $3 AND EXISTS (SELECT 1 FROM sessions WHERE key = $1)
ORDER BY first LIMIT 512;

-- name: batches
SELECT (SELECT run_id FROM runs r WHERE r.session = $1 AND r.number = b.run),
    (SELECT alias FROM runs r WHERE r.session = $1 AND r.number = b.run), b.*
FROM batches b WHERE b.session = $1 AND b.first BETWEEN $2 AND $3 AND $4 IN (b.run, CAST(0 AS BIGINT))
ORDER BY b.first;

-- name: lineage
-- The runs that lead to run $2, at depths $3 to $4: its rewound ancestors, then the conversation.
WITH RECURSIVE branch AS (
    SELECT length(r.record) + length(r.effects) AS bytes, @run FROM runs r WHERE session = $1 AND number = $2
    UNION ALL
    SELECT length(r.record) + length(r.effects), @run FROM branch
    JOIN runs r ON r.session = $1 AND r.number = branch.previous
    WHERE branch.place = 2 AND branch.depth > $3 AND r.depth + 1 = branch.depth
)
SELECT (SELECT count(*) FROM messages WHERE session = $1 AND run = r.number),
    (SELECT count(*) FROM records WHERE session = $1 AND run = r.number), r.*
FROM (
    SELECT * FROM branch WHERE depth BETWEEN $3 AND $4
    UNION ALL
    SELECT length(r.record) + length(r.effects), @run FROM runs r
    WHERE session = $1 AND place = 1 AND depth BETWEEN $3 AND (
        SELECT CASE WHEN max(depth) > $4 THEN $4 ELSE max(depth) - 1 END FROM branch WHERE place = 1
    )
) r ORDER BY r.depth;

-- name: run_at_depth
SELECT number FROM runs WHERE session = $1 AND place = 1 AND depth = $2;

-- name: moved_runs
-- Whether each has all its writes, has written an artifact, and has effects.
SELECT number, write_count = (SELECT count(*) FROM writes w WHERE w.session = $1 AND w.run = r.number),
    EXISTS (SELECT 1 FROM writes w WHERE w.session = $1 AND w.run = r.number AND w.key < $2), length(effects) > 0
FROM runs r WHERE session = $1 AND number IN ({numbers});

-- name: effects_of_run
SELECT effects_checksum, effects FROM runs WHERE session = $1 AND number = $2;

-- name: artifact_writes
-- A page of the session's own, past the write $5 of run $4.
SELECT * FROM writes WHERE session = $1 AND (session, run, id) > ($1, $4, $5) AND scope || '' = $2 AND key < $3
ORDER BY run, id LIMIT 64;

-- name: current_writes
-- Steps from key to key in an index, so that the cost does not grow with a key's past writes.
-- It does so once by names and once by aliases, so that damage to either cannot hide a write.
WITH RECURSIVE keys (scope, key) AS (
    SELECT s.scope, (SELECT key FROM writes WHERE scope = s.scope AND live = 1 ORDER BY key LIMIT 1)
    FROM (SELECT CAST($1 AS TEXT) AS scope UNION ALL SELECT $2 UNION ALL SELECT $3) s
    UNION ALL
    SELECT k.scope, (SELECT key FROM writes WHERE scope = k.scope AND live = 1 AND key > k.key ORDER BY key LIMIT 1)
    FROM keys k WHERE k.key IS NOT NULL
), aliases (scope, key) AS (
    SELECT s.scope, (
        SELECT key_alias FROM writes WHERE scope_alias = s.scope AND scope_alias > 0 ORDER BY key_alias LIMIT 1
    )
    FROM (SELECT CAST($4 AS BIGINT) AS scope UNION ALL SELECT $5 UNION ALL SELECT $6) s
    UNION ALL
    SELECT a.scope, (
        SELECT key_alias FROM writes WHERE scope_alias = a.scope AND scope_alias > 0 AND key_alias > a.key
        ORDER BY key_alias LIMIT 1
    )
    FROM aliases a WHERE a.key IS NOT NULL
)
SELECT * FROM writes WHERE id IN (
    SELECT (SELECT id FROM writes WHERE scope = k.scope AND key = k.key AND live = 1 ORDER BY id DESC LIMIT 1)
    FROM keys k WHERE k.key IS NOT NULL
    UNION ALL
    SELECT (
        SELECT id FROM writes WHERE scope_alias = a.scope AND scope_alias > 0 AND key_alias = a.key
        ORDER BY id_alias DESC LIMIT 1
    )
    FROM aliases a WHERE a.key IS NOT NULL
);

-- name: live_writes
SELECT * FROM writes WHERE id IN (
    SELECT id FROM writes WHERE scope = $1 AND key = $2 AND live = 1
    UNION ALL SELECT id FROM writes WHERE scope_alias = $3 AND scope_alias > 0 AND key_alias = $4
);

-- name: blob_links
SELECT * FROM blob_links WHERE blob_id = $1 AND scope IN ($2, $3)
UNION ALL SELECT * FROM blob_links WHERE alias IN ($4, $5);

-- name: readable_blob
-- A link to blob $1 from a session of tenant $2, and of user $3 unless that is empty.
SELECT l.* FROM blob_links l
WHERE l.blob_id = $1 AND l.size >= 0 AND (
    SELECT s.tenant = $2 AND $3 IN ('', s.user_id) FROM sessions s WHERE s.key = l.session
) LIMIT 1;

-- name: blob_part
SELECT * FROM blobs WHERE blob_id = $1 AND part = $2 AND EXISTS (SELECT 1 FROM sessions WHERE key = $3);

-- name: whole_runs
SELECT r.effects, @run, r.record FROM runs r WHERE session = $1 AND number IN ({numbers});

-- name: rows_of_runs
SELECT * FROM {table} WHERE session = $1 AND run IN ({numbers}) ORDER BY run, {order};

-- name: row_index
SELECT {order}, {size} FROM {table} WHERE session = $1 AND run = $2 AND {order} > $3 ORDER BY {order} LIMIT 512;

-- name: row_range
SELECT * FROM {table} WHERE session = $1 AND run = $2 AND {order} BETWEEN $3 AND $4 ORDER BY {order};

-- name: message_positions
SELECT session, run, position, depth, checksum FROM messages WHERE session = $1 AND run = $2 AND position > $3
ORDER BY position LIMIT 1024;

-- name: next_record
SELECT coalesce(max(position) + 1, 0) FROM records WHERE session = $1 AND run = $2;

-- name: message_index
-- The first messages in the page's direction, past position $2 in each of the runs.
SELECT length(data), session, run, position, depth, checksum FROM messages
WHERE session = $1 AND run IN ({numbers}) AND position {beyond} $2
ORDER BY run {direction}, position {direction} LIMIT $3;

-- name: message_range
-- The lowest and highest positions, $6 and $7, keep it from reading all of a long run for a page in its middle.
SELECT * FROM messages
WHERE session = $1 AND run IN ({numbers}) AND position BETWEEN $6 AND $7
    AND (depth, position) >= ($2, $3) AND (depth, position) <= ($4, $5);

-- name: has_callers
SELECT 1 FROM callers JOIN replicas ON id = replica WHERE session = $1 AND run = $2 LIMIT 1;

-- name: stranded_callers
SELECT s.tenant, c.session, c.run, c.replica FROM callers c JOIN sessions s ON s.key = c.session
WHERE c.replica NOT IN (SELECT id FROM replicas) LIMIT 1000;

-- name: orphans
SELECT tenant, session_id FROM sessions WHERE owner IS NOT NULL AND owner NOT IN (SELECT id FROM replicas) LIMIT 1000;

-- name: replica_exists
SELECT 1 FROM replicas WHERE id = $1;

-- name: mail
SELECT id, sender, data FROM mail WHERE recipient = $1;
