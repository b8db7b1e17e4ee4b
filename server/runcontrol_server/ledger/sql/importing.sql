-- name: narrow_events
-- Hides the table from ADK's queries on this connection. A temporary view is no part of the file.
CREATE TEMP VIEW events AS
SELECT rowid AS rowid, * FROM main.events WHERE id IN (SELECT value FROM json_each(wanted_ids()));

-- name: is_ledger
SELECT 1 WHERE to_regclass('runcontrol_format') IS NOT NULL;

-- name: rewound_shared_writes
SELECT * FROM writes WHERE live = 0 AND scope LIKE '[%' AND id > $1 ORDER BY id LIMIT 64;
