-- name: table_of_shards
-- Each has an FTS5 table, for the documents from its key up to the next one's. search/shards.py says why.
CREATE TABLE search_shards (
    first INTEGER PRIMARY KEY,
    -- About the bytes of the words that have gone into it.
    size INTEGER NOT NULL,
    -- 1 if it has the words of an erased document.
    has_erased INTEGER NOT NULL
);

-- name: trigger_of_erasure
CREATE TRIGGER search_document_erased AFTER DELETE ON search_documents BEGIN
    UPDATE search_shards SET has_erased = 1
    WHERE first = (SELECT max(first) FROM search_shards WHERE first <= old.session);
END;

-- name: create_words
-- Its tokenizer leaves the terms as they are.
CREATE VIRTUAL TABLE IF NOT EXISTS search_words_{first} USING fts5(
    words, content = '', detail = none, columnsize = 0, tokenize = ascii
);

-- name: empty_words
INSERT INTO search_words_{first} (search_words_{first}) VALUES ('delete-all');

-- name: fill_words
INSERT INTO search_words_{first} (rowid, words)
SELECT session, words FROM search_documents WHERE session >= ?1 AND session < ?2 ORDER BY session;

-- name: add_words
INSERT INTO search_words_{first} (rowid, words) VALUES (?1, ?2);

-- name: drop_words
DROP TABLE IF EXISTS search_words_{first};

-- name: by_words
SELECT rowid FROM search_words_{first} WHERE search_words_{first} MATCH ?1 AND rowid < ?2 ORDER BY rowid DESC LIMIT ?3;

-- name: has_term
SELECT 1 FROM search_documents WHERE session = ?1 AND instr(words, ?2) > 0;

-- name: put_shard
INSERT OR REPLACE INTO search_shards (first, size, has_erased) VALUES (?1, ?2, 0);

-- name: grow_shard
UPDATE search_shards SET size = size + ?2 WHERE first = ?1;

-- name: delete_shard
DELETE FROM search_shards WHERE first = ?1;

-- name: shards_below
SELECT first, has_erased FROM search_shards WHERE first < ?1 ORDER BY first DESC;

-- name: shard_of
SELECT first, size FROM search_shards WHERE first <= ?1 ORDER BY first DESC LIMIT 1;

-- name: end_of_shard
SELECT coalesce(min(first), 9223372036854775807) FROM search_shards WHERE first > ?1;

-- name: last_document
SELECT coalesce(max(session), 0) FROM search_documents;

-- name: pieces
-- The first key and the size of each piece, of about ?3 bytes, of the documents from key ?1 up to ?2.
SELECT min(session), sum(size) FROM (
    SELECT session, size, sum(size) OVER (ORDER BY session) - size AS earlier
    FROM (SELECT session, length(words) AS size FROM search_documents WHERE session >= ?1 AND session < ?2)
) GROUP BY earlier / ?3 ORDER BY 1;

-- name: documents
SELECT session, words FROM search_documents WHERE session >= ?1 AND session < ?2;

-- name: open_terms
CREATE VIRTUAL TABLE temp.terms_{first} USING fts5vocab(main, search_words_{first}, instance);

-- name: terms
SELECT doc, group_concat(term, ' ') FROM temp.terms_{first} GROUP BY doc;

-- name: has_session
SELECT 1 FROM sessions WHERE key = ?1;
