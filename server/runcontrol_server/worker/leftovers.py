"""Follows what completed runs have left in a worker, which is reserved for their session while it lasts."""

import asyncio
from collections.abc import Callable

from runcontrol_server.system.processes import Process
from runcontrol_server.worker import threads, wire
from runcontrol_server.worker.activity import Activity, Surroundings
from runcontrol_server.worker.threads import Job

# Much of what is left ends within moments, and the rest can last for hours.
_FIRST_LOOK_SECONDS, _LONGEST_GAP_SECONDS = 0.002, 1.0


class LeftoverWatch:
    def __init__(self, surroundings: Surroundings, report: Callable[[wire.StillLeft], None]) -> None:
        self._surroundings = surroundings
        self._report = report
        self._session_key = 0
        # Each run's jobs in threads, and the helpers that its tools started.
        self._inside: dict[Activity, tuple[set[Job], set[Process]]] = {}
        self._has_reported_some = False
        self._timer: asyncio.TimerHandle | None = None

    def begin_run(self, session_key: int) -> None:
        if self._timer:
            self._timer.cancel()
        if session_key != self._session_key:
            # The server has ended the reservation, so what is left now serves the worker.
            self._session_key = session_key
            self._inside.clear()

    def add(self, activity: Activity) -> bool:
        """Takes a completed run. Tells whether it has left anything inside the worker."""
        jobs = activity.jobs()
        tools_helpers, own_helpers = activity.new_helpers()
        # A helper that the run has started for itself comes with the tasks and threads that talk to it.
        is_at_work = bool(activity.tasks() or jobs or activity.has_work_on_loop()) and not own_helpers
        if is_at_work or tools_helpers:
            self._inside[activity] = jobs, tools_helpers
        return activity in self._inside

    def end_run(self) -> None:
        if self._has_reported_some or self._inside or self._surroundings.processes():
            self._has_reported_some = True
            self._look_later(_FIRST_LOOK_SECONDS, None)

    def _look_later(self, seconds: float, reported: wire.StillLeft | None) -> None:
        self._timer = self._surroundings.loop.call_later(seconds, self._look, seconds, reported)

    def _look(self, waited: float, reported: wire.StillLeft | None) -> None:
        running = threads.jobs()
        self._inside = {
            activity: (jobs, helpers)
            for activity, (jobs, helpers) in self._inside.items()
            if jobs & running
            or activity.has_work_on_loop()
            or not all(helper.has_exited() for helper in helpers)
        }
        left = wire.StillLeft(self._surroundings.processes_besides_helpers(), bool(self._inside))
        if left != reported:
            self._report(left)
        self._has_reported_some = bool(left.left_processes or left.left_inside)
        if self._has_reported_some:
            self._look_later(min(2 * waited, _LONGEST_GAP_SECONDS), left)
