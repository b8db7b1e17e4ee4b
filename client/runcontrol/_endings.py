"""Follows the runs that end, across sessions."""

import contextlib
import inspect
from collections.abc import AsyncGenerator, Callable, Iterable

from google.protobuf.message import Message

from runcontrol import errors
from runcontrol._connection import Connection
from runcontrol._feed import Reconnecting
from runcontrol.signals import AbortSignal
from runcontrol.v1 import run_control_pb2 as api


class _EndingsFeed(Reconnecting):
    def __init__(self, connection: Connection, request: api.WatchEndingsRequest, reconnect: float) -> None:
        super().__init__(connection, reconnect)
        self._request = request

    def _next_call(self) -> tuple[str, Message]:
        return "WatchEndings", self._request

    def _advance(self, response: api.WatchEndingsResponse) -> None:
        self._request = api.WatchEndingsRequest(cursor=response.cursor, user_id=self._request.user_id)


async def watch_endings(
    connection: Connection,
    cursor: str = "",
    *,
    from_start: bool = False,
    user_id: str = "",
    on_cursor: Callable[[str], object] | None = None,
    reconnect: float | None = None,
    signal: AbortSignal | None = None,
) -> AsyncGenerator[Iterable[api.Ending], None]:
    """Follows the tenant's runs as they end or come to need input, until `signal` aborts.

    Args:
        cursor: Goes on after it. Without one, it begins when the first ending is asked for.
        from_start: In place of a cursor, begins with the oldest ending that the server keeps.
        user_id: Only this end user's runs.
        on_cursor: Gets each new cursor once the loop has dealt with all before it, in quiet times too.
            With AsyncClient it may be an async function.
        reconnect: For how many seconds to retry when the server is unavailable.
    """
    request = api.WatchEndingsRequest(cursor=cursor, from_start=from_start, user_id=user_id)
    feed = _EndingsFeed(connection, request, connection.window(reconnect))
    async with contextlib.aclosing(feed.responses(signal)) as responses:
        async for response in responses:
            yield response.endings
            if on_cursor and response.cursor != cursor:
                cursor = response.cursor
                if inspect.isawaitable(saving := on_cursor(cursor)):
                    await saving


async def endings_cursor(connection: Connection) -> str:
    """The cursor from which `watch_endings` gives every run that ends from now on."""
    feed = _EndingsFeed(connection, api.WatchEndingsRequest(), connection.reconnect)
    try:
        if (response := await feed.next()) is None:
            raise errors.Unavailable("the call was closed")
        return str(response.cursor)
    finally:
        feed.close()
