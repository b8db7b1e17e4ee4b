"""Ends workers and leftovers that are no longer wanted."""

import asyncio
import time
from collections.abc import Collection
from functools import partial
from typing import NoReturn

from runcontrol_server.supervisor.pool import Pool
from runcontrol_server.supervisor.states import LIVE, WorkerState
from runcontrol_server.supervisor.worker import Worker
from runcontrol_server.system import processes
from runcontrol_server.system.tasks import spawn
from runcontrol_server.worker import wire

_SWEEP_SECONDS = 0.25
_IDLE_SECONDS = 300
_RESERVED_DESPITE_SHORTAGE_SECONDS = 2
# Deleting each session after one turn must not cost a new worker for each.
_SHORTEST_LIFE_SECONDS = 3


class Retirement:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        # By session: the tasks that are ending what its runs had left.
        self._endings: dict[int, set[asyncio.Task[None]]] = {}

    # What happens to a session

    def leftovers(self) -> dict[int, set[int]]:
        """The runs that have left something, by session."""
        runs: dict[int, set[int]] = {}
        for worker in self._pool.all(WorkerState.RESERVED, WorkerState.KEEPING):
            runs.setdefault(worker.leftovers.session_key, set()).update(worker.leftovers.runs)
        return runs

    def end_leftovers(self, session_key: int, runs: Collection[int] = ()) -> None:
        """Begins to end what these runs have left, or with none named all. `ended` waits for that."""
        for worker in self._pool.all():
            if ending := self._end_in(worker, session_key, runs):
                self._endings.setdefault(session_key, set()).add(ending)
                ending.add_done_callback(partial(self._on_ended, session_key))

    def _end_in(self, worker: Worker, session_key: int, runs: Collection[int]) -> asyncio.Task[None] | None:
        leftovers = worker.leftovers
        if any(key == session_key and (run in runs or not runs) for key, run in leftovers.unreserved):
            worker.retires = 0
            if worker.state is WorkerState.IDLE:
                return worker.end()
            if (
                worker.state is WorkerState.RESERVED
                and leftovers.session_key == session_key
                and not leftovers.inside
            ):
                leftovers.drop(runs or leftovers.runs)
                return worker.end()
        if not leftovers or leftovers.session_key != session_key:
            return None
        ending_runs = leftovers.runs.intersection(runs or leftovers.runs)
        if not ending_runs:
            return None
        needs_the_kill = not ending_runs.isdisjoint(leftovers.inside)
        dropped = leftovers.drop(ending_runs)
        # The worker is spared if it can be, since earlier turns' leftovers depend on it.
        spared = worker.state is WorkerState.RESERVED and leftovers and not needs_the_kill
        return spawn(_end_trees(dropped)) if spared or worker.state is WorkerState.BUSY else worker.end()

    async def ended(self, session_key: int) -> None:
        while endings := self._endings.get(session_key):
            await asyncio.wait(endings)

    def _on_ended(self, session_key: int, ending: asyncio.Task[None]) -> None:
        self._endings[session_key].remove(ending)
        if not self._endings[session_key]:
            del self._endings[session_key]

    def forget(self, session_key: int) -> None:
        """For a deleted session. Only the end of a process is sure to take all of it out of memory."""
        self.end_leftovers(session_key)
        for worker in self._pool.all(*LIVE):
            # One whose list is full may have served the session longer ago than the list reaches.
            if session_key in worker.sessions or len(worker.sessions) >= wire.REMEMBERED_SESSIONS:
                worker.send(wire.Forget(session_key))
                worker.retires = min(worker.retires, worker.forked + _SHORTEST_LIFE_SECONDS)
                self._retire_if_due(worker, time.monotonic())

    # What time does

    async def sweep_forever(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            pool, now = self._pool, time.monotonic()
            pool.capacity.refresh()
            self._end_stuck_imports(now)
            self._sweep_leftovers()
            self._end_surplus(now)
            self._make_room(now)
            for worker in pool.all(*LIVE):
                worker.flush()
                self._retire_if_due(worker, now)
            pool.dispatch()

    def _retire_if_due(self, worker: Worker, now: float) -> None:
        if worker.retires > now:
            return
        if worker.state is WorkerState.IDLE:
            worker.dismiss()
        elif worker.state is WorkerState.RESERVED and not worker.leftovers.inside:
            # The processes that another session has left outlast it.
            worker.end()
        elif worker.state is WorkerState.BUSY and not self._pool.isolated:
            worker.enter(WorkerState.DRAINING)

    def _end_stuck_imports(self, now: float) -> None:
        limit = self._pool.forks.import_limit
        for worker in self._pool.all(WorkerState.STARTING):
            if limit and worker.transport and now - worker.forked > limit:
                worker.problem = "A worker hangs while importing the agents"
                worker.transport.abort()

    def _sweep_leftovers(self) -> None:
        pool = self._pool
        for worker in pool.all(WorkerState.KEEPING):
            worker.leftovers.discard_output()
            worker.leftovers.update(worker.keeper.descendants() if worker.keeper else [], inside=False)
            if not worker.leftovers:
                worker.end()

    def _make_room(self, now: float) -> None:
        """While runs wait for a worker, reserved ones give way. A session's processes outlast that."""
        pool = self._pool
        if not pool.is_short_of_workers:
            return
        for worker in pool.give_way()[:1]:
            if (
                not pool.count(WorkerState.BUSY, WorkerState.IDLE)
                or now - worker.since > _RESERVED_DESPITE_SHORTAGE_SECONDS
            ):
                worker.end()

    def _end_surplus(self, now: float) -> None:
        pool = self._pool
        idle = pool.all(WorkerState.IDLE)
        short_of_memory = pool.capacity.spare_memory(pool.count(*LIVE)) < 0
        for worker in idle[: -1 if short_of_memory else -pool.settings.size]:
            if short_of_memory or now - worker.since > _IDLE_SECONDS:
                worker.dismiss()
                if short_of_memory:
                    return


async def _end_trees(roots: list[processes.Process]) -> None:
    known = set(roots)

    def find() -> list[processes.Process]:
        known.update(*(root.descendants() for root in list(known)))
        return [process for process in known if process.exists() and not process.has_exited()]

    await processes.end(find, wire.CLEAN_UP)
