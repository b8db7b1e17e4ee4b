"""Keeps enough workers alive, and places runs on them."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.contract.reports import Done, Report, Start
from runcontrol_server.supervisor.forks import Forks
from runcontrol_server.supervisor.worker import Execution, Worker
from runcontrol_server.system.tasks import spawn
from runcontrol_server.telemetry import observer
from runcontrol_server.worker import targets, wire

log = logging.getLogger("runcontrol.pool")

# Workers beyond the pool's size: spares, and those that are stalled or draining.
_EXTRA_WORKERS = 8
# A worker that has been stalled for this long is made up for by another.
_MISSING_SECONDS = 1.0
_SURPLUS_SECONDS = 5.0
# This many deaths, each soon after the last, make the pool back off and report itself unhealthy.
_DEATHS_IN_A_ROW = 3
_CALM_SECONDS = 5.0
_REMEMBERED_SESSIONS = 20_000


class Pool:
    def __init__(self, config: wire.Config, size: int, isolated: bool, most_workers: int | None) -> None:
        self.agents: dict[str, api.Agent] = {}
        self.forks = Forks()
        self.workers: list[Worker] = []
        self.deaths = 0
        self._config = config
        self._size = size
        self._isolated = isolated
        self._most = most_workers or (max(64, size + 1) if isolated else size + _EXTRA_WORKERS)
        self._waiting: dict[Execution, None] = {}
        self._homes: OrderedDict[int, int] = OrderedDict()
        self._last_death = 0.0
        self._paused = False
        # Seconds for a replacement to import the agents: these, and ten times what the first worker took.
        self._import_limit = 10.0
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        found = [it for target in self._config.targets for it in targets.parse(target)]
        self.forks.modules = [it.loader.module for it in found if isinstance(it, targets.Folder)]
        began = time.monotonic()
        first = self._require(await self._launch(self._add()))
        self._import_limit += 10 * (time.monotonic() - began)
        self.agents = {agent.name: agent for agent in map(api.Agent.FromString, first.agents)}
        self.forks.modules = first.modules
        others = [self._add() for _ in range(min(self._size, self._most - 1))]
        for outcome in await asyncio.gather(*map(self._launch, others)):
            self._require(outcome)
        self._supervisor = spawn(self._supervise())

    async def dismiss(self, seconds: float) -> None:
        """Before `close`, lets the workers exit by themselves, which gives them time to send their spans."""
        if self._supervisor:
            self._supervisor.cancel()
            self._supervisor = None
        for worker in self.workers:
            if worker.transport and not worker.transport.is_closing():
                worker.transport.write_eof()
        deadline = time.monotonic() + seconds
        while any(it.last_beat > 0 for it in self.workers) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
            self._supervisor = None
        for worker in self.workers:
            worker.kill()
        self.forks.close()

    @property
    def healthy(self) -> bool:
        return self.deaths < _DEATHS_IN_A_ROW or any(it.last_beat > 0 for it in self.workers)

    def census(self) -> dict[str, int]:
        """The number of workers in each state. Safe to call from another thread."""
        counts, now = dict.fromkeys(("starting", "idle", "busy", "stalled", "draining"), 0), time.monotonic()
        for it in list(self.workers):
            if it.draining or it.killed:
                counts["draining"] += 1
            elif it.responsive(now):
                counts["busy" if it.runs else "idle"] += 1
            else:
                counts["starting" if it.last_beat < 0 else "stalled"] += 1
        return counts

    def run(
        self, start: Start, on_reports: Callable[[list[Report]], None], on_done: Callable[[Done], None]
    ) -> Execution:
        execution = Execution(self, start, on_reports, on_done)
        self._waiting[execution] = None
        self.dispatch()
        return execution

    async def check_schemas(self, checks: list[tuple[str, str, bool]]) -> list[str]:
        return await self.forks.check_schemas(checks)

    def throttle(self, paused: bool) -> None:
        """Stops reading from the workers, which makes their agents wait for the ledger."""
        self._paused = paused
        for worker in self.workers:
            if worker.transport and not worker.transport.is_closing():
                (worker.transport.pause_reading if paused else worker.transport.resume_reading)()

    # Placing runs

    def dispatch(self) -> None:
        while self._waiting:
            execution = next(iter(self._waiting))
            worker = self._choose(execution.start.session_key)
            if worker is None or not worker.take(execution):
                return
            del self._waiting[execution]
            self._homes[execution.start.session_key] = worker.pid
            self._homes.move_to_end(execution.start.session_key)
            if len(self._homes) > _REMEMBERED_SESSIONS:
                self._homes.popitem(last=False)

    def _usable(self) -> list[Worker]:
        now = time.monotonic()
        able = [it for it in self.workers if it.responsive(now) and not (self._isolated and it.runs)]
        sound = [it for it in able if not it.draining]
        if self._isolated:
            return sound
        # The workers past the pool's size are spares. A draining one beats waiting for an import.
        return sound[: self._size] or able[-1:]

    def _choose(self, session: int) -> Worker | None:
        usable = self._usable()
        if not usable:
            return None
        idlest = min(usable, key=lambda it: len(it.runs))
        pid = self._homes.get(session)
        home = next((it for it in usable if it.pid == pid), idlest)
        return home if len(home.runs) <= 2 * len(idlest.runs) + 8 else idlest

    def _recall(self, worker: Worker) -> None:
        for execution in worker.recall():
            if execution.stopping:
                execution.finish(Done(method=pb.STOP_METHOD_NOT_STARTED))
            else:
                self._waiting[execution] = None
        self.dispatch()

    # What workers and their runs report

    def forget(self, execution: Execution) -> None:
        self._waiting.pop(execution, None)
        if worker := execution.worker:
            del worker.runs[execution.start.ticket]
            worker.idle_since = time.monotonic()
            self.dispatch()

    def drain(self, worker: Worker) -> None:
        worker.draining = True
        self._replenish()

    def force(self, execution: Execution, worker: Worker) -> None:
        """The last step of the stop ladder."""
        self._recall(worker)
        if execution.done:
            return
        worker.fenced = True
        self.drain(worker)
        if all(it.overdue for it in worker.runs.values()):
            worker.kill()
        else:
            execution.finish(Done(method=pb.STOP_METHOD_FENCED))

    def bury(self, worker: Worker) -> None:
        if not worker.killed and self._supervisor:
            log.warning("Worker %d died with %d runs", worker.pid, len(worker.runs))
            self._count_death()
        worker.killed = True
        self.workers.remove(worker)
        self._recall(worker)
        worker.close()
        for execution in list(worker.runs.values()):
            execution.lose("The worker process that ran the agent died")
        self._replenish()

    def _count_death(self) -> None:
        self.deaths += 1
        self._last_death = time.monotonic()
        observer.worker_died()

    # Keeping the pool's size

    def _add(self) -> Worker:
        self.workers.append(Worker(self))
        return self.workers[-1]

    async def _launch(self, worker: Worker) -> wire.Ready | wire.Unfit:
        try:
            worker.pid, connection = await self.forks.fork(self._config, worker.tickets)
        except OSError as error:
            self.bury(worker)
            return wire.Unfit(f"A worker could not be started: {error}")
        await asyncio.get_running_loop().create_unix_connection(lambda: worker, sock=connection)
        return await worker.ready

    @staticmethod
    def _require(outcome: wire.Ready | wire.Unfit) -> wire.Ready:
        if isinstance(outcome, wire.Unfit):
            raise StartupError(outcome.message)
        return outcome

    async def _replace(self, worker: Worker) -> None:
        outcome = await self._launch(worker)
        if isinstance(outcome, wire.Unfit):
            log.error("%s", outcome.message)
            if not self.healthy:
                for execution in list(self._waiting):
                    execution.lose("No worker process could be started")

    def _backoff(self) -> float:
        return (
            0
            if self.deaths < _DEATHS_IN_A_ROW
            else min(0.25 * 2 ** min(self.deaths - _DEATHS_IN_A_ROW, 6), 10)
        )

    def _sound(self, now: float) -> list[Worker]:
        """The workers that can take runs, or soon will."""
        return [
            it
            for it in self.workers
            if not (it.killed or it.draining or (self._isolated and it.runs))
            and (it.last_beat < 0 or now - it.last_beat < _MISSING_SECONDS)
        ]

    def _replenish(self) -> None:
        now = time.monotonic()
        if self._supervisor is None or self._paused or now < self._last_death + self._backoff():
            return
        wanted = self._size + 1 + (len(self._waiting) if self._isolated else 0)
        for _ in range(min(wanted - len(self._sound(now)), self._most - len(self.workers))):
            spawn(self._replace(self._add()))

    def _retire(self, now: float) -> None:
        surplus = self._sound(now)[self._size + 1 :]
        for worker in self.workers:
            importing = worker.transport and worker.last_beat < 0 and not worker.killed
            if importing and now - worker.idle_since > self._import_limit:
                log.error("Worker %d hangs while importing the agents", worker.pid)
                self._count_death()
                worker.kill()
            if worker.runs or worker.last_beat < 0:
                continue
            idle = now - worker.idle_since > _SURPLUS_SECONDS
            stuck = now - worker.last_beat > _SURPLUS_SECONDS
            needed = self._usable() == [worker] and len(self.workers) < self._most
            if worker.fenced or (worker.draining and not needed) or stuck or (idle and worker in surplus):
                worker.kill()

    async def _supervise(self) -> None:
        while True:
            asleep = time.monotonic()
            await asyncio.sleep(wire.BEAT / 2)
            now = time.monotonic()
            # Beats that the server has not got round to reading say nothing against a worker.
            if self._paused or now - asleep > _MISSING_SECONDS:
                for worker in self.workers:
                    worker.last_beat = now if worker.last_beat > 0 else worker.last_beat
            if now > self._last_death + self._backoff() + _CALM_SECONDS and self._usable():
                self.deaths = 0
            for worker in self.workers:
                if worker.runs and not worker.responsive(now) and self._usable():
                    self._recall(worker)
            self._retire(now)
            self._replenish()
