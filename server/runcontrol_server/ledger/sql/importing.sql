-- name: narrow_events
-- Hides the table from ADK's queries on this connection. A temporary view is no part of the file.
CREATE TEMP VIEW events AS
SELECT rowid AS rowid, * FROM main.events WHERE id IN (SELECT value FROM json_each(wanted_ids()));

-- name: is_ledger
SELECT 1 WHERE to_regclass('runcontrol_format') IS NOT NULL;

-- name: rewound_shared_writes
SELECT * FROM writes WHERE live = 0 AND scope LIKE '[%' AND id > $1 ORDER BY id LIMIT 64;

-- name: stop_waiting_sqlite
PRAGMA synchronous = NORMAL;

-- name: stop_waiting_postgres
SELECT current_setting('synchronous_commit'), set_config('synchronous_commit', 'off', false);

-- name: wait_for_postgres
-- Only a transaction that has changed a row waits for the disk, and then for all earlier ones too.
UPDATE runcontrol_format SET version = version WHERE set_config('synchronous_commit', $1, false) <> '';
