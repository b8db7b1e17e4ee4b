"""WatchEndings, and the upkeep of the endings that it reads. A stream holds a cursor, and no endings."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from math import inf
from typing import NoReturn

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.control.caller import Caller
from runcontrol_server.ledger.database import Conflict, LedgerFailed
from runcontrol_server.ledger.endings import Audience, Cursor, Endings, StoredEnding, position_at
from runcontrol_server.rules import fields
from runcontrol_server.system.tasks import spawn

# Without a follower endings are numbered this often. With one, it is the fall-back for a lost notice.
_POLL_SECONDS = 1.0
# Endings that come in quick succession share a round, so a busy replica makes few commits for them.
_REST_SECONDS = 0.05


class EndingFeed:
    def __init__(self, endings: Endings, heartbeat: float, keep_seconds: float) -> None:
        # It follows every ending that the followers have been woken for.
        self.head = Cursor(0, 0)
        self.keep_seconds = keep_seconds
        self._endings = endings
        self._heartbeat = heartbeat
        self._followers: dict[Audience | None, set[asyncio.Event]] = {}
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self.head = await self._endings.number()
        self._task = spawn(self._keep_up())

    def close(self) -> None:
        """Ends the streams."""
        if task := self._task:
            self._task = None
            task.cancel()
            for audience in self._followers:
                self._wake(audience)

    @contextmanager
    def following(self, audience: Audience | None, news: asyncio.Event) -> Iterator[None]:
        """Sets `news` when `head` passes an ending of the audience, or with none of anybody."""
        self._followers.setdefault(audience, set()).add(news)
        self._endings.added.set()
        try:
            yield
        finally:
            self._followers[audience].remove(news)
            if not self._followers[audience]:
                del self._followers[audience]

    def _wake(self, audience: Audience | None) -> None:
        for news in self._followers.get(audience, ()):
            news.set()

    async def _keep_up(self) -> NoReturn:
        added, next_poll = self._endings.added, 0.0
        while True:
            await asyncio.sleep(_REST_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(next_poll - time.monotonic()):
                    await added.wait()
            is_time = time.monotonic() >= next_poll
            if is_time:
                next_poll = time.monotonic() + _POLL_SECONDS
            if is_time or self._followers:
                added.clear()
                with suppress(Conflict, LedgerFailed):
                    await self._advance()
                    if is_time and await self._endings.expire(position_at(self.keep_seconds)):
                        next_poll = 0

    async def _advance(self) -> None:
        head = await self._endings.number()
        if head != self.head:
            audiences = await self._endings.audiences(self.head.position, head.position)
            self.head = head
            for audience in None, *audiences:
                self._wake(audience)

    async def watch(self, request: api.WatchEndingsRequest, caller: Caller) -> AsyncGenerator[bytes, None]:
        fields.name("user_id", request.user_id)
        audience, share = Audience.of(caller.tenant, caller.user(request.user_id)), caller.call.response
        cursor, news = await self._start_of(request), asyncio.Event()
        with self.following(audience, news):
            # The first response tells a caller that it has got through, and where it is.
            next_heartbeat = 0.0
            while self._task:
                news.clear()
                reached, size = cursor.position, 0
                if reached < self.head.position and next_heartbeat:
                    reached, size = await self._endings.measure_page(audience, reached, self.head.position)
                await share.hold(size, inf)
                found = await self._endings.read(audience, cursor.position, reached) if size else []
                # After the read, since endings can expire during it.
                await self._endings.check(cursor)
                response = _response(cursor._replace(position=reached), found)
                cursor = Cursor.parse(response.cursor)
                if response.endings or time.monotonic() >= next_heartbeat:
                    next_heartbeat = time.monotonic() + self._heartbeat
                    yield response.SerializeToString()
                del found, response
                if share.size:
                    # A heartbeat follows a large response, since loops on its way keep it until the next.
                    share.release()
                    next_heartbeat = 0
                elif cursor.position >= self.head.position:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(next_heartbeat - time.monotonic()):
                            await news.wait()
                # SQLite's short reads never yield, and a long replay takes many.
                await asyncio.sleep(0)
        raise Refused("SHUTTING_DOWN", "The server is shutting down")

    async def _start_of(self, request: api.WatchEndingsRequest) -> Cursor:
        if request.cursor and request.from_start:
            raise invalid("from_start", "cannot go with a cursor")
        if request.cursor:
            return Cursor.parse(request.cursor)
        return await (self._endings.oldest() if request.from_start else self._endings.number())


def _response(reached: Cursor, found: list[StoredEnding]) -> api.WatchEndingsResponse:
    """It stops short of a damaged ending, which is then the first of the next page."""
    response = api.WatchEndingsResponse(cursor=str(reached))
    for ending in found:
        cursor = str(reached._replace(position=ending.position))
        if ending.run is not None:
            response.endings.add(run=ending.run, cursor=cursor, session_deleted=ending.session_deleted)
        elif response.endings:
            response.cursor = response.endings[-1].cursor
            break
        else:
            advice = f"`runcontrol ledger verify` names its session. To skip it, use the cursor {cursor}"
            raise Refused(
                "SESSION_DAMAGED", f"The next run that has ended is damaged. {advice}", cursor=cursor
            )
    return response
