"""The SQLite back end. It serves one server."""

import asyncio
import fcntl
import functools
import os
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger import upgrade
from runcontrol_server.ledger.database import WRITES, Conflict, LedgerFailed, Row, Statements

_BUSY_SECONDS = 5
# Each streaming session rewrites a page of its own, so the stock 1,000 would be reached in every few commits.
_CHECKPOINT_PAGES = 8000


@functools.lru_cache(512)
def numbered(sql: str) -> str:
    return sql.replace("$", "?")


class Sqlite:
    """Short statements run on the loop, and only the wait for the disk in a thread.

    The sqlite3 module gives up the GIL at every row, and a thread that has to win it back from a busy
    loop each time takes far longer than the statements themselves.
    """

    shared = False

    def __init__(self, path: Path) -> None:
        self.replica = uuid4().hex
        self._path = path.expanduser().resolve()
        try:
            os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
            self._lock = os.open(f"{self._path}-lock", os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._writer = self._connect()
            self._prepare()
        except BlockingIOError:
            raise StartupError(
                f"{path} is locked by another RunControl server. Replicas need PostgreSQL"
            ) from None
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise StartupError(f"{path} cannot be opened as a ledger: {cause}") from None
        self._reader, self._long_reader = self._connect(), self._connect()
        self._write_thread = ThreadPoolExecutor(1, "runcontrol-commit")
        self._read_thread = ThreadPoolExecutor(1, "runcontrol-read")

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._path, timeout=1, isolation_level=None, check_same_thread=False)

    def _prepare(self) -> None:
        script = upgrade.of_sqlite(self._writer, str(self._path))
        self._writer.executescript(f"""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
            PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON;
            PRAGMA cache_size = -16000; PRAGMA journal_size_limit = {64 * limits.MIB};
            PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES};
            BEGIN IMMEDIATE; {script}
            DELETE FROM replicas; INSERT INTO replicas VALUES ('{self.replica}', 0);
            COMMIT;
            PRAGMA busy_timeout = 0;
        """)

    async def fetch(self, sql: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        try:
            if not long:
                return self._reader.execute(numbered(sql), parameters).fetchall()
            return await asyncio.get_running_loop().run_in_executor(
                self._read_thread, lambda: self._long_reader.execute(numbered(sql), parameters).fetchall()
            )
        except sqlite3.Error as error:
            raise LedgerFailed(str(error)) from error

    async def commit(self, statements: Statements, size: int) -> None:
        in_thread = functools.partial(asyncio.get_running_loop().run_in_executor, self._write_thread)
        try:
            await self._begin()
            if size > limits.MIB:
                await in_thread(self._execute, statements)
            else:
                self._execute(statements)
            await in_thread(self._writer.commit)
        except sqlite3.Error as error:
            with suppress(sqlite3.Error):
                self._writer.rollback()
            raise (Conflict if isinstance(error, sqlite3.IntegrityError) else LedgerFailed)(
                str(error)
            ) from error

    async def _begin(self) -> None:
        """Waits for another program, such as the sqlite3 shell, to finish its write."""
        for _ in range(_BUSY_SECONDS * 100):
            try:
                self._writer.execute("BEGIN IMMEDIATE")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                await asyncio.sleep(0.01)
            else:
                return
        raise LedgerFailed("another program keeps the database locked")

    def _execute(self, statements: Statements) -> None:
        for name, rows in statements:
            self._writer.executemany(numbered(WRITES[name]), rows)

    async def watch(
        self,
        on_notice: Callable[[str], None],
        on_renewed: Callable[[float], None],
        on_expelled: Callable[[], None],
    ) -> None:
        """The file's lock is the lease, and there is nobody to hear from."""

    async def close(self) -> None:
        self._write_thread.shutdown()
        self._read_thread.shutdown()
        for connection in self._reader, self._long_reader, self._writer:
            connection.close()
        os.close(self._lock)
