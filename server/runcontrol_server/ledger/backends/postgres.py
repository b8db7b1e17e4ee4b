"""The PostgreSQL back end. Replicas share it, and each holds a lease on the database's clock."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit
from uuid import uuid4

import asyncpg

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger import upgrade
from runcontrol_server.ledger.database import (
    CHANNEL,
    LEASE_MARGIN,
    REPLICAS,
    WRITES,
    Conflict,
    LedgerFailed,
    Row,
    Statements,
)

T = TypeVar("T")
log = logging.getLogger("runcontrol.ledger")

_LEASE = 10.0
_RENEW_EVERY = 1.0
_LONGEST_CALL = 60
CONNECT_SECONDS = 5
SETTINGS = {
    "application_name": "runcontrol",
    # The check of the lease in each commit must see the change of any transaction that it waited for.
    "default_transaction_isolation": "read committed",
    # A frozen replica must not keep its locks.
    "idle_in_transaction_session_timeout": "5s",
    # Every query has an index made for it. A plan cached while a table was empty would ignore that.
    "enable_seqscan": "off",
    "jit": "off",
}
_LEASE_SETTINGS = SETTINGS | {"application_name": "runcontrol lease"}
_TRANSIENT = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.TooManyConnectionsError,
    asyncpg.TransactionRollbackError,
)
ERRORS = (*_TRANSIENT, asyncpg.PostgresError)


def cause(error: Exception) -> str:
    """One line, without the server's detail, which can quote a row."""
    return "it did not answer in time" if isinstance(error, TimeoutError) else str(error).partition("\n")[0]


@contextmanager
def opening(url: str) -> Iterator[str]:
    """Gives words for the database that leave its password out, and turns errors into one StartupError."""
    malformed = StartupError("The PostgreSQL URL is malformed. Percent-encode any @ / ? or # in its password")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise malformed from None
    # These would make a part of the password pass for the host, the port or the database.
    if parts.netloc.count("@") > 1 or "@" in (parts.path or parts.query) + parts.fragment:
        raise malformed
    where = f"The database {parts.path[1:]!r} at {parts.netloc.rpartition('@')[2] or 'the local socket'}"
    try:
        yield where
    except ERRORS as error:
        raise StartupError(f"{where} cannot be opened as a ledger: {cause(error)}") from None
    except (ValueError, OverflowError):
        raise malformed from None


async def _skip_reset(connection: Any) -> None:
    """No query leaves anything on its connection, so the pool's round trip to reset it is waste."""


def _terminate(connection: Any) -> None:
    # The pool may already have taken a broken connection back, and then this raises.
    with suppress(asyncpg.InterfaceError):
        connection.terminate()


class Postgres:
    shared = True

    def __init__(self, url: str, pool: "asyncpg.Pool[Any]", writer: "asyncpg.Pool[Any]") -> None:
        self.replica = ""
        self._url = url
        self._pool = pool
        self._writer = writer
        self._in_use: set[Any] = set()
        self._commits = 0
        self._safe_until = 0.0

    @classmethod
    async def open(cls, url: str) -> Self:
        options: dict[str, Any] = {
            "min_size": 1,
            "server_settings": SETTINGS,
            "reset": _skip_reset,
            "timeout": CONNECT_SECONDS,
        }
        with opening(url) as where, ExitStack() as on_error:
            pool = await asyncpg.create_pool(url, max_size=8, **options)
            on_error.callback(pool.terminate)
            writer = await asyncpg.create_pool(url, max_size=1, **options)
            on_error.callback(writer.terminate)
            async with writer.acquire() as connection, connection.transaction():
                await upgrade.migrate_postgres(connection, where)
            self = cls(url, pool, writer)
            await self._join(pool)
            on_error.pop_all()
        return self

    async def _join(self, connection: Any) -> None:
        replica, asked = uuid4().hex, time.monotonic()
        await connection.execute(REPLICAS["join"], replica, _LEASE)
        self.replica, self._safe_until = replica, asked + _LEASE - LEASE_MARGIN

    async def _retrying(self, pool: "asyncpg.Pool[Any]", attempt: Callable[[Any], Awaitable[T]]) -> T:
        """Rides out a restart of the database, for as long as the lease lasts."""
        replica, give_up = self.replica, time.monotonic() + _LONGEST_CALL
        while True:
            try:
                async with pool.acquire() as connection:
                    # Cancelling the call would wait for an answer from the very server that gives none.
                    timer = asyncio.get_running_loop().call_later(_LONGEST_CALL, _terminate, connection)
                    self._in_use.add(connection)
                    try:
                        return await attempt(connection)
                    finally:
                        self._in_use.remove(connection)
                        timer.cancel()
            except asyncpg.IntegrityConstraintViolationError as error:
                raise Conflict(cause(error)) from error
            except _TRANSIENT as error:
                if replica != self.replica or time.monotonic() > min(self._safe_until, give_up):
                    raise LedgerFailed(f"the database is unreachable ({type(error).__name__})") from error
                await asyncio.sleep(0.05)
            except asyncpg.PostgresError as error:
                raise LedgerFailed(cause(error)) from error

    async def fetch(self, sql: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        rows: Sequence[Row] = await self._retrying(
            self._pool, lambda connection: connection.fetch(sql, *parameters)
        )
        return rows

    async def commit(self, statements: Statements, size: int) -> None:
        self._commits += 1
        replica, number = self.replica, self._commits

        async def attempt(connection: Any) -> None:
            async with connection.transaction():
                if await connection.fetchval(REPLICAS["fence"], replica, number):
                    for name, rows in statements:
                        await connection.executemany(WRITES[name], rows)
                elif await connection.fetchval(REPLICAS["commits"], replica) != number:
                    raise LedgerFailed("this replica has lost its lease")

        await self._retrying(self._writer, attempt)

    async def watch(
        self,
        on_notice: Callable[[str], None],
        on_renewed: Callable[[float], None],
        on_expelled: Callable[[], None],
    ) -> None:
        """Renewals go over the connection that listens, so that its silent loss is noticed too."""
        listener: asyncpg.Connection[Any] | None = None
        try:
            while True:
                if self.replica and time.monotonic() > self._safe_until:
                    log.error("This replica could not renew its lease, and is stopping its runs")
                    self.replica = ""
                    on_expelled()
                left = max(self._safe_until - time.monotonic(), 0.05) if self.replica else CONNECT_SECONDS
                try:
                    async with asyncio.timeout(min(left, 3)):
                        if listener is None:
                            listener = await asyncpg.connect(self._url, server_settings=_LEASE_SETTINGS)
                            await listener.add_listener(CHANNEL, lambda *notice: on_notice(notice[3]))
                            on_notice("")
                        await self._renew(listener, on_renewed)
                    await asyncio.sleep(min(_RENEW_EVERY, max(self._safe_until - time.monotonic(), 0)))
                except ERRORS as error:
                    if listener:
                        log.warning("The connection to the database was lost: %s", cause(error))
                        listener.terminate()
                    if isinstance(error, TimeoutError):
                        await self._drop_connections()
                    listener = None
                    await asyncio.sleep(0.1)
        finally:
            if listener:
                listener.terminate()

    async def _drop_connections(self) -> None:
        """After a fail-over the open connections may all be dead, and a call on one would only hang."""
        for connection in list(self._in_use):
            _terminate(connection)
        await self._pool.expire_connections()
        await self._writer.expire_connections()

    async def _renew(
        self, connection: "asyncpg.Connection[Any]", on_renewed: Callable[[float], None]
    ) -> None:
        asked = time.monotonic()
        if not self.replica:
            await self._join(connection)
        elif await connection.fetchval(REPLICAS["renew"], self.replica, _LEASE):
            self._safe_until = asked + _LEASE - LEASE_MARGIN
        else:
            self._safe_until = 0
        if self._safe_until:
            on_renewed(self._safe_until)
        await connection.execute(REPLICAS["unlock"])
        await connection.execute(REPLICAS["expel"], "")

    async def close(self) -> None:
        with suppress(*ERRORS):
            async with asyncio.timeout(2):
                await self._pool.execute(REPLICAS["expel"], self.replica)
        self._pool.terminate()
        self._writer.terminate()
