"""Follows what completed runs have left in a worker, which is reserved for their session while it lasts."""

import asyncio
from collections.abc import Callable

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
        self._inside: dict[Activity, set[Job]] = {}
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
        # A helper comes with the tasks and threads that talk to it.
        if not (activity.tasks() or jobs or activity.has_work_on_loop()) or activity.has_started_a_helper():
            return False
        self._inside[activity] = jobs
        return True

    def end_run(self) -> None:
        if self._inside or self._surroundings.processes():
            self._look_later(_FIRST_LOOK_SECONDS, None)

    def _look_later(self, seconds: float, reported: wire.StillLeft | None) -> None:
        self._timer = self._surroundings.loop.call_later(seconds, self._look, seconds, reported)

    def _look(self, waited: float, reported: wire.StillLeft | None) -> None:
        running = threads.jobs()
        self._inside = {
            activity: jobs
            for activity, jobs in self._inside.items()
            if jobs & running or activity.has_work_on_loop()
        }
        left = wire.StillLeft(self._surroundings.processes_besides_helpers(), bool(self._inside))
        if left != reported:
            self._report(left)
        if left.left_processes or left.left_inside:
            self._look_later(min(2 * waited, _LONGEST_GAP_SECONDS), left)
