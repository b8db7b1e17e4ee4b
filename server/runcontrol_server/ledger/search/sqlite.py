"""The full-text index on SQLite: when its shards are read, added to and filled anew."""

import sqlite3
from functools import partial

from runcontrol_server.ledger.backends.sqlite import Sqlite, in_dialect
from runcontrol_server.ledger.search import shards
from runcontrol_server.ledger.search.documents import Revision, statements_of
from runcontrol_server.ledger.search.words import Term


class SqliteWords:
    def __init__(self, database: Sqlite) -> None:
        self._database = database

    async def store(self, revisions: list[Revision]) -> None:
        for first in await self._database.commit_aside(partial(_store, revisions)):
            await self._database.between_commits(partial(shards.commit_refill, key=first))

    async def find(self, tenant: str, terms: list[Term], before: int, most: int) -> list[int]:
        return await self._database.in_snapshot(
            lambda connection: shards.find(connection, terms, before, most)
        )


def _store(revisions: list[Revision], connection: sqlite3.Connection) -> set[int]:
    # Words of a session that has been erased since it was read would stay for good.
    additions = [
        (revision.row[0], revision.new_words)
        for revision in revisions
        if revision.new_words and connection.execute(shards.SQL["has_session"], revision.row[:1]).fetchone()
    ]
    overgrown = shards.add(connection, additions)
    for sql, rows in statements_of(revisions):
        connection.executemany(in_dialect(sql), rows)
    return overgrown
