"""A stop, as far as a worker can take it. The server kills the worker if that is not enough."""

import asyncio
import signal
import threading
import time
from collections.abc import Callable, Collection
from math import inf
from typing import Any

from runcontrol.signals import AbortController
from runcontrol_server.agent.scope import RunScope, RunStopped, current_task_or_thread
from runcontrol_server.system.processes import Process
from runcontrol_server.worker import threads, wire
from runcontrol_server.worker.activity import Activity
from runcontrol_server.worker.loop import NO_RUN
from runcontrol_server.worker.threads import OwnThread

INTERRUPT_SIGNAL = signal.SIGUSR2
# A loop that has not answered for this many seconds is held by blocking code.
_LOOP_PATIENCE = 0.1
# Seconds that processes get to act on SIGTERM before the code that waits for them is unwound.
_PROCESS_PATIENCE = 0.6
_POLL_SECONDS = 0.002


class Stopper:
    """It takes the first steps in a thread of its own, since the run may be blocking the loop."""

    def __init__(
        self, scope: RunScope, activity: Activity, loop: asyncio.AbstractEventLoop, isolated: bool
    ) -> None:
        self.clock = wire.StopClock()
        self.abort = AbortController()
        self.root: asyncio.Task[None] | None = None
        # The processes that the run is to keep.
        self.sparing: Collection[Process] = ()
        # An exception or a signal has reached code that was at work, so anything may be half done.
        self.interrupted = False
        # It has ended a task or a thread that the run did not wait for. Later runs may depend on that.
        self.has_stopped_background_work = False
        self._scope = scope
        self._activity = activity
        self._loop = loop
        self._isolated = isolated
        self._reason = ""
        self._clock_changed = threading.Event()
        self._cancelled = asyncio.Event()
        self._thread = OwnThread(self._take_first_steps, "stop")
        self._terminated: set[Process] = set()
        self._loop_is_held = False

    # From any thread

    def ask(self, due: float, reason: str) -> None:
        self.clock.due = min(self.clock.due, due)
        self._clock_changed.set()
        if not self._scope.stopping:
            self._scope.stopping, self._reason = True, reason
            self._thread.start()

    def shield(self, active: bool) -> None:
        self.clock.shielded_until = inf if active else time.monotonic()
        self._clock_changed.set()

    # In the stop's thread

    def _take_first_steps(self) -> None:
        if self.clock.cancel_time > time.monotonic() and not self._call_on_loop(self._abort_signal):
            OwnThread(self._abort_signal, "signal").start()
        while (left := self.clock.cancel_time - time.monotonic()) > 0:
            self._clock_changed.wait(left)
            self._clock_changed.clear()
        self._scope.cancelled = True
        # Exceptions come before SIGTERM, or code that waits for a child would go on to its next step.
        self._interrupt_threads()
        if not self._call_on_loop(self._cancel):
            if self._isolated:
                self._loop_is_held = True
                signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT_SIGNAL)
            self._terminate_processes()
            self._abort_signal()

    def _call_on_loop(self, step: Callable[[], None]) -> bool:
        """Tells whether the loop has got to it promptly."""
        begun = threading.Event()

        def take_step() -> None:
            begun.set()
            step()

        self._loop.call_soon_threadsafe(take_step, context=NO_RUN)
        return begun.wait(_LOOP_PATIENCE)

    def _abort_signal(self) -> None:
        self.abort.abort(self._reason)

    def _interrupt_threads(self) -> None:
        for job in self._activity.jobs() if self._isolated else ():
            if job.thread not in self._scope.unwinding:
                self._scope.unwinding.add(job.thread)
                self.interrupted |= not job.daemon
                self.has_stopped_background_work |= job.daemon
                threads.raise_in(job.thread, self._exception())

    def _terminate_processes(self) -> None:
        for process in self._activity.processes(self.sparing) if self._isolated else ():
            if process not in self._terminated:
                self._terminated.add(process)
                self.interrupted = True
                process.terminate()

    def _exception(self) -> type[RunStopped]:
        find_processes, sparing = self._activity.processes, self.sparing
        deadline = time.monotonic() + _PROCESS_PATIENCE

        class Interrupted(RunStopped):
            """Python makes the instance in the interrupted thread, before any of its handlers runs.

            It waits there, because `subprocess.run` answers an exception by killing its child at once,
            which would leave the child no time to remove its lock files.
            """

            def __init__(self) -> None:
                while time.monotonic() < deadline and find_processes(sparing):
                    time.sleep(5 * _POLL_SECONDS)

        return Interrupted

    # On the loop

    def interrupt_loop(self) -> None:
        """Called by the signal's handler, in the midst of whatever of the run's holds the loop."""
        holder = current_task_or_thread()
        if self._loop_is_held and not self._cancelled.is_set() and holder not in self._scope.unwinding:
            self._scope.unwinding.add(holder)
            self.interrupted = True
            raise self._exception()

    def _cancel(self) -> None:
        self._cancelled.set()
        # Frameworks wind their own tasks down in order, so the others wait for the first one.
        if self.root:
            self._cancel_once(self.root)
        self._terminate_processes()
        self._abort_signal()

    def _cancel_once(self, task: asyncio.Task[Any]) -> None:
        if task not in self._scope.unwinding:
            self._scope.unwinding.add(task)
            task.cancel()

    async def unwind_the_rest(self) -> None:
        """Call it when the run's first task has ended. It returns when all that can unwind has."""
        if not self._scope.cancelled and self._is_at_work():
            await self._cancelled.wait()
        # Lets the stop's thread end, if it is still waiting out a grace.
        self.ask(0, "")
        await self._cancelled.wait()
        self._thread.join()
        while self._is_at_work():
            self._interrupt_threads()
            await self._activity.let_short_tasks_end()
            for task in (tasks := self._activity.tasks()):
                if not task.cancelling():
                    self.has_stopped_background_work = True
                    self._cancel_once(task)
            await (asyncio.wait(tasks) if tasks else asyncio.sleep(_POLL_SECONDS))

    def _is_at_work(self) -> bool:
        activity = self._activity
        return bool(
            activity.tasks()
            or any(not job.daemon for job in activity.jobs())
            or activity.processes(self.sparing)
        )
