"""How many more workers the memory has room for, and how quickly they may be started."""

import logging
import os
import time
from math import inf

from runcontrol_server.contract import limits
from runcontrol_server.supervisor.states import WorkerState
from runcontrol_server.supervisor.worker import Worker
from runcontrol_server.system import memory

log = logging.getLogger("runcontrol.workers")

_LOG_SHORTAGE_EVERY_SECONDS = 600
# What a worker is taken to need until one has been measured.
_FIRST_GUESS = 64 * limits.MIB
# Workers are measured early in their first run. This share of that size is set aside for the rest of it.
_GROWTH = 1 / 3
_LONGEST_WARMING_SECONDS = 2.0
_MEASURE_EVERY_SECONDS = 0.1


class Capacity:
    """A new worker is warming until its first run first has to wait. Only then does its memory show.

    Few workers warm at a time, so the free memory is never far from the truth, and a burst of short runs
    is served by the workers that exist rather than by one more for each.
    """

    def __init__(self, most_workers: int | None) -> None:
        self.memory = memory.Allowance()
        self.most_workers = most_workers or inf
        self.warming: set[Worker] = set()
        self.most_warming = 4 * len(os.sched_getaffinity(0))
        self._worker_size = 0.0
        self._measured = 0.0
        self._next_shortage_log = 0.0
        self._free = self.memory.free()

    def spare_memory(self, workers: int) -> float:
        """Bytes that are neither in use nor set aside for the `workers` that exist."""
        size = self._worker_size or _FIRST_GUESS
        return self._free - 2 * self.memory.reserve - size * (len(self.warming) + _GROWTH * workers)

    def room(self, workers: int) -> float:
        """How many may be added to the `workers` that exist."""
        size = (self._worker_size or _FIRST_GUESS) * (1 + _GROWTH)
        fitting = max(self.spare_memory(workers) // size, 0 if workers else 1)
        return min(fitting, self.most_workers - workers)

    def log_shortage(self, workers: int) -> None:
        if time.monotonic() < self._next_shortage_log:
            return
        self._next_shortage_log = time.monotonic() + _LOG_SHORTAGE_EVERY_SECONDS
        # A tenant's runs are queued while there is still room, which is for the other tenants.
        most = workers + self.room(workers)
        log.warning(
            "Runs are queued, since there is no room for more than %d workers. %s, add replicas, or use "
            "--isolation shared if the agents only await",
            most,
            "Raise --max-workers"
            if most >= self.most_workers
            else f"Give the server more than its {self.memory.limit >> 20} MiB of memory",
        )

    def refresh(self) -> None:
        now = time.monotonic()
        for worker in list(self.warming):
            if worker.state is WorkerState.STARTING:
                continue
            if worker.state is WorkerState.BUSY and _is_warming(worker, now - worker.since):
                continue
            self.warming.remove(worker)
            if worker.tenant is not None and now - self._measured > _MEASURE_EVERY_SECONDS:
                self._measured = now
                # The size of a worker that has just died is nothing to go by.
                if size := memory.size(worker.keeper.descendants() if worker.keeper else []):
                    self._worker_size += (size - self._worker_size) / (4 if self._worker_size else 1)
        self._free = self.memory.free()


def _is_warming(worker: Worker, seconds: float) -> bool:
    if seconds > _LONGEST_WARMING_SECONDS or not worker.process:
        return False
    # A run that has only just been sent has not woken its worker yet.
    if seconds < 0.005 or worker.process.is_working():
        return True
    return any(process.is_working() for process in worker.process.descendants())
