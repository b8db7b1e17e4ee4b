"""An admin command's connection to a ledger on PostgreSQL."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import asyncpg

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger import upgrade
from runcontrol_server.ledger.admin.connection import AdminConnection, Cursor, Table, require_current
from runcontrol_server.ledger.backends.postgres_connections import ERRORS, Connector, cause
from runcontrol_server.ledger.database import MAINTENANCE, WRITES, Conflict, Row, Statements
from runcontrol_server.ledger.writer import Unstorable

# An admin command reads whole tables, and may leave its snapshot idle while it writes elsewhere.
_SETTINGS = {
    "idle_in_transaction_session_timeout": "0",
    "statement_timeout": "0",
}


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (asyncpg.IntegrityConstraintViolationError, asyncpg.TransactionRollbackError) as error:
        raise Conflict(cause(error)) from error
    except ERRORS as error:
        # A command has one connection, and does not replace it.
        raise Unstorable(cause(error)) from error


class PostgresAdmin(AdminConnection):
    shared = True

    def __init__(self, connection: Any, where: str) -> None:
        self.where = where
        self._connection = connection

    @classmethod
    async def open(cls, url: str, may_be_empty: bool = False) -> Self:
        connector = Connector(url, _SETTINGS, must_write=False)
        with connector.starting():
            await connector.refuse_transaction_pooling()
            connection = await connector.connect("ledger")
            if not may_be_empty:
                require_current(connector.where, await upgrade.of_postgres(connection, connector.where))
        return cls(connection, connector.where)

    async def fetch(self, sql: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        with _translated():
            rows: Sequence[Row] = await self._connection.fetch(sql, *parameters)
        return rows

    async def commit(self, statements: Statements, size: int) -> None:
        with _translated():
            async with self._connection.transaction(isolation="read_committed"):
                # Replicas wait for its locks, so it must not keep them if it is suspended.
                await self._connection.execute("SET LOCAL idle_in_transaction_session_timeout = '5s'")
                for name, rows in statements:
                    await self._connection.executemany(WRITES[name], rows)

    async def close(self) -> None:
        self._connection.terminate()

    async def snapshot(self) -> None:
        with _translated():
            await self._connection.transaction(isolation="repeatable_read", readonly=True).start()
        await self.fetch("SELECT version FROM runcontrol_format")

    async def is_served(self) -> bool:
        return bool(await self.fetch(MAINTENANCE["live_replicas"]))

    async def corruption(self) -> list[str]:
        """PostgreSQL enforces its foreign keys, and checking its pages takes a superuser's pg_amcheck."""
        return []

    async def _cursor(self, sql: str, *parameters: Any) -> Cursor:
        with _translated():
            cursor = await self._connection.cursor(sql, *parameters)

        async def take(count: int) -> Sequence[Row]:
            with _translated():
                rows: Sequence[Row] = await cursor.fetch(count)
            return rows

        return take


async def fill_postgres(url: str, tables: list[Table]) -> None:
    """Fills a database that is empty, or a ledger without sessions, in one transaction."""
    target = await PostgresAdmin.open(url, may_be_empty=True)
    connection = target._connection
    try:
        with _translated():
            async with connection.transaction(isolation="read_committed"):
                await upgrade.migrate_postgres(connection, target.where)
                if await target.is_served():
                    raise StartupError(f"{target.where} is being served. Stop its replicas first")
                if await target.fetch(MAINTENANCE["anything"]):
                    raise StartupError(f"{target.where} already holds sessions or shared state")
                await connection.execute(MAINTENANCE["forget_endings"])
                for table in tables:
                    await connection.copy_records_to_table(
                        table.name, records=table.rows, columns=table.columns
                    )
                await connection.execute(MAINTENANCE["continue_writes"])
                await connection.execute(f"ANALYZE {', '.join(table.name for table in tables)}")
    finally:
        await target.close()
