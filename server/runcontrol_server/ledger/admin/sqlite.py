"""An admin command's connection to a ledger on SQLite."""

import fcntl
import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger import upgrade
from runcontrol_server.ledger.admin.connection import AdminConnection, Cursor, Table, require_current
from runcontrol_server.ledger.backends.sqlite import connect, failure_of, in_dialect
from runcontrol_server.ledger.backends.sqlite_scrub import Scrubber
from runcontrol_server.ledger.database import WRITES, Row, Statements
from runcontrol_server.ledger.search import shards

_BUSY_SECONDS = 30


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise failure_of(error) from error


class SqliteAdmin(AdminConnection):
    shared = False

    def __init__(self, path: Path) -> None:
        self.where = str(path)
        self._path = path.expanduser().resolve()
        if not self._path.is_file():
            raise StartupError(f"There is no ledger at {path}")
        try:
            self._connection = connect(self._path, _BUSY_SECONDS)
            require_current(self.where, upgrade.of_sqlite(self._connection, self.where))
        except sqlite3.Error as error:
            raise StartupError(f"{path} cannot be opened as a ledger: {error}") from None
        self._connection.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
        self._scrubber = Scrubber(self._path, self._between_commits)

    async def fetch(self, sql: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        with _translated():
            return self._connection.execute(in_dialect(sql), parameters).fetchall()

    async def commit(self, statements: Statements, size: int) -> None:
        with _translated(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            for name, rows in statements:
                self._connection.executemany(in_dialect(WRITES[name]), rows)

    async def close(self) -> None:
        self._connection.close()
        self._scrubber.close()

    async def snapshot(self) -> None:
        await self.fetch("BEGIN")
        await self.format()

    async def scrub(self) -> bool:
        return await self._scrubber.scrub()

    async def _between_commits(self, work: Callable[[sqlite3.Connection], bool]) -> bool:
        with _translated():
            return work(self._connection)

    async def is_served(self) -> bool:
        try:
            with open(f"{self._path}-lock", "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)
        return False

    async def corruption(self) -> list[str]:
        found = [text for (text,) in await self.fetch("PRAGMA integrity_check") if text != "ok"]
        with _translated():
            found += shards.faults(self._connection)
        tables = await self.fetch('SELECT DISTINCT "table" FROM pragma_foreign_key_check')
        return found + [f"{table} has rows of a session that does not exist" for (table,) in tables]

    async def _cursor(self, sql: str, *parameters: Any) -> Cursor:
        with _translated():
            cursor = self._connection.execute(in_dialect(sql), parameters)

        async def take(count: int) -> Sequence[Row]:
            with _translated():
                return cursor.fetchmany(count)

        return take


async def fill_sqlite(path: Path, tables: list[Table], version: int) -> None:
    """Makes a new file, which gets its name only once it is whole and on the disk."""
    path = path.expanduser()
    if not path.parent.is_dir():
        raise StartupError(f"There is no folder {path.parent}")
    # SQLite would apply a log that an earlier file left behind to this one.
    for taken in path, Path(f"{path}-wal"):
        if taken.exists():
            raise StartupError(f"{taken} already exists")
    with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.touch(0o600)
        with _translated(), closing(sqlite3.connect(partial, isolation_level=None)) as connection:
            connection.executescript("PRAGMA fullfsync = ON; PRAGMA secure_delete = ON; BEGIN")
            await upgrade.migrate_sqlite(connection, str(path), version)
            for table in tables:
                marks = ", ".join("?" * len(table.columns))
                insert = f"INSERT INTO {table.name} ({', '.join(table.columns)}) VALUES ({marks})"
                async for row in table.rows:
                    connection.execute(insert, tuple(row))
            if version > 1:
                shards.refill(connection, 0)
            connection.commit()
        partial.rename(path)
    directory = os.open(path.parent, os.O_RDONLY)
    os.fsync(directory)
    os.close(directory)
