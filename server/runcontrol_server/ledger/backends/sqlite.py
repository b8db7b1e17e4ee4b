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
from typing import Any, Self, TypeVar
from uuid import uuid4

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger import upgrade
from runcontrol_server.ledger.backends.sqlite_scrub import Scrubber
from runcontrol_server.ledger.database import (
    FORMAT,
    WRITES,
    Conflict,
    LedgerFailed,
    Row,
    Statements,
    expanded,
)
from runcontrol_server.ledger.writer import Unstorable

T = TypeVar("T")

_BUSY_SECONDS = 5
# Commits wait for as long as a scrub waits for readers.
_SCRUB_PATIENCE_MILLISECONDS = 20
# Each streaming session rewrites a page of its own, so the stock 1,000 would be reached in every few commits.
_CHECKPOINT_PAGES = 8000
# Large transactions write different pages each time, and every commit waits while those are copied.
_CHECKPOINT_PAGES_IN_BULK = 1000


# What the shared SQL says in PostgreSQL's words. With one writer, SQLite needs no locks on rows.
_DIALECT = {
    "$": "?",
    " SKIP LOCKED": "",
    " FOR NO KEY UPDATE": "",
    " FOR KEY SHARE": "",
    " FOR SHARE": "",
    " FOR UPDATE": "",
    expanded("@rounds_lock"): "TRUE",
    "nextval(pg_get_serial_sequence('writes', 'id'))": (
        "(SELECT coalesce(max(id), 0) + 1 FROM writes WHERE id > 0)"
    ),
    "nextval(pg_get_serial_sequence('memories', 'id'))": "(SELECT coalesce(max(id), 0) + 1 FROM memories)",
    "string_agg(": "group_concat(",
    "strpos(": "instr(",
    "encode(namespace, 'hex')": "hex(namespace)",
}


@functools.lru_cache(512)
def in_dialect(sql: str) -> str:
    for theirs, ours in _DIALECT.items():
        sql = sql.replace(theirs, ours)
    return sql


def connect(path: Path, busy_seconds: float) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=busy_seconds, isolation_level=None, check_same_thread=False)
    # Damaged text must fail its row's checksum, and not every query that comes across it.
    connection.text_factory = functools.partial(str, errors="replace")
    return connection


def failure_of(error: sqlite3.Error) -> Exception:
    if isinstance(error, sqlite3.IntegrityError):
        return Conflict(str(error))
    return (LedgerFailed if isinstance(error, sqlite3.OperationalError) else Unstorable)(str(error))


class Sqlite:
    """Short statements run on the loop, and only the wait for the disk in a thread.

    The sqlite3 module gives up the GIL at every row, and a thread that has to win it back from a busy
    loop each time takes far longer than the statements themselves.
    """

    shared = False

    def __init__(self, path: Path) -> None:
        """Use `open`."""
        self.replica = uuid4().hex
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        self._lock = os.open(f"{path}-lock", os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._writer, self._reader, self._long_reader = (connect(path, 1) for _ in range(3))
        self.scrubber = Scrubber(path, self.between_commits)
        self._writing = asyncio.Lock()
        self._write_thread = ThreadPoolExecutor(1, "runcontrol-commit")
        self._read_thread = ThreadPoolExecutor(1, "runcontrol-read")

    @classmethod
    async def open(cls, path: Path) -> Self:
        try:
            self = cls(path.expanduser().resolve())
            await self._prepare(str(path))
        except BlockingIOError:
            raise StartupError(
                f"{path} is locked by another RunControl server. Replicas need PostgreSQL"
            ) from None
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise StartupError(f"{path} cannot be opened as a ledger: {cause}") from None
        return self

    async def _prepare(self, where: str) -> None:
        # Another program's database is refused before anything in it is changed.
        upgrade.of_sqlite(self._writer, where)
        self._writer.executescript(f"""
            PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
            PRAGMA secure_delete = ON; PRAGMA cache_size = -16000;
            PRAGMA journal_size_limit = {64 * limits.MIB}; PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES};
            BEGIN IMMEDIATE;
        """)
        await upgrade.migrate_sqlite(self._writer, where)
        self._writer.execute("DELETE FROM replicas")
        self._writer.execute("INSERT INTO replicas VALUES (?, 0, ?)", [self.replica, FORMAT])
        self._writer.commit()
        self._writer.executescript("PRAGMA foreign_keys = ON; PRAGMA busy_timeout = 0")

    async def fetch(self, sql: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        try:
            if not long:
                # Each commit empties the caches of the other connections, but not that of its own.
                connection = self._reader if self._writing.locked() else self._writer
                return connection.execute(in_dialect(sql), parameters).fetchall()
            return await asyncio.get_running_loop().run_in_executor(
                self._read_thread, lambda: self._long_reader.execute(in_dialect(sql), parameters).fetchall()
            )
        except sqlite3.Error as error:
            raise LedgerFailed(str(error)) from error

    async def commit(self, statements: Statements, size: int) -> None:
        in_thread = functools.partial(asyncio.get_running_loop().run_in_executor, self._write_thread)
        async with self._writing:
            try:
                await self._begin()
                if size > limits.MIB:
                    await in_thread(self._commit_large, statements)
                else:
                    self._execute(statements)
                    await in_thread(self._writer.commit)
            except sqlite3.Error as error:
                with suppress(sqlite3.Error):
                    self._writer.rollback()
                raise failure_of(error) from error

    async def commit_aside(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """A short transaction that a crash may take back, so commits do not wait for the disk behind it."""
        async with self._writing:
            self._writer.execute("PRAGMA synchronous = NORMAL")
            try:
                await self._begin()
                result = work(self._writer)
                await asyncio.get_running_loop().run_in_executor(self._write_thread, self._writer.commit)
                return result
            except sqlite3.Error as error:
                raise failure_of(error) from error
            finally:
                with suppress(sqlite3.Error):
                    self._writer.rollback()
                self._writer.execute("PRAGMA synchronous = FULL")

    async def in_snapshot(self, read: Callable[[sqlite3.Connection], T]) -> T:
        """For a long read of several statements."""

        def in_transaction() -> T:
            with self._long_reader:
                self._long_reader.execute("BEGIN")
                return read(self._long_reader)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._read_thread, in_transaction)
        except sqlite3.Error as error:
            raise LedgerFailed(str(error)) from error

    async def between_commits(self, work: Callable[[sqlite3.Connection], bool]) -> bool:
        def patiently() -> bool:
            self._writer.execute(f"PRAGMA busy_timeout = {_SCRUB_PATIENCE_MILLISECONDS}")
            try:
                return work(self._writer)
            finally:
                self._writer.execute("PRAGMA busy_timeout = 0")

        async with self._writing:
            try:
                return await asyncio.get_running_loop().run_in_executor(self._write_thread, patiently)
            except (sqlite3.Error, OSError) as error:
                raise LedgerFailed(str(error)) from error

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

    def _commit_large(self, statements: Statements) -> None:
        self._execute(statements)
        self._writer.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES_IN_BULK}")
        try:
            self._writer.commit()
        finally:
            self._writer.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_PAGES}")

    def _execute(self, statements: Statements) -> None:
        for name, rows in statements:
            self._writer.executemany(in_dialect(WRITES[name]), rows)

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
        self.scrubber.close()
        os.close(self._lock)
