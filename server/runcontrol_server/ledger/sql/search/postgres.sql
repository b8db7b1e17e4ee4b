-- name: schema
-- The cast takes the terms as they are, so no dictionary or locale has a say. A short pending list keeps searches quick.
CREATE INDEX search_documents_by_word ON search_documents USING gin ((CAST(words AS tsvector)))
WITH (gin_pending_list_limit = 512);
CREATE INDEX search_documents_in_order ON search_documents (tenant, session);

-- name: no_wait_for_the_disk
-- What a crash takes back is marked as unindexed again.
SET LOCAL synchronous_commit = off;

-- name: among_latest
-- For each of the tenant's $3 latest documents below the key $2, whether it has all the terms.
SELECT session, {conditions} FROM (
    SELECT session, words FROM search_documents WHERE tenant = $1 AND session < $2 ORDER BY session DESC LIMIT $3
) latest;

-- name: by_words
-- The sums keep the planner from walking through all documents in the order of their keys.
SELECT session FROM search_documents WHERE CAST(words AS tsvector) @@ CAST(CAST($1 AS TEXT) AS tsquery)
    AND session + 0 < $2
ORDER BY session + 0 DESC LIMIT $3;
