"""Bounds the bytes that calls hold in memory."""

import asyncio
import time
from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused

_CHECK_SECONDS = 0.25


def no_room(what: str) -> Refused:
    return Refused("SERVER_FULL", f"The server has no room for more large {what} now. Try again")


class Pace:
    """Whether a call is waiting for its client, who may be too slow for it to keep its shares."""

    __slots__ = ("give_up", "too_slow_at")

    def __init__(self) -> None:
        self.too_slow_at = inf
        self.give_up: Callable[[], None] | None = None

    def expect(self, size: int, give_up: Callable[[], None]) -> None:
        """The client is to send or take `size` bytes. `give_up` ends the call, if others need its room."""
        self.too_slow_at = time.monotonic() + limits.CLIENT_PAUSE_SECONDS + size / limits.CLIENT_RATE
        self.give_up = give_up

    def rest(self) -> None:
        self.too_slow_at, self.give_up = inf, None


class Share:
    """The part of a budget that one call holds. Each method sets its whole size, and a small one is free."""

    __slots__ = ("_budget", "pace", "size")

    def __init__(self, budget: "Budget", pace: Pace) -> None:
        self._budget = budget
        self.pace = pace
        self.size = 0

    def try_hold(self, size: int) -> bool:
        if fits := size <= max(self.size, limits.SMALL) or self._budget.has_room(self, size):
            self.overdraw(size)
        return fits

    async def hold(self, size: int, seconds: float = limits.ROOM_WAIT_SECONDS) -> None:
        """Waits for room, and raises `Refused` if there is none in that time."""
        if not self.try_hold(size):
            await self._budget.wait_for_room(self, size, seconds)

    def overdraw(self, size: int) -> None:
        """For bytes that are already in memory and cannot be dropped."""
        if size > limits.SMALL or self.size:
            self._budget.resize(self, size if size > limits.SMALL else 0)

    def release(self) -> None:
        self.overdraw(0)

    def pass_to(self, task: asyncio.Task[Any]) -> None:
        """The task has taken over the bytes, and may outlast the call."""
        if self.size:
            heir = Share(self._budget, Pace())
            heir.overdraw(self.size)
            self.release()
            task.add_done_callback(lambda _: heir.release())


class _Wish(NamedTuple):
    size: int
    until: float
    granted: asyncio.Future[None]


class Budget:
    """Those who wait are served in order, except that one who fits goes ahead of one who does not."""

    def __init__(self, what: str, total: int, most_waiting: float = inf) -> None:
        self._what = what
        self._total = total
        self._most_waiting = most_waiting
        self._used = 0
        self._holders: set[Share] = set()
        self._waiting: dict[Share, _Wish] = {}
        self._timer: asyncio.TimerHandle | None = None

    def has_room(self, share: Share, size: int) -> bool:
        # The last eighth is kept from the largest, so that they cannot shut out all others.
        room = self._total if size <= self._total // 16 else self._total * 7 // 8
        others = self._used - share.size
        return not others or others + size <= room

    def resize(self, share: Share, size: int) -> None:
        shrinks = size < share.size
        self._used += size - share.size
        share.size = size
        (self._holders.add if size else self._holders.discard)(share)
        if shrinks:
            self._grant()

    async def wait_for_room(self, share: Share, size: int, seconds: float) -> None:
        if len(self._waiting) >= self._most_waiting:
            raise no_room(self._what)
        granted = asyncio.get_running_loop().create_future()
        self._waiting[share] = _Wish(size, time.monotonic() + seconds, granted)
        self._keep_time()
        try:
            await granted
        finally:
            self._waiting.pop(share, None)

    def _grant(self) -> None:
        # Those that hold some already go first, since they give it back when they are done.
        for share, wish in sorted(self._waiting.items(), key=lambda item: not item[0].size):
            if not wish.granted.done() and self.has_room(share, wish.size):
                del self._waiting[share]
                self.resize(share, wish.size)
                wish.granted.set_result(None)

    def _keep_time(self) -> None:
        if self._waiting and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        self._timer, now = None, time.monotonic()
        # If all the holders wait for more, they wait for each other, and the last to come gives way.
        stuck = self._holders <= self._waiting.keys()
        for share, wish in reversed(self._waiting.items()):
            if (now > wish.until or (stuck and share.size)) and not wish.granted.done():
                wish.granted.set_exception(no_room(self._what))
                stuck = stuck and not share.size
        for pace in [share.pace for share in self._holders] if self._waiting else ():
            if now > pace.too_slow_at and (give_up := pace.give_up):
                pace.rest()
                give_up()
        self._keep_time()


class Budgets:
    """They are apart so that slow readers cannot keep requests out, nor the reverse."""

    def __init__(self, in_flight: int) -> None:
        # A request that waits has some of its bytes in a buffer. A response that waits has none.
        self.requests = Budget("requests", in_flight, limits.WAITING_REQUESTS)
        self.responses = Budget("responses", in_flight // 2)
        self.transcripts = Budget("transcripts", in_flight * 2)
        self.frames = Budget("frames", in_flight)
