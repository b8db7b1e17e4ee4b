"""Slows the starting of workers while that keeps failing."""

import time

_FAILURES_IN_A_ROW = 3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10


class Backoff:
    def __init__(self) -> None:
        self.failures = 0
        self.last_problem = ""
        self._next_try = 0.0

    @property
    def keeps_failing(self) -> bool:
        return self.failures >= _FAILURES_IN_A_ROW

    @property
    def is_pausing(self) -> bool:
        return time.monotonic() < self._next_try

    def succeed(self) -> None:
        self.failures = 0

    def fail(self, problem: str) -> None:
        self.failures += 1
        self.last_problem = problem
        if self.keeps_failing:
            pause = _FIRST_PAUSE_SECONDS * 2 ** min(self.failures - _FAILURES_IN_A_ROW, 6)
            self._next_try = time.monotonic() + min(pause, _LONGEST_PAUSE_SECONDS)
