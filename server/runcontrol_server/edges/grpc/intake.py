"""Bounds the requests that gRPC is reading.

gRPC takes in 64 KiB of a request by itself. Once it is asked for the message it takes the rest, and tells
the size only at the end. So any read may come to 32 MiB, and only a few have a slot, in which they may.

Nearly all requests are small, though, and must not wait behind uploads or stalled senders. So others are
read on trial, two at a time, and a small one is done at once. One that is not done may go on while the
server's memory has not grown by much, as with slow senders. Otherwise it is refused, which frees its bytes.
"""

import asyncio
import os
import time
from collections import Counter
from enum import Enum, auto
from math import inf
from typing import Any, NamedTuple

import grpc

from runcontrol_server.contract import limits
from runcontrol_server.control.budget import no_room
from runcontrol_server.control.call import Call
from runcontrol_server.edges.common.rpcs import check_size
from runcontrol_server.system import allocator, memory
from runcontrol_server.system.processes import Process


class Expected(Enum):
    """What is known of a request before it is read."""

    SMALL = auto()
    # It is small too, but anyone may send one, so it never gets a slot.
    HEALTH = auto()
    ANY_SIZE = auto()
    # Its client has said so, and would rather wait for a slot than be refused on trial.
    LARGE = auto()


# Trials are timed in ticks, since a loop that is busy has not given a read its chance.
_TICK_SECONDS = 0.005
_TRIM_TICKS = 10
_TRIAL_TICKS = {Expected.SMALL: 20, Expected.HEALTH: 20, Expected.ANY_SIZE: 4, Expected.LARGE: 4}
# Each kind has trials of its own, so Cancel never waits behind an upload or a stranger.
_TRIALS_AT_ONCE = {Expected.SMALL: 2, Expected.HEALTH: 1, Expected.ANY_SIZE: 2, Expected.LARGE: 1}
_UPLOADS = Expected.ANY_SIZE, Expected.LARGE
# A large request is tried only if the reads in the slots have taken little memory for this long.
_LARGE_WAITS_SECONDS = 1
# The size from which growth is measured is taken anew once memory has not been tight for this long.
_CALM_SECONDS = 5


class _Read(NamedTuple):
    expected: Expected
    began: float
    trial_ends: int


class _Waiter(NamedTuple):
    expected: Expected
    came: float
    admitted: asyncio.Future[None]


class Intake:
    def __init__(self, in_flight: int) -> None:
        self._slots = max(1, in_flight // limits.REQUEST)
        self._spare = in_flight // 2
        self._in_slots: dict[Call, _Read] = {}
        self._extra: dict[Call, _Read] = {}
        self._waiting: dict[Call, _Waiter] = {}
        self._process = list(filter(None, [Process.find(os.getpid())]))
        self._ticks = 0
        self._measured = -inf
        self._timer: asyncio.TimerHandle | None = None
        self._ceiling = 0
        self._last_tight = -inf

    async def read(self, context: grpc.aio.ServicerContext[Any, Any], call: Call, expected: Expected) -> Any:
        """The next message, which the call then holds in the budget, or EOF. Use it within `with call:`."""
        try:
            if len(self._in_slots) < self._slots and expected is not Expected.HEALTH:
                self._begin(self._in_slots, call, expected)
            else:
                self._keep_time()
                if (
                    self._waiting
                    or len(self._extra) >= _TRIALS_AT_ONCE[expected]
                    or expected is Expected.LARGE
                ):
                    await self._wait(call, expected)
                else:
                    self._begin(self._extra, call, expected)
            data = await context.read()
            if data is not grpc.aio.EOF and len(data) > limits.SMALL:
                if len(data) > limits.EVENT:
                    allocator.give_back_free_memory()
                check_size(len(data), expected in _UPLOADS)
                # A compressed request arrives at once, however large. Only a slot is a place for it to wait.
                if call in self._extra and len(data) > limits.EVENT and not call.request.try_hold(len(data)):
                    raise no_room("requests")
                await call.request.hold(len(data))
            return data
        finally:
            for place in self._in_slots, self._extra, self._waiting:
                place.pop(call, None)
            if self._waiting:
                self._admit()

    def _begin(self, place: dict[Call, _Read], call: Call, expected: Expected) -> None:
        place[call] = _Read(expected, time.monotonic(), self._ticks + _TRIAL_TICKS[expected])

    async def _wait(self, call: Call, expected: Expected) -> None:
        if len(self._waiting) >= limits.WAITING_READS and expected is not Expected.SMALL:
            alike = [other for other, waiter in self._waiting.items() if waiter.expected is expected]
            if len(alike) >= limits.WAITING_READS:
                del self._waiting[alike[0]]
                alike[0].cut_off(no_room("requests"))
        waiter = _Waiter(expected, time.monotonic(), asyncio.get_running_loop().create_future())
        self._waiting[call] = waiter
        self._admit()
        await waiter.admitted

    def _admit(self) -> None:
        for call, read in list(self._extra.items()):
            if len(self._in_slots) < self._slots and read.expected in _UPLOADS:
                self._in_slots[call] = self._extra.pop(call)
        for call, waiter in list(self._waiting.items()):
            if len(self._in_slots) < self._slots and waiter.expected in _UPLOADS:
                self._let_in(self._in_slots, call)
        trials = Counter(read.expected for read in self._extra.values() if read.trial_ends > self._ticks)
        long_ago = time.monotonic() - _LARGE_WAITS_SECONDS
        # The newest go first, or a small request would wait for the trial of every upload before it.
        for call, waiter in reversed(list(self._waiting.items())):
            holds_back = waiter.expected is Expected.LARGE and max(self._last_tight, waiter.came) > long_ago
            if trials[waiter.expected] < _TRIALS_AT_ONCE[waiter.expected] and not holds_back:
                trials[waiter.expected] += 1
                self._let_in(self._extra, call)

    def _let_in(self, place: dict[Call, _Read], call: Call) -> None:
        waiter = self._waiting.pop(call)
        if not waiter.admitted.done():
            self._begin(place, call, waiter.expected)
            waiter.admitted.set_result(None)

    def _keep_time(self) -> None:
        if not self._timer:
            if (now := time.monotonic()) > max(self._last_tight, self._measured) + _CALM_SECONDS:
                self._measured, self._ceiling = now, memory.size_at_most(self._process) + self._spare
            self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._ticks += 1
        now = time.monotonic()
        self._admit()
        long_ago = now - limits.ROOM_WAIT_SECONDS
        if memory.size_at_most(self._process) > self._ceiling:
            self._last_tight = now
            if not self._ticks % _TRIM_TICKS:
                allocator.give_back_free_memory()
            for call, read in self._extra.items():
                if read.trial_ends <= self._ticks:
                    call.cut_off(no_room("requests"))
            for call, read in self._in_slots.items():
                if read.began < long_ago:
                    call.end_for_slowness()
        for call, waiter in self._waiting.items():
            if waiter.came < long_ago and waiter.expected in _UPLOADS:
                call.cut_off(no_room("requests"))
        busy = self._extra or self._waiting
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick) if busy else None
