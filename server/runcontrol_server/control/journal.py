"""Carries one session's changes to the ledger, and then to its readers."""

import asyncio
from collections.abc import Callable

from runcontrol_server.control.streams.feed import Feed
from runcontrol_server.ledger import endings, rows
from runcontrol_server.ledger.rows import Address, Batch
from runcontrol_server.ledger.writer import Transaction
from runcontrol_server.rules.change import Ending
from runcontrol_server.rules.session import Session
from runcontrol_server.telemetry import observer

Callback = Callable[[], object]


class Journal:
    """The rules run ahead of the disk. Nothing that they decide is seen until it is durable."""

    def __init__(
        self,
        feed: Feed,
        address: Address,
        session: Session,
        new: bool,
        on_rewound: Callable[[list[int]], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.address = address
        # The session has no row yet.
        self.new = new
        # Leaves the session for another replica to go on with.
        self.disowned = False
        self.failure: Exception | None = None
        self._feed = feed
        self._writer = feed.ledger.writer
        self._session = session
        self._on_rewound = on_rewound
        self._on_failure = on_failure
        self._counted = 0
        self._next: list[Callback] = []
        self._under_way: tuple[list[Batch], list[Callback]] | None = None
        self._summary_under_way = False
        self._endings_under_way: list[Ending] = []
        self._rewound_under_way: list[int] = []

    def submit(self) -> None:
        change = self._session.change
        if change and not self.failure:
            self._writer.submit(self, change.size - self._counted)
            self._counted = change.size

    def after_commit(self, callback: Callback) -> None:
        """Calls back once all that was decided so far is durable, or `failure` is set."""
        if self.failure:
            callback()
        elif self._session.change:
            self._next.append(callback)
            self.submit()
        elif self._under_way:
            self._under_way[1].append(callback)
        else:
            callback()

    async def durable(self) -> None:
        if self._session.change or self._under_way:
            future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            self.after_commit(lambda: None if future.done() else future.set_result(None))
            await future
        if self.failure:
            raise self.failure

    async def settled(self) -> None:
        """Like `durable`, but does not wait for an active run's mere progress."""
        if (
            self._session.change.summary_changed
            or self._session.change.receipts
            or self._summary_under_way
            or self.failure
        ):
            await self.durable()

    def take(self) -> Transaction | None:
        session = self._session
        if self.failure or not session.change:
            return None
        change, self._counted = session.take_change(), 0
        batches = rows.batches_of(self.address, change)
        self._under_way, self._next = (batches, self._next), []
        self._summary_under_way = change.summary_changed or bool(change.receipts)
        self._endings_under_way = change.endings
        self._rewound_under_way = [number for number, live in change.moves if not live]
        owner = None
        if session.needs_owner:
            owner = "" if self.disowned else self._feed.ledger.database.replica
        new, self.new = self.new, False
        transaction = rows.transaction_of(self.address, session.summary, owner, new, change, batches)
        if change.endings:
            endings.add_rows(transaction, self.address, change.endings)
        return transaction

    def done(self, error: Exception | None) -> None:
        assert self._under_way
        (batches, callbacks), self._under_way, self._summary_under_way = self._under_way, None, False
        if error:
            self.fail(error)
        else:
            for subscription in self._feed.of(self.address.topic):
                for batch in batches:
                    subscription.push(batch)
            for ending in self._endings_under_way:
                observer.run_ended(self.address.tenant, ending.record)
                self._feed.ledger.endings.added.set()
            if self._rewound_under_way:
                self._on_rewound(self._rewound_under_way)
        for callback in callbacks:
            callback()

    def fail(self, error: Exception) -> None:
        """Drops what is not yet stored. The session has to be loaded anew."""
        if not self.failure:
            self.failure = error
            self._on_failure(error)
            callbacks, self._next = self._next, []
            for callback in callbacks:
                callback()
