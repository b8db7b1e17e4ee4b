"""A session in memory: it starts the session's runs, ends them, and answers those who wait for that."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused, no_run
from runcontrol_server.contract.reports import Done
from runcontrol_server.control.driver import Answers, RunDriver
from runcontrol_server.control.journal import Journal
from runcontrol_server.control.locks import SessionLock
from runcontrol_server.control.replica import Replica
from runcontrol_server.ledger.database import Conflict, LedgerFailed
from runcontrol_server.ledger.rows import Address
from runcontrol_server.rules import lifecycle, stopping
from runcontrol_server.rules.change import Ending
from runcontrol_server.rules.rewind import Move
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.supervisor.placement import Claim
from runcontrol_server.system.tasks import spawn

log = logging.getLogger("runcontrol.control")

# It is set once the answer is durable, or to None if the journal fails first.
LaterAnswer = asyncio.Future[api.CancelResponse | None]


class Owner:
    """Its public coroutines are called with the session's lock held."""

    def __init__(
        self, replica: Replica, lock: SessionLock, address: Address, session: Session, new: bool
    ) -> None:
        self.replica = replica
        self.ledger = replica.ledger
        self.address = address
        self.session = session
        end_leftovers = partial(replica.holdings.retirement.end_leftovers, address.key)
        self.journal = Journal(replica.feed, address, session, new, end_leftovers, self._on_failure)
        self.driver: RunDriver | None = None
        # Set while no code of the session's runs is under way.
        self.quiet = asyncio.Event()
        self.quiet.set()
        self._lock = lock
        # The next run's, until it begins.
        self._claim: Claim | None = None
        self._later_answers: list[tuple[stored.Pending, LaterAnswer]] = []

    @property
    def has_work(self) -> bool:
        """Whether it has a run that is active, or waits for a worker. If so, no other replica acts on it."""
        return bool(self.driver or self._claim)

    # Reading what the rules need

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

    async def plan_move(self, pending: stored.Pending) -> Move:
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

    async def earlier_answer(self, receipt: str) -> api.CancelResponse | LaterAnswer | None:
        """The answer to the first request with this receipt."""
        if not receipt:
            return None
        for pending in self.session.summary.pending:
            if pending.receipt == receipt:
                return self.answer_when_stopped(pending)
        data = await self.ledger.receipt(self.address.key, receipt)
        return None if data is None else api.CancelResponse.FromString(data)

    # A run's life

    async def advance(self) -> None:
        """Acts on what the rules have decided: passes on a stop, or starts the next run if one may start."""
        if self.driver:
            self.driver.pass_on_stop()
        record = self.session.next_in_queue
        if record and self.replica.draining:
            self.journal.disowned = True
            self.session.touch()
        elif record and self.claim_worker():
            await self.journal.settled()
            self.begin(record, await self.ledger.accepted(self.address.key, record), [])
        if not record or self.replica.draining:
            self._withdraw_claim()
        self.journal.submit()

    def claim_worker(self) -> bool:
        """Tells whether there is room for the next run. If not, the session advances when there is."""
        if self._claim is None:
            self._claim = self.replica.pool.claim(self.address.tenant, self.address.key)
            if not self._claim.granted.done():
                self._lock.add_user()
                spawn(self._advance_when_granted(self._claim))
        return self._claim.granted.done()

    async def _advance_when_granted(self, claim: Claim) -> None:
        try:
            await asyncio.wait([claim.granted])
            async with self._lock:
                if self._claim is claim:
                    with self.guarded():
                        await self.advance()
            await self.journal.durable()
        except (Conflict, LedgerFailed):
            # The session is recovered like one that a crash has cut off.
            pass
        finally:
            self._lock.remove_user()

    def _withdraw_claim(self) -> None:
        if self._claim:
            self.replica.pool.withdraw(self._claim)
            self._claim = None

    def begin(self, record: stored.RunRecord, accepted: pb.RunAccepted, answers: Answers) -> None:
        active = lifecycle.start(self.session, record, accepted)
        self.replica.holdings.note_run(self.address, record)
        if lifecycle.end_if_declined(self.session, active, accepted):
            return
        replica, address = self.replica, self.address
        claim, self._claim = self._claim or replica.pool.claim(address.tenant, address.key), None
        self.driver = RunDriver(
            replica.pool, claim, replica.holdings, replica.feed, self.journal, self.session
        )
        self.quiet.clear()
        self.replica.running.add(self.driver)
        self._lock.add_user()
        spawn(self._run_to_its_end(self.driver, accepted, answers))

    async def _run_to_its_end(self, driver: RunDriver, accepted: pb.RunAccepted, answers: Answers) -> None:
        """A run lives in this task, which no caller's departure can interrupt."""
        try:
            done = await driver.run(accepted, answers)
            async with self._lock:
                await driver.end_leftovers_if_stopped()
                self.driver = None
                self.replica.running.discard(driver)
                self.quiet.set()
                with self.guarded():
                    ending = await self._end_run_and_answer(done)
                    self.journal.after_commit(partial(driver.release, ending))
                    await self.advance()
            await self.journal.durable()
        except (Conflict, LedgerFailed):
            driver.release(None)
        finally:
            self._lock.remove_user()

    def answer_when_stopped(self, pending: stored.Pending) -> LaterAnswer:
        """The answer to a request that is stored in the session until the active run has ended."""
        answer: LaterAnswer = asyncio.get_running_loop().create_future()
        self._later_answers.append((stored.Pending.FromString(pending.SerializeToString()), answer))
        return answer

    async def _end_run_and_answer(self, done: Done | None) -> Ending | None:
        """Ends the active run, and carries out the requests that waited for that.

        The first of them shares the commit that ends the run. Whatever it has to read from the ledger is
        therefore read before the run is ended.
        """
        session, ending = self.session, None
        while (pending := stopping.next_pending(session)) or done:
            if pending:
                if stopping.moves_head(pending) or not done:
                    await self.journal.settled()
                record = await self.find(pending.run_id) if pending.run_id else None
                move = await self.plan_move(pending)
            if self.journal.failure:
                raise self.journal.failure
            if done and session.active:
                ending = lifecycle.end(session, session.active, done)
            done = None
            if pending:
                response = stopping.answer_pending(session, pending, record, move)
                self.journal.after_commit(partial(self._give, self._take_answers(pending), response))
        return ending

    def _take_answers(self, pending: stored.Pending) -> list[LaterAnswer]:
        taken = [answer for waiting, answer in self._later_answers if waiting == pending]
        self._later_answers = [entry for entry in self._later_answers if entry[0] != pending]
        return taken

    def _give(self, answers: list[LaterAnswer], response: api.CancelResponse | None) -> None:
        for answer in answers:
            answer.set_result(None if self.journal.failure else response)

    # Failures

    async def recover(self) -> None:
        """Ends what a lost server left active, completes what it had accepted, and lets the queue go on."""
        session, head, done = self.session, self.session.head, None
        if head and session.public.active_run_id:
            log.warning(
                "Closing a lost run", extra={"session_id": self.address.session_id, "run_id": head.run.run_id}
            )
            await self._load_active_run(head)
            done = lifecycle.lost(self.ledger.database.shared)
        for record in session.queue:
            impatient = lifecycle.needs_caller(record) and not record.disconnect_grace
            if impatient and not await self.ledger.read("has_callers", self.address.key, record.number):
                lifecycle.stop(session, record, pb.Stop(cause=pb.STOP_CAUSE_DISCONNECTED))
        await self._end_run_and_answer(done)
        session.touch()
        await self.advance()
        await self.journal.settled()

    async def _load_active_run(self, record: stored.RunRecord) -> None:
        session, key = self.session, self.address.key
        positions, record_count = await self.ledger.stored_so_far(key, record.number)

        def store_if_new(position: int, message: pb.Message) -> None:
            if position not in positions:
                session.change.add_message(record, position, message.SerializeToString())

        transcript = await self.ledger.transcript(key, record, session.public.last_sequence, store_if_new)
        session.active = ActiveRun(record, transcript, messages=None, record_count=record_count)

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
        # A command that has lost a race with another replica is tried again, unless its run has begun.
        if not isinstance(error, Conflict) or (self.driver and self.driver.launched):
            self.replica.give_up_session(self.address, error)
        if self.driver:
            self.driver.abandon()
        self._withdraw_claim()
        answers, self._later_answers = self._later_answers, []
        self._give([answer for _, answer in answers], None)
