"""The PostgreSQL back end. Replicas share it, and each holds a lease on the database's clock."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext
from typing import Any, Self

import asyncpg

from runcontrol_server.ledger import upgrade
from runcontrol_server.ledger.backends import postgres_url
from runcontrol_server.ledger.backends.postgres_connections import (
    ERRORS,
    TRANSIENT,
    Connector,
    cause,
    terminate,
    using,
)
from runcontrol_server.ledger.backends.postgres_lease import Lease
from runcontrol_server.ledger.database import (
    REPLICAS,
    WRITES,
    Conflict,
    LedgerFailed,
    Row,
    Statements,
)
from runcontrol_server.ledger.writer import LONGEST_OUTAGE, Unstorable

_LONGEST_CALL = 60
# With the writer's and the lease's connections, three replicas fit into PgBouncer's default pool of 20.
_READERS = 4
_SETTINGS = {
    # The check of the lease in each commit must see the change of any transaction that it waited for.
    "default_transaction_isolation": "read committed",
    # A frozen replica must not keep its locks.
    "idle_in_transaction_session_timeout": "5s",
    # Every query has an index made for it. A plan cached while a table was empty would ignore that.
    "enable_seqscan": "off",
    "jit": "off",
}
# These are about what a transaction holds, and not about the state of the database.
_UNSTORABLE = (
    asyncpg.DataError,
    asyncpg.ProgramLimitExceededError,
    asyncpg.DataCorruptedError,
    asyncpg.IndexCorruptedError,
)


async def _skip_reset(connection: Any) -> None:
    """No query leaves anything on its connection, so the pool's round trip to reset it is waste."""


async def _pool(connector: Connector, size: int) -> "asyncpg.Pool[Any]":
    async def connect(*_: Any, **__: Any) -> Any:
        return await connector.connect()

    # A pool with a minimum would log a traceback for each attempt to reconnect during an outage.
    return await asyncpg.create_pool(min_size=0, max_size=size, connect=connect, reset=_skip_reset)


@asynccontextmanager
async def _borrowed(pool: "asyncpg.Pool[Any]") -> AsyncIterator[Any]:
    async with pool.acquire() as connection:
        # Cancelling the call would wait for an answer from the very server that gives none.
        timer = asyncio.get_running_loop().call_later(_LONGEST_CALL, terminate, connection)
        try:
            with using(connection):
                yield connection
        except asyncpg.ReadOnlySQLTransactionError:
            # The next connection may lead to the node that takes writes now.
            terminate(connection)
            raise
        finally:
            timer.cancel()


def _continued(statements: Statements) -> tuple[list[int], list[int]]:
    """The sessions whose summaries change, and for each the event that its new events follow.

    A session that has just been read may show events that a fail-over has lost since. Whatever continues
    it first changes its summary, and from then on the numbers of this replica's commits reveal a loss.
    """
    rows = dict(statements)
    changed = {row[0] for row in rows.get("update_session", ())}
    last = {row[0]: row[1] - 1 for row in reversed(rows.get("insert_batch", ())) if row[0] in changed}
    return list(last), list(last.values())


class Postgres:
    shared = True

    def __init__(
        self, connector: Connector, readers: "asyncpg.Pool[Any]", writer: "asyncpg.Pool[Any]"
    ) -> None:
        self._lease = Lease(connector)
        self._readers = readers
        self._long_reads = asyncio.Semaphore(_READERS // 2)
        self._writer = writer
        self._number = 0
        # What was given that number, for as long as it is not known to be stored.
        self._in_doubt: Statements | None = None

    @property
    def replica(self) -> str:
        return self._lease.replica

    @classmethod
    async def open(cls, url: str) -> Self:
        connector = Connector(url, _SETTINGS)
        for name, value in _SETTINGS.items():
            if connector.url.settings.get(name, value) != value:
                raise postgres_url.refusal(name, f"can only be {value!r}")
        with connector.starting():
            await connector.refuse_transaction_pooling()
            self = cls(connector, await _pool(connector, _READERS), await _pool(connector, 1))
            async with self._writer.acquire() as connection:
                async with connection.transaction():
                    await upgrade.migrate_postgres(connection, connector.where)
                await self._lease.take(connection)
        return self

    async def fetch(self, sql: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        """Rides out a restart or a fail-over, unless the lease has been lost to it."""
        give_up = time.monotonic() + LONGEST_OUTAGE
        while True:
            try:
                async with (
                    self._long_reads if long else nullcontext(),
                    _borrowed(self._readers) as connection,
                ):
                    rows: Sequence[Row] = await connection.fetch(sql, *parameters)
                    return rows
            except _UNSTORABLE as error:
                raise LedgerFailed(cause(error)) from error
            except ERRORS as error:
                if not (isinstance(error, TRANSIENT) and self.replica and time.monotonic() < give_up):
                    raise _failure(error) from error
            await asyncio.sleep(0.05)

    async def commit(self, statements: Statements, size: int) -> None:
        """Called again with the same list after a failure, it stores it only if the first call did not."""
        if statements is not self._in_doubt:
            self._number += 1
        self._in_doubt = statements
        lease, replica, number = self._lease, self.replica, self._number
        try:
            async with _borrowed(self._writer) as connection, connection.transaction():
                whole = await connection.fetchval(
                    REPLICAS["fence"], replica, number, lease.committed, *_continued(statements)
                )
                if whole:
                    for name, rows in statements:
                        await connection.executemany(WRITES[name], rows)
                elif whole is not None:
                    raise Conflict("the session lacks events that were read from it")
                elif (stored := await connection.fetchval(REPLICAS["commits"], replica)) != number:
                    lease.check(replica, stored, lease.committed)
                    raise Unstorable("this replica has lost its lease")
        except asyncpg.IntegrityConstraintViolationError as error:
            raise Conflict(cause(error)) from error
        except _UNSTORABLE as error:
            raise Unstorable(cause(error)) from error
        except ERRORS as error:
            raise _failure(error) from error
        self._in_doubt = None
        if replica == lease.replica:
            lease.committed = number

    async def commit_aside(self, statements: list[tuple[str, list[Row]]]) -> None:
        """A transaction of SQL texts, which needs no lease and does not hold up the writer's."""
        try:
            async with self._long_reads, _borrowed(self._readers) as connection, connection.transaction():
                for sql, rows in statements:
                    await connection.executemany(sql, rows)
        except ERRORS as error:
            raise _failure(error) from error

    async def watch(
        self,
        on_notice: Callable[[str], None],
        on_renewed: Callable[[float], None],
        on_expelled: Callable[[], None],
    ) -> None:
        await self._lease.keep(on_notice, on_renewed, on_expelled)

    async def close(self) -> None:
        await self._lease.give_up(self._readers)
        self._readers.terminate()
        self._writer.terminate()


def _failure(error: Exception) -> LedgerFailed:
    """Callers are told of it, and an error of the network would give them the database's address."""
    if isinstance(error, asyncpg.PostgresError | asyncpg.TargetServerAttributeNotMatched):
        return LedgerFailed(cause(error))
    return LedgerFailed(f"the database is unreachable ({type(error).__name__})")
