"""Has workers do what is no run for a session, such as an undo action or a change to its folder."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import Refused
from runcontrol_server.contract.reports import Done, Question, Report, SetFiles, Start, lost
from runcontrol_server.contract.storage import AwaitStored, PutBlob, ReadBlob
from runcontrol_server.control.journal import Journal
from runcontrol_server.control.lookups import look_up
from runcontrol_server.ledger.database import Damaged
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.rules import continuing, status
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.supervisor.placed import PlacedRun
from runcontrol_server.supervisor.pool import Pool
from runcontrol_server.system.tasks import spawn

OnFiles = Callable[[stored.FilesReport], None]


async def answer_of_ledger(ledger: Ledger, journal: Journal, question: Question) -> bytes | None:
    """It raises Damaged, since None would read as "there is no such thing"."""
    try:
        await journal.durable()
        return await look_up(ledger, journal.address, question)
    except Damaged:
        raise
    except Refused:
        pass
    except Exception as error:
        journal.fail(error)
    return None


class Chores:
    def __init__(self, pool: Pool, ledger: Ledger, journal: Journal, session: Session) -> None:
        self._pool = pool
        self._ledger = ledger
        self._journal = journal
        self._session = session
        self._placed: set[PlacedRun] = set()

    async def perform(
        self,
        start: Start,
        run_number: int,
        seconds: float,
        patience: float | None = None,
        on_files: OnFiles = lambda report: None,
    ) -> pb.Failure | None:
        """The time counts from now, since a caller waits even while no worker is free.

        `patience` is a shorter time for that wait. The blobs that the chore stores become those of the
        run with that number.
        """
        for _ in range(1 + continuing.MOST_CRASHES):
            done = await self._attempt(start, run_number, seconds, patience or seconds, on_files)
            outcome = pb.Run.FromString(done.outcome)
            if outcome.failure.code != "WORKER_LOST" or self._journal.failure:
                break
        return None if outcome.status == status.COMPLETED else outcome.failure

    def abandon(self) -> None:
        """Stops the chores, whose outcomes can no longer be stored."""
        for placed in self._placed:
            placed.stop(0, "The ledger failed")

    async def _attempt(
        self, start: Start, run_number: int, seconds: float, patience: float, on_files: OnFiles
    ) -> Done:
        address, loop = self._journal.address, asyncio.get_running_loop()
        claim = self._pool.claim(address.tenant, address.key)
        deadline = loop.time() + seconds
        timer = loop.call_later(patience, self._pool.withdraw, claim)
        worker = await self._pool.place(claim)
        timer.cancel()
        if worker is None:
            return lost("LIMIT_EXCEEDED", f"No worker was free within {patience:g} s")
        start.ticket = claim.ticket
        placed: PlacedRun = PlacedRun(
            worker, start, run_number, lambda reports: self._receive(placed, run_number, on_files, reports)
        )
        self._placed.add(placed)
        if self._journal.failure:
            self.abandon()
        timer = loop.call_at(deadline, placed.stop, 0, "timeout")
        done = await placed.wait()
        timer.cancel()
        placed.release()
        self._placed.remove(placed)
        if placed.was_asked_to_stop and pb.Run.FromString(done.outcome).status != status.COMPLETED:
            chore = "The undo action" if start.chore else "The work on the session's files"
            return lost("LIMIT_EXCEEDED", f"{chore} was stopped after {seconds:g} s")
        return done

    def _receive(self, placed: PlacedRun, run_number: int, on_files: OnFiles, reports: list[Report]) -> None:
        for report in reports:
            if isinstance(report, PutBlob):
                self._session.change.put_blob(run_number, report)
            elif isinstance(report, SetFiles):
                on_files(stored.FilesReport.FromString(report.report))
                self._journal.after_commit(partial(self._answer, placed, report, b""))
            elif isinstance(report, AwaitStored | ReadBlob):
                spawn(self._look_up(placed, report))
        self._journal.submit()

    async def _look_up(self, placed: PlacedRun, question: Question) -> None:
        data = None
        with suppress(Damaged):
            data = await answer_of_ledger(self._ledger, self._journal, question)
        self._answer(placed, question, data)

    def _answer(self, placed: PlacedRun, question: Question, data: bytes | None) -> None:
        placed.answer(question, None if self._journal.failure else data)
