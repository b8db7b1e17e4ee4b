-- name: newest_round
SELECT * FROM ending_rounds ORDER BY last DESC LIMIT 1;

-- name: oldest_round
SELECT * FROM ending_rounds ORDER BY last LIMIT 1;

-- name: round_from
-- The round that has the position, if any has.
SELECT * FROM ending_rounds WHERE last >= $1 ORDER BY last LIMIT 1;

-- name: unnumbered
SELECT * FROM endings WHERE position = 0 ORDER BY position, id LIMIT $1;

-- name: audiences
SELECT DISTINCT tenant, user_alias FROM endings WHERE position > $1 AND position <= $2;

-- name: sizes
-- Of the endings after position $1 and up to $2. The first test lets the partial indexes be used.
SELECT position, length(outline) + coalesce((SELECT length(record) FROM runs WHERE session = e.session AND number = e.run), 0)
FROM endings e WHERE position <> 0 AND position > $1 AND position <= $2 {audience} ORDER BY position LIMIT 256;

-- name: endings
-- A deleted session is gone at once, though its runs are erased later.
SELECT (SELECT key FROM sessions WHERE key = e.session) IS NULL, e.*, @run, r.record
FROM endings e LEFT JOIN runs r ON r.session = e.session AND r.number = e.run
WHERE e.position <> 0 AND e.position > $1 AND e.position <= $2 {audience} ORDER BY e.position;

-- name: anything_to_expire
SELECT 1 WHERE (SELECT min(last) FROM ending_rounds) < (SELECT max(last) FROM ending_rounds WHERE last < $1)
    OR (SELECT min(position) FROM endings WHERE position > 0)
        <= (SELECT CASE WHEN last < $1 THEN last ELSE first END FROM ending_rounds ORDER BY last LIMIT 1);

-- name: webhook
SELECT *, sender IN (SELECT id FROM replicas) FROM webhook;

-- name: positions
SELECT position FROM endings WHERE position > $1 AND position <= $2 ORDER BY position LIMIT $3;

-- name: next_deliveries
SELECT * FROM deliveries ORDER BY due, position LIMIT $1;

-- name: count_deliveries
SELECT count(*) FROM deliveries;
