"""Opens connections to PostgreSQL: to the host that takes writes, and with the ledger's settings in force."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from typing import Any
from weakref import WeakSet

import asyncpg

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger.backends import postgres_url
from runcontrol_server.ledger.database import REPLICAS

# What another connection, or a later attempt, may not meet.
TRANSIENT = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.TooManyConnectionsError,
    asyncpg.TransactionRollbackError,
)
ERRORS = (*TRANSIENT, asyncpg.PostgresError)

# A host that has not answered in so many seconds does not keep the next from being tried.
_HEAD_START = 0.25


def cause(error: BaseException) -> str:
    """One line, without the server's detail, which can quote a row."""
    if isinstance(error, asyncpg.TargetServerAttributeNotMatched):
        return "it is read-only"
    return "it did not answer in time" if isinstance(error, TimeoutError) else str(error).partition("\n")[0]


def terminate(connection: Any) -> None:
    # The pool may already have taken a broken connection back, and then this raises.
    with suppress(asyncpg.InterfaceError):
        connection.terminate()


@contextmanager
def using(connection: Any) -> Iterator[None]:
    """A connection that closes between two steps of a call makes asyncpg or uvloop raise these errors."""
    try:
        yield
    except (AttributeError, RuntimeError) as error:
        if connection.is_closed() or connection._transport.is_closing():
            raise ConnectionError("the connection is closed") from error
        raise


class Connector:
    def __init__(self, url: str, settings: dict[str, str], must_write: bool = True) -> None:
        """`settings` are those that the caller relies on, which outrank the URL's."""
        self.url = postgres_url.parse(url)
        self.where = self.url.where
        self._settings = self.url.settings | settings
        self._must_write = must_write
        self._hosts = list(self.url.hosts)
        self._connections: WeakSet[Any] = WeakSet()
        if self._settings.get("synchronous_commit", "").lower() in ("off", "false", "no", "0"):
            raise postgres_url.refusal("synchronous_commit", "cannot be off, or seen events could be lost")

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Turns errors into one StartupError, and then leaves no connection open."""
        with ExitStack() as on_error:
            on_error.callback(self.drop_all)
            try:
                yield
            except ERRORS as error:
                raise StartupError(f"{self.where} cannot be opened as a ledger: {cause(error)}") from None
            except (ValueError, OverflowError):
                raise StartupError(postgres_url.MALFORMED) from None
            on_error.pop_all()

    async def refuse_transaction_pooling(self) -> None:
        """Such a pooler loses settings, prepared statements and notices, and does not say so.

        It shows itself by giving two clients one server process in turn, or one client several.
        """
        first, second = [await self._reach_a_host(statement_cache_size=0) for _ in range(2)]
        async with asyncio.timeout(self.url.connect_seconds):
            pids = [await each.fetchval("SELECT pg_backend_pid()") for each in (first, first, second, first)]
        await asyncio.gather(first.close(), second.close())
        if not pids[0] == pids[1] == pids[3] != pids[2]:
            raise StartupError(
                f"{self.where} is behind a pooler with transaction pooling, under which LISTEN and settings "
                "do not work. Connect directly, or use session pooling (PgBouncer's pool_mode = session)"
            )

    async def connect(self, role: str = "") -> "asyncpg.Connection[Any]":
        """`role` is added to the application's name, to tell the connection from the others."""
        connection = await self._reach_a_host()
        settings = self._settings | {"application_name": f"{self.url.application_name} {role}".strip()}
        with ExitStack() as on_error, using(connection):
            on_error.callback(connection.terminate)
            # A pooler that has no server connection to spare takes the client, and holds its first query.
            async with asyncio.timeout(self.url.connect_seconds):
                await connection.execute(REPLICAS["configure"], list(settings), list(settings.values()))
                read_only = await connection.fetchval(REPLICAS["make_durable"])
            if read_only and self._must_write:
                raise asyncpg.TargetServerAttributeNotMatched
            on_error.pop_all()
        return connection

    def drop_all(self) -> None:
        """After a fail-over the open connections may all be dead, and a call on one would only hang."""
        for connection in list(self._connections):
            terminate(connection)

    async def _reach_a_host(self, **options: Any) -> "asyncpg.Connection[Any]":
        """The driver tells whether a host takes writes.

        It is given one host at a time, since it would spend its whole timeout on a first that is silent.
        """
        attempts: dict[str, asyncio.Task[Any]] = {}
        errors: dict[str, BaseException] = {}
        turns = cycle(self._hosts)
        try:
            while len(errors) < len(set(self._hosts)):
                if (host := next(turns)) not in attempts:
                    attempts[host] = asyncio.create_task(self._reach(host, options))
                await asyncio.wait(
                    attempts.values(), timeout=_HEAD_START, return_when=asyncio.FIRST_COMPLETED
                )
                for host in [host for host, attempt in attempts.items() if attempt.done()]:
                    attempt = attempts.pop(host)
                    if error := attempt.exception():
                        errors[host] = error
                    else:
                        self._hosts = sorted(self._hosts, key=host.__ne__)
                        connection: asyncpg.Connection[Any] = attempt.result()
                        return connection
        finally:
            for attempt in attempts.values():
                attempt.add_done_callback(_discard)
                attempt.cancel()
        # What a server has said, such as that the password is wrong, tells more than another's absence.
        raise min(errors.values(), key=lambda error: not isinstance(error, asyncpg.PostgresError))

    async def _reach(self, host: str, options: dict[str, Any]) -> Any:
        url = self.url
        options = options | {
            "timeout": url.connect_seconds,
            "server_settings": {"options": url.startup_options} if url.startup_options else None,
            # The driver goes by the server's greeting, which PgBouncer repeats from before a promotion.
            # With one host there is nothing to choose, and `connect` asks the server itself.
            "target_session_attrs": "read-write" if len(url.hosts) > 1 else "any",
        }
        connection: Any = await asyncpg.connect(host, **options)
        self._connections.add(connection)
        # asyncpg has no public way to its socket.
        endpoint = connection._transport.get_extra_info("socket")
        if endpoint.family != socket.AF_UNIX:
            for option in url.socket_options:
                try:
                    endpoint.setsockopt(*option)
                except OSError:
                    connection.terminate()
                    raise OSError("one of its keepalives parameters is out of the system's range") from None
        return connection


def _discard(attempt: asyncio.Task[Any]) -> None:
    if not (attempt.cancelled() or attempt.exception()):
        attempt.result().terminate()
