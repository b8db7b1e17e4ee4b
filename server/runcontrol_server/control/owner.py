"""A session in memory: it starts the session's runs, ends them, and answers those who wait for that."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import Refused
from runcontrol_server.contract.reports import Done, FolderJob
from runcontrol_server.control import recovery
from runcontrol_server.control.answers import LaterAnswer, LaterAnswers
from runcontrol_server.control.briefing import Briefing, read_briefing
from runcontrol_server.control.chores import Chores
from runcontrol_server.control.driver import RunDriver
from runcontrol_server.control.files import SessionFiles
from runcontrol_server.control.journal import Journal
from runcontrol_server.control.live.line import Line
from runcontrol_server.control.locks import SessionLock
from runcontrol_server.control.replica import Replica
from runcontrol_server.control.tree import RunTree
from runcontrol_server.control.undoer import Undoer
from runcontrol_server.ledger.database import Conflict, Damaged, LedgerFailed
from runcontrol_server.ledger.rows import Address
from runcontrol_server.rules import continuing, files, lifecycle, stopping, undoing
from runcontrol_server.rules.change import Ending
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.supervisor.placement import Claim
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer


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
        self._chores = Chores(replica.pool, self.ledger, self.journal, session)
        self.files: SessionFiles | None = None
        if workspaces := replica.workspaces:
            self.files = SessionFiles(
                workspaces, self._chores, replica.holdings.retirement, self.journal, session
            )
        self.runs = RunTree(self.ledger, self.journal, session, bool(self.files))
        self.driver: RunDriver | None = None
        # Set while a live call is open.
        self.line: Line | None = None
        # While it is set, commands wait.
        self.is_at_chores = False
        self.answers = LaterAnswers()
        # Set while no code of the session's runs is under way.
        self.quiet = asyncio.Event()
        self.quiet.set()
        self.lock = lock
        # The next run's, until it begins.
        self._claim: Claim | None = None
        # The active run's, if it began here. The ledger does not have the secrets in it.
        self._briefing: Briefing | None = None

    @property
    def has_work(self) -> bool:
        """Whether it uses a worker, or waits for one. If so, no other replica acts on it."""
        return bool(self.driver or self.is_at_chores or self._claim or self.line)

    async def earlier_answer(self, receipt: str) -> api.CancelResponse | LaterAnswer | None:
        """The answer to the first request with this receipt."""
        if not receipt:
            return None
        for pending in self.session.summary.pending:
            if pending.receipt == receipt:
                return self.answers.expect(pending)
        data = await self.ledger.receipt(self.address.key, receipt)
        return None if data is None else api.CancelResponse.FromString(data)

    # A run's life

    async def advance(self) -> None:
        """Acts on what the rules have decided: passes on a stop, or starts the next run if one may start."""
        session = self.session
        if session.active and not (self.driver or self.is_at_chores):
            await self._go_on_or_end(session.active)
        elif session.summary.pending and not (session.active or self.is_at_chores):
            await self._end_run_and_answer(None)
        if self.driver:
            self.driver.pass_on_stop()
        while (record := session.next_in_queue) and (cause := stopping.cause_to_pass_over(session, record)):
            active = self.start(record, await self._accepted(record))
            lifecycle.end_unstarted(session, active, cause)
        record = session.next_in_queue
        is_left = bool(record) and self.replica.draining and not session.has_impatient_successor
        if is_left:
            self._disown()
        elif record and self.claim_worker():
            accepted = await self._accepted(record)
            self.begin(record, accepted, Briefing.of(accepted))
        if not record or is_left:
            self._withdraw_claim()
        self.journal.submit()

    async def _accepted(self, record: stored.RunRecord) -> pb.RunAccepted:
        await self.journal.settled()
        return await self.ledger.accepted(self.address.key, record)

    def _disown(self) -> None:
        self.journal.disowned = True
        self.session.touch()

    def claim_worker(self) -> bool:
        """Tells whether there is room for the next run. If not, the session advances when there is."""
        if self._claim is None:
            self._claim = self.replica.pool.claim(self.address.tenant, self.address.key)
            if not self._claim.granted.done():
                self.lock.add_user()
                spawn(self._advance_when_granted(self._claim))
        return self._claim.granted.done()

    async def _advance_when_granted(self, claim: Claim) -> None:
        try:
            await asyncio.wait([claim.granted])
            async with self.lock:
                if self._claim is claim:
                    with self.guarded():
                        await self.advance()
            await self.journal.durable()
        except (Conflict, Damaged, LedgerFailed):
            # The session is recovered like one that a crash has cut off.
            pass
        finally:
            self.lock.remove_user()

    def _withdraw_claim(self) -> None:
        if self._claim:
            self.replica.pool.withdraw(self._claim)
            self._claim = None

    def begin(self, record: stored.RunRecord, accepted: pb.RunAccepted, briefing: Briefing) -> None:
        if not lifecycle.end_if_declined(self.session, self.start(record, accepted), accepted):
            self._launch(briefing)

    def start(self, record: stored.RunRecord, accepted: pb.RunAccepted) -> ActiveRun:
        active = lifecycle.start(self.session, record, accepted)
        self.replica.holdings.note_run(self.journal, record)
        return active

    def _launch(self, briefing: Briefing) -> None:
        replica, address = self.replica, self.address
        claim, self._claim = self._claim or replica.pool.claim(address.tenant, address.key), None
        driver = RunDriver(
            replica.pool, claim, replica.holdings, replica.feed, self.journal, self.session, self.files
        )
        self.drive(driver, briefing)

    def drive(self, driver: RunDriver, briefing: Briefing) -> None:
        self.driver = driver
        self._briefing, self.journal.disowned = briefing, False
        self.quiet.clear()
        self.replica.running.add(driver)
        self.lock.add_user()
        spawn(self._see_attempt_through(self.driver, briefing))

    async def _see_attempt_through(self, driver: RunDriver, briefing: Briefing) -> None:
        """An attempt lives in this task, which no caller's departure can interrupt."""
        try:
            done = await driver.run(briefing)
            async with self.lock:
                await driver.end_leftovers_if_stopped()
                self.driver = None
                self.quiet.set()
                with self.guarded():
                    if continuing.note_loss(self.session, done):
                        driver.release(None)
                    else:
                        ending = await self._end_run_and_answer(done)
                        self.journal.after_commit(partial(driver.release, ending))
                    await self.advance()
                self.replica.running.discard(driver)
            await self.journal.durable()
        except (Conflict, Damaged, LedgerFailed):
            driver.release(None)
        finally:
            self.replica.running.discard(driver)
            self.lock.remove_user()

    async def _go_on_or_end(self, active: ActiveRun) -> None:
        """Decides about an active run that has no process."""
        record, replica = active.record, self.replica
        briefing = None if active.handing_over else self._briefing
        has_caller = bool(briefing) or await recovery.has_caller(self.ledger, self.address.key, record)
        briefing = briefing or await read_briefing(self.ledger, self.address.key, record)
        agent = replica.pool.agents.get(self.address.agent)
        ending = continuing.ending(active, agent, has_caller, briefing is not None)
        if ending and self.files and record.files.visit:
            files.announce(self.session)
            self._begin_chores(partial(self.files.take, active, FolderJob.TAKE_LATE))
        elif ending:
            await self._end_run_and_answer(ending)
        elif self.journal.failure:
            raise self.journal.failure
        elif active.handing_over:
            self._disown()
        elif briefing:
            cause = continuing.go_on(self.session, active)
            self.journal.after_commit(partial(self._report_continuation, record, cause))
            replica.holdings.note_run(self.journal, record)
            self._launch(briefing)

    def _report_continuation(self, record: stored.RunRecord, cause: "pb.ContinueCause.ValueType") -> None:
        if not self.journal.failure:
            observer.run_continued(self.address.tenant, record, cause)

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
                record = await self.runs.find(pending.run_id) if pending.run_id else None
                move = await self.runs.plan_move(pending)
            if self.journal.failure:
                raise self.journal.failure
            if done and session.active:
                ending, self._briefing = lifecycle.end(session, session.active, done), None
            done = None
            if pending and (due := undoing.due(session, pending, move.undoable.values())):
                undoer = Undoer(
                    self._chores, self.files, self.journal, session, self.replica.policy.undo_timeout
                )
                self._begin_chores(partial(undoer.undo, due))
                break
            if (
                pending
                and self.files
                and move.has_folder
                and not (move.unrestorable or files.is_rewound(session))
            ):
                files.begin_rewind(session, move.file_moves)
                self._begin_chores(partial(self.files.rewind, move))
                break
            if pending:
                response = stopping.answer_pending(session, pending, record, move)
                self.journal.after_commit(partial(self._give, self.answers.take(pending), response))
        return ending

    def _begin_chores(self, work: Callable[[], Awaitable[None]]) -> None:
        self.is_at_chores = True
        self.quiet.clear()
        self.lock.add_user()
        task = spawn(self._advance_after(work))
        self.replica.chores.add(task)
        task.add_done_callback(self.replica.chores.discard)

    async def _advance_after(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            with suppress(Conflict, Damaged, LedgerFailed), self.guarded():
                await self.journal.durable()
                await work()
            async with self.lock:
                self.is_at_chores = False
                self.quiet.set()
                with self.guarded():
                    await self.advance()
            await self.journal.durable()
        except (Conflict, Damaged, LedgerFailed):
            # The request is stored, so whoever recovers the session goes on with it.
            pass
        finally:
            self.lock.remove_user()

    def _give(self, answers: list[LaterAnswer], response: api.CancelResponse | None) -> None:
        for answer in answers:
            answer.set_result(None if self.journal.failure else response)

    # Failures

    async def recover(self, from_backup: bool) -> None:
        """Takes up what a lost or departed server left: its active run, its stored requests and its queue."""
        session = self.session
        await recovery.load(self.ledger, self.address.key, session)
        if from_backup:
            stopping.halt_restored(session)
        if session.active:
            session.active.handing_over = self.replica.draining
        await self.advance()
        session.touch()
        await self.journal.settled()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Refusals come before any change. After another error the session in memory cannot be trusted."""
        try:
            yield
        except Exception as error:
            if isinstance(error, Damaged) or not isinstance(error, Refused):
                self.journal.fail(error)
            raise

    def _on_failure(self, error: Exception) -> None:
        # A command that has lost a race with another replica is tried again, unless its run has begun.
        has_begun = (self.driver and self.driver.launched) or (self.line and self.line.agent)
        if not isinstance(error, Conflict) or has_begun:
            self.replica.give_up_session(self.address, error)
            if self.line:
                self.line.close(pb.Stop(reason="The ledger failed"))
        if self.driver:
            self.driver.abandon()
        self._chores.abandon()
        self._withdraw_claim()
        self._give(self.answers.take(None), None)
