"""What a session's completed runs have left running in one worker and its keeper."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress

from runcontrol_server.contract import limits
from runcontrol_server.system.processes import Process


class Leftovers:
    def __init__(self) -> None:
        self.session_key = 0
        # Each with the number of the run that left it.
        self.processes: dict[Process, int] = {}
        # The runs that left what cannot outlast the worker, such as a task or a thread.
        self.inside: set[int] = set()
        # Runs whose reservations have given way, each with its session's key. What they left goes on.
        self.unreserved: set[tuple[int, int]] = set()
        self._outputs: dict[str, int] = {}

    def __bool__(self) -> bool:
        return bool(self.processes or self.inside)

    @property
    def runs(self) -> set[int]:
        return {*self.processes.values(), *self.inside}

    def add(self, session_key: int, run: int, processes: Iterable[Process], inside: bool) -> None:
        self.session_key = session_key
        for process in processes:
            self.processes.setdefault(process, run)
        if inside:
            self.inside.add(run)

    def update(self, processes: Iterable[Process], inside: bool) -> None:
        """Takes all that is still there. A new process was started by what is left, so it is kept too."""
        if latest := max(self.runs, default=0):
            self.processes = {process: self.processes.get(process, latest) for process in processes}
        if not inside:
            self.inside.clear()

    def give_way(self) -> None:
        self.unreserved.update((self.session_key, run) for run in self.inside)
        self.inside.clear()

    def drop(self, runs: Collection[int]) -> list[Process]:
        """Gives the processes that these runs had left."""
        dropped = [process for process, run in self.processes.items() if run in runs]
        for process in dropped:
            del self.processes[process]
        self.inside.difference_update(runs)
        return dropped

    def take_over_output(self, worker: Process) -> None:
        """A process that writes to a pipe to its worker would fail at its next line once that is dead."""
        workers_pipes = {target for number, target in worker.descriptors().items() if number > 2}
        for process in self.processes:
            for number in 1, 2:
                pipe = process.descriptor(number)
                is_new = pipe in workers_pipes and pipe not in self._outputs
                if is_new and (descriptor := process.open_output(number)):
                    self._outputs[pipe] = descriptor

    def discard_output(self) -> None:
        for descriptor in self._outputs.values():
            with suppress(BlockingIOError):
                os.read(descriptor, limits.MIB)

    def close(self) -> None:
        while self._outputs:
            os.close(self._outputs.popitem()[1])
