"""The steps of the stop ladder that happen inside the worker. Killing and fencing are the server's."""

import asyncio
import gc
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import psutil

from runcontrol.signals import AbortController
from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.scope import RunStopped, Scope, current_scope
from runcontrol_server.worker import wire
from runcontrol_server.worker.authorship import is_agents
from runcontrol_server.worker.link import Link

_TICK = 0.025
# From here on, code that catches the exception is thrown out of its `except` block too.
_FORCE = wire.INTERRUPT + 0.3


def _raise_past(line: int, frame: FrameType, event: str, arg: object) -> Any:
    # Since Python 3.13, an exception that only passes through an `await` reports that line again.
    if event == "line" and frame.f_lineno != line:
        raise RunStopped
    return frame.f_trace


def _throw_out(frames: Iterable[FrameType]) -> None:
    """Makes the next line that one of the agent's own frames runs in this thread raise RunStopped."""
    for frame in frames:
        if is_agents(frame.f_code.co_filename):
            frame.f_trace = partial(_raise_past, frame.f_lineno)
            sys.settrace(lambda *_: None)


class Forced(RunStopped):
    """Python makes the instance in the thread that it interrupts, which is the only place to set a trace."""

    def __init__(self) -> None:
        _throw_out(_stack(sys._getframe()))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _awaiting(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    """The frames of a suspended task. An async generator's are reached only through the collector."""
    step: Any = task.get_coro()
    while step is not None:
        if frame := getattr(step, "cr_frame", None) or getattr(step, "ag_frame", None):
            yield frame
        if type(step).__name__.startswith("async_generator_a"):
            step = gc.get_referents(step)[0]
        else:
            step = getattr(step, "cr_await", None) or getattr(step, "ag_await", None)


class Descent:
    """One run's way down the ladder."""

    def __init__(self, ladder: "Ladder", scope: Scope, on_stopped: Callable[[int], None]) -> None:
        self.scope = scope
        self.clock = wire.StopClock()
        self.abort = AbortController()
        self.reason = ""
        self.root: asyncio.Task[None] | None = None
        self.error: type[RunStopped] | None = None
        self.interrupted = False
        self._ladder = ladder
        self._on_stopped = [on_stopped]
        self._cancelled: set[asyncio.Task[Any]] = set()
        self._first_cancel = 0.0
        self._loop_is_behind = False

    def on_loop(self) -> None:
        self._loop_is_behind = False
        if self.root is None:
            return
        self.abort.abort(self.reason)
        now = time.monotonic()
        if now >= self.clock.begins:
            if not self._first_cancel:
                self._first_cancel, self.scope.halted = now, True
                self.scope.live_processes()
            # Time that another run kept the loop for does not count against this one's clean-up.
            self._cancel(self.root, now - max(self._first_cancel, self.clock.begins))
        self.check()

    def _cancel(self, root: asyncio.Task[None], age: float) -> None:
        again = age >= wire.CANCEL_AGAIN
        # Frameworks wind their own tasks down in order, so the rest wait for the root.
        for task in list(self.scope.tasks) if root.done() or again else [root]:
            if age >= _FORCE:
                _throw_out(_awaiting(task))
                self.mark_interrupted()
            if task not in self._cancelled:
                self._cancelled.add(task)
                task.add_done_callback(lambda _: self._cancel_newcomers())
                task.cancel()
            elif again:
                task.cancel()

    def _cancel_newcomers(self) -> None:
        if self.root and time.monotonic() >= self.clock.begins:
            self._cancel(self.root, 0)
        self.check()

    def on_tick(self) -> None:
        """Runs in the ladder's thread, so it goes on while the loop is blocked."""
        if self.root is None:
            return
        blocked, self._loop_is_behind = self._loop_is_behind, True
        if not blocked:
            self._ladder.loop.call_soon_threadsafe(self.on_loop)
        elif not self.abort.signal.aborted:
            # Listeners are the agent's code and may block.
            threading.Thread(target=self.abort.abort, args=[self.reason], daemon=True).start()
        age = time.monotonic() - self.clock.begins
        if age >= wire.INTERRUPT:
            self.scope.halted = self.scope.closed = True
            self.error = Forced if age >= _FORCE else RunStopped
            # Frozen children keep their places in the tree, and wake nobody who waits for them.
            processes = self.scope.freeze_processes()
            if processes:
                self.interrupted = True
            # The exception comes first, or code that waits for a child would go on to its next step.
            if self.scope.interrupt_threads(self.error):
                self.mark_interrupted()
            if blocked:
                self._ladder.interrupt_loop()
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
        else:
            self.error = None
        self.check()

    def mark_interrupted(self) -> None:
        self.interrupted = True
        self._ladder.taint()

    def check(self) -> None:
        if self.root is None or not all(task.done() for task in list(self.scope.tasks)):
            return
        # This comes first, or a job could begin between the look at the threads and the report.
        self.scope.closed |= self.scope.halted
        if not (self.scope.threads or self.scope.jobs or self.scope.live_processes()):
            self.scope.halted = self.scope.closed = True
            self.leave()
            # Two threads can get here; only one of them pops the callback.
            with suppress(IndexError):
                self._on_stopped.pop()(
                    pb.STOP_METHOD_INTERRUPTED if self.interrupted else pb.STOP_METHOD_COOPERATIVE
                )

    def leave(self) -> None:
        self._ladder.descents.pop(self.scope, None)


class Ladder:
    def __init__(self, loop: asyncio.AbstractEventLoop, link: Link) -> None:
        self.loop = loop
        self.descents: dict[Scope, Descent] = {}
        self._link = link
        self._tainted = False
        self._main = threading.get_ident()
        self._busy = threading.Event()
        signal.signal(signal.SIGUSR2, self._on_signal)
        threading.Thread(target=self._tick_forever, name="runcontrol-ladder", daemon=True).start()

    def add(self, descent: Descent) -> None:
        self.descents[descent.scope] = descent
        self.loop.call_soon_threadsafe(descent.on_loop)
        self._busy.set()

    def taint(self) -> None:
        if not self._tainted:
            self._tainted = True
            self._link.put(0, wire.Tainted(), "", 0, False)

    def interrupt_loop(self) -> None:
        signal.pthread_kill(self._main, signal.SIGUSR2)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        scope = current_scope.get()
        descent = self.descents.get(scope) if scope else None
        if descent and descent.error and not self._link.main_is_writing:
            descent.mark_interrupted()
            raise descent.error

    def _tick_forever(self) -> None:
        while self._busy.wait():
            self._busy.clear()
            while self.descents:
                time.sleep(_TICK)
                for descent in list(self.descents.values()):
                    descent.on_tick()
