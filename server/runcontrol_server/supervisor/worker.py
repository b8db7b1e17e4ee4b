"""The server's handle on one worker process."""

import asyncio
import signal
import time
from collections.abc import Coroutine
from itertools import count
from math import inf
from typing import Any, Protocol, cast

from runcontrol_server.contract.reports import Question, Report
from runcontrol_server.supervisor.leftovers import Leftovers
from runcontrol_server.supervisor.states import LIVE, TRANSITIONS, WorkerState
from runcontrol_server.system import processes
from runcontrol_server.system.processes import Process
from runcontrol_server.system.tasks import spawn
from runcontrol_server.worker import wire


class RunListener(Protocol):
    """The server's side of a run in the worker."""

    def receive(self, reports: list[Report]) -> None: ...

    def lose_worker(self) -> None: ...


class WorkerListener(Protocol):
    def worker_changed(self, worker: "Worker", earlier: WorkerState) -> None: ...

    def worker_died(self, worker: "Worker") -> None: ...

    def run_released(self, worker: "Worker") -> None: ...

    def learn(self, lesson: wire.Lesson) -> None: ...


class Worker(asyncio.Protocol):
    def __init__(self, listener: WorkerListener, isolated: bool) -> None:
        self.isolated = isolated
        self.state = WorkerState.STARTING
        self.since = time.monotonic()
        self.forked = inf
        self.process: Process | None = None
        self.keeper: Process | None = None
        # None until its first run. It never serves another.
        self.tenant: str | None = None
        # The key of the only session that it may serve, if something in it keeps to that one's folder.
        self.tied_to = 0
        # By ticket. A run that is on its way has a ticket and no listener yet.
        self.runs: dict[int, RunListener | None] = {}
        # The keys of the sessions that it may still hold something of, oldest first.
        self.sessions: dict[int, None] = {}
        self.leftovers = Leftovers()
        # When it is to be replaced, because it has served a session that is now deleted.
        self.retires = inf
        # It has the code from before a reload, and takes no more runs.
        self.is_outdated = False
        # Why it could not start, or why the watchdog has killed it.
        self.problem = ""
        self.transport: asyncio.Transport | None = None
        self._listener = listener
        self._tickets = count(1)
        self._buffer = bytearray()
        self._orders: list[wire.Order] = []
        self._flushing = False
        self._endings: set[asyncio.Task[None]] = set()

    def enter(self, state: WorkerState) -> None:
        if state is not self.state:
            if state not in TRANSITIONS[self.state]:
                raise AssertionError(f"a worker cannot go from {self.state.name} to {state.name}")
            earlier, self.state, self.since = self.state, state, time.monotonic()
            self._listener.worker_changed(self, earlier)

    # Its runs

    def take_run(self, tenant: str, session_key: int) -> int:
        """Gives the run's ticket."""
        ticket = next(self._tickets)
        self.tenant, self.runs[ticket] = tenant, None
        self.sessions.pop(session_key, None)
        self.sessions[session_key] = None
        if len(self.sessions) > wire.REMEMBERED_SESSIONS:
            del self.sessions[next(iter(self.sessions))]
        self.enter(WorkerState.BUSY)
        return ticket

    def release_run(self, ticket: int) -> None:
        del self.runs[ticket]
        if self.runs:
            self._listener.run_released(self)
        elif self.state is WorkerState.DRAINING:
            self.end()
        elif self.state is WorkerState.BUSY:
            self.enter(WorkerState.RESERVED if self.leftovers else WorkerState.IDLE)

    def send(self, order: wire.Order) -> None:
        """`Remember` waits for the next order or for `flush`, so as not to delay the answer to a caller."""
        self._orders.append(order)
        if not self._flushing and type(order) is not wire.Remember:
            self._flushing = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        orders, self._orders, self._flushing = self._orders, [], False
        if orders and self.state in LIVE and self.transport and not self.transport.is_closing():
            self.transport.write(wire.frame(orders))

    # Its end

    def end(self, patience: float = wire.CLEAN_UP) -> asyncio.Task[None]:
        """Kills the worker, and ends all that it has started but for its leftovers.

        Processes get SIGTERM, and SIGKILL after `patience` seconds. The task is done when they are gone.
        """
        if self.process:
            self.leftovers.take_over_output(self.process)
            self.process.send(signal.SIGKILL)
        elif self.transport:
            self.transport.abort()
        return self._end_tree(self._wait_for_the_rest(patience))

    def dismiss(self) -> asyncio.Task[None]:
        """Like `end`, for a worker with no run. It may exit by itself first, and so send its last spans."""

        async def exit() -> None:
            deadline = time.monotonic() + 2 * wire.CLEAN_UP
            while self.process and not self.process.has_exited() and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
            self.end()

        if self.transport and not self.transport.is_closing():
            self.transport.write_eof()
        return self._end_tree(exit())

    def retire(self) -> None:
        """For one that is idle or reserved."""
        if self.state is WorkerState.IDLE:
            self.dismiss()
        else:
            self.end()

    def _end_tree(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.leftovers.inside.clear()
        task = spawn(work)
        if self.state is not WorkerState.GONE:
            self._endings.add(task)
            task.add_done_callback(self._on_ended)
            self.enter(WorkerState.ENDING)
        return task

    async def _wait_for_the_rest(self, patience: float) -> None:
        if keeper := self.keeper:
            await processes.end(lambda: keeper.descendants(self.leftovers.processes), patience)

    def _on_ended(self, task: asyncio.Task[None]) -> None:
        self._endings.remove(task)
        if not self._endings:
            if not self.leftovers:
                self.leftovers.close()
            self.enter(WorkerState.KEEPING if self.leftovers else WorkerState.GONE)

    # Its socket

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if self.state in LIVE:
            self._listener.worker_died(self)
            self.end()
        for listener in list(self.runs.values()):
            if listener:
                listener.lose_worker()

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
                if listener := self.runs.get(ticket):
                    listener.receive(reports)
                else:
                    self.receive_without_run(reports)

    def receive_without_run(self, reports: list[Report]) -> None:
        """The worker's own reports, and those of code whose run has ended, which are dropped."""
        for report in reports:
            match report:
                case wire.Forked():
                    self.process, self.keeper = report.worker, report.keeper
                    self.forked = time.monotonic()
                case wire.Ready() if self.state is WorkerState.STARTING:
                    self.enter(WorkerState.IDLE)
                case wire.Broken():
                    self.problem = report.message
                case wire.Lesson():
                    self._listener.learn(report)
                case wire.StillLeft() if self.state in (WorkerState.BUSY, WorkerState.RESERVED):
                    self.leftovers.update(report.left_processes, report.left_inside)
                    if self.state is WorkerState.RESERVED and not self.leftovers:
                        self.enter(WorkerState.IDLE)
                case Question():
                    self.send(wire.Answer(report.id, None))
