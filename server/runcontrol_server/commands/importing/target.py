"""Opens the ledger that an import writes to. It takes no lock or lease, so servers go on beside it."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from runcontrol_server.commands.importing.services import SQL
from runcontrol_server.ledger.admin.connection import AdminConnection
from runcontrol_server.ledger.admin.opening import admin_connection
from runcontrol_server.ledger.ledger import Ledger, is_postgres


@asynccontextmanager
async def opened(db: str, dry_run: bool) -> AsyncIterator[Ledger]:
    async with AsyncExitStack() as stack:
        if await _is_new(db):
            if dry_run:
                db = str(Path(stack.enter_context(TemporaryDirectory()), "empty.db"))
            await (await Ledger.open(db)).close()
        connection = await stack.enter_async_context(admin_connection(db))
        await connection.refuse_older_format()
        ledger = Ledger(connection)
        if not dry_run:
            await stack.enter_async_context(_syncing_at_the_end(connection, db))
        stack.push_async_callback(ledger.writer.idle)
        yield ledger


async def _is_new(db: str) -> bool:
    if not is_postgres(db):
        return not Path(db).expanduser().exists()
    from runcontrol_server.ledger.admin.postgres import PostgresAdmin

    connection = await PostgresAdmin.open(db, may_be_empty=True)
    try:
        return not await connection.fetch(SQL["is_ledger"])
    finally:
        await connection.close()


@asynccontextmanager
async def _syncing_at_the_end(connection: AdminConnection, db: str) -> AsyncIterator[None]:
    """Waiting for the disk at every session would take most of the time.

    Commits stay whole and in order, so a power cut loses only the last few. The next import makes them.
    """
    if is_postgres(db):
        ((level, _),) = await connection.fetch(SQL["stop_waiting_postgres"])
        yield
        await connection.fetch(SQL["wait_for_postgres"], level)
    else:
        await connection.fetch(SQL["stop_waiting_sqlite"])
        yield
        with open(f"{Path(db).expanduser().resolve()}-wal", "ab") as log:
            os.fsync(log.fileno())
