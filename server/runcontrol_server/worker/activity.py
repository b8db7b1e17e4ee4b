"""Finds what a run has under way in its worker: whatever has appeared there since the run began."""

import asyncio
import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from runcontrol_server.agent.scope import RunScope
from runcontrol_server.system.processes import Process, read
from runcontrol_server.worker import threads
from runcontrol_server.worker.loop import Loop
from runcontrol_server.worker.threads import Job

_SHORT_TASK_ROUNDS = 20


def _serves_multiprocessing(process: Process) -> bool:
    """`multiprocessing` starts such a process on first use, and keeps it for as long as its parent lives."""
    return b"resource_tracker import main" in process.command_line()


class Surroundings:
    """A worker's threads and processes, and which of them serve all its runs."""

    def __init__(self, loop: Loop, worker: Process, keeper: Process) -> None:
        self.loop = loop
        self.shared_jobs: set[Job] = set()
        # What a helper has started for a tool call. It is the run's, even if it has the helper's input.
        self.work_of_helpers: set[Process] = set()
        self.started_in_calls: set[Process] = set()
        self.worker = worker
        self._keeper = keeper

    @contextmanager
    def sharing(self) -> Iterator[None]:
        jobs, processes = threads.jobs(), self.processes()
        try:
            yield
        finally:
            now = threads.jobs()
            self.shared_jobs = (self.shared_jobs & now) | (now - jobs)
            self.loop.shared_pids.update(process.pid for process in self.processes(sparing=processes))

    def processes(self, sparing: Collection[Process] = ()) -> list[Process]:
        """All that the worker has started, directly or not, and that has not exited."""
        if self._is_alone():
            return []
        tree = self._keeper.descendants(sparing)
        return [process for process in tree if process != self.worker and not process.has_exited()]

    def _is_alone(self) -> bool:
        """Each run asks several times, and this is much quicker than a walk of the tree."""
        with suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return False
        return len(read(f"/proc/{self._keeper.pid}/task/{self._keeper.pid}/children").split()) == 1

    def helpers(self) -> set[Process]:
        """The processes that end with the worker: the shared ones, and those that it can hand work to."""
        processes = self.processes(sparing=self.work_of_helpers)
        if not processes:
            return set()
        held = Counter(self._pipes(self.worker))
        pipes = set(held)
        # A queue, such as a pool's, is a pipe of which the worker holds both ends.
        queues = {pipe for pipe, ends in held.items() if ends > 1}
        has_terminal = any(target.endswith("/ptmx") for target in self.worker.descriptors().values())
        helpers: set[Process] = set()
        for process in processes:
            input = process.descriptor(0)
            if input in pipes:
                # It may be a wrapper that feeds the real helper. What else it starts is the work of a run.
                pipes.update(self._pipes(process))
                fed = (child for child in process.children() if child.descriptor(0).startswith("socket:"))
                helpers.update([process], set(fed) - self.work_of_helpers)
            elif process.pid in self.loop.shared_pids:
                helpers.update([process], process.descendants())
            elif (
                (has_terminal and input.startswith("/dev/pts/"))
                or (queues and not queues.isdisjoint(self._pipes(process)))
                or _serves_multiprocessing(process)
            ):
                helpers.add(process)
        return helpers

    def processes_besides_helpers(self, sparing: Collection[Process] = ()) -> list[Process]:
        processes = self.processes(sparing)
        helpers = self.helpers() if processes else ()
        return [process for process in processes if process not in helpers]

    def unshared_helpers(self, sparing: Collection[Process] = ()) -> set[Process]:
        shared = [process for process in self.processes() if process.pid in self.loop.shared_pids]
        unshared = self.helpers().intersection(self.processes(sparing=[*shared, *sparing]))
        return {process for process in unshared if not _serves_multiprocessing(process)}

    @staticmethod
    def _pipes(process: Process) -> list[str]:
        """Its standard output and error are left out, since every process here inherits the server's."""
        descriptors = process.descriptors().items()
        return [target for number, target in descriptors if number > 2 and target.startswith("pipe:")]


class Activity:
    """It is made as the run begins."""

    def __init__(self, scope: RunScope, surroundings: Surroundings, alone: bool) -> None:
        self._scope = scope
        self._surroundings = surroundings
        self._loop = surroundings.loop
        self._alone = alone
        self._earlier_jobs = threads.jobs()
        self._earlier_helpers = surroundings.helpers()
        self._earlier_processes = set(surroundings.processes()) - self._earlier_helpers
        self._earlier_tasks = asyncio.all_tasks(self._loop) if alone else set()

    def tasks(self) -> set[asyncio.Task[Any]]:
        if self._alone:
            for task in asyncio.all_tasks(self._loop) - self._earlier_tasks:
                if task not in self._loop.known_tasks:
                    self._loop.known_tasks.add(task)
                    self._scope.tasks.add(task)
        return {task for task in self._scope.tasks if not task.done()}

    async def let_short_tasks_end(self) -> None:
        """Closing a generator or a connection takes a task, which needs only a few rounds of the loop."""
        for _ in range(_SHORT_TASK_ROUNDS):
            if not self._scope.tasks:
                return
            await asyncio.sleep(0)

    def jobs(self) -> set[Job]:
        return threads.jobs() - self._earlier_jobs - self._surroundings.shared_jobs

    def owns_thread(self, thread: int) -> bool:
        others = self._earlier_jobs | self._surroundings.shared_jobs
        return all(job.thread != thread for job in others) or any(job.thread == thread for job in self.jobs())

    def processes(self, sparing: Collection[Process] = ()) -> list[Process]:
        """Helpers are left out, and so is what earlier runs have left, with all that it has started since."""
        return self._surroundings.processes_besides_helpers({*self._earlier_processes, *sparing})

    def note_finished_call(self, earlier: Collection[Process]) -> None:
        """`earlier` is all the processes that the worker had as the call began."""
        surroundings = self._surroundings
        now = set(surroundings.processes())
        surroundings.work_of_helpers &= now
        surroundings.started_in_calls &= now
        if new := now.difference(earlier):
            inputs = {helper.descriptor(0) for helper in surroundings.helpers().intersection(earlier)}
            pipes = {input for input in inputs if input.startswith("pipe:")}
            surroundings.work_of_helpers.update(process for process in new if process.descriptor(0) in pipes)
            surroundings.started_in_calls |= new

    def new_helpers(self) -> tuple[set[Process], set[Process]]:
        """The unshared ones that the run's tools have started, and those that it has started outside them."""
        surroundings, earlier = self._surroundings, self._earlier_helpers
        new = surroundings.unshared_helpers(sparing=earlier)
        outside = (
            surroundings.unshared_helpers(sparing=earlier | surroundings.started_in_calls) if new else new
        )
        return new - outside, outside

    def may_have_used_a_helper(self) -> bool:
        """Outside any tool call. One that an earlier run's tool started is taken to serve only tools."""
        of_earlier_tools = self._surroundings.started_in_calls & self._earlier_helpers
        return bool(self._surroundings.unshared_helpers(sparing=of_earlier_tools))

    def has_work_on_loop(self) -> bool:
        # A timer that is due may still be waiting for its turn.
        just_now = self._loop.time() - 0.1
        return (
            any(not task.done() for task in self._scope.tasks)
            or any(not timer.cancelled() and timer.when() > just_now for timer in self._scope.timers)
            or any(is_open() for is_open in self._scope.servers)
        )
