"""Copies one moment of a ledger into a new one, on either back end."""

import sqlite3
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path

from runcontrol_server.ledger import upgrade
from runcontrol_server.ledger.admin.connection import AdminConnection, Table
from runcontrol_server.ledger.admin.sqlite import fill_sqlite
from runcontrol_server.ledger.database import Row
from runcontrol_server.ledger.ledger import is_postgres

# Without its replicas, a copy's busy sessions are recovered as after a crash.
_LEFT_OUT = {"runcontrol_format", "replicas", "commits", "mail"}


def columns_by_table() -> dict[str, list[str]]:
    """The tables that hold a ledger's content, each after those that it refers to."""
    with closing(sqlite3.connect(":memory:")) as fresh:
        fresh.executescript(upgrade.of_sqlite(fresh, ""))
        names = fresh.execute("SELECT name FROM sqlite_master WHERE type = 'table' ORDER BY rowid").fetchall()
        return {
            name: [column for (column,) in fresh.execute("SELECT name FROM pragma_table_info(?)", [name])]
            for (name,) in names
            if name not in _LEFT_OUT
        }


async def copy(source: AdminConnection, target: str) -> Counter[str]:
    """Gives the number of rows in each table."""
    copied = Counter[str]()

    async def rows(name: str, columns: list[str]) -> AsyncIterator[Row]:
        async for row in source.stream(f"SELECT {', '.join(columns)} FROM {name}"):
            copied[name] += 1
            yield row

    await source.snapshot()
    tables = [Table(name, columns, rows(name, columns)) for name, columns in columns_by_table().items()]
    if is_postgres(target):
        from runcontrol_server.ledger.admin.postgres import fill_postgres

        await fill_postgres(target, tables)
    else:
        await fill_sqlite(Path(target), tables)
    return copied
