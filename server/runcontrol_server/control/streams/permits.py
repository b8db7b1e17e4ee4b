"""Bounds how many streams are writing at once, and how many have tokens on the way to that.

grpc.aio accepts calls one at a time, and each waits in the same queue as the completion of every write.
If a thousand streams wrote at once, new calls would come in at some twenty a second, Cancel among them.

When the loop cannot keep up, tokens wait before they are numbered. That is the one place where later ones
can join them at almost no cost, and from there on their way is short.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from itertools import islice

from runcontrol_server.ledger.writer import Writer

_AT_ONCE = 32
# A write that takes longer is waiting for its client, and no longer counts.
_PATIENCE_SECONDS = 0.01
# About what one loop can send. A slow disk needs that much more on the way, or the loop would idle.
_WRITES_A_SECOND = 20_000

Permit = asyncio.Future[None]


class WritePermits:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._taken: set[Permit] = set()
        self._waiting: deque[Permit] = deque()
        self._deferred: dict[Callable[[], None], None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def request(self, permit: Permit) -> None:
        self._waiting.append(permit)
        self._grant()

    def release(self, permit: Permit) -> None:
        self._taken.discard(permit)
        self._grant()

    def defer(self, action: Callable[[], None]) -> bool:
        """If streams are behind, takes `action` to call when there is room, and says so."""
        if behind := bool(self._deferred) or self._room() <= 0:
            self._deferred[action] = None
            self._keep_time()
        return behind

    def _room(self) -> int:
        most = 2 * _AT_ONCE + int(self._writer.fastest_commit * _WRITES_A_SECOND)
        return most - len(self._waiting) - self._writer.sources

    def _grant(self) -> None:
        while self._waiting and len(self._taken) < _AT_ONCE:
            if not (permit := self._waiting.popleft()).done():
                self._taken.add(permit)
                permit.set_result(None)
        if self._deferred and (room := self._room()) >= _AT_ONCE:
            self._catch_up(room)
        self._keep_time()

    def _catch_up(self, count: int) -> None:
        for action in list(islice(self._deferred, count)):
            del self._deferred[action]
            action()

    def _keep_time(self) -> None:
        if (self._waiting or self._deferred) and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._lose_patience)

    def _lose_patience(self) -> None:
        """Other work may leave no room for as long as it lasts, so some tokens go on regardless."""
        self._timer = None
        self._taken.clear()
        self._catch_up(_AT_ONCE)
        self._grant()
