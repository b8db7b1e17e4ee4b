"""Fan-out of durable events. A reader that falls behind reads the ledger, and costs no memory."""

import asyncio
from collections import deque
from collections.abc import Iterable
from itertools import chain

from msgspec.structs import replace

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.streams.permits import Permit, WritePermits
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Batch

_BUFFER = 256 * limits.KIB


class Subscription:
    """It collects from the moment that it is made, so `follow` can name a run that has begun since."""

    def __init__(self, feed: "Feed", topic: str) -> None:
        self.topic = topic
        self._feed = feed
        self._key = self._run = self._cursor = 0
        self._buffer: deque[Batch] = deque()
        self._size = 0
        self._behind = False
        self._errors: dict[int, Refused] = {}
        # The permit lasts from when `next` has something to give until the reader comes back for more.
        self._permit: Permit = asyncio.get_running_loop().create_future()
        self._asleep = False
        self._quiet = False
        self._timer: asyncio.TimerHandle | None = None

    def follow(self, key: int, run: int, after: int, replay: bool) -> None:
        """It can be called again, to go back to an earlier event."""
        self._key, self._run, self._cursor = key, run, after
        self._behind |= replay
        # A caller who has reconnected to a quiet run learns from this heartbeat that it has got through.
        self._quiet |= replay
        self._timer = self._timer or asyncio.get_running_loop().call_later(self._feed.heartbeat, self._beat)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._feed.permits.release(self._permit)
        self._feed.remove(self)

    def push(self, batch: Batch) -> None:
        if self._size > _BUFFER:
            self._behind = True
        else:
            self._buffer.append(batch)
            self._size += len(batch.data) + 200
        self._wake()

    def nudge(self) -> None:
        self._behind = True
        self._wake()

    def fail(self, key: int, error: Refused) -> None:
        """`key` 0 means every session."""
        self._errors[key] = error
        self._wake()

    async def next(self) -> list[Batch]:
        """The next batches, with no gap or repeat. An empty list asks for a heartbeat."""
        while True:
            self._feed.permits.release(self._permit)
            self._permit, self._asleep = asyncio.get_running_loop().create_future(), True
            if self._buffer or self._behind or self._errors or self._quiet:
                self._wake()
            await self._permit
            start = self._cursor
            if batches := self._take_buffered() or await self._read():
                self._quiet = False
                return [_after(batches[0], start), *batches[1:]]
            if self._behind or self._buffer:
                continue
            if error := self._errors.get(self._key) or self._errors.get(0):
                raise error
            if self._quiet:
                self._quiet = False
                return []
            # What is left is about other sessions with the same topic.
            self._errors.clear()

    def _take_buffered(self) -> list[Batch]:
        batches = []
        while self._buffer:
            batch = self._buffer.popleft()
            if batch.session != self._key or batch.last <= self._cursor:
                continue
            if batch.first > self._cursor + 1:
                self._behind = True
                self._buffer.clear()
                break
            self._cursor = batch.last
            if self._run in (0, batch.run):
                batches.append(batch)
        self._size = 0
        return batches

    async def _read(self) -> list[Batch]:
        if not self._behind:
            return []
        self._behind = False
        ledger = self._feed.ledger
        batches, reached = await ledger.batches(self._key, self._cursor, self._run)
        if reached > self._cursor:
            self._cursor, self._behind = reached, True
            # SQLite's short reads never yield, and a long replay takes many.
            await asyncio.sleep(0)
        elif not (last := await ledger.read("last_sequence", self._key)):
            self._errors.setdefault(self._key, Refused("SESSION_NOT_FOUND", "The session was deleted"))
        elif last[0][0] < self._cursor:
            # As after a fail-over to a standby that lagged. New events with those numbers would be skipped.
            lost = Refused("LEDGER_FAILED", "The database has lost events that this stream had sent")
            self._errors.setdefault(self._key, lost)
        return batches

    def _wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self._feed.permits.request(self._permit)

    def _beat(self) -> None:
        self._quiet = True
        # Nobody tells a server on SQLite that an idle session was pruned.
        self._behind |= not self._run
        self._timer = asyncio.get_running_loop().call_later(self._feed.heartbeat, self._beat)
        self._wake()


def _after(batch: Batch, cursor: int) -> Batch:
    if batch.first > cursor:
        return batch
    body = batch.events()
    del body.events[: cursor + 1 - batch.first]
    return replace(batch, first=cursor + 1, data=body.SerializeToString())


class Feed:
    def __init__(self, ledger: Ledger, heartbeat: float) -> None:
        self.ledger = ledger
        self.heartbeat = heartbeat
        self.permits = WritePermits(ledger.writer)
        self._topics: dict[str, set[Subscription]] = {}

    def subscribe(self, topic: str) -> Subscription:
        subscription = Subscription(self, topic)
        self._topics.setdefault(topic, set()).add(subscription)
        return subscription

    def remove(self, subscription: Subscription) -> None:
        subscribers = self._topics.get(subscription.topic, set())
        subscribers.discard(subscription)
        if not subscribers:
            self._topics.pop(subscription.topic, None)

    def nudge(self, topic: str | None) -> None:
        """Makes readers look in the ledger."""
        for subscription in self.of(topic):
            subscription.nudge()

    def of(self, topic: str | None) -> Iterable[Subscription]:
        """The subscriptions to one topic, or to all."""
        if topic is None:
            return list(chain.from_iterable(self._topics.values()))
        return self._topics.get(topic, ())
