"""ADK's two session services, on connections that cannot write, and reading only the events that are wanted.

As they come, they create tables and indexes when they open, and read all of a session at once.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiosqlite
from google.adk.sessions.database_session_service import DatabaseSessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from sqlalchemy import event
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.orm import ORMExecuteState, Session, defer, sessionmaker
from sqlalchemy.orm.attributes import set_committed_value

from runcontrol_server.ledger.database import named

SQL = named("importing.sql")


class SqliteReader(SqliteSessionService):
    def __init__(self, connection: aiosqlite.Connection) -> None:
        super().__init__("")
        self.wanted_ids: list[str] = []
        self._connection = connection

    async def prepare(self) -> None:
        self._connection.row_factory = aiosqlite.Row
        await self._connection.create_function(
            "wanted_ids", 0, lambda: json.dumps(self.wanted_ids), deterministic=True
        )
        await self._connection.execute(SQL["narrow_events"])

    @asynccontextmanager
    async def _get_db_connection(self) -> AsyncIterator[aiosqlite.Connection]:
        yield self._connection

    async def close(self) -> None:
        await self._connection.close()


class DatabaseReader(DatabaseSessionService):
    def __init__(self, engine: AsyncEngine, version: str, event_columns: set[str]) -> None:
        super().__init__(db_engine=engine)
        self.wanted_ids: list[str] = []
        self._db_schema_version = version
        self._events = self._get_schema_classes().StorageEvent
        # Early releases had fewer.
        self._missing = set(self._events.__table__.columns.keys()) - event_columns
        sessions = sessionmaker()
        event.listen(sessions, "do_orm_execute", self._narrow)
        if self._missing:
            event.listen(sessions, "loaded_as_persistent", self._fill_in)
        self._read_only_database_session_factory.configure(sync_session_class=sessions)

    async def prepare_tables(self) -> None:
        pass

    def _narrow(self, state: ORMExecuteState) -> None:
        if state.bind_mapper is self._events.__mapper__:
            query: Any = state.statement
            deferred = (defer(getattr(self._events, name)) for name in self._missing)
            state.statement = query.where(self._events.id.in_(self.wanted_ids)).options(*deferred)

    def _fill_in(self, session: Session, row: object) -> None:
        if isinstance(row, self._events):
            for name in self._missing:
                set_committed_value(row, name, None)
