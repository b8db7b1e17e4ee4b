"""Opens an admin command's connection to a ledger."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from runcontrol_server.ledger.admin.connection import AdminConnection
from runcontrol_server.ledger.admin.sqlite import SqliteAdmin
from runcontrol_server.ledger.ledger import is_postgres


@asynccontextmanager
async def admin_connection(location: str) -> AsyncIterator[AdminConnection]:
    connection: AdminConnection
    if is_postgres(location):
        from runcontrol_server.ledger.admin.postgres import PostgresAdmin

        connection = await PostgresAdmin.open(location)
    else:
        connection = SqliteAdmin(Path(location))
    try:
        yield connection
    finally:
        await connection.close()
