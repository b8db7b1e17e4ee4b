"""Gives runs their workers, and starts workers as there is room for them."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from itertools import islice
from math import inf

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.supervisor.backoff import Backoff
from runcontrol_server.supervisor.capacity import Capacity
from runcontrol_server.supervisor.claims import Claims
from runcontrol_server.supervisor.forks import Forks
from runcontrol_server.supervisor.kept import KeptPlaces
from runcontrol_server.supervisor.placement import Claim, Placement, WorkersByState
from runcontrol_server.supervisor.shares import Shares
from runcontrol_server.supervisor.states import LIVE, WorkerState
from runcontrol_server.supervisor.worker import Worker
from runcontrol_server.system import processes
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer
from runcontrol_server.worker import wire

log = logging.getLogger("runcontrol.workers")

# Libraries leave threads and tasks too, once in each worker, and nothing tells those from a session's.
# Without a bound, an agent with such a library would take a new worker for every session.
_MOST_RESERVED_FOR_TASKS = 16
_MOST_TENANTS_PASSED_OVER = 100


@dataclass(frozen=True)
class PoolSettings:
    # Idle workers to keep ready. With shared isolation, the workers that a tenant's runs are spread over.
    size: int
    most_workers: int | None
    # In bytes. None means half of what the server may use.
    run_memory: int | None
    most_runs_of_tenant: int | None


class Pool:
    def __init__(self, config: wire.Config, settings: PoolSettings) -> None:
        self.settings = settings
        self.capacity = Capacity(settings.most_workers)
        run_memory = settings.run_memory or self.capacity.memory.limit // 2
        self.forks = Forks(config, run_memory, self._on_out_of_memory)
        self.workers: WorkersByState = {state: {} for state in WorkerState if state is not WorkerState.GONE}
        self.shares = Shares(settings.most_runs_of_tenant)
        self.claims = Claims(self.shares)
        self.queued = self.claims.queued
        self._kept = KeptPlaces(self.claims)
        self.isolated = config.isolated
        # With `--reload`, it returns once new workers have the code as it is saved.
        self.catch_up_with_edits: Callable[[], Coroutine[None, None, None]] | None = None
        self._placement = Placement(self.workers, self.isolated, settings.size, self._may_spread)
        self._backoff = Backoff()
        self._serving = False
        self._dispatching = False
        self._recheck: asyncio.TimerHandle | None = None

    @property
    def agents(self) -> dict[str, api.Agent]:
        return self.forks.agents

    @property
    def healthy(self) -> bool:
        return not self._backoff.keeps_failing or self.count(*LIVE) > self.count(WorkerState.STARTING)

    @property
    def is_short_of_workers(self) -> bool:
        if self.count(WorkerState.STARTING):
            return False
        held = self.claims.least_held
        is_held_back = held is not None and not self.shares.may_take_worker(held, self._grantable())
        return is_held_back or (bool(self.claims.ready) and self._room() < 1)

    def count(self, *states: WorkerState) -> int:
        return sum(len(self.workers[state]) for state in states)

    def census(self) -> dict[str, int]:
        """Safe to call from another thread."""
        return {state.name.lower(): len(workers) for state, workers in self.workers.items()}

    def all(self, *states: WorkerState) -> list[Worker]:
        return [worker for state in states or self.workers for worker in self.workers[state]]

    async def start(self) -> None:
        """Returns when the first worker is ready."""
        if not processes.can_list_children():
            raise StartupError("RunControl needs Linux, with /proc/PID/task/TID/children, to stop runs")
        await self._start_one_and_wait()
        if self.forks.has_postponed_imports and self.capacity.most_workers > 1:
            # An import that takes a port or a lock works only once.
            await self._start_one_and_wait("A second worker cannot start. ")
        self._serving = True
        self.dispatch()

    async def _start_one_and_wait(self, explanation: str = "") -> None:
        self._start_worker()
        while self.count(WorkerState.STARTING):
            await asyncio.sleep(0.002)
        if self._backoff.failures:
            raise StartupError(explanation + self._backoff.last_problem)

    async def dismiss(self) -> None:
        """Before `close`, lets the workers exit by themselves, which gives them time to send their spans."""
        self._serving = False
        await asyncio.gather(*(worker.dismiss() for worker in self.all(*LIVE)))

    async def close(self) -> None:
        self._serving = False
        await self.forks.close()

    def throttle(self, paused: bool) -> None:
        """Stops reading from the workers, which makes their agents wait for the ledger."""
        for worker in self.all(*LIVE):
            if worker.transport and not worker.transport.is_closing():
                (worker.transport.pause_reading if paused else worker.transport.resume_reading)()

    # Claims

    def claim(self, tenant: str, session_key: int) -> Claim:
        spare = self._kept.take_spare(session_key)
        claim = spare or Claim(tenant, session_key)
        self._placement.end_home_if_stranded(claim)
        if spare:
            return spare
        self.claims.add(claim)
        if self._placement.reserved_for(claim) and not self.shares.is_at_cap(tenant):
            self.claims.grant(claim)
        self.dispatch()
        return claim

    def keep_place(self, tenant: str, session_key: int) -> None:
        """The session's claims follow each other in one place, until `give_up_place`."""
        self._kept.begin(self.claim(tenant, session_key))

    def give_up_place(self, session_key: int) -> None:
        if spare := self._kept.end(session_key):
            self.withdraw(spare)

    async def place(self, claim: Claim) -> Worker | None:
        """It need not be granted yet. None means that it was withdrawn, or that no worker can start."""
        if self.catch_up_with_edits:
            caught_up = spawn(self.catch_up_with_edits())
            await asyncio.wait([caught_up, claim.settled], return_when=asyncio.FIRST_COMPLETED)
        if not claim.settled.done():
            if claim.granted.done() and (worker := self._placement.reserved_for(claim)):
                self._assign(claim, worker)
            else:
                self.claims.make_ready(claim)
            self.dispatch()
            await claim.settled
        return claim.worker

    def withdraw(self, claim: Claim) -> None:
        if not claim.settled.done():
            self.claims.remove(claim)
            claim.granted.cancel()
            claim.settled.set_result(None)
            self._kept.replace(claim)
            self.dispatch()

    def _assign(self, claim: Claim, worker: Worker) -> None:
        if worker.tenant is None:
            self.capacity.warming.add(worker)
        self.claims.remove(claim)
        self._placement.assign(claim, worker)
        self.claims.recount(worker)

    def dispatch(self) -> None:
        """Does whatever has become possible. Call it after any change."""
        if self._dispatching:
            return
        self._dispatching = True
        try:
            self._grant_queued_claims()
            self._place_ready_claims()
            self._start_missing_workers()
            self._report_shortage()
        finally:
            self._dispatching = False
        if self.capacity.warming and not self._recheck:
            self._recheck = asyncio.get_running_loop().call_later(0.01, self._check_warming)

    def _check_warming(self) -> None:
        self._recheck = None
        self.capacity.refresh()
        self.dispatch()

    def _place_ready_claims(self) -> None:
        """Tenants take turns, so that a newcomer does not wait for all the workers of a flood to start."""
        ready = self.claims.ready
        turns = deque(islice(ready.tenants, _MOST_TENANTS_PASSED_OVER))
        while turns:
            claim = ready.first_of(tenant := turns.popleft())
            if claim and (worker := self._placement.reserved_for(claim) or self._placement.choose(claim)):
                ready.tenants.move_to_end(tenant)
                turns.append(tenant)
                self._assign(claim, worker)

    def _grant_queued_claims(self) -> None:
        if self.claims.least_held is None:
            return
        free = self._grantable()
        while self.claims.grant_next(free):
            free -= 1

    def _report_shortage(self) -> None:
        """Claims that were granted wait too, if the workers have proved larger than expected."""
        is_settled = not (self.capacity.warming or self.claims.granted)
        if self.isolated and is_settled and self.is_short_of_workers:
            self.capacity.log_shortage(self.count(*LIVE))

    def _free_workers(self) -> float:
        return self.count(WorkerState.IDLE, WorkerState.STARTING) + self._room()

    def _grantable(self) -> float:
        if not self.isolated:
            return inf
        return self._free_workers() - len(self.claims.granted) - len(self.claims.ready)

    def _may_spread(self, workers_held: int) -> bool:
        # A cap on runs does not limit shared workers, so this holds with a cap too.
        return self.shares.leaves_room(workers_held, self._free_workers())

    # Starting workers

    def _room(self) -> float:
        return self.capacity.room(self.count(*LIVE))

    def _start_missing_workers(self) -> None:
        if not self._serving or self._backoff.is_pausing:
            return
        idle, starting = self.count(WorkerState.IDLE), self.count(WorkerState.STARTING)
        ready = self.claims.ready
        if self.isolated:
            # A claim that is ready and has no worker can use none of the idle ones.
            needed = len(ready) + max(len(self.claims.granted) - idle, 0) - starting
            wanted = max(needed, self.settings.size - idle - starting)
        else:
            needed = len(ready.tenants) - starting
            wanted = max(needed, self.settings.size - self.count(WorkerState.BUSY) - idle - starting)
        if wanted <= 0:
            return
        if needed > 0 and ready and self._room() < 1:
            self._placement.vacate()
        pace = (
            1 - starting
            if self._backoff.failures
            else self.capacity.most_warming - len(self.capacity.warming)
        )
        for _ in range(int(min(wanted, self._room(), pace))):
            self._start_worker()

    def _start_worker(self) -> None:
        worker = Worker(self, self.isolated)
        self.workers[WorkerState.STARTING][worker] = None
        self.capacity.warming.add(worker)
        spawn(self._connect(worker))

    async def _connect(self, worker: Worker) -> None:
        try:
            connection = await self.forks.fork_worker()
            await asyncio.get_running_loop().create_unix_connection(lambda: worker, sock=connection)
        except (StartupError, OSError) as error:
            worker.problem = str(error)
            worker.connection_lost(None)

    # What workers tell the pool

    def worker_changed(self, worker: Worker, earlier: WorkerState) -> None:
        del self.workers[earlier][worker]
        if worker.state is WorkerState.GONE:
            self._placement.forget(worker)
        else:
            self.workers[worker.state][worker] = None
        self.claims.recount(worker)
        self._kept.replace_those_that_left(worker)
        if earlier is WorkerState.STARTING and worker.state is WorkerState.IDLE:
            self._backoff.succeed()
        if worker.is_outdated and worker.state in (WorkerState.IDLE, WorkerState.RESERVED):
            worker.retire()
        elif worker.state is WorkerState.IDLE and worker.retires <= worker.since:
            worker.dismiss()
        elif (
            worker.state is WorkerState.RESERVED
            and len(self.workers[WorkerState.RESERVED]) > _MOST_RESERVED_FOR_TASKS
        ):
            self.end_reservations(keep=_MOST_RESERVED_FOR_TASKS)
        self.dispatch()

    def run_released(self, worker: Worker) -> None:
        self.claims.recount(worker)
        self._kept.replace_those_that_left(worker)
        self.dispatch()

    def give_way(self) -> list[Worker]:
        """Frees the reserved workers that keep runs waiting. Gives those that would have to be ended for it.

        No reservation gives way to a tenant that already holds more than its own does.
        """
        least = 0 if self.claims.ready else self.claims.least_held or 0
        reserved = self.all(WorkerState.RESERVED)
        in_the_way = [worker for worker in reserved if self.shares.held(worker.tenant or "") >= least]
        for worker in in_the_way:
            _unreserve(worker)
        return [worker for worker in in_the_way if worker.state is WorkerState.RESERVED]

    def end_reservations(self, keep: int) -> None:
        """Frees the oldest of the workers that are reserved only for tasks and threads."""
        reserved = [worker for worker in self.workers[WorkerState.RESERVED] if not worker.leftovers.processes]
        for worker in reserved[: max(len(reserved) - keep, 0)]:
            _unreserve(worker)

    def worker_died(self, worker: Worker) -> None:
        self.forks.hear_watchdogs()
        if worker.state is WorkerState.STARTING:
            self._fail_to_start(worker.problem or "A worker died while it was importing the agents")
        elif self._serving:
            log.warning("%s", worker.problem or f"A worker died with {len(worker.runs)} runs")
        if self._serving:
            observer.worker_died()

    def learn(self, lesson: wire.Lesson) -> None:
        self.forks.learn(lesson)

    def _on_out_of_memory(self, notice: wire.OutOfMemory) -> None:
        for worker in self.all():
            if worker.keeper == notice.keeper:
                worker.problem = notice.reason

    def _fail_to_start(self, problem: str) -> None:
        self._backoff.fail(problem)
        if self._serving:
            log.error("%s", problem)
        if not self.healthy:
            for claim in list(self.claims.ready):
                self.withdraw(claim)


def _unreserve(worker: Worker) -> None:
    """Frees a worker that is reserved only for tasks and threads. Those go on."""
    if worker.state is WorkerState.RESERVED and not worker.leftovers.processes:
        worker.leftovers.give_way()
        worker.enter(WorkerState.IDLE)
