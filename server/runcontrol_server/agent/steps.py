"""A run's steps. When the run is told to pause, those under way finish and no new one begins."""

import asyncio
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import ContextVar
from typing import Self

from runcontrol_server.agent.scope import RunScope
from runcontrol_server.contract.reports import AtBoundary, LeftBehind, Report

_latest: ContextVar["Step | None"] = ContextVar("runcontrol_step", default=None)


class Steps:
    """Its methods may be called from any thread."""

    def __init__(self, scope: RunScope, send: Callable[[Report], None], send_now: Callable[[], None]) -> None:
        self.scope = scope
        self.send_now = send_now
        self.pausing = False
        # Whether a later attempt enters the finished steps again, other than tool calls.
        self.are_replayed = False
        self.under_way: dict[Hashable, Step] = {}
        self._send = send
        self._gates: list[Future[None]] = []
        # The calls without ids of their own that were made inside steps which have ended.
        self._behind: list[str] = []
        self._lock = threading.RLock()

    def pause(self, active: bool) -> None:
        self.pausing = active
        if not active:
            self.open_gates()

    def open_gates(self) -> None:
        """Wakes the steps that wait, once the pause is over or the run is stopping."""
        with self._lock:
            gates, self._gates = self._gates, []
        for gate in gates:
            with suppress(InvalidStateError):
                gate.set_result(None)

    def gate(self) -> Future[None] | None:
        """What to wait for before a new step begins, if anything."""
        with self._lock:
            if not self.pausing:
                return None
            if self.scope.stopping:
                self.scope.stop_here()
            self._gates.append(gate := Future[None]())
            self._tell_if_at_boundary()
            return gate

    def end(self, name: Hashable) -> None:
        with self._lock:
            if step := self.under_way.pop(name, None):
                is_entered_again = self.are_replayed and not isinstance(name, str)
                self._behind += [] if is_entered_again else step.inner_calls
                self._tell_if_at_boundary()

    def move_on(self) -> None:
        """Another step is next, so those that have ended are behind the run for good."""
        if self._behind and not self.scope.stopping:
            with self._lock:
                ids, self._behind = self._behind, []
            self._send(LeftBehind(ids))

    def _tell_if_at_boundary(self) -> None:
        if self._gates and not self.under_way:
            self._send(AtBoundary())

    def current(self) -> "Step | None":
        """The innermost step under way that the calling code is part of."""
        step = _latest.get()
        while step and not (step.steps is self and step.name in self.under_way):
            step = step.outer
        return step

    def current_call(self) -> str:
        """The id of the innermost tool call that the calling code is part of, or an empty string."""
        step = self.current()
        while step and not isinstance(step.name, str):
            step = step.outer
        return str(step.name) if step else ""


class Step:
    """`async with run.step():`, or `with` in a thread. An adapter with callbacks uses `start` and `end`.

    What begins inside a step, in its task or in one that it starts, is part of it and never has to wait.
    """

    def __init__(self, steps: Steps, name: Hashable = None, within: "Step | None" = None) -> None:
        self.steps = steps
        self.name = name or self
        self.outer = within
        self.inner_calls: list[str] = []
        self._within = within

    async def start(self) -> Self:
        """While the run is pausing it waits, and raises RunStopped when the run stops."""
        await self.wait()
        self.enter()
        # If this step crashes the worker, the one before must not be lost with it.
        self.steps.send_now()
        return self

    def start_blocking(self) -> Self:
        self.wait_blocking()
        self.enter()
        # If this step crashes the worker, the one before must not be lost with it.
        self.steps.send_now()
        return self

    def end(self) -> None:
        """Call it once what the step did is recorded, since the run may be stopped at once."""
        self.steps.end(self.name)

    def note_call(self, call_id: str) -> None:
        """Tells the steps around this one of a call that is known only by its name and arguments."""
        step = self._within or self.steps.current()
        while step:
            step.inner_calls.append(call_id)
            step = step.outer

    def is_nested(self, blocking: bool = False) -> bool:
        self.outer = self._within or self.steps.current()
        if not self.outer:
            self.steps.move_on()
        # To wait on the loop's own thread would keep the steps under way from finishing.
        holds_the_loop = blocking and threading.current_thread() is threading.main_thread()
        return bool(self.outer or (holds_the_loop and self.steps.under_way))

    def enter(self) -> None:
        self.steps.under_way[self.name] = self
        _latest.set(self)

    async def wait(self) -> None:
        while not self.is_nested() and (gate := self.steps.gate()):
            await asyncio.wrap_future(gate)

    def wait_blocking(self) -> None:
        while not self.is_nested(blocking=True) and (gate := self.steps.gate()):
            gate.result()

    def __enter__(self) -> Self:
        return self.start_blocking()

    def __exit__(self, *error: object) -> None:
        self.end()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *error: object) -> None:
        self.end()
