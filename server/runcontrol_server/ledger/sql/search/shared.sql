-- name: unindexed
-- The latest to change come first, since those are what people look for.
SELECT key, length(summary) + coalesce((SELECT length(words) FROM search_documents WHERE session = key), 0)
FROM sessions WHERE unindexed = 1 ORDER BY tenant DESC, updated DESC LIMIT $1;

-- name: unindexed_of_tenant
SELECT key, length(summary) + coalesce((SELECT length(words) FROM search_documents WHERE session = key), 0)
FROM sessions WHERE unindexed = 1 AND tenant = $1 AND $2 IN ('', user_id) ORDER BY updated DESC LIMIT $3;

-- name: to_index
-- The place of the last run in the session's document, that document, and the session.
WITH wanted (session, unused) AS (VALUES {pairs})
SELECT (SELECT place FROM runs r WHERE r.session = s.key AND r.number = d.run), d.*, @session
FROM wanted w CROSS JOIN sessions s LEFT JOIN batches b ON @last_batch
LEFT JOIN search_documents d ON d.session = s.key
WHERE s.key = w.session AND s.unindexed + 0 = 1;

-- name: next_runs
WITH wanted (session, depth) AS (VALUES {pairs})
SELECT @run FROM wanted w CROSS JOIN runs r
WHERE r.session = w.session AND r.place = 1 AND r.depth > w.depth AND r.depth <= w.depth + $1
ORDER BY r.session, r.depth;

-- name: messages_of_runs
WITH wanted (session, run) AS (VALUES {pairs})
SELECT m.* FROM wanted w CROSS JOIN messages m WHERE m.session = w.session AND m.run = w.run
ORDER BY m.position;

-- name: put_document
-- The lock keeps the session from being erased before its document is there to be erased too.
INSERT INTO search_documents (session, updated, run, depth, tenant, agent, user_id, name, short_name, checksum, words)
SELECT key, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11 FROM sessions WHERE key = $1 FOR KEY SHARE SKIP LOCKED
ON CONFLICT (session) DO UPDATE SET
    updated = excluded.updated, run = excluded.run, depth = excluded.depth, tenant = excluded.tenant,
    agent = excluded.agent, user_id = excluded.user_id, name = excluded.name, short_name = excluded.short_name,
    checksum = excluded.checksum, words = excluded.words
WHERE search_documents.checksum = $12;

-- name: mark_indexed
-- A session whose row is locked is being changed. Waiting for that could deadlock with the writer.
UPDATE sessions SET unindexed = 0 WHERE key = (
    SELECT key FROM sessions WHERE key = $1 AND updated = $2
        AND (SELECT checksum FROM search_documents WHERE session = $1) = $3
    FOR NO KEY UPDATE SKIP LOCKED
);

-- name: by_name
-- Past the name $2 and the key $3, and below the name $4.
SELECT {column}, session FROM search_documents
WHERE tenant = $1 AND ({column}, session) > ($2, $3) AND {column} < $4 AND {conditions} AND $6 IN ('', agent)
ORDER BY {column}, session LIMIT $7;

-- name: sizes_of_matches
-- Of those documents that have all the terms: the line of the term $1, and the size of the session.
SELECT key, length(substr(words, 1, strpos(words, $1))) - length(replace(substr(words, 1, strpos(words, $1)), '
', '')), length(summary)
FROM search_documents d CROSS JOIN sessions s WHERE s.key = d.session AND {conditions};

-- name: messages_to_quote
-- The first messages of the conversation's run at depth $2. A large one is likely to be a tool's result.
SELECT r.run_id, m.* FROM runs r CROSS JOIN messages m
WHERE r.session = $1 AND r.place = 1 AND r.depth = $2 AND m.session = $1 AND m.run = r.number
    AND length(m.data) < $3
ORDER BY m.position LIMIT $4;

-- name: document_of_session
SELECT s.unindexed, d.* FROM sessions s LEFT JOIN search_documents d ON d.session = s.key WHERE s.key = $1;
