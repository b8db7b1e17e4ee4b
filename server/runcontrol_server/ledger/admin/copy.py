"""Copies one moment of a ledger into a new one, on either back end."""

import sqlite3
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path

from runcontrol_server.ledger import upgrade
from runcontrol_server.ledger.admin.connection import AdminConnection, Table
from runcontrol_server.ledger.admin.sqlite import fill_sqlite
from runcontrol_server.ledger.database import BACKUP, Row
from runcontrol_server.ledger.ledger import is_postgres

# Without its replicas, a copy's busy sessions are recovered as after a crash.
_LEFT_OUT = {"runcontrol_format", "replicas", "commits", "mail"}
# Each back end makes its own from `search_documents`.
_FULL_TEXT_INDEX = "search_shards", "search_words_"


async def columns_by_table(version: int) -> dict[str, list[str]]:
    """The tables that hold a ledger's content, each after those that it refers to."""
    with closing(sqlite3.connect(":memory:")) as fresh:
        await upgrade.migrate_sqlite(fresh, "", version)
        names = fresh.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid").fetchall()
        return {
            name: [column for (column,) in fresh.execute("SELECT name FROM pragma_table_info(?)", [name])]
            for (name,) in names
            if name not in _LEFT_OUT and not name.startswith(_FULL_TEXT_INDEX)
        }


async def copy(source: AdminConnection, target: str, is_backup: bool) -> Counter[str]:
    """Gives the number of rows in each table. A new SQLite file has the source's format."""
    copied = Counter[str]()

    async def rows(name: str, columns: list[str]) -> AsyncIterator[Row]:
        owner = columns.index("owner") if is_backup and name == "sessions" else None
        async for row in source.scan(name):
            copied[name] += 1
            yield row if owner is None or row[owner] is None else (*row[:owner], BACKUP, *row[owner + 1 :])

    await source.snapshot()
    version = await source.format()
    tables = [
        Table(name, columns, rows(name, columns))
        for name, columns in (await columns_by_table(version)).items()
    ]
    if is_postgres(target):
        from runcontrol_server.ledger.admin.postgres import fill_postgres

        await source.refuse_older_format()
        await fill_postgres(target, tables)
    else:
        await fill_sqlite(Path(target), tables, version)
    return copied
