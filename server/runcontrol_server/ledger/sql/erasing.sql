-- name: pending
-- All but those that another replica is working on. Even if damage has changed a key, it erases no session.
SELECT session, replica FROM erasures WHERE (replica = $1 OR replica NOT IN (SELECT id FROM replicas)) AND session > $2
    AND NOT EXISTS (SELECT 1 FROM sessions s WHERE s.key = erasures.session)
ORDER BY session LIMIT $3;

-- name: claimed
SELECT 1 FROM erasures WHERE session = $1 AND replica = $2 AND forking = 0;

-- name: batches
-- Each of these gives the sizes of the session's first $2 rows.
SELECT length(data) FROM batches WHERE session = $1 ORDER BY first LIMIT $2;

-- name: runs
SELECT length(record) + length(effects) FROM runs WHERE session = $1 ORDER BY number LIMIT $2;

-- name: receipts
SELECT length(data) FROM receipts WHERE session = $1 ORDER BY name LIMIT $2;

-- name: labels
SELECT 0 FROM labels WHERE session = $1 ORDER BY run, name LIMIT $2;

-- name: messages
SELECT length(data) FROM messages WHERE session = $1 ORDER BY run, position LIMIT $2;

-- name: records
SELECT length(data) FROM records WHERE session = $1 ORDER BY run, position LIMIT $2;

-- name: memories
SELECT size FROM memories WHERE session = $1 ORDER BY number LIMIT $2;

-- name: memory_vectors
SELECT length(data) FROM memory_vectors WHERE session = $1 ORDER BY vectors_key LIMIT $2;

-- name: search_documents
SELECT length(words) FROM search_documents WHERE session = $1 LIMIT $2;

-- name: writes
-- A page of the session's, past the write $3 of run $2.
SELECT run, id, live, scope, key, coalesce(length(value), 0) FROM writes
WHERE session = $1 AND (session, run, id) > ($1, $2, $3) ORDER BY run, id LIMIT 256;

-- name: lasting_write
-- The latest write of a key that no rewind can take back: one of an initial state, or of a deleted session.
-- For an artifact, whose earlier versions can be read, only a deletion counts.
SELECT * FROM writes w WHERE scope = $1 AND key = $2 AND live = 1 AND blob_id = ''
    AND (run = 0 OR NOT EXISTS (SELECT 1 FROM sessions s WHERE s.key = w.session))
ORDER BY id DESC LIMIT 1;

-- name: hidden_writes
-- A page of the deleted sessions' writes of a key, after the write $3 and before $4.
SELECT id, session, run, blob_id, coalesce(length(value), 0) FROM writes w
WHERE scope = $1 AND key = $2 AND live = 1 AND id > $3 AND id < $4
    AND NOT EXISTS (SELECT 1 FROM sessions s WHERE s.key = w.session)
ORDER BY id LIMIT 256;

-- name: blob_links
-- A page of the session's, past blob $3 of run $2, and whether each is a shared artifact that stays.
SELECT run, blob_id, scope LIKE '[%' AND EXISTS (
    SELECT 1 FROM writes w WHERE w.session = $1 AND w.run = l.run AND w.blob_id = l.blob_id AND w.live = 1
)
FROM blob_links l WHERE session = $1 AND (session, run, blob_id) > ($1, $2, $3) ORDER BY run, blob_id LIMIT 256;

-- name: unwanted_parts
-- The parts of a blob, unless a session other than $2 links to it and is not being erased itself.
SELECT part, length(data) FROM blobs WHERE blob_id = $1 AND NOT EXISTS (
    SELECT 1 FROM blob_links l WHERE blob_id = $1 AND session <> $2
        AND NOT EXISTS (SELECT 1 FROM erasures e WHERE e.session = l.session AND forking = 0)
);
