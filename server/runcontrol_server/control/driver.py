"""Takes one attempt of a run through a worker: starts it, stores its reports and answers its questions."""

import asyncio
from functools import partial

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import reports
from runcontrol_server.contract.errors import Refused
from runcontrol_server.contract.reports import Done, FolderJob, Question, Report, Start, lost
from runcontrol_server.contract.storage import Past
from runcontrol_server.control.briefing import Briefing
from runcontrol_server.control.chores import answer_of_ledger
from runcontrol_server.control.files import SessionFiles
from runcontrol_server.control.holdings import Holdings
from runcontrol_server.control.journal import Journal
from runcontrol_server.control.streams.feed import Feed
from runcontrol_server.control.streams.gathering import Gatherer
from runcontrol_server.ledger.database import Damaged
from runcontrol_server.rules import continuing, files, lifecycle, progress, status, undoing
from runcontrol_server.rules.change import Ending
from runcontrol_server.rules.session import ActiveRun, Session
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.supervisor.placed import PlacedRun
from runcontrol_server.supervisor.placement import Claim
from runcontrol_server.supervisor.pool import Pool
from runcontrol_server.system.tasks import spawn


class RunDriver:
    def __init__(
        self,
        pool: Pool,
        claim: Claim,
        holdings: Holdings,
        feed: Feed,
        journal: Journal,
        session: Session,
        files: SessionFiles | None,
    ) -> None:
        assert session.active
        self._active: ActiveRun = session.active
        self._pool = pool
        self._claim = claim
        self._files = files
        self._holdings = holdings
        self._ledger = feed.ledger
        self._gatherer = Gatherer(feed.permits, self._apply)
        self._journal = journal
        self.session = session
        self._placed: PlacedRun | None = None
        self._told_to_pause = False
        self._has_visited = self._has_stopped = False
        self._timers: list[asyncio.TimerHandle] = []

    @property
    def record(self) -> stored.RunRecord:
        return self._active.record

    @property
    def session_key(self) -> int:
        return self._journal.address.key

    @property
    def can_move(self) -> bool:
        # A reload may have taken the agent away.
        agent = self._pool.agents.get(self.record.run.agent)
        return agent is not None and agent.can_continue and continuing.can_move(self._active)

    @property
    def launched(self) -> bool:
        return self._placed is not None

    async def run(self, briefing: Briefing) -> Done:
        """Returns when the run's code has stopped, and the files that it wrote are stored."""
        done = await self._run_code(briefing)
        self._has_stopped = True
        if self._files and self.record.files.visit and not self._journal.failure:
            # If this attempt never got to the folder, the visit is that of one that was lost earlier.
            await self._files.take(self._active, FolderJob.TAKE if self._has_visited else FolderJob.TAKE_LATE)
        return done

    async def _run_code(self, briefing: Briefing) -> Done:
        try:
            start = await self._prepare(briefing)
            worker = await self._pool.place(self._claim) if start else None
        finally:
            self._pool.withdraw(self._claim)
        if start and worker:
            start.ticket = self._claim.ticket
            self._placed = PlacedRun(worker, start, self._active.record.number, self._gatherer.receive)
            return await self._follow(self._placed)
        if self._active.handing_over:
            continuing.hand_over(self._active, between_steps=True)
        elif self._active.record.run.status == status.RUNNING:
            return lost("WORKER_LOST", "No worker process could be started")
        return Done(method=pb.STOP_METHOD_NOT_STARTED)

    async def _follow(self, placed: PlacedRun) -> Done:
        seconds, left = continuing.timeout(self.record, self.session.clock())
        self._stop_after(left, pb.STOP_CAUSE_TIMEOUT, f"The run reached its timeout of {seconds:g} s")
        self.pass_on_stop()
        try:
            done = await self._wait(placed)
        finally:
            self._gatherer.flush()
            for timer in self._timers:
                timer.cancel()
        if self._active.loss and done.method == pb.STOP_METHOD_FENCED:
            # It must not go on elsewhere while something of it may still act in a shared worker.
            await placed.wait_for_workers_end()
        return done

    async def _wait(self, placed: PlacedRun) -> Done:
        return await placed.wait()

    async def end_leftovers_if_stopped(self) -> None:
        """A stop can be accepted after the agent has completed, and before the run's end is stored."""
        key, record = self._journal.address.key, self._active.record
        if (
            self._placed
            and self._placed.has_left_something
            and (not status.may_work(record.run) or self._journal.failure)
        ):
            self._holdings.retirement.end_leftovers(key, [record.number])
            await self._holdings.retirement.ended(key)

    async def _prepare(self, briefing: Briefing) -> Start | None:
        """No agent code runs before the run is durable, or a retry after a crash would run it twice."""
        journal, active = self._journal, self._active
        try:
            await journal.durable()
            # What the run replaces must have let go of its ports and files.
            await self._holdings.retirement.ended(journal.address.key)
            state, artifacts = await self._ledger.values(journal.address)
        except Damaged as error:
            self._fail(error)
        except Exception as error:
            journal.fail(error)
        if journal.failure or active.record.run.status != status.RUNNING or active.pausing:
            return None
        opening = [
            data for _, data in active.messages or () if pb.Message.FromString(data).role != pb.ROLE_USER
        ]
        record, address = active.record.SerializeToString(), journal.address
        secrets = self._holdings.secrets.of_run(address, active.record.number)
        return Start(
            address.key,
            record,
            briefing.input.SerializeToString(),
            state,
            artifacts,
            opening,
            briefing.answers,
            secrets,
            address.tenant,
            folder=self._files.order(FolderJob.RUN) if self._files else None,
        )

    def stop(self, why: pb.Stop) -> None:
        """For a stop that is the server's own decision, and no command's."""
        lifecycle.stop(self.session, self._active.record, why)
        self._journal.submit()
        self.pass_on_stop()

    def _fail(self, error: Damaged) -> None:
        if self.session.active is self._active:
            lifecycle.fail(self.session, self._active, error.message, error.reason)
            self._journal.submit()
            self.pass_on_stop()

    def hand_over(self) -> None:
        """Has the run stop at its next step boundary, to go on at another server."""
        self._active.handing_over = True
        self.pass_on_stop()

    def cut_off(self) -> None:
        """Stops a run that is being handed over in the middle of its step, which counts as a crash."""
        self._halt(between_steps=False)

    def _halt(self, between_steps: bool) -> None:
        active = self._active
        if self.record.run.status == status.RUNNING and not active.loss:
            continuing.hand_over(active, between_steps)
        if between_steps or active.loss:
            active.grace = 0
            self.pass_on_stop()
        else:
            self.stop(pb.Stop(cause=pb.STOP_CAUSE_SHUTDOWN))

    def pass_on_stop(self) -> None:
        """Tells the worker of a stop or a pause that the rules have recorded, if there is a new one."""
        active, placed = self._active, self._placed
        if placed is None:
            if active.grace is not None or active.pausing:
                self._pool.withdraw(self._claim)
        elif active.grace is not None:
            stop = active.record.run.stop
            cause = (
                pb.StopCause.Name(stop.cause or pb.STOP_CAUSE_SHUTDOWN).removeprefix("STOP_CAUSE_").lower()
            )
            grace, active.grace = active.grace, None
            placed.stop(grace, stop.reason or cause)
        elif active.pausing and not self._told_to_pause:
            self._told_to_pause = True
            placed.pause(True)
        if placed and active.step_grace is not None:
            seconds, active.step_grace = active.step_grace, None
            self._stop_after(seconds, pb.STOP_CAUSE_REQUESTED)

    def abandon(self) -> None:
        """Stops the code of a run that can no longer be stored."""
        self._active.grace = 0
        self.pass_on_stop()

    def release(self, ending: Ending | None) -> None:
        messages = self._active.messages
        if self._placed and ending and messages is not None and not self._journal.failure:
            past = Past(ending.record.SerializeToString(), [data for _, data in sorted(messages)], [])
            self._placed.release(past, self._active.record_count)
        elif self._placed:
            self._placed.release()

    def _stop_after(self, seconds: float, cause: "pb.StopCause.ValueType", reason: str = "") -> None:
        why = pb.Stop(cause=cause, reason=reason)
        self._timers.append(asyncio.get_running_loop().call_later(seconds, self.stop, why))

    def _apply(self, received: list[Report]) -> None:
        session, active, journal = self.session, self._active, self._journal
        for report in received:
            if isinstance(report, Question):
                self._consider(report)
            elif type(report) is reports.SetSecret:
                self._holdings.secrets.set(journal.address, active.record.number, report.name, report.value)
            elif type(report) is reports.AtBoundary:
                self._on_boundary()
            elif not journal.failure:
                progress.apply(session, active, report)
        journal.submit()
        self.pass_on_stop()

    def _on_boundary(self) -> None:
        active = self._active
        if not self.can_move and self.record.run.status == status.RUNNING and self._placed:
            # Its last step has tied it to this server, so it is left to finish here.
            active.handing_over = self._told_to_pause = False
            self._placed.pause(False)
        elif active.pausing and status.may_work(self.record.run):
            self._halt(between_steps=True)

    def _consider(self, question: Question) -> None:
        match question:
            case reports.Admit():
                call = pb.ToolCall.FromString(question.call)
                verdict = progress.admit(self.session, self._active, call, question.nested)
                # The worker must know of a pause before it hears that the call has to wait.
                self.pass_on_stop()
                self._journal.after_commit(partial(self._answer, question, verdict))
            case reports.AddUndo():
                verdict = undoing.add(
                    self.session, self._active, stored.UndoAction.FromString(question.action)
                )
                self._journal.after_commit(partial(self._answer, question, verdict))
            case reports.SetFiles():
                report = stored.FilesReport.FromString(question.report)
                if report.borrowed_blob_ids:
                    spawn(self._borrow_blobs(question, report))
                else:
                    self._set_files(question, report)
            case reports.Seal():
                self._journal.after_commit(
                    partial(self._answer, question, progress.seal(self.session, self._active))
                )
            case _:
                spawn(self._look_up(question))

    def _set_files(self, question: Question, report: stored.FilesReport) -> None:
        self._has_visited = True
        files.apply(self.session, self._active, report)
        self._journal.after_commit(partial(self._answer, question, b""))

    async def _borrow_blobs(self, question: Question, report: stored.FilesReport) -> None:
        address = self._journal.address
        try:
            sizes = {id: await self._ledger.blob_size(address, id) for id in report.borrowed_blob_ids}
        except Refused:
            self._fail(Damaged("a blob of the session's files"))
        except Exception as error:
            self._journal.fail(error)
        else:
            if not self._has_stopped:
                for id, size in sizes.items():
                    self.session.change.link_blob(self.record.number, pb.Blob(blob_id=id, size=size))
                self._set_files(question, report)
                return
        self._answer(question, None)

    def _answer(self, question: Question, data: bytes | None) -> None:
        if self._placed:
            self._placed.answer(question, None if self._journal.failure else data)

    async def _look_up(self, question: Question) -> None:
        try:
            self._answer(question, await answer_of_ledger(self._ledger, self._journal, question))
        except Damaged as error:
            self._fail(error)
