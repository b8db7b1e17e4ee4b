"""Runs a rewind's undo actions in a worker, one after another."""

import asyncio
import logging

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.reports import Chore, Done, Start, lost
from runcontrol_server.control.journal import Journal
from runcontrol_server.control.replica import Replica
from runcontrol_server.rules import continuing, status, undoing
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored
from runcontrol_server.supervisor.placed import PlacedRun

log = logging.getLogger("runcontrol.control")


class Undoer:
    def __init__(self, replica: Replica, journal: Journal, session: Session) -> None:
        self._pool = replica.pool
        self._seconds = replica.policy.undo_timeout
        self._journal = journal
        self._session = session
        self._placed: PlacedRun | None = None

    async def undo(self, due: list[undoing.Due]) -> None:
        for record, action in due:
            undoing.begin(self._session, record, action)
            # This also stores the outcome of the action before, so a crash repeats only the one under way.
            await self._journal.durable()
            problem = await self._problem_of(record, action)
            undoing.finish(self._session, record, action, problem)
            if problem:
                names = {"session_id": record.run.session_id, "run_id": record.run.run_id}
                log.warning("The undo action %s failed", action.function, extra=names)

    def abandon(self) -> None:
        """Stops an action whose outcome can no longer be stored."""
        if self._placed:
            self._placed.stop(0, "The ledger failed")

    async def _problem_of(self, record: stored.RunRecord, action: stored.UndoAction) -> str:
        for _ in range(1 + continuing.MOST_CRASHES):
            outcome = pb.Run.FromString((await self._perform(record, action)).outcome)
            if outcome.failure.code != "WORKER_LOST" or self._journal.failure:
                break
        return "" if outcome.status == status.COMPLETED else outcome.failure.message

    async def _perform(self, record: stored.RunRecord, action: stored.UndoAction) -> Done:
        address, loop = self._journal.address, asyncio.get_running_loop()
        claim = self._pool.claim(address.tenant, address.key)
        # The time counts from here, since the caller of the rewind waits even while no worker is free.
        deadline = loop.time() + self._seconds
        timer = loop.call_at(deadline, self._pool.withdraw, claim)
        worker = await self._pool.place(claim)
        timer.cancel()
        if worker is None:
            return lost("LIMIT_EXCEEDED", f"No worker was free within {self._seconds:g} s")
        start = Start.of_chore(address.key, address.tenant, record, Chore(action.function, action.args_json))
        start.ticket = claim.ticket
        placed = self._placed = PlacedRun(worker, start, record.number, lambda reports: None)
        if self._journal.failure:
            self.abandon()
        timer = loop.call_at(deadline, placed.stop, 0, "timeout")
        done = await placed.wait()
        timer.cancel()
        placed.release()
        if placed.was_asked_to_stop and pb.Run.FromString(done.outcome).status != status.COMPLETED:
            return lost("LIMIT_EXCEEDED", f"The undo action was stopped after {self._seconds:g} s")
        return done
