"""The server's side of a run in a worker. It takes a stop's last step, which is to kill the worker."""

import asyncio
import time
from collections.abc import Callable
from math import inf

from msgspec.structs import replace

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.reports import Done, Question, Report, Shielded, Start, lost
from runcontrol_server.contract.storage import Past
from runcontrol_server.supervisor.states import LIVE, WorkerState
from runcontrol_server.supervisor.worker import Worker
from runcontrol_server.worker import wire

# Even when a run's time to clean up is over, its processes get SIGTERM this many seconds before SIGKILL.
_SHORTEST_PATIENCE = 0.1


class PlacedRun:
    """`on_reports` is never called once `wait` has returned."""

    def __init__(
        self, worker: Worker, start: Start, run_number: int, on_reports: Callable[[list[Report]], None]
    ) -> None:
        """`start` has the ticket that the worker gave."""
        self._worker = worker
        self._ticket = start.ticket
        self._session_key = start.session_key
        self._run_number = run_number
        self._on_reports = on_reports
        self._clock = wire.StopClock()
        self.was_asked_to_stop = False
        self._timer: asyncio.TimerHandle | None = None
        # How the agent ended, if it did so by itself before its clean-up.
        self._own_ending: Done | None = None
        # None if the worker has died, or has not answered in time.
        self._unwound: asyncio.Future[wire.Unwound | None] = asyncio.get_running_loop().create_future()
        worker.runs[start.ticket] = self
        worker.send(start)
        if worker.state not in LIVE:
            self.lose_worker()

    @property
    def has_left_something(self) -> bool:
        return self._run_number in self._worker.leftovers.runs

    async def wait(self) -> Done:
        """Returns when nothing of the run can act any more, or else says that it is FENCED."""
        worker = self._worker
        unwound = await self._unwound
        if self._timer:
            self._timer.cancel()
        done = unwound.done if unwound else self._ending_without_a_word()
        may_still_act = unwound is None or unwound.worker_must_end
        if may_still_act or (unwound and unwound.worker_is_damaged):
            if len(worker.runs) > 1 and worker.state in LIVE:
                worker.enter(WorkerState.DRAINING)
                done = replace(done, method=pb.STOP_METHOD_FENCED) if may_still_act else done
            else:
                left = min(self._kill_time - time.monotonic(), wire.CLEAN_UP)
                await worker.end(max(left, _SHORTEST_PATIENCE))
        worker.release_run(self._ticket)
        return done

    def _on_unwound(self, unwound: wire.Unwound) -> None:
        if unwound.done.ties_worker:
            self._worker.tied_to = self._session_key
        if unwound.done.left_a_file_open:
            self._worker.leftovers.unreserved.add((self._session_key, self._run_number))
        if self.was_asked_to_stop and (unwound.left_processes or unwound.left_inside):
            # It completed just as its stop was sent, so it does not get to leave anything.
            unwound.worker_must_end = True
        elif self._worker.isolated:
            self._worker.leftovers.add(
                self._session_key, self._run_number, unwound.left_processes, unwound.left_inside
            )
        self._unwound.set_result(unwound)

    def _ending_without_a_word(self) -> Done:
        if self._own_ending or self.was_asked_to_stop:
            return replace(self._own_ending or Done(), method=pb.STOP_METHOD_KILLED)
        if self._worker.problem:
            return lost("LIMIT_EXCEEDED", self._worker.problem)
        return lost("WORKER_LOST", "The worker process that ran the agent died", pb.STOP_METHOD_KILLED)

    def stop(self, grace: float, reason: str) -> None:
        if not self._unwound.done():
            self.was_asked_to_stop = True
            self._clock.due = min(self._clock.due, time.monotonic() + grace)
            self._worker.send(wire.Stop(self._ticket, self._clock.due, reason))
            self._set_timer()

    def pause(self, active: bool) -> None:
        self._worker.send(wire.Pause(self._ticket, active))

    async def wait_for_workers_end(self) -> None:
        while self._worker.state not in (WorkerState.KEEPING, WorkerState.GONE):
            await asyncio.sleep(0.01)

    def answer(self, question: Question, data: bytes | None) -> None:
        self._worker.send(wire.Answer(question.id, data))

    def release(self, past: Past | None = None, record_count: int = 0) -> None:
        """Lets the worker forget the run. `past` spares it reading the run back for the next turn."""
        self._worker.send(wire.Remember(self._ticket, past, record_count))

    def receive(self, reports: list[Report]) -> None:
        progress: list[Report] = []
        for report in reports:
            if self._unwound.done():
                self._worker.receive_without_run([report])
            elif type(report) is Shielded:
                self._clock.shielded_until = inf if report.active else time.monotonic()
                self._set_timer()
            elif type(report) is wire.CleaningUp:
                self._own_ending = report.done
                self._worker.leftovers.add(
                    self._session_key, self._run_number, report.left_processes, inside=False
                )
                self._clock.due = min(self._clock.due, time.monotonic())
                self._set_timer()
            elif type(report) is wire.Unwound:
                self._on_unwound(report)
            else:
                progress.append(report)
        if progress:
            self._on_reports(progress)

    def lose_worker(self) -> None:
        if not self._unwound.done():
            self._unwound.set_result(None)

    @property
    def _kill_time(self) -> float:
        return self._clock.cancel_time + wire.CLEAN_UP

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._kill_time < inf:
            delay = self._kill_time - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay, self.lose_worker)
