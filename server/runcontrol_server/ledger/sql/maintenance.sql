-- name: anything
SELECT 1 FROM sessions UNION ALL SELECT 1 FROM writes UNION ALL SELECT 1 FROM erasures LIMIT 1;

-- name: live_replicas
SELECT 1 FROM replicas WHERE expires > extract(epoch FROM clock_timestamp()) LIMIT 1;

-- name: continue_writes
SELECT setval(pg_get_serial_sequence('writes', 'id'), (SELECT max(id) FROM writes WHERE id > 0)),
    setval(pg_get_serial_sequence('endings', 'id'), (SELECT max(id) FROM endings)),
    setval(pg_get_serial_sequence('memories', 'id'), (SELECT max(id) FROM memories));

-- name: forget_endings
-- A ledger that has no sessions can still have these rows.
TRUNCATE endings, ending_rounds, webhook, deliveries;

-- name: format
SELECT version FROM runcontrol_format;

-- name: take_time
-- An upgrade reads whole tables, whatever limits the server's other transactions have.
SELECT set_config('idle_in_transaction_session_timeout', '0', true), set_config('statement_timeout', '0', true);

-- name: latest_lease
SELECT max(expires) FROM replicas WHERE expires > extract(epoch FROM clock_timestamp());

-- name: sessions_before
-- A page of the sessions past key $1 that last changed before $2. One statement gives the summary and
-- the last event, so that the deletion's fence holds for what was judged.
SELECT @session FROM sessions s LEFT JOIN batches b ON @last_batch
WHERE key > $1 AND updated < $2 ORDER BY key LIMIT 50;

-- name: session_size
SELECT CAST(
    (SELECT coalesce(sum(length(data)), 0) FROM batches WHERE session = $1)
    + (SELECT coalesce(sum(size + length(record)), 0) FROM runs WHERE session = $1)
    + (SELECT coalesce(sum(size), 0) FROM blob_links WHERE session = $1)
    + (SELECT coalesce(sum(size), 0) FROM memories WHERE session = $1)
AS BIGINT);

-- name: erasure_to_wait_for
SELECT 1 FROM erasures WHERE session <= $1 AND forking = 0
    AND NOT EXISTS (SELECT 1 FROM sessions s WHERE s.key = erasures.session) LIMIT 1;

-- name: sessions_after
SELECT key, (SELECT count(*) FROM runs WHERE session = key) FROM sessions WHERE key > $1 ORDER BY key LIMIT 256;

-- name: session_by_key
SELECT @session FROM sessions s LEFT JOIN batches b ON @last_batch WHERE key = $1;

-- name: labels_of_run
SELECT name, value, created FROM labels WHERE session = $1 AND run = $2;

-- name: state_of_run
SELECT key, value FROM writes WHERE id IN (
    SELECT max(id) FROM writes WHERE session = $1 AND run = $2 AND scope = $3 AND key >= $4 GROUP BY key
);

-- name: session_name
SELECT tenant, session_id FROM sessions WHERE key = $1;

-- name: sessions_of_blob
SELECT DISTINCT session FROM blob_links WHERE blob_id = $1;

-- name: broken_blobs
-- Every part is $1 bytes long, but for a shorter last one. An erasure that is under way has taken some.
SELECT session, blob_id FROM blob_links l WHERE size >= 0
    AND (EXISTS (SELECT 1 FROM sessions s WHERE s.key = l.session) OR NOT EXISTS (SELECT 1 FROM erasures))
    AND NOT (
        SELECT count(*) = l.size / $1 + 1 AND coalesce(sum(length(data)), 0) = l.size
        FROM blobs b WHERE b.blob_id = l.blob_id
    );

-- name: lost_artifacts
SELECT session, blob_id FROM writes w WHERE blob_id <> ''
    AND (EXISTS (SELECT 1 FROM sessions s WHERE s.key = w.session) OR NOT EXISTS (SELECT 1 FROM erasures))
    AND NOT EXISTS (SELECT 1 FROM blob_links l WHERE l.blob_id = w.blob_id AND l.scope = w.scope AND size >= 0);

-- name: misplaced_writes
SELECT DISTINCT w.session, r.run_id FROM writes w JOIN runs r ON r.session = w.session AND r.number = w.run
WHERE (w.live = 1) <> (r.place = 1) AND EXISTS (SELECT 1 FROM sessions s WHERE s.key = w.session);

-- name: lost_vectors
SELECT DISTINCT session, '' FROM memories m WHERE vectors_key <> 0
    AND EXISTS (SELECT 1 FROM sessions s WHERE s.key = m.session)
    AND NOT EXISTS (SELECT 1 FROM memory_vectors v WHERE v.session = m.session AND v.vectors_key = m.vectors_key);

-- name: miscounted_runs
SELECT session, run_id FROM runs r WHERE EXISTS (SELECT 1 FROM sessions s WHERE s.key = r.session) AND (
    message_count <> (SELECT count(*) FROM messages x WHERE x.session = r.session AND x.run = r.number)
    OR record_count <> (SELECT count(*) FROM records x WHERE x.session = r.session AND x.run = r.number)
    OR write_count <> (SELECT count(*) FROM writes x WHERE x.session = r.session AND x.run = r.number)
    OR blob_count <> (
        SELECT count(*) FROM blob_links x WHERE x.session = r.session AND x.run = r.number AND x.size >= 0
    )
);

-- name: miscounted_sessions
SELECT key, '' FROM sessions s WHERE write_count <> (SELECT count(*) FROM writes WHERE session = s.key AND run = 0);

-- name: leftovers
SELECT session, name FROM (
    SELECT DISTINCT session, 'events' AS name FROM batches
    UNION ALL SELECT DISTINCT session, 'runs' FROM runs
    UNION ALL SELECT DISTINCT session, 'labels' FROM labels
    UNION ALL SELECT DISTINCT session, 'messages' FROM messages
    UNION ALL SELECT DISTINCT session, 'private records' FROM records
    UNION ALL SELECT DISTINCT session, 'receipts' FROM receipts
    UNION ALL SELECT DISTINCT session, 'memories' FROM memories
    UNION ALL SELECT DISTINCT session, 'vectors' FROM memory_vectors
    UNION ALL SELECT session, 'words' FROM search_documents
    UNION ALL SELECT DISTINCT session, 'writes' FROM writes WHERE scope NOT LIKE '[%'
    UNION ALL SELECT DISTINCT session, 'blobs' FROM blob_links WHERE scope NOT LIKE '[%'
    UNION ALL SELECT DISTINCT 0, 'blobs' FROM blobs b
    WHERE NOT EXISTS (SELECT 1 FROM blob_links l WHERE l.blob_id = b.blob_id)
) found
WHERE NOT EXISTS (SELECT 1 FROM sessions s WHERE s.key = found.session)
    AND NOT EXISTS (SELECT 1 FROM erasures e WHERE e.session = found.session);
