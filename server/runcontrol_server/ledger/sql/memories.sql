-- A write is live unless its run is rewound or its session deleted, so neither has to touch its row.
-- The tests are scalar subqueries, which PostgreSQL cannot turn into joins that lose the order of a scan.

-- name: live
(SELECT 1 FROM runs r WHERE r.session + 1 = {row}.session + 1 AND r.number = {row}.run AND r.place = 2) IS NULL
    AND (SELECT 1 FROM erasures e WHERE e.session = {row}.session) IS NULL

-- name: is_latest
(SELECT 1 FROM memories n WHERE n.alias = m.alias AND n.number > m.number AND {n_is_live} LIMIT 1) IS NULL

-- name: latest
-- Each item is looked up by two indexes, so that damage to either cannot hide a write.
SELECT names.column1, m.id, m.size FROM (VALUES {names}) names JOIN memories m ON m.id IN (
    (SELECT id FROM memories n WHERE n.alias = names.column1 AND {n_is_live} ORDER BY n.number DESC LIMIT 1),
    (SELECT id FROM memories n WHERE n.alias_copy = names.column1 AND {n_is_live} ORDER BY n.number DESC LIMIT 1)
);

-- name: sizes
SELECT id, id, size FROM memories WHERE id IN ({numbers});

-- name: rows
SELECT v.checksum, v.data, m.* FROM memories m
LEFT JOIN memory_vectors v ON $1 = 1 AND v.session = m.session AND v.vectors_key = m.vectors_key
WHERE m.id IN ({numbers});

-- name: window_size
SELECT count(*), CAST(coalesce(sum(scan_size), 0) AS BIGINT) FROM (
    SELECT scan_size FROM memories WHERE scope = $1 AND (namespace, created, number) > ($2, $3, $4) AND namespace < $5
    ORDER BY namespace, created, number LIMIT $6
) w;

-- name: window_end
SELECT namespace, created, number FROM memories
WHERE scope = $1 AND (namespace, created, number) > ($2, $3, $4) AND namespace < $5
ORDER BY namespace, created, number LIMIT 1 OFFSET $6;

-- name: scan
-- One row comes back, since Python would take far longer over many than the database does.
SELECT string_agg(line, $9) FROM (
    SELECT CAST(id AS TEXT){columns} AS line FROM memories m
    WHERE scope = $1 AND (namespace, created, number) > ($2, $3, $4) AND (namespace, created, number) <= ($5, $6, $7)
        AND expires > $8 {needles} AND {m_is_live} AND {is_latest}
    ORDER BY namespace, created, number LIMIT 1000000
) w;

-- name: holds_memories
-- Whether erasing the session would change what an agent remembers at the time $2.
SELECT 1 FROM memories m WHERE session = $1 AND {m_is_live} AND {is_latest} AND (
    expires > $2 OR (
        SELECT expires FROM memories n WHERE n.alias = m.alias AND n.session <> $1 AND {n_is_live}
        ORDER BY n.number DESC LIMIT 1
    ) > $2
) LIMIT 1;
