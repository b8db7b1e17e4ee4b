-- name: session
SELECT key, owner, summary,
    (SELECT last FROM batches WHERE session = key ORDER BY first DESC LIMIT 1)
FROM sessions WHERE tenant = $1 AND session_id = $2;

-- name: session_exists
SELECT 1 FROM sessions WHERE key = $1;

-- name: run_by_id
SELECT record, place FROM runs WHERE session = $1 AND run_id = $2;

-- name: run_by_number
SELECT record, place FROM runs WHERE session = $1 AND number = $2;

-- name: receipt
SELECT data FROM receipts WHERE session = $1 AND name = $2;

-- name: batch_index
-- From the batch that holds the event after $2, to the one that holds event $3.
SELECT first, last, run, length(data) FROM batches
WHERE session = $1 AND first >= coalesce(
    (SELECT first FROM batches WHERE session = $1 AND first <= $2 + 1 ORDER BY first DESC LIMIT 1), 0
) AND first <= $3 AND last > $2
ORDER BY first LIMIT 512;

-- name: batches
SELECT b.first, b.last, b.run, coalesce(r.run_id, ''), b.final, b.data
FROM batches b LEFT JOIN runs r ON r.session = b.session AND r.number = b.run
WHERE b.session = $1 AND b.first BETWEEN $2 AND $3 AND $4 IN (b.run, CAST(0 AS BIGINT))
ORDER BY b.first;

-- name: lineage
-- The runs that lead to run $2, at depths $3 to $4: its rewound ancestors, then the conversation.
WITH RECURSIVE branch (number, previous, depth, place) AS (
    SELECT number, previous, depth, place FROM runs WHERE session = $1 AND number = $2
    UNION ALL
    SELECT r.number, r.previous, r.depth, r.place FROM branch
    JOIN runs r ON r.session = $1 AND r.number = branch.previous
    WHERE branch.place = 2 AND branch.depth > $3
)
SELECT depth, number FROM branch WHERE depth BETWEEN $3 AND $4
UNION ALL
SELECT depth, number FROM runs
WHERE session = $1 AND place = 1 AND depth BETWEEN $3 AND $4
    AND depth < (SELECT coalesce(max(depth), 0) FROM branch WHERE place = 1)
ORDER BY 1;

-- name: rewound_branch
-- Run $2 and its ancestors, as far as they are rewound.
WITH RECURSIVE branch (number, previous, depth, run_id) AS (
    SELECT number, previous, depth, run_id FROM runs WHERE session = $1 AND number = $2 AND place = 2
    UNION ALL
    SELECT r.number, r.previous, r.depth, r.run_id FROM branch
    JOIN runs r ON r.session = $1 AND r.number = branch.previous AND r.place = 2
)
SELECT depth, number, run_id,
    EXISTS (SELECT 1 FROM writes w WHERE w.session = $1 AND w.run = branch.number AND w.key < $3)
FROM branch ORDER BY depth;

-- name: conversation_after
SELECT number, run_id, effects,
    EXISTS (SELECT 1 FROM writes w WHERE w.session = $1 AND w.run = runs.number AND w.key < $3)
FROM runs WHERE session = $1 AND place = 1 AND depth > $2 ORDER BY depth;

-- name: artifact_writes
SELECT run, live, key, value FROM writes WHERE session = $1 AND scope = $2 AND key < $3 ORDER BY id;

-- name: current_values
-- Steps from key to key in the index, so that the cost does not grow with a key's past writes.
WITH RECURSIVE keys (scope, key) AS (
    SELECT s.scope, (SELECT key FROM writes WHERE scope = s.scope AND live = 1 ORDER BY key LIMIT 1)
    FROM (SELECT CAST($1 AS TEXT) AS scope UNION ALL SELECT $2 UNION ALL SELECT $3) s
    UNION ALL
    SELECT k.scope, (SELECT key FROM writes WHERE scope = k.scope AND live = 1 AND key > k.key ORDER BY key LIMIT 1)
    FROM keys k WHERE k.key IS NOT NULL
)
SELECT k.key, (SELECT value FROM writes WHERE scope = k.scope AND key = k.key AND live = 1 ORDER BY id DESC LIMIT 1)
FROM keys k WHERE k.key IS NOT NULL;

-- name: live_writes
SELECT value FROM writes WHERE scope = $1 AND key = $2 AND live = 1 ORDER BY id DESC;

-- name: blob_part
SELECT data FROM blobs WHERE scope IN ($1, $2) AND blob_id = $3 AND part = $4;

-- name: records_of_runs
SELECT number, record, effects FROM runs WHERE session = $1 AND number IN ({numbers});

-- name: messages_of_runs
SELECT run, data FROM messages WHERE session = $1 AND run IN ({numbers}) ORDER BY run, position;

-- name: private_records_of_runs
SELECT run, data FROM records WHERE session = $1 AND run IN ({numbers}) ORDER BY run, position;

-- name: message_positions
SELECT position FROM messages WHERE session = $1 AND run = $2;

-- name: next_record
SELECT coalesce(max(position) + 1, 0) FROM records WHERE session = $1 AND run = $2;

-- name: message_index
-- The first messages in the page's direction, past position $3 at depth $2.
SELECT depth, run, position, length(data) FROM messages
WHERE session = $1 AND run IN ({numbers}) AND (depth <> $2 OR position {beyond} $3)
ORDER BY depth {direction}, position {direction} LIMIT $4;

-- name: message_range
SELECT depth, position, data FROM messages
WHERE session = $1 AND run IN ({numbers}) AND (depth, position) >= ($2, $3) AND (depth, position) <= ($4, $5);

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
