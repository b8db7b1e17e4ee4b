"""Which of the existing workers a run should get."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from runcontrol_server.supervisor.states import WorkerState
from runcontrol_server.supervisor.worker import Worker

# The workers in each state, in the order in which they entered it.
WorkersByState = dict[WorkerState, dict[Worker, None]]

_REMEMBERED_HOMES = 20_000


def _future() -> asyncio.Future[None]:
    return asyncio.get_running_loop().create_future()


@dataclass(eq=False)
class Claim:
    """A run's claim to a worker. Once it is granted, the run need not wait for any other to end."""

    tenant: str
    session_key: int
    granted: asyncio.Future[None] = field(default_factory=_future)
    # Done when the run has its worker and ticket, or is to have none.
    settled: asyncio.Future[None] = field(default_factory=_future)
    worker: Worker | None = None
    ticket: int = 0


class Placement:
    """A session's home is the worker of its last run, which has its history."""

    def __init__(
        self, workers: WorkersByState, isolated: bool, shared_workers: int, may_spread: Callable[[int], bool]
    ) -> None:
        self._workers = workers
        self._isolated = isolated
        self._shared_workers = shared_workers
        # Whether a tenant that has this many shared workers may take another.
        self._may_spread = may_spread
        self._homes: dict[int, Worker] = {}

    def end_home_if_stranded(self, claim: Claim) -> None:
        """A tied worker's helpers stay in the folder that they began in, even once that has been removed."""
        home = self._homes.get(claim.session_key)
        is_free = home and home.state in (WorkerState.IDLE, WorkerState.RESERVED)
        if home and is_free and home.tied_to and home.process and home.process.has_lost_its_folder():
            home.end()

    def reserved_for(self, claim: Claim) -> Worker | None:
        home = self._homes.get(claim.session_key)
        if home and home.state is WorkerState.RESERVED and home.leftovers.session_key == claim.session_key:
            return home
        return None

    def choose(self, claim: Claim) -> Worker | None:
        idle = next(self._idle_for(claim), None)
        if self._isolated:
            return idle
        busy = [worker for worker in self._workers[WorkerState.BUSY] if worker.tenant == claim.tenant]
        if not busy or (idle and len(busy) < self._shared_workers and self._may_spread(len(busy))):
            return idle
        idlest, home = min(busy, key=lambda worker: len(worker.runs)), self._homes.get(claim.session_key)
        return home if home in busy and len(home.runs) <= 2 * len(idlest.runs) + 8 else idlest

    def assign(self, claim: Claim, worker: Worker) -> None:
        self._homes.pop(claim.session_key, None)
        self._homes[claim.session_key] = worker
        if len(self._homes) > _REMEMBERED_HOMES:
            del self._homes[next(iter(self._homes))]
        claim.worker, claim.ticket = worker, worker.take_run(claim.tenant, claim.session_key)
        claim.settled.set_result(None)

    def vacate(self) -> None:
        """Makes room for a claim that can use none of the workers, since they are other tenants'."""
        busy = self._workers[WorkerState.BUSY]
        if idle := next(iter(self._workers[WorkerState.IDLE]), None):
            idle.dismiss()
        elif busy and not (self._isolated or self._workers[WorkerState.DRAINING]):
            # A shared worker that keeps getting runs would never be idle.
            held = Counter(worker.tenant for worker in busy)
            max(busy, key=lambda worker: (held[worker.tenant], -len(worker.runs))).enter(WorkerState.DRAINING)

    def forget(self, worker: Worker) -> None:
        for session_key in worker.sessions:
            if self._homes.get(session_key) is worker:
                del self._homes[session_key]

    def _idle_for(self, claim: Claim) -> Iterator[Worker]:
        """Warm workers come first, and of those the one that was used last, so that the others can expire."""
        home = self._homes.get(claim.session_key)
        if home and home.state is WorkerState.IDLE and home.tied_to in (0, claim.session_key):
            yield home
        for tenant in claim.tenant, None:
            yield from (
                worker
                for worker in reversed(self._workers[WorkerState.IDLE])
                if worker.tenant == tenant and worker.tied_to in (0, claim.session_key)
            )
