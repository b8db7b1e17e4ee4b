"""Reads one of ADK's session stores. Its services cannot list apps or users, so keys are read directly."""

import json
import sqlite3
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import aiosqlite
import sqlalchemy as sql
from google.adk.sessions import Session
from google.adk.sessions.migration import _schema_check_utils as schemas
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from runcontrol_server.commands.importing.services import DatabaseReader, Listed, SqliteReader
from runcontrol_server.commands.importing.spool import Spool
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger.ledger import is_postgres

_EVENTS_AT_ONCE = 200
_BUSY_SECONDS = 30


def _table(name: str, *columns: str) -> sql.TableClause:
    return sql.table(name, *map(sql.column, columns))


_SESSIONS = _table("sessions", "app_name", "user_id", "id", "update_time")
_EVENTS = _table("events", "app_name", "user_id", "session_id", "id", "timestamp", "rowid")
_USERS = _table("user_states", "app_name", "user_id", "state")
_APPS = _table("app_states", "app_name", "state")


@dataclass(slots=True)
class Owner:
    """An app, or one of its users, with the state that their sessions share."""

    app: str
    user: str | None
    state_json: str | None

    def state(self) -> dict[str, Any]:
        prefix = "app:" if self.user is None else "user:"
        return {prefix + key: value for key, value in dict(json.loads(self.state_json or "{}") or {}).items()}


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, sqlite3.Error, OSError, ValueError) as error:
        # SQLAlchemy's own message quotes the query.
        cause = str(getattr(error, "orig", error)).partition("\n")[0].rpartition("'>: ")[2]
        raise StartupError(f"{where} cannot be read: {cause or 'it did not answer in time'}") from None


class Store:
    def __init__(self, where: str, engine: AsyncEngine, service: SqliteReader | DatabaseReader) -> None:
        self.where = where
        self._engine = engine
        self._service = service
        # The sessions around the one that is being imported, and whether the service has loaded them.
        self._batch: list[Listed] = []
        self._is_loaded = False

    async def _rows(self, query: sql.Executable) -> AsyncIterator[Sequence[Any]]:
        with _reading(self.where):
            async with self._engine.connect() as connection:
                async for rows in (await connection.stream(query)).partitions(1000):
                    for row in rows:
                        yield row

    @asynccontextmanager
    async def sessions(self) -> AsyncIterator[Spool[Listed]]:
        """In the order of their last change. They are spooled, since an open query locks a SQLite file."""
        sessions, events = _SESSIONS.c, _EVENTS.c
        key = sessions.app_name, sessions.user_id, sessions.id
        # Early schemas have no index by session, so that a join would take a scan of the events for each.
        rows = sql.union_all(
            sql.select(
                *key, sessions.update_time, *(sql.null().label(name) for name in ("event", "time", "tie"))
            ),
            sql.select(*key, sessions.update_time, events.id, events.timestamp, self._tie_break()).where(
                sql.tuple_(*key) == sql.tuple_(events.app_name, events.user_id, events.session_id)
            ),
        ).order_by("update_time", "app_name", "user_id", "id", "time", "tie")
        with closing(Spool[Listed]()) as spool:
            listed: Listed | None = None
            async for app, user, id, update_time, event_id, _, _ in self._rows(rows):
                if listed is None or (listed.app, listed.user, listed.id) != (app, user, id):
                    if listed:
                        spool.append(listed)
                    listed = Listed(app, user, id, update_time)
                if event_id is not None:
                    listed.event_ids.append(event_id)
            if listed:
                spool.append(listed)
            yield spool

    def _tie_break(self) -> sql.ColumnElement[Any]:
        """How the service orders events that have the same time."""
        return _EVENTS.c.rowid if isinstance(self._service, SqliteReader) else _EVENTS.c.id

    @asynccontextmanager
    async def owners(self) -> AsyncIterator[Spool[Owner]]:
        """A user's state outlasts their sessions, and a user without state can have artifacts."""
        users, sessions = _USERS.c, _SESSIONS.c
        has_state = sql.exists().where(users.app_name == sessions.app_name, users.user_id == sessions.user_id)
        with closing(Spool[Owner]()) as spool:
            for query in (
                sql.select(_APPS.c.app_name, sql.null(), sql.cast(_APPS.c.state, sql.Text)),
                sql.select(users.app_name, users.user_id, sql.cast(users.state, sql.Text)),
                sql.select(sessions.app_name, sessions.user_id, sql.null()).where(~has_state).distinct(),
            ):
                async for row in self._rows(query):
                    spool.append(Owner(*row))
            yield spool

    def in_batches(self, sessions: Iterable[Listed]) -> Iterator[Listed]:
        """The same sessions. Reading one of them then loads its short neighbours too."""
        for batch in _batches(sessions):
            self._batch, self._is_loaded = batch, False
            yield from batch

    async def pieces(self, listed: Listed) -> AsyncIterator[Session]:
        """The session one or more times, each with the next of its events."""
        if len(self._batch) > 1 and not self._is_loaded:
            batch, self._batch = self._batch, []
            # If one of them cannot be read, each is loaded by itself, and so that one is named.
            with suppress(Exception):
                await self._service.load(batch)
                self._is_loaded = True
        for start in range(0, len(listed.event_ids) or 1, _EVENTS_AT_ONCE):
            piece = replace(listed, event_ids=listed.event_ids[start : start + _EVENTS_AT_ONCE])
            if not self._is_loaded:
                await self._service.load([piece])
            session = await self._service.read(piece)
            if session is None or len(session.events) != len(piece.event_ids):
                raise ValueError("it was deleted in ADK meanwhile")
            yield session

    async def has_changed(self, listed: Listed) -> bool:
        sessions = _SESSIONS.c
        query = sql.select(sessions.update_time).where(
            sessions.app_name == listed.app, sessions.user_id == listed.user, sessions.id == listed.id
        )
        return [time async for (time,) in self._rows(query)] != [listed.update_time]


def _batches(sessions: Iterable[Listed]) -> Iterator[list[Listed]]:
    batch: list[Listed] = []
    size = 0
    for listed in sessions:
        # Its own row and its state count too.
        weight = len(listed.event_ids) + 4
        if batch and size + weight > _EVENTS_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(listed)
        size += weight
    yield batch


def _database_reader(connection: sql.Connection, engine: AsyncEngine, where: str) -> DatabaseReader | None:
    """None for the schema of SqliteSessionService."""
    inspector = sql.inspect(connection)
    if not all(inspector.has_table(table.name) for table in (_SESSIONS, _EVENTS, _USERS, _APPS)):
        raise StartupError(f"{where} is not one of ADK's session stores")
    columns = {column["name"]: column["type"] for column in inspector.get_columns("events")}
    if isinstance(columns.get("timestamp"), sql.Float):
        return None
    version = schemas.get_db_schema_version_from_connection(connection)
    if version not in (schemas.SCHEMA_VERSION_0_PICKLE, schemas.SCHEMA_VERSION_1_JSON):
        raise StartupError(f"{where} has ADK's schema {version!r}, which is newer than the installed ADK")
    # In the first schema 1.x keeps local times, which today's ADK takes for UTC. A summary would then stand
    # for the wrong events. This index shows that a later release has been using the store.
    indexes = {index["name"] for index in inspector.get_indexes("events")}
    is_local = (
        version == schemas.SCHEMA_VERSION_0_PICKLE and "idx_events_app_user_session_ts_id" not in indexes
    )
    return DatabaseReader(engine, version, set(columns), is_local)


@asynccontextmanager
async def opened(database: Path | str) -> AsyncIterator[Store]:
    connect: Any
    async with AsyncExitStack() as stack:
        if isinstance(database, Path):
            where, uri = str(database), f"{database.resolve().as_uri()}?mode=ro"
            connect = partial(aiosqlite.connect, uri, uri=True, timeout=_BUSY_SECONDS)
            engine = create_async_engine("sqlite+aiosqlite://", async_creator=connect)
        else:
            assert is_postgres(database)
            where, connect = await _reach_postgres(database)
            engine = create_async_engine("postgresql+asyncpg://", async_creator=connect)
        stack.push_async_callback(engine.dispose)
        with _reading(where):
            service: SqliteReader | DatabaseReader | None
            async with engine.connect() as connection:
                service = await connection.run_sync(_database_reader, engine, where)
            if service is None:
                service = SqliteReader(await connect())
                stack.push_async_callback(service.close)
                await service.prepare()
        yield Store(where, engine, service)


async def _reach_postgres(url: str) -> tuple[str, Any]:
    from runcontrol_server.ledger.backends.postgres_connections import ERRORS, Connector, cause

    connector = Connector(url, {"default_transaction_read_only": "on"}, must_write=False)

    async def connect() -> Any:
        try:
            return await connector.connect("import")
        except ERRORS as error:
            raise StartupError(f"{connector.where} cannot be read: {cause(error)}") from None

    try:
        # Such a pooler would pass the setting on to ADK's own connections.
        await connector.refuse_transaction_pooling()
    except ERRORS as error:
        raise StartupError(f"{connector.where} cannot be read: {cause(error)}") from None
    return connector.where, connect
