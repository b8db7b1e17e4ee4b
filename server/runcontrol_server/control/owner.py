"""A session in memory: it starts the session's runs, ends them, and answers those who wait for that."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused, no_run
from runcontrol_server.contract.reports import Done
from runcontrol_server.control.driver import Answers, Driver
from runcontrol_server.control.journal import Journal
from runcontrol_server.ledger.database import Conflict, LedgerFailed
from runcontrol_server.ledger.rows import Address
from runcontrol_server.rules import lifecycle, rewind, status
from runcontrol_server.rules.change import Ending
from runcontrol_server.rules.rewind import Move
from runcontrol_server.rules.session import Active, Session
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.system.tasks import spawn

if TYPE_CHECKING:
    from runcontrol_server.control.sessions import Seat, Sessions

log = logging.getLogger("runcontrol.control")

# It is set once the answer is durable, or to None if the journal fails first.
Promise = asyncio.Future[api.CancelResponse | None]


class Owner:
    """Its coroutines are called with the seat's lock held."""

    def __init__(
        self, sessions: "Sessions", seat: "Seat", address: Address, session: Session, new: bool
    ) -> None:
        self.sessions = sessions
        self.ledger = sessions.ledger
        self.address = address
        self.session = session
        self.journal = Journal(sessions.feed, address, session, new, self._on_failure)
        self.driver: Driver | None = None
        # Set while no code of the session's runs is under way.
        self.quiet = asyncio.Event()
        self.quiet.set()
        self._seat = seat
        self._waiting = [
            (stored.Pending.FromString(it.SerializeToString()), _promise()) for it in session.summary.pending
        ]

    async def find(self, run_id: str) -> stored.RunRecord | None:
        if record := self.session.find(run_id):
            return record
        record = None if self.journal.new else await self.ledger.run(self.address.key, run_id)
        if record and self.session.is_behind(record):
            raise Conflict("another replica has changed the session")
        return record

    async def get(self, run_id: str) -> stored.RunRecord:
        if record := await self.find(run_id):
            return record
        raise no_run(run_id)

    # Starting and stopping

    def begin(self, record: stored.RunRecord, accepted: pb.RunAccepted, answers: Answers) -> None:
        active = lifecycle.start(self.session, record, accepted)
        if accepted.resume and all(entry.status == pb.RESUME_STATUS_CANCELLED for entry in accepted.resume):
            lifecycle.stop(self.session, record, pb.Stop(cause=pb.STOP_CAUSE_DECLINED))
            lifecycle.end(self.session, active, Done(method=pb.STOP_METHOD_NOT_STARTED))
            return
        self.driver = Driver(
            self.sessions.pool, self.sessions.feed, self.journal, self.session, self._on_done
        )
        self.quiet.clear()
        self.sessions.running.add(self)
        self._seat.hold()
        spawn(self.driver.launch(accepted, answers))

    def stop(self, record: stored.RunRecord, why: pb.Stop, grace: float = 0) -> bool:
        """The one way to stop a run."""
        was_live = lifecycle.stop(self.session, record, why)
        if self.driver and record.run.status == status.STOPPING:
            self.driver.stop(grace)
        return was_live

    async def advance(self) -> None:
        """Starts the next queued run, if one may start."""
        record = self.session.next_in_queue
        if record and self.sessions.draining:
            self.journal.disowned = True
            self.session.touch()
        elif record:
            await self.journal.settled()
            self.begin(record, await self.ledger.accepted(self.address.key, record), [])
        self.journal.submit()

    async def recover(self) -> None:
        """Ends what a lost server left active, completes what it had accepted, and lets the queue go on."""
        session, head, done = self.session, self.session.head, None
        if head and session.public.active_run_id:
            log.warning(
                "Closing a lost run", extra={"session_id": self.address.session_id, "run_id": head.run.run_id}
            )
            transcript = await self.ledger.transcript(self.address.key, head, session.public.last_sequence)
            session.active, done = Active(head, transcript), lifecycle.lost(self.ledger.database.shared)
        for record in session.queue:
            impatient = lifecycle.needs_caller(record) and not record.disconnect_grace
            if impatient and not await self.ledger.read("has_callers", self.address.key, record.number):
                self.stop(record, pb.Stop(cause=pb.STOP_CAUSE_DISCONNECTED))
        await self._settle(done)
        session.touch()
        await self.advance()
        await self.journal.settled()

    def _on_done(self, done: Done) -> None:
        spawn(self._end(done))

    async def _end(self, done: Done) -> None:
        driver, ending = self.driver, None
        assert driver
        try:
            async with self._seat.lock:
                self.driver = None
                self.sessions.running.discard(self)
                self.quiet.set()
                with self.guarded():
                    ending = await self._settle(done)
                    self.journal.after_commit(lambda: driver.release(ending))
                    await self.advance()
            await self.journal.durable()
        except (Conflict, LedgerFailed):
            driver.release(None)
        finally:
            self._seat.release()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Refusals come before any change. After another error the session in memory cannot be trusted."""
        try:
            yield
        except Refused:
            raise
        except Exception as error:
            self.journal.fail(error)
            raise

    def _on_failure(self, error: Exception) -> None:
        self.sessions.on_failure(self, error)
        if self.driver:
            self.driver.stop()
        for _, promise in self._waiting:
            promise.set_result(None)
        self._waiting.clear()

    # Cancels and rewinds

    def waiting_for(self, receipt: str) -> Promise | None:
        return next((promise for pending, promise in self._waiting if pending.receipt == receipt), None)

    def defer(self, pending: stored.Pending) -> Promise:
        """Stores a request that is to be carried out when the active run has ended."""
        self._waiting.append((pending, _promise()))
        self.session.summary.pending.append(pending)
        self.session.touch()
        return self._waiting[-1][1]

    async def plan(self, pending: stored.Pending) -> Move:
        head, target = self.session.head, pending.WhichOneof("target")
        if target is None:
            return Move(head)
        record: stored.RunRecord | None = await self.get(getattr(pending, target))
        if record and target == "before_run_id":
            if record.run.rewound:
                return Move(head)
            record = await self.ledger.run(self.address.key, record.previous) if record.previous else None
        if record is head:
            return Move(head)
        return await self.ledger.plan_move(self.address, record, head.depth if head else 0)

    def answer(
        self, pending: stored.Pending, record: stored.RunRecord | None, move: Move
    ) -> api.CancelResponse:
        """Makes the move, and stores the answer for a retry."""
        response = api.CancelResponse(stopped=pending.stopped, run=record.run if record else None)
        if move or pending.WhichOneof("target"):
            response.rewound.CopyFrom(rewind.apply(self.session, move, pending))
        if record:
            response.run.rewound |= any(step.number == record.number for step in move.undone)
        response.session.CopyFrom(self.session.public)
        if pending.receipt:
            self.session.change.receipts.append((pending.receipt, response.SerializeToString()))
        return response

    async def _settle(self, done: Done | None) -> Ending | None:
        """Ends the active run and carries out what waited for that. The first rewind shares its commit."""
        session, ending = self.session, None
        self._waiting.sort(key=lambda it: it[0].WhichOneof("target") is None)
        while done or self._waiting:
            if first := self._waiting[:1]:
                pending, promise = first[0]
                if pending.WhichOneof("target") or not done:
                    await self.journal.settled()
                record = await self.find(pending.run_id) if pending.run_id else None
                move = await self.plan(pending)
            if self.journal.failure:
                raise self.journal.failure
            if done and session.active:
                ending = lifecycle.end(session, session.active, done)
            done = None
            if first:
                del self._waiting[0]
                session.summary.pending.remove(pending)
                session.touch()
                self.journal.after_commit(partial(self._keep, promise, self.answer(pending, record, move)))
        return ending

    def _keep(self, promise: Promise, response: api.CancelResponse) -> None:
        promise.set_result(None if self.journal.failure else response)


def _promise() -> Promise:
    return asyncio.get_running_loop().create_future()
