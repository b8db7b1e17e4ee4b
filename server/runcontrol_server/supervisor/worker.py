"""The server's handles on one worker process, and on one run in it."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from math import inf
from typing import TYPE_CHECKING, cast

import psutil

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.reports import Done, Past, Question, Report, Shielded, Start
from runcontrol_server.worker import wire

if TYPE_CHECKING:
    from runcontrol_server.supervisor.pool import Pool

# A worker whose loop has been silent for this long gets no new runs.
STALLED = 0.3


class Execution:
    """A run from its hand-over to the pool until its code has stopped, or is fenced.

    `on_done` is called exactly once, and `on_reports` never after it.
    """

    def __init__(
        self,
        pool: "Pool",
        start: Start,
        on_reports: Callable[[list[Report]], None],
        on_done: Callable[[Done], None],
    ) -> None:
        self.start = start
        self.worker: Worker | None = None
        self.done = False
        self._pool = pool
        self._on_reports = on_reports
        self._on_done = on_done
        self._clock = wire.StopClock()
        self._timer: asyncio.TimerHandle | None = None
        # Past the end of the ladder, and about to be killed or fenced.
        self.overdue = False

    @property
    def stopping(self) -> bool:
        return self._clock.due < inf

    def stop(self, grace: float, reason: str) -> None:
        if self.done:
            return
        self._clock.due = min(self._clock.due, time.monotonic() + grace)
        if self.worker is None:
            self.finish(Done(method=pb.STOP_METHOD_NOT_STARTED))
        else:
            self.worker.send(wire.Stop(self.start.ticket, self._clock.due, reason))
            self._arm()

    def answer(self, question: Question, data: bytes | None) -> None:
        if self.worker:
            self.worker.send(wire.Answer(question.id, data))

    def release(self, past: Past | None = None, record_count: int = 0) -> None:
        """Lets the worker forget the run. `past` spares it reading the run back for the next turn."""
        if self.worker:
            self.worker.send(wire.Ended(self.start.ticket, past, record_count))

    def receive(self, reports: list[Report]) -> None:
        first = 0
        for index, report in enumerate(reports):
            if type(report) is Shielded:
                self._clock.shielded_until = inf if report.active else time.monotonic()
                self._arm()
            elif type(report) is Done:
                self._on_reports(reports[first:index])
                first = index + 1
                # A run that ended just as its stop was sent answers again, once its leftovers are gone.
                if report.method or not self.stopping:
                    self.finish(report)
                    return
        self._on_reports(reports[first:])

    def finish(self, done: Done) -> None:
        self.done = True
        if self._timer:
            self._timer.cancel()
        self._pool.forget(self)
        self._on_done(done)

    def lose(self, message: str) -> None:
        if self.stopping:
            self.finish(Done(method=pb.STOP_METHOD_KILLED))
        else:
            failure = pb.Failure(code="WORKER_LOST", message=message)
            self.finish(Done(pb.Run(failure=failure).SerializeToString()))

    def _arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self.stopping:
            delay = self._clock.begins + wire.KILL - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay, self._expire)

    def _expire(self) -> None:
        self.overdue = True
        if self.worker:
            self._pool.force(self, self.worker)


class Worker(asyncio.Protocol):
    def __init__(self, pool: "Pool") -> None:
        self.pid = 0
        self.runs: dict[int, Execution] = {}
        self.ready: asyncio.Future[wire.Ready | wire.Unfit] = asyncio.get_running_loop().create_future()
        # It takes runs only if no other worker can, and is killed when its runs have ended.
        self.draining = False
        # It holds code that no longer belongs to a live run.
        self.fenced = False
        self.killed = False
        self.last_beat = -inf
        self.idle_since = time.monotonic()
        self.transport: asyncio.Transport | None = None
        # Each run's ticket waits in this pipe, and whoever reads it, worker or server, has the run.
        self.tickets, self._ticket_writer = os.pipe()
        os.set_blocking(self.tickets, False)
        os.set_blocking(self._ticket_writer, False)
        self._pool = pool
        self._numbers = count(1)
        self._buffer = bytearray()
        self._orders: wire.Orders = []
        self._flushing = False

    def responsive(self, now: float) -> bool:
        return not self.killed and now - self.last_beat < STALLED

    def take(self, execution: Execution) -> bool:
        ticket = next(self._numbers)
        try:
            os.write(self._ticket_writer, wire.TICKET.pack(ticket))
        except BlockingIOError:
            return False
        execution.worker, execution.start.ticket = self, ticket
        self.runs[ticket] = execution
        self.send(execution.start)
        return True

    def recall(self) -> list[Execution]:
        """Takes back the runs that the worker has not begun."""
        try:
            tickets = os.read(self.tickets, 1 << 20)
        except BlockingIOError:
            return []
        self._flush()
        recalled = [self.runs.pop(ticket) for (ticket,) in wire.TICKET.iter_unpack(tickets)]
        for execution in recalled:
            execution.release()
            execution.worker = None
        return recalled

    def send(self, order: Start | wire.Stop | wire.Answer | wire.Ended) -> None:
        """`Ended` waits for the next order or beat, so as not to delay the answer to a caller."""
        self._orders.append(order)
        if not self._flushing and type(order) is not wire.Ended:
            self._flushing = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        orders, self._orders, self._flushing = self._orders, [], False
        if orders and self.transport and not self.transport.is_closing():
            self.transport.write(wire.frame(orders))

    def kill(self) -> None:
        """Kills the worker and all that it started, in its process group or not."""
        if self.killed or not self.pid:
            return
        self.killed = True
        descendants = []
        with suppress(psutil.Error):
            descendants = psutil.Process(self.pid).children(recursive=True)
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        os.close(self.tickets)
        os.close(self._ticket_writer)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.ready.done():
            self.ready.set_result(wire.Unfit("A worker died while it was importing the agents"))
        self._pool.bury(self)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= wire.LENGTH.size:
            end = wire.LENGTH.size + wire.LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            frame = wire.reports_decoder.decode(buffer[wire.LENGTH.size : end])
            del buffer[:end]
            for ticket, reports in frame.items():
                if execution := self.runs.get(ticket):
                    execution.receive(reports)
                else:
                    self._receive_own(reports)

    def _receive_own(self, reports: list[Report]) -> None:
        for report in reports:
            match report:
                case wire.Beat():
                    self.last_beat = time.monotonic()
                    self._pool.dispatch()
                    self._flush()
                case wire.Ready() | wire.Unfit():
                    self.ready.set_result(report)
                case wire.Tainted():
                    self._pool.drain(self)
                case Question():
                    self.send(wire.Answer(report.id, None))
