"""Writes finished runs into a session that no replica is running, in short transactions."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from runcontrol_server.contract.errors import Refused
from runcontrol_server.ledger import moves, rows
from runcontrol_server.ledger.database import Conflict, Row
from runcontrol_server.ledger.fork import hidden_session
from runcontrol_server.ledger.ledger import Ledger, StoredSession
from runcontrol_server.ledger.pieces import PIECE, ROW_COST
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.tables import STATE
from runcontrol_server.rules import finished, rewind
from runcontrol_server.rules.change import Write
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


@asynccontextmanager
async def creating(ledger: Ledger, address: Address) -> AsyncIterator["Backfill"]:
    """The session appears whole when the block ends, or never. It raises Conflict if its id is taken."""
    async with AsyncExitStack() as stack:
        session = Session.new(address.session_id, address.agent, address.user_id, time.time_ns)
        session.touch()
        backfill = Backfill(ledger, address, session, stack)
        yield backfill
        await backfill.commit()


async def appending(ledger: Ledger, found: StoredSession) -> "Backfill":
    """Whole runs are stored as they mount up, and the rest by `commit`.

    Those raise Conflict if the session has gained an event from elsewhere.
    """
    public = found.summary.session
    if found.owner is not None or public.queued_run_ids:
        raise Refused("SESSION_BUSY", f"The session {public.session_id!r} has a run under way")
    head = await ledger.run(found.address.key, found.summary.head)
    session = Session(found.summary, [head] if head else [], time.time_ns)
    if head and (session.is_behind(head) or head.run.rewound):
        raise Conflict("the session has changed")
    return Backfill(ledger, found.address, session, None)


class Backfill:
    def __init__(
        self, ledger: Ledger, address: Address, session: Session, creation: AsyncExitStack | None
    ) -> None:
        self.session = session
        self._ledger = ledger
        self._address = address
        # Set until a new session has its own row. What is stored before that is hidden, as a fork's rows are.
        self._creation = creation
        self._guard: dict[str, list[Row]] = {}
        self._initial_keys: list[str] = []

    def set_initial_state(self, values: dict[str, str]) -> None:
        """JSON text by key, for a new session. It overrides what the runs added so far have written."""
        assert self._creation
        self.session.change.writes += [Write(0, False, key, text.encode()) for key, text in values.items()]
        self._initial_keys += values

    async def add(self, run: stored.FinishedRun, *, is_imported: bool = False) -> stored.RunRecord:
        for _ in finished.add_in_steps(self.session, run, is_imported):
            change = self.session.change
            count = len(change.messages) + len(change.records) + len(change.writes) + 4 * len(change.runs)
            if change.size + count * ROW_COST >= PIECE and (self._creation or not self.session.active):
                await self.store_piece()
        assert self.session.head
        return self.session.head

    async def move_head(self, number: int, when: int = 0) -> None:
        """Rewinds to that run, which can be a rewound one, or 0. `when` is in nanoseconds; 0 is now."""
        await self.store_piece()
        ledger, session = self._ledger, self.session
        head = await ledger.run(self._address.key, number)
        move = await moves.plan_move(ledger, self._address, head, session.head.depth if session.head else 0)
        with finished.clock_at(session, when):
            rewind.apply(session, move, stored.Pending())
        # A later run would take the place of one that is not yet stored as rewound.
        await self.store_piece()

    async def commit(self) -> None:
        address, session, is_new = self._address, self.session, bool(self._creation)
        if not (session.change or is_new):
            return
        change = session.take_change()
        transaction = rows.transaction_of(
            address, session.summary, None, is_new, change, rows.batches_of(address, change)
        )
        if self._guard:
            row = rows.session_row(address, session.summary)
            transaction.rows["insert_session"] = [(None, len(self._initial_keys), *row)]
            transaction.rows |= {**self._guard, "delete_erasure": [(address.key,)]}
        await self._ledger.writer.write(transaction)
        for key in self._initial_keys:
            if (scope := address.scope_of(key, False)) != address.scopes[0]:
                self._ledger.eraser.on_lasting_write(scope, STATE + key.encode())
        self._creation, self._guard, self._initial_keys = None, {}, []

    async def store_piece(self) -> None:
        """Like `commit`, but a new session stays hidden."""
        if not self._creation:
            await self.commit()
            return
        if not self._guard:
            self._guard = await self._creation.enter_async_context(
                hidden_session(self._ledger, self._address)
            )
        address, session = self._address, self.session
        change = session.take_change()
        # These two need the session's own row.
        session.change.receipts, change.receipts = change.receipts, []
        change.summary_changed = False
        transaction = rows.transaction_of(address, session.summary, None, False, change, [])
        transaction.rows["insert_batch_of_fork"] = [batch.row() for batch in rows.batches_of(address, change)]
        transaction.rows |= self._guard
        await self._ledger.writer.write(transaction)
