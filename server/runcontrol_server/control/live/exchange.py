"""Takes one exchange of a live call through the worker that the call already holds."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.live import BeginExchange, EndExchange
from runcontrol_server.contract.reports import Done, Report, lost
from runcontrol_server.control.briefing import Briefing
from runcontrol_server.control.driver import RunDriver
from runcontrol_server.control.live.connection import Connection
from runcontrol_server.control.owner import Owner
from runcontrol_server.rules import live, status
from runcontrol_server.rules.change import Ending
from runcontrol_server.supervisor.placed import PlacedRun


class ExchangeDriver(RunDriver):
    """A stop of the run is a stop of the whole connection, since its tasks are not told apart by run."""

    def __init__(
        self, owner: Owner, connection: Connection, question: BeginExchange, on_end: Callable[[], None]
    ) -> None:
        replica = owner.replica
        super().__init__(
            replica.pool,
            connection.claim,
            replica.holdings,
            replica.feed,
            owner.journal,
            owner.session,
            owner.files,
        )
        self._connection = connection
        self._question = question
        self._on_end = on_end
        self.has_ended_connection = False
        self._end: asyncio.Future[EndExchange] = asyncio.get_running_loop().create_future()

    @property
    def can_move(self) -> bool:
        return False

    @property
    def takes_reports(self) -> bool:
        return self.launched and not self._end.done()

    def receive(self, report: Report) -> None:
        if type(report) is EndExchange:
            self._end.set_result(report)
        else:
            self._gatherer.receive([report])

    async def _run_code(self, briefing: Briefing) -> Done:
        start, placed = await self._prepare(briefing), self._connection.placed
        assert placed
        if start is None:
            self._connection.stop("The run was stopped")
            await self._connection.ended
            return Done(method=pb.STOP_METHOD_NOT_STARTED)
        self._placed = placed
        placed.answer(self._question, msgspec.msgpack.encode(start))
        return await self._follow(placed)

    async def _wait(self, placed: PlacedRun) -> Done:
        connection = self._connection
        endings: list[asyncio.Future[Any]] = [self._end, connection.ended]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        end = self._end.result() if self._end.done() else None
        if end and not (end.must_disconnect or placed.was_asked_to_stop):
            return end.done
        self.has_ended_connection = True
        connection.stop("The run has ended")
        done = await connection.ended
        assert done
        if end:
            return replace(end.done, method=done.method)
        if self.record.run.status == status.RUNNING and not pb.Run.FromString(done.outcome).HasField(
            "failure"
        ):
            return lost("AGENT_ERROR", "The agent left the call before the exchange had begun")
        return done

    def _on_boundary(self) -> None:
        if self._active.pausing and status.may_work(self.record.run):
            self._halt(between_steps=True)

    async def end_leftovers_if_stopped(self) -> None:
        """A stop can be accepted after the exchange has ended in the worker, and before that is stored."""
        self._on_end()
        stop = self.record.run.stop
        if stop.cause == pb.STOP_CAUSE_REQUESTED:
            await self._connection.disconnect(stop.reason or "The run was cancelled")
        elif self.record.run.status != status.RUNNING or self._journal.failure:
            self.has_ended_connection = True
            self._connection.stop(stop.reason)
            await self._connection.ended
        elif self._end.done() and self._end.result().barged_in:
            live.barge_in(self.session, self._active, self._end.result().done)

    def release(self, ending: Ending | None) -> None:
        """The connection keeps the worker."""
