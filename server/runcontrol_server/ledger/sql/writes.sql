-- A transaction runs its statements in the order of this file.

-- name: require_fork
-- Breaks a constraint unless replica $2 is still making the fork, so that nothing is added to one being erased.
INSERT INTO erasures (session) SELECT CAST(NULL AS BIGINT)
WHERE NOT EXISTS (SELECT 1 FROM erasures WHERE session = $1 AND replica = $2 AND forking = 1 FOR SHARE);

-- name: insert_session
INSERT INTO sessions (
    owner, write_count, key, tenant, session_id, agent, user_id, alias, updated, sequence, waiting, checksum, summary
) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13);

-- name: update_session
UPDATE sessions SET unindexed = 1, owner = $2, updated = $3, sequence = $4, waiting = $5, checksum = $6, summary = $7
WHERE key = $1 AND sequence <= $4;

-- name: insert_batch
-- It breaks a constraint if the session has been deleted.
INSERT INTO batches (session, first, last, run, final, checksum, data)
VALUES ((SELECT key FROM sessions WHERE key = $1 FOR KEY SHARE), $2, $3, $4, $5, $6, $7);

-- name: insert_batch_of_fork
INSERT INTO batches (session, first, last, run, final, checksum, data) VALUES ($1, $2, $3, $4, $5, $6, $7);

-- name: insert_write
INSERT INTO writes (id, id_alias, live, scope_alias, session, run, scope, key, key_alias, blob_id, checksum, value)
SELECT id, id, 1, $1, $2, $3, $4, $5, $6, $7, $8, $9
FROM (SELECT nextval(pg_get_serial_sequence('writes', 'id')) AS id) next;

-- name: insert_imported_write
-- It takes the first free id from $10 on.
INSERT INTO writes (id, id_alias, live, scope_alias, session, run, scope, key, key_alias, blob_id, checksum, value)
SELECT id, id, 1, $1, $2, $3, $4, $5, $6, $7, $8, $9
FROM (
    SELECT CASE WHEN EXISTS (SELECT 1 FROM writes WHERE id = CAST($10 AS BIGINT)) THEN (
        SELECT w.id + 1 FROM writes w WHERE w.id >= $10 AND (SELECT 1 FROM writes n WHERE n.id = w.id + 1) IS NULL
        ORDER BY w.id LIMIT 1
    ) ELSE $10 END AS id
) next;

-- name: insert_memory
INSERT INTO memories (
    id, number, expires, expires_copy, session, run, alias, alias_copy, scope, namespace, key, created, updated,
    lifetime, size, scan_size, vectors_key, sketches, words, value, checksum, extra
)
SELECT id, id, $1, $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19
FROM (SELECT nextval(pg_get_serial_sequence('memories', 'id')) AS id) next;

-- name: insert_memory_vectors
INSERT INTO memory_vectors (session, vectors_key, checksum, data) VALUES ($1, $2, $3, $4);

-- name: refresh_memory
UPDATE memories SET expires = $3, expires_copy = $3
WHERE id = $2 AND scope || '' = $1 AND lifetime > 0 AND expires < $3 AND expires = expires_copy;

-- name: move_writes
UPDATE writes SET live = $4, scope_alias = abs(scope_alias) * (2 * $4 - 1)
WHERE session = $1 AND run BETWEEN $2 AND $3;

-- name: move_runs
UPDATE runs SET place = $4, place_checksum = place_checksum - place + CAST($4 AS INTEGER)
WHERE session = $1 AND number BETWEEN $2 AND $3;

-- name: put_run
-- The counts are those of the rows that this transaction adds.
INSERT INTO runs (
    message_count, record_count, write_count, blob_count, size, place, created, place_checksum, effects_checksum,
    session, number, run_id, previous, depth, status, tenant, agent, user_id, alias, ended, checksum, record, effects
) VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23)
ON CONFLICT (session, number) DO UPDATE SET
    message_count = runs.message_count + excluded.message_count,
    record_count = runs.record_count + excluded.record_count,
    write_count = runs.write_count + excluded.write_count,
    blob_count = runs.blob_count + excluded.blob_count,
    size = runs.size + excluded.size,
    previous = excluded.previous, depth = excluded.depth, status = excluded.status,
    ended = excluded.ended, checksum = excluded.checksum, record = excluded.record,
    place = CASE WHEN runs.place = 0 THEN excluded.place ELSE runs.place END,
    place_checksum = runs.place_checksum + CASE WHEN runs.place = 0 THEN excluded.place ELSE 0 END,
    effects_checksum = CASE WHEN length(excluded.effects) > 0 THEN excluded.effects_checksum ELSE runs.effects_checksum END,
    effects = CASE WHEN length(excluded.effects) > 0 THEN excluded.effects ELSE runs.effects END;

-- name: count_rows
UPDATE runs SET message_count = message_count + $3, record_count = record_count + $4,
    write_count = write_count + $5, blob_count = blob_count + $6, size = size + $7
WHERE session = $1 AND number = $2;

-- name: insert_label
INSERT INTO labels (created, session, run, name, value, checksum)
SELECT created, session, number, $3, $4, $5 FROM runs WHERE session = $1 AND number = $2;

-- name: insert_message
INSERT INTO messages (session, run, position, depth, checksum, data) VALUES ($1, $2, $3, $4, $5, $6);

-- name: insert_record
INSERT INTO records (session, run, position, series, last, checksum, data) VALUES ($1, $2, $3, $4, $5, $6, $7);

-- name: put_blob_link
INSERT INTO blob_links (session, run, blob_id, scope, size, alias, checksum) VALUES ($1, $2, $3, $4, $5, $6, $7)
ON CONFLICT (session, run, blob_id) DO UPDATE SET size = excluded.size, checksum = excluded.checksum;

-- name: insert_blob
INSERT INTO blobs (blob_id, part, checksum, data) VALUES ($1, $2, $3, $4);

-- name: insert_receipt
INSERT INTO receipts (session, name, alias, checksum, data)
VALUES ((SELECT key FROM sessions WHERE key = $1 FOR KEY SHARE), $2, $3, $4, $5);

-- name: insert_ending
INSERT INTO endings (position, session, run, tenant, user_alias, checksum, outline) VALUES ($1, $2, $3, $4, $5, $6, $7);

-- name: insert_caller
INSERT INTO callers (session, run, replica)
SELECT session, number, $3 FROM runs WHERE session = $1 AND number = $2 AND status <= 3
ON CONFLICT DO NOTHING;

-- name: delete_caller
DELETE FROM callers WHERE session = $1 AND run = $2 AND replica = $3;

-- name: delete_callers
DELETE FROM callers WHERE session = $1 AND run = $2;

-- name: delete_session
DELETE FROM sessions WHERE key = $1;

-- name: insert_erasure
INSERT INTO erasures (replica, forking, session, checksum) VALUES ($1, $2, $3, $4);

-- name: claim_erasure
UPDATE erasures SET replica = $3, forking = 0 WHERE session = $1 AND replica = $2;

-- name: erase_batches
-- Each of these takes the first $2 of the session's rows.
DELETE FROM batches WHERE session = $1
    AND first IN (SELECT first FROM batches WHERE session = $1 ORDER BY first LIMIT $2);

-- name: erase_runs
DELETE FROM runs WHERE session = $1
    AND number IN (SELECT number FROM runs WHERE session = $1 ORDER BY number LIMIT $2);

-- name: erase_receipts
DELETE FROM receipts WHERE session = $1
    AND name IN (SELECT name FROM receipts WHERE session = $1 ORDER BY name LIMIT $2);

-- name: erase_labels
DELETE FROM labels WHERE (session, run, name) IN (
    SELECT session, run, name FROM labels WHERE session = $1 ORDER BY run, name LIMIT $2
);

-- name: erase_messages
DELETE FROM messages WHERE (session, run, position) IN (
    SELECT session, run, position FROM messages WHERE session = $1 ORDER BY run, position LIMIT $2
);

-- name: erase_records
DELETE FROM records WHERE (session, run, position) IN (
    SELECT session, run, position FROM records WHERE session = $1 ORDER BY run, position LIMIT $2
);

-- name: erase_memories
DELETE FROM memories WHERE id IN (SELECT id FROM memories WHERE session = $1 ORDER BY number LIMIT $2);

-- name: erase_memory_vectors
DELETE FROM memory_vectors WHERE session = $1
    AND vectors_key IN (SELECT vectors_key FROM memory_vectors WHERE session = $1 ORDER BY vectors_key LIMIT $2);

-- name: erase_search_documents
DELETE FROM search_documents WHERE session IN (SELECT session FROM search_documents WHERE session = $1 LIMIT $2);

-- name: erase_blob_part
DELETE FROM blobs WHERE blob_id = $1 AND part = $2;

-- name: erase_blob_link
DELETE FROM blob_links WHERE session = $1 AND run = $2 AND blob_id = $3;

-- name: erase_write
DELETE FROM writes WHERE id = $1;

-- name: delete_erasure
DELETE FROM erasures WHERE session = $1;

-- name: insert_mail
INSERT INTO mail (id, recipient, sender, data) VALUES ($1, $2, $3, $4);

-- name: delete_mail
DELETE FROM mail WHERE recipient = $1 AND id = $2;

-- name: insert_ending_round
-- It does nothing unless it follows the newest round. None of the statements about rounds waits for a lock,
-- since the commit that it is in may also have the events of runs.
INSERT INTO ending_rounds (ledger, previous, first, last, checksum)
SELECT $1, $2, $3, $4, $5 WHERE @rounds_lock AND $2 = (SELECT coalesce(max(last), 0) FROM ending_rounds)
ON CONFLICT DO NOTHING;

-- name: number_ending
-- Only if round $5 was made. A fail-over that loses the row can give its id to another.
UPDATE endings SET position = $3, checksum = $4
WHERE id = $1 AND session = $2 AND EXISTS (SELECT 1 FROM ending_rounds WHERE last = $5);

-- name: expire_ending_rounds
-- The newest round before position $1 stays, since a cursor at its end has missed nothing.
DELETE FROM ending_rounds WHERE @rounds_lock AND last IN (
    SELECT last FROM ending_rounds WHERE last < (SELECT max(last) FROM ending_rounds WHERE last < $1)
    ORDER BY last LIMIT $2
);

-- name: empty_ending_round
UPDATE ending_rounds SET first = last, checksum = $2 WHERE @rounds_lock AND last = $1;

-- name: expire_endings
DELETE FROM endings WHERE id IN (
    SELECT id FROM endings WHERE position > 0 AND position <= (SELECT first FROM ending_rounds ORDER BY last LIMIT 1)
    ORDER BY position LIMIT $1 FOR UPDATE SKIP LOCKED
);

-- name: claim_webhook
INSERT INTO webhook (id, sender, position, checksum) VALUES (1, $1, $2, $3)
ON CONFLICT (id) DO UPDATE SET sender = excluded.sender WHERE webhook.sender NOT IN (SELECT id FROM replicas);

-- name: advance_webhook
-- Not to a position that a fail-over has lost since it was read.
UPDATE webhook SET position = $2, checksum = $3
WHERE sender = $1 AND $2 >= (SELECT first FROM ending_rounds WHERE last >= $2 ORDER BY last LIMIT 1);

-- name: insert_delivery
INSERT INTO deliveries (position, failures, due, checksum) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING;

-- name: postpone_delivery
UPDATE deliveries SET failures = $2, due = $3, checksum = $4 WHERE position = $1 AND $5 = (SELECT sender FROM webhook);

-- name: delete_delivery
DELETE FROM deliveries WHERE position = $1 AND $2 = (SELECT sender FROM webhook);

-- name: notify
SELECT pg_notify($1, $2);
