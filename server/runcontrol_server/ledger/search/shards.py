"""The FTS5 tables of a SQLite ledger.

FTS5 keeps the words of a deleted row until it merges them away, and not every version can be made to do
that safely: SQLite 3.40 reports corruption after about 1,600 forced merges. So nothing is ever deleted from
one of these tables. They are small, each for a range of keys, and one is filled anew to erase from it.
Until then it can have words that a document has lost, so its matches are checked against the documents.
"""

import sqlite3
from collections.abc import Iterator

from runcontrol_server.contract import limits
from runcontrol_server.ledger.database import named
from runcontrol_server.ledger.search.words import Term

SQL = named("search/sqlite.sql")
# In bytes of words. Commits wait while a shard is filled, and a search for a rare word asks every shard.
SIZE = limits.MIB
_OVERGROWN = 3
_FEW = 16
_LAST = 2**63 - 1


def create(connection: sqlite3.Connection) -> None:
    connection.execute(SQL["table_of_shards"])
    connection.execute(SQL["trigger_of_erasure"])
    _start(connection, 0, 0)


def add(connection: sqlite3.Connection, additions: list[tuple[int, str]]) -> set[int]:
    """Takes keys in rising order with their new words, before their documents are stored.

    Gives the shards that should be split.
    """
    run, overgrown = connection.execute, set()
    (last_document,) = run(SQL["last_document"]).fetchone()
    for key, words in additions:
        first, size = run(SQL["shard_of"], [key]).fetchone()
        if size >= SIZE and key > max(last_document, first):
            first, size = key, 0
            _start(connection, first, size)
        run(SQL["add_words"].format(first=first), [key, words])
        run(SQL["grow_shard"], [first, len(words)])
        if size + len(words) > _OVERGROWN * SIZE:
            overgrown.add(first)
    return overgrown


def _start(connection: sqlite3.Connection, first: int, size: int) -> None:
    connection.execute(SQL["create_words"].format(first=first))
    connection.execute(SQL["put_shard"], [first, size])


def refill(connection: sqlite3.Connection, key: int) -> None:
    """Makes the shard of that key anew from its documents: as several if it has grown, or as none."""
    run = connection.execute
    first, _ = run(SQL["shard_of"], [key]).fetchone()
    (end,) = run(SQL["end_of_shard"], [first]).fetchone()
    pieces = run(SQL["pieces"], [first, end, SIZE]).fetchall()
    if first and not pieces:
        run(SQL["drop_words"].format(first=first))
        run(SQL["delete_shard"], [first])
        return
    starts, sizes = [first, *(start for start, _ in pieces[1:])], [size for _, size in pieces] or [0]
    if sum(sizes) < 2 * SIZE:
        starts, sizes = [first], [sum(sizes)]
    for start, stop, size in zip(starts, [*starts[1:], end], sizes, strict=True):
        _start(connection, start, size)
        run(SQL["empty_words"].format(first=start))
        run(SQL["fill_words"].format(first=start), [start, stop])


def commit_refill(connection: sqlite3.Connection, key: int) -> bool:
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        refill(connection, key)
    return True


def with_erased_words(connection: sqlite3.Connection) -> list[int]:
    return [first for first, has_erased in connection.execute(SQL["shards_below"], [_LAST]) if has_erased]


def find(connection: sqlite3.Connection, terms: list[Term], before: int, most: int) -> list[int]:
    found: list[int] = []
    for first, _ in connection.execute(SQL["shards_below"], [before]).fetchall():
        found += _find_in_shard(connection, first, terms, before, most - len(found))
        if len(found) == most:
            break
    return found


def _find_in_shard(
    connection: sqlite3.Connection, first: int, terms: list[Term], before: int, most: int
) -> list[int]:
    def matching(terms: list[Term], most: int) -> list[int]:
        match = " ".join(f'"{term.text}"{"*" if term.is_prefix else ""}' for term in terms)
        return [
            key for (key,) in connection.execute(SQL["by_words"].format(first=first), [match, before, most])
        ]

    # For a prefix FTS5 gathers all matches first, so where the other terms leave few, those are read.
    if prefix := next((term for term in terms if term.is_prefix), None):
        keys = matching([term for term in terms if term is not prefix], _FEW + 1)
        if len(keys) <= _FEW:
            return [
                key for key in keys if connection.execute(SQL["has_term"], [key, prefix.needle]).fetchone()
            ][:most]
    return matching(terms, most)


def faults(connection: sqlite3.Connection) -> Iterator[str]:
    """Compares every shard with its documents."""
    run, end = connection.execute, _LAST
    for first, has_erased in run(SQL["shards_below"], [_LAST]).fetchall():
        run(SQL["open_terms"].format(first=first))
        indexed = dict(run(SQL["terms"].format(first=first)))
        lacking = sum(
            not set(str(words).split()) <= set(indexed.pop(key, "").split())
            for key, words in run(SQL["documents"], [first, end])
        )
        if lacking:
            yield f"the full-text index lacks words of {lacking} sessions"
        if indexed and not has_erased:
            yield f"the full-text index still has words of {len(indexed)} erased sessions"
        end = first
