"""ADK's two session services, on connections that cannot write, and reading only the events that are wanted.

As they come, they create tables and indexes when they open, and read all of a session at once.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiosqlite
from google.adk.events import Event
from google.adk.sessions import Session
from google.adk.sessions.database_session_service import DatabaseSessionService, _merge_state
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from sqlalchemy import inspect, select
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.orm import defer
from sqlalchemy.orm.attributes import set_committed_value

from runcontrol_server.ledger.database import named

SQL = named("importing.sql")


@dataclass(slots=True)
class Listed:
    """A session as it was when the import began."""

    app: str
    user: str
    id: str
    # As the store has it. It is only compared.
    update_time: object
    event_ids: list[str] = field(default_factory=list)


class SqliteReader(SqliteSessionService):
    def __init__(self, connection: aiosqlite.Connection) -> None:
        super().__init__("")
        self._wanted_ids: list[str] = []
        self._connection = connection

    async def prepare(self) -> None:
        self._connection.row_factory = aiosqlite.Row
        await self._connection.create_function(
            "wanted_ids", 0, lambda: json.dumps(self._wanted_ids), deterministic=True
        )
        await self._connection.execute(SQL["narrow_events"])

    async def load(self, batch: list[Listed]) -> None:
        """This service is quick enough with one session at a time."""

    async def read(self, listed: Listed) -> Session | None:
        self._wanted_ids = listed.event_ids
        return await self.get_session(app_name=listed.app, user_id=listed.user, session_id=listed.id)

    @asynccontextmanager
    async def _get_db_connection(self) -> AsyncIterator[aiosqlite.Connection]:
        yield self._connection

    async def close(self) -> None:
        await self._connection.close()


class DatabaseReader(DatabaseSessionService):
    """`get_session` makes four queries, which take longer than all else that a short session needs.

    So this loads the same rows for many sessions at once, and leaves their meaning to the service's classes.
    """

    def __init__(
        self, engine: AsyncEngine, version: str, event_columns: set[str], has_local_times: bool
    ) -> None:
        super().__init__(db_engine=engine)
        self._db_schema_version = version
        self._has_local_times = has_local_times
        self._schema: Any = self._get_schema_classes()
        # Early releases had fewer.
        self._missing = set(self._schema.StorageEvent.__table__.columns.keys()) - event_columns
        self._rows: dict[tuple[Any, ...], Any] = {}

    async def load(self, batch: list[Listed]) -> None:
        self._rows = {}
        schema, rows = self._schema, {}
        sessions, events, users = schema.StorageSession, schema.StorageEvent, schema.StorageUserState
        apps, user_ids = {each.app for each in batch}, {each.user for each in batch}
        ids, event_ids = {each.id for each in batch}, [id for each in batch for id in each.event_ids]
        async with self._rollback_on_exception_session(read_only=True) as database:
            for query in (
                select(sessions).where(
                    sessions.app_name.in_(apps), sessions.user_id.in_(user_ids), sessions.id.in_(ids)
                ),
                select(schema.StorageAppState).where(schema.StorageAppState.app_name.in_(apps)),
                select(users).where(users.app_name.in_(apps), users.user_id.in_(user_ids)),
                # Only the primary key, which begins with the id, is an index that every release has made.
                select(events)
                .where(events.id.in_(event_ids), events.session_id.in_(ids), events.user_id.in_(user_ids))
                .options(*(defer(getattr(events, name)) for name in self._missing)),
            ):
                for row in await database.scalars(query):
                    rows[type(row), *inspect(row).identity] = row
        self._rows = rows

    async def read(self, listed: Listed) -> Session | None:
        """It is one of those that were last loaded."""
        schema, key = self._schema, (listed.app, listed.user, listed.id)
        row = self._rows.get((schema.StorageSession, *key))
        events = [self._rows.get((schema.StorageEvent, id, *key)) for id in listed.event_ids]
        if row is None:
            return None
        shared = (
            self._rows.get((schema.StorageAppState, listed.app)),
            self._rows.get((schema.StorageUserState, *key[:2])),
        )
        app_state, user_state = (dict[str, Any](each.state if each else {}) for each in shared)
        session: Session = row.to_session(
            _merge_state(app_state, user_state, row.state), [self._event(each) for each in events if each]
        )
        return session

    def _event(self, row: Any) -> Event:
        for name in self._missing:
            set_committed_value(row, name, None)
        event: Event = row.to_event()
        if self._has_local_times:
            event.timestamp = row.timestamp.timestamp()
        return event
