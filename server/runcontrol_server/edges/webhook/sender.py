"""Works through the webhook's queue in the ledger, while this replica is the one that sends.

A delivery leaves the queue only after the receiver has taken it, so a crash repeats it and never loses it.
"""

import asyncio
import logging
import random
import time
from contextlib import suppress
from typing import NoReturn

from runcontrol_server.control.replica import Replica
from runcontrol_server.edges.webhook import message
from runcontrol_server.edges.webhook.receiver import Receiver, Refusal
from runcontrol_server.ledger.database import Conflict, LedgerFailed
from runcontrol_server.ledger.deliveries import Deliveries, Delivery
from runcontrol_server.ledger.endings import StoredEnding, position_at
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer

log = logging.getLogger("runcontrol.webhook")

# Deliveries under way at once. One that hangs takes up one place, and the others go on.
_AT_ONCE = 32
_POLL_SECONDS = 1.0
# Deliveries that finish within this time share a commit.
_REST_SECONDS = 0.02
_OVERLOAD_PAUSE_SECONDS = 1.0
_LONGEST_DELAY_SECONDS = 3600
_SHUTDOWN_SECONDS = 2.0


def delay_after(failures: int, retry_after: float) -> float:
    """Seconds until the next attempt: about 1, 4, 16 and so on, or what the receiver asks, up to an hour."""
    backoff = min(4.0 ** min(failures - 1, 10), _LONGEST_DELAY_SECONDS) * random.uniform(0.8, 1)
    return max(backoff, min(retry_after, _LONGEST_DELAY_SECONDS))


def _now() -> int:
    return time.time_ns() // 1_000_000


class Sender:
    def __init__(self, replica: Replica, receiver: Receiver) -> None:
        self._feed = replica.endings
        self._endings = replica.ledger.endings
        self._deliveries = Deliveries(replica.ledger)
        self._receiver = receiver
        self._news = asyncio.Event()
        # By position. Each gives the delivery's next attempt, or None if there is to be none.
        self._attempts: dict[int, asyncio.Task[Delivery | None]] = {}
        self._paused_until = self._next_count = 0.0
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Comes before any run can end, since a new webhook begins with the endings that follow."""
        await self._deliveries.claim(self._feed.head)
        observer.webhook_expected()
        self._task = spawn(self._work())

    async def close(self) -> None:
        """What is not delivered in a moment is left for the next sender."""
        if self._task:
            self._task.cancel()
        if self._attempts:
            await asyncio.wait(self._attempts.values(), timeout=_SHUTDOWN_SECONDS)
            with suppress(Conflict, LedgerFailed, TimeoutError):
                await asyncio.wait_for(self._settle(), _SHUTDOWN_SECONDS)
            self._abandon()

    async def _work(self) -> NoReturn:
        while True:
            with suppress(Conflict, LedgerFailed):
                if await self._deliveries.claim(self._feed.head) is not None:
                    log.info("This replica delivers the webhook", extra={"host": self._receiver.host})
                    with self._feed.following(None, self._news):
                        await self._send_while_chosen()
            self._abandon()
            observer.webhook_backlog(0)
            await asyncio.sleep(_POLL_SECONDS)

    async def _send_while_chosen(self) -> None:
        while (queued := await self._deliveries.claim(self._feed.head)) is not None:
            self._news.clear()
            # Side by side, so that they share a commit.
            await asyncio.gather(self._settle(), self._queue(queued))
            seconds = await self._begin_due_attempts()
            await self._count()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._news.wait()
            await asyncio.sleep(_REST_SECONDS)

    async def _queue(self, queued: int) -> None:
        head = self._feed.head
        if queued >= head.position:
            return
        if queued < (oldest := (await self._endings.oldest()).position):
            log.error("No webhook was sent for longer than --keep-endings, so the oldest endings are skipped")
        if await self._deliveries.queue(max(queued, oldest), head, _now()) < head.position:
            self._news.set()

    async def _begin_due_attempts(self) -> float:
        """Gives the seconds for which there is nothing more to begin, unless there is news."""
        if (pause := self._paused_until - time.monotonic()) > 0:
            return pause
        for delivery in await self._deliveries.next(_AT_ONCE):
            if delivery.due > _now():
                return min((delivery.due - _now()) / 1000, _POLL_SECONDS)
            if delivery.position not in self._attempts and len(self._attempts) < _AT_ONCE:
                attempt = self._attempts[delivery.position] = spawn(self._attempt(delivery))
                attempt.add_done_callback(lambda _: self._news.set())
        return _POLL_SECONDS

    async def _attempt(self, delivery: Delivery) -> Delivery | None:
        try:
            # Anew for each attempt, so that nothing is sent that has been erased meanwhile.
            found = await self._endings.read(None, delivery.position - 1, delivery.position)
        except LedgerFailed:
            return delivery._replace(due=_now() + 1000)
        if not found:
            _give_up({"why": "it is older than --keep-endings"})
            return None
        return await self._deliver(delivery, found[0])

    async def _deliver(self, delivery: Delivery, ending: StoredEnding) -> Delivery | None:
        if (run := ending.run) is None:
            _give_up({"why": "its run is damaged. `runcontrol ledger verify` names the session"})
            return None
        message_id, attempt = message.id_of(ending.session, run), delivery.failures + 1
        fields = {"webhook_id": message_id, "tenant": ending.tenant, "attempt": attempt}
        fields.update(session_id=run.session_id, run_id=run.run_id)
        body = message.body_of(ending.tenant, run, ending.session_deleted)
        refusal = await self._receiver.post(message_id, body)
        if refusal is None:
            log.log(logging.INFO if delivery.failures else logging.DEBUG, "Webhook delivered", extra=fields)
            observer.webhook_attempted("delivered")
            return None
        return self._postpone(delivery, refusal, {**fields, "why": refusal.why})

    def _postpone(self, delivery: Delivery, refusal: Refusal, fields: dict[str, object]) -> Delivery | None:
        if refusal.overloaded:
            self._paused_until = time.monotonic() + _OVERLOAD_PAUSE_SECONDS
        delay = delay_after(delivery.failures + 1, refusal.retry_after)
        if delivery.position < position_at(self._feed.keep_seconds - delay):
            _give_up(fields)
            return None
        log.warning("Webhook delivery failed", extra={**fields, "retry_seconds": round(delay, 1)})
        observer.webhook_attempted("failed")
        return Delivery(delivery.position, delivery.failures + 1, _now() + int(delay * 1000))

    async def _settle(self) -> None:
        """Stores how the finished attempts went."""
        outcomes = {position: task.result() for position, task in self._attempts.items() if task.done()}
        if outcomes:
            finished = [position for position, again in outcomes.items() if again is None]
            await self._deliveries.settle(finished, filter(None, outcomes.values()))
            for position in outcomes:
                self._attempts.pop(position, None)

    async def _count(self) -> None:
        if observer.metrics and time.monotonic() >= self._next_count:
            self._next_count = time.monotonic() + _POLL_SECONDS
            observer.webhook_backlog(await self._deliveries.count())

    def _abandon(self) -> None:
        for attempt in self._attempts.values():
            attempt.cancel()
        self._attempts.clear()


def _give_up(fields: dict[str, object]) -> None:
    log.error("Webhook delivery given up", extra=fields)
    observer.webhook_attempted("given_up")
