"""The server's side of one call of an agent's live function, which holds a worker until it ends."""

import asyncio
from collections.abc import Callable

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.live import (
    Acknowledge,
    ClearMedia,
    Connect,
    Deliver,
    Frame,
    Listening,
    Play,
    Taken,
)
from runcontrol_server.contract.reports import Done, Report
from runcontrol_server.control.live.line import Line
from runcontrol_server.supervisor.placed import PlacedRun
from runcontrol_server.supervisor.placement import Claim
from runcontrol_server.supervisor.pool import Pool
from runcontrol_server.system.tasks import spawn

_WORKER_PATIENCE_SECONDS = 15
# While a worker has this many bytes left to read, frames wait in the line, which is bounded.
_MOST_UNREAD = 256 * 1024


class Connection:
    """It passes media straight to the line, and all other reports to `on_report`."""

    def __init__(
        self, pool: Pool, claim: Claim, start: Connect, line: Line, on_report: Callable[[Report], None]
    ) -> None:
        self.claim = claim
        self.placed: PlacedRun | None = None
        # Why it was told to stop, if a command did so.
        self.stopped_for = ""
        self._is_listening = False
        self._pool = pool
        self._line = line
        self._on_report = on_report
        # Its result is None if it never had a worker.
        self.ended: asyncio.Task[Done | None] = spawn(self._live(start))

    async def _live(self, start: Connect) -> Done | None:
        pool, claim = self._pool, self.claim
        timer = asyncio.get_running_loop().call_later(_WORKER_PATIENCE_SECONDS, pool.withdraw, claim)
        worker = await pool.place(claim)
        timer.cancel()
        if worker is None:
            return None
        if self.stopped_for:
            worker.release_run(claim.ticket)
            return None
        start.ticket = claim.ticket
        placed = self.placed = PlacedRun(worker, start, 0, self._receive)
        done = await placed.wait()
        self._is_listening = False
        placed.release()
        if placed.was_asked_to_stop or pb.Run.FromString(done.outcome).HasField("failure"):
            self._line.clear_media()
        return done

    @property
    def is_stopping(self) -> bool:
        return bool(self.ended.done() or self.stopped_for or (self.placed and self.placed.was_asked_to_stop))

    @property
    def takes_frames(self) -> bool:
        return self._is_listening and not self.is_stopping

    @property
    def is_behind(self) -> bool:
        transport = self.claim.worker and self.claim.worker.transport
        return not transport or transport.is_closing() or transport.get_write_buffer_size() >= _MOST_UNREAD

    def deliver(self, frame: Frame | None) -> None:
        assert self.claim.worker
        self.claim.worker.send(Deliver(self.claim.ticket, frame))

    def stop(self, reason: str) -> None:
        self._pool.withdraw(self.claim)
        if self.placed and not self.ended.done():
            self._line.clear_media()
            self.placed.stop(0, reason)

    async def disconnect(self, reason: str) -> None:
        self.stopped_for = self.stopped_for or reason
        self.stop(reason)
        await asyncio.wait([self.ended])

    def _receive(self, reports: list[Report]) -> None:
        for report in reports:
            if type(report) is Play:
                if not self.is_stopping:
                    self._line.play(report)
            elif type(report) is ClearMedia:
                self._line.unanswered.note_barge_in()
                self._line.clear_media()
            elif type(report) is Taken:
                self._line.unanswered.note_taken()
            elif type(report) is Acknowledge:
                self._line.unanswered.acknowledge(report.frame)
                self._line.confirm(self._line.unanswered.settled_messages)
            elif type(report) is Listening:
                self._is_listening = True
                self._line.resume()
            else:
                self._on_report(report)
