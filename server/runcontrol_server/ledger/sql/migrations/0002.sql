-- Format 2. Every table is made anew, and upgrade.py carries the rows over between `begin` and `finish`.
-- tables.py says how the checksums and aliases are worked out.

-- name: begin
ALTER TABLE sessions RENAME TO old_sessions;
ALTER TABLE batches RENAME TO old_batches;
ALTER TABLE runs RENAME TO old_runs;
ALTER TABLE labels RENAME TO old_labels;
ALTER TABLE messages RENAME TO old_messages;
ALTER TABLE records RENAME TO old_records;
ALTER TABLE writes RENAME TO old_writes;
ALTER TABLE blobs RENAME TO old_blobs;
ALTER TABLE receipts RENAME TO old_receipts;
ALTER TABLE callers RENAME TO old_callers;
CREATE INDEX old_blobs_by_id ON old_blobs (blob_id, part, scope);

-- A session exists for as long as it has a row here. The rows of other tables come before it in a fork,
-- and go after it in a deletion.
CREATE TABLE sessions (
    -- 1 from any change of its summary until `search_documents` has caught up.
    unindexed INTEGER NOT NULL DEFAULT 1,
    -- The replica that runs it. One that is not in `replicas` leaves it for another to recover.
    owner {name},
    -- The writes of its initial state, which count as those of run 0.
    write_count BIGINT NOT NULL,
    key BIGINT NOT NULL PRIMARY KEY,
    tenant {name} NOT NULL,
    session_id {name} NOT NULL,
    agent {name} NOT NULL,
    user_id {name} NOT NULL,
    alias BIGINT NOT NULL,
    updated BIGINT NOT NULL,
    -- The last event that `summary` reflects. An active run's progress comes after it.
    sequence BIGINT NOT NULL,
    -- When its open interrupts were opened, or 0.
    waiting BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    summary {bytes} NOT NULL,
    UNIQUE (tenant, session_id)
);

-- The events. The key is the fence: two writers that expect the same sequence cannot both append.
CREATE TABLE batches (
    session BIGINT NOT NULL,
    first BIGINT NOT NULL,
    last BIGINT NOT NULL,
    -- 0 for events of the session itself.
    run BIGINT NOT NULL,
    -- 1 if it ends with the run's RunEnded.
    final INTEGER NOT NULL,
    checksum BIGINT NOT NULL,
    data {bytes} NOT NULL,
    PRIMARY KEY (session, first)
);

CREATE TABLE runs (
    -- How many rows it has in those tables, by which a reader knows that it has found them all.
    message_count BIGINT NOT NULL,
    record_count BIGINT NOT NULL,
    write_count BIGINT NOT NULL,
    blob_count BIGINT NOT NULL,
    -- About the bytes of those rows, by which a reader knows how many runs it can read at once.
    size BIGINT NOT NULL,
    -- 0: never started. 1: in the conversation. 2: rewound.
    place INTEGER NOT NULL,
    created BIGINT NOT NULL,
    -- The sum of those two, which a rewind can keep right without reading the row.
    place_checksum BIGINT NOT NULL,
    effects_checksum BIGINT NOT NULL,
    session BIGINT NOT NULL,
    number BIGINT NOT NULL,
    run_id {name} NOT NULL,
    previous BIGINT NOT NULL,
    depth BIGINT NOT NULL,
    status INTEGER NOT NULL,
    tenant {name} NOT NULL,
    agent {name} NOT NULL,
    user_id {name} NOT NULL,
    alias BIGINT NOT NULL,
    -- When it ended, or 0.
    ended BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    record {bytes} NOT NULL,
    effects {bytes} NOT NULL,
    PRIMARY KEY (session, number)
);

CREATE TABLE labels (
    -- The run's, which is its check.
    created BIGINT NOT NULL,
    session BIGINT NOT NULL,
    run BIGINT NOT NULL,
    name {name} NOT NULL,
    value {name} NOT NULL,
    checksum BIGINT NOT NULL,
    PRIMARY KEY (session, run, name)
);

-- The messages that a run's events fold into, from when they can no longer change.
CREATE TABLE messages (
    session BIGINT NOT NULL,
    run BIGINT NOT NULL,
    position BIGINT NOT NULL,
    -- The run's. Numbers do not give the order, since a run can start ahead of one that was queued.
    depth BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    data {bytes} NOT NULL,
    PRIMARY KEY (session, run, position)
);

-- The private entries of adapters. A large one has several rows, and counts once it has its last.
CREATE TABLE records (
    session BIGINT NOT NULL,
    run BIGINT NOT NULL,
    position BIGINT NOT NULL,
    -- The same for all the parts of one entry, since those of several can interleave.
    series BIGINT NOT NULL,
    last INTEGER NOT NULL,
    checksum BIGINT NOT NULL,
    data {bytes} NOT NULL,
    PRIMARY KEY (session, run, position)
);

-- Every write of a state key or an artifact. A key's value is its latest live write, so a rewind
-- only changes `live`. Rows in a scope that sessions share can outlive the session that wrote them.
CREATE TABLE writes (
    id {serial},
    id_alias BIGINT NOT NULL,
    live INTEGER NOT NULL,
    -- Negative unless the write is live.
    scope_alias BIGINT NOT NULL,
    session BIGINT NOT NULL,
    run BIGINT NOT NULL,
    scope {name} NOT NULL,
    -- "s" and a state key, or "a" and an artifact's name.
    key {bytes} NOT NULL,
    key_alias BIGINT NOT NULL,
    blob_id {name} NOT NULL,
    checksum BIGINT NOT NULL,
    value {bytes}
);

-- A blob's content, which is kept for as long as a row of `blob_links` names it.
CREATE TABLE blobs (
    blob_id {name} NOT NULL,
    part BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    data {bytes} NOT NULL,
    PRIMARY KEY (blob_id, part)
);

-- Lets the sessions of a scope read a blob.
CREATE TABLE blob_links (
    session BIGINT NOT NULL,
    run BIGINT NOT NULL,
    blob_id {name} NOT NULL,
    scope {name} NOT NULL,
    -- Negative until its last part is stored.
    size BIGINT NOT NULL,
    alias BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    PRIMARY KEY (session, run, blob_id)
);

-- Every write of long-term memory. An item is its latest live write: one whose run is not rewound and whose
-- session is not deleted. contract/memory.py describes the columns that a worker gives.
CREATE TABLE memories (
    id {serial},
    -- The id again. PostgreSQL cannot be tempted to order by it through the primary key.
    number BIGINT NOT NULL,
    -- A refresh changes it, so it is checked against a copy and not by the checksum.
    expires BIGINT NOT NULL,
    expires_copy BIGINT NOT NULL,
    session BIGINT NOT NULL,
    run BIGINT NOT NULL,
    -- Of the scope, the namespace and the key.
    alias BIGINT NOT NULL,
    alias_copy BIGINT NOT NULL,
    -- The tenant and the space.
    scope {name} NOT NULL,
    namespace {bytes} NOT NULL,
    key {bytes} NOT NULL,
    created BIGINT NOT NULL,
    updated BIGINT NOT NULL,
    lifetime BIGINT NOT NULL,
    -- About the bytes of the whole write, and of what a scan can take from it.
    size BIGINT NOT NULL,
    scan_size BIGINT NOT NULL,
    -- 0 if it has no row in `memory_vectors`.
    vectors_key BIGINT NOT NULL,
    sketches {name} NOT NULL,
    words {name} NOT NULL,
    value {name} NOT NULL,
    checksum BIGINT NOT NULL,
    extra {bytes} NOT NULL
);

-- Apart from `memories`, so that a scan does not read through them.
CREATE TABLE memory_vectors (
    session BIGINT NOT NULL,
    vectors_key BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    data {bytes} NOT NULL,
    PRIMARY KEY (session, vectors_key)
);

-- What each session is found by, as search/documents.py describes it. Each back end adds its full-text index.
CREATE TABLE search_documents (
    session BIGINT NOT NULL PRIMARY KEY,
    -- The session's, when this was made.
    updated BIGINT NOT NULL,
    -- The last ended run that it covers.
    run BIGINT NOT NULL,
    depth BIGINT NOT NULL,
    tenant {name} NOT NULL,
    agent {name} NOT NULL,
    user_id {name} NOT NULL,
    -- The session's id and the last part of that. As bytes they sort by prefix, whatever the locale.
    name {bytes} NOT NULL,
    short_name {bytes} NOT NULL,
    checksum BIGINT NOT NULL,
    words {name} NOT NULL
);

-- The first answer to each request id, and the id of every interrupt that was ever open.
CREATE TABLE receipts (
    session BIGINT NOT NULL,
    name {name} NOT NULL,
    alias BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    data {bytes} NOT NULL,
    PRIMARY KEY (session, name)
);

-- The replicas that hold a StartRun caller of a run, or are waiting out its disconnect grace.
CREATE TABLE callers (
    session BIGINT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    run BIGINT NOT NULL,
    replica {name} NOT NULL,
    PRIMARY KEY (session, run, replica)
);

-- The keys that have rows but no session: deleted sessions, and forks that are not finished.
CREATE TABLE erasures (
    -- The replica that is erasing the rows, or still adding to the fork. If it is gone, another erases them.
    replica {name} NOT NULL,
    forking INTEGER NOT NULL,
    session BIGINT NOT NULL PRIMARY KEY,
    checksum BIGINT NOT NULL
);

-- The runs that have ended here lately, for WatchEndings. endings.py says how they are put in order.
-- A row outlasts its session until it expires, so it has only what tells a backend which run has ended.
CREATE TABLE endings (
    -- Orders the endings of one session until they have their positions.
    id {serial},
    -- 0 until a round gives it one.
    position BIGINT NOT NULL,
    session BIGINT NOT NULL,
    run BIGINT NOT NULL,
    tenant {name} NOT NULL,
    -- 0 if the session has no user.
    user_alias BIGINT NOT NULL,
    checksum BIGINT NOT NULL,
    -- A Run with its ids, agent, status and end time.
    outline {bytes} NOT NULL
);
CREATE INDEX endings_in_order ON endings (position, id);
CREATE INDEX endings_by_tenant ON endings (tenant, position) WHERE position <> 0;
CREATE INDEX endings_by_user ON endings (tenant, user_alias, position) WHERE position <> 0 AND user_alias <> 0;

-- The ranges of positions that have been given out. A cursor is good for as long as one of them has it.
CREATE TABLE ending_rounds (
    -- The same random number in every row, and in every cursor.
    ledger BIGINT NOT NULL,
    -- The `last` of the round before, which can have only one after it.
    previous BIGINT NOT NULL UNIQUE,
    first BIGINT NOT NULL,
    last BIGINT NOT NULL PRIMARY KEY,
    checksum BIGINT NOT NULL
);

-- It has one row, once a server has had --webhook.
CREATE TABLE webhook (
    id INTEGER NOT NULL PRIMARY KEY CHECK (id = 1),
    -- The replica that delivers. If it is not in `replicas`, another takes its place.
    sender {name} NOT NULL,
    -- The endings up to here have been put in `deliveries`.
    position BIGINT NOT NULL,
    checksum BIGINT NOT NULL
);

-- What the webhook has yet to deliver. Each attempt reads the ending anew.
CREATE TABLE deliveries (
    position BIGINT NOT NULL PRIMARY KEY,
    failures BIGINT NOT NULL,
    due BIGINT NOT NULL,
    checksum BIGINT NOT NULL
);
CREATE INDEX deliveries_by_time ON deliveries (due, position);

-- A replica of an earlier release cannot fill in `format`, so it can neither take a lease nor write.
DROP TABLE commits;
DROP TABLE replicas;
DELETE FROM mail;

CREATE TABLE replicas (
    id {name} PRIMARY KEY,
    -- Seconds since the epoch, on the database's clock.
    expires DOUBLE PRECISION NOT NULL,
    format INTEGER NOT NULL CHECK (format = 2)
);

-- Tells a replica whether the commit that it lost the answer to went through. Each commit locks its
-- row here, apart from the lease, so that a slow one does not hold up the renewal.
CREATE TABLE commits (
    replica {name} PRIMARY KEY REFERENCES replicas ON DELETE CASCADE,
    number BIGINT NOT NULL
);

-- name: sessions
SELECT owner, (SELECT count(*) FROM old_writes w WHERE w.session = s.key AND w.run = 0) AS write_count,
    key, tenant, session_id, agent, user_id, updated, sequence, summary, m.data AS first_message,
    length(summary) + coalesce(length(m.data), 0) AS bytes
FROM old_sessions s LEFT JOIN old_messages m ON m.session = s.key AND m.position = 0
    AND m.run = (SELECT number FROM old_runs r WHERE r.session = s.key AND r.place = 1 AND r.depth = 1);

-- name: runs
-- Records were numbered without gaps, so the count includes any that is missing.
SELECT (SELECT count(*) FROM old_messages x WHERE x.session = r.session AND x.run = r.number) AS message_count,
    (
        SELECT coalesce(max(position) + 1 + sum(length(data) / 1048576), 0) FROM old_records x
        WHERE x.session = r.session AND x.run = r.number
    ) AS record_count,
    (SELECT count(*) FROM old_writes x WHERE x.session = r.session AND x.run = r.number) AS write_count,
    (SELECT count(*) FROM old_blobs x WHERE x.session = r.session AND x.run = r.number AND part = 0) AS blob_count,
    (
        SELECT coalesce(sum(length(data) + 256), 0) FROM old_messages x
        WHERE x.session = r.session AND x.run = r.number
    ) + (
        SELECT coalesce(sum(length(data) + 256), 0) FROM old_records x
        WHERE x.session = r.session AND x.run = r.number
    ) + (
        SELECT coalesce(sum(coalesce(length(value), 0) + 256), 0) FROM old_writes x
        WHERE x.session = r.session AND x.run = r.number
    ) + (SELECT count(*) * 256 FROM old_blobs x WHERE x.session = r.session AND x.run = r.number) AS size,
    place, created, session, number, run_id, previous, depth, status, tenant, agent, user_id, record, effects,
    length(record) + length(effects) AS bytes
FROM old_runs r;

-- name: batches
SELECT session, first, last, run, final, data, length(data) AS bytes FROM old_batches;

-- name: labels
SELECT created, session, run, name, value, 0 AS bytes FROM old_labels;

-- name: messages
SELECT session, run, position, depth, data, length(data) AS bytes FROM old_messages;

-- name: records
SELECT session, run, position, data, length(data) AS bytes FROM old_records;

-- name: writes
SELECT id, live, session, run, scope, key, blob_id, value, coalesce(length(value), 0) AS bytes FROM old_writes;

-- name: blob_links
SELECT session, run, blob_id, scope,
    (
        SELECT CAST(sum(length(data)) AS BIGINT) FROM old_blobs x WHERE x.scope = b.scope AND x.blob_id = b.blob_id
    ) AS size,
    0 AS bytes
FROM old_blobs b WHERE part = 0;

-- name: blobs
-- Each fork had a copy under the same id.
SELECT blob_id, part, data, length(data) AS bytes FROM old_blobs b
WHERE NOT EXISTS (SELECT 1 FROM old_blobs x WHERE x.blob_id = b.blob_id AND x.part = b.part AND x.scope < b.scope);

-- name: receipts
SELECT session, name, data, length(data) AS bytes FROM old_receipts;

-- name: finish
INSERT INTO callers SELECT session, run, replica FROM old_callers;
DROP TABLE old_callers;
DROP TABLE old_labels;
DROP TABLE old_receipts;
DROP TABLE old_runs;
DROP TABLE old_writes;
DROP TABLE old_sessions;

CREATE INDEX sessions_by_alias ON sessions (alias);
CREATE INDEX sessions_by_time ON sessions (tenant, updated);
CREATE INDEX sessions_by_agent ON sessions (tenant, agent, updated);
CREATE INDEX sessions_by_user ON sessions (tenant, user_id, updated) WHERE user_id <> '';
CREATE INDEX sessions_unindexed ON sessions (tenant, updated) WHERE unindexed = 1;
CREATE INDEX sessions_waiting ON sessions (tenant, waiting, agent, user_id) WHERE waiting > 0;
CREATE INDEX sessions_by_owner ON sessions (owner) WHERE owner IS NOT NULL;
-- The sum keeps PostgreSQL from mixing this index up with the primary key. While the table is small they cost
-- the same to it, and a plan that it makes then would read all of a session's runs to find one.
CREATE UNIQUE INDEX runs_by_id ON runs ((session + 0), run_id);
CREATE UNIQUE INDEX runs_in_conversation ON runs (session, depth) WHERE place = 1;
CREATE UNIQUE INDEX runs_one_active ON runs (session) WHERE status IN (2, 3);
CREATE INDEX runs_by_alias ON runs (alias);
CREATE INDEX runs_by_time ON runs (tenant, created);
CREATE INDEX runs_by_status ON runs (tenant, status, created);
CREATE INDEX runs_by_agent ON runs (tenant, agent, created);
CREATE INDEX runs_by_user ON runs (tenant, user_id, created) WHERE user_id <> '';
CREATE INDEX runs_by_end ON runs (tenant, ended, status, agent) WHERE ended > 0;
CREATE INDEX search_by_name ON search_documents (tenant, name, session, agent);
CREATE INDEX search_by_short_name ON search_documents (tenant, short_name, session, agent) WHERE length(short_name) > 0;
CREATE INDEX search_by_users_name ON search_documents (tenant, user_id, name, session) WHERE user_id <> '';
CREATE INDEX search_by_users_short_name ON search_documents (tenant, user_id, short_name, session)
WHERE user_id <> '' AND length(short_name) > 0;
CREATE INDEX labels_by_value ON labels (name, value, created);
CREATE INDEX writes_live ON writes (scope, key, id) WHERE live = 1;
CREATE INDEX writes_by_alias ON writes (scope_alias, key_alias, id_alias) WHERE scope_alias > 0;
CREATE INDEX writes_by_run ON writes (session, run, id);
CREATE INDEX blob_links_by_blob ON blob_links (blob_id, scope);
CREATE INDEX blob_links_by_alias ON blob_links (alias);
CREATE INDEX receipts_by_alias ON receipts (alias);
-- The sum is for the reason given above.
CREATE INDEX runs_rewound ON runs ((session + 1), number) WHERE place = 2;
CREATE INDEX memories_in_order ON memories (scope, namespace, created, number, scan_size);
CREATE INDEX memories_by_alias ON memories (alias, number);
CREATE INDEX memories_by_alias_copy ON memories (alias_copy, number);
CREATE INDEX memories_by_session ON memories (session, number);
