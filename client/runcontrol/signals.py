"""Abort signals, after the web's AbortController. Every method may be called from any thread."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable

from runcontrol._alarms import alarms

__all__ = ["AbortController", "AbortError", "AbortSignal"]

_log = logging.getLogger(__name__)

_Callback = Callable[[], object]
_Remove = Callable[[], None]
_Abort = tuple[float, str]  # When, on the monotonic clock, and why.


class AbortError(Exception):
    """Raised by `AbortSignal.throw_if_aborted`."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return self.reason or "aborted"


class _Switch:
    def __init__(self) -> None:
        # Reentrant, because a SIGINT handler may abort while its own thread holds the lock.
        self._lock = threading.RLock()
        self._abort: _Abort | None = None
        self._listeners: dict[_Callback, None] = {}

    def poll(self) -> _Abort | None:
        return self._abort

    def listen(self, callback: _Callback) -> _Remove:
        with self._lock:
            self._listeners[callback] = None
        if self._abort:
            callback()

        def remove() -> None:
            with self._lock:
                self._listeners.pop(callback, None)

        return remove

    def fire(self, reason: str) -> None:
        with self._lock:
            self._abort = self._abort or (time.monotonic(), reason)
            listeners, self._listeners = self._listeners, {}
        for listener in listeners:
            listener()


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._abort = (time.monotonic() + seconds, f"timed out after {seconds:g} s")

    def poll(self) -> _Abort | None:
        return self._abort if time.monotonic() >= self._abort[0] else None

    def listen(self, callback: _Callback) -> _Remove:
        return alarms.set(self._abort[0], callback)


class AbortSignal:
    """Says that work should stop. It aborts at most once, and the first reason wins.

    A signal refers to its sources and they do not refer back, so one with no listener is freed like
    any object, however long the signals that it was made from live.
    """

    def __init__(self, _sources: Iterable[_Switch | _Deadline] = ()) -> None:
        self._sources = tuple(dict.fromkeys(_sources))
        self._abort: _Abort | None = None

    @classmethod
    def timeout(cls, seconds: float) -> AbortSignal:
        """A signal that aborts `seconds` from now."""
        if not 0 <= seconds < math.inf:
            raise ValueError(f"seconds must be finite and not negative, not {seconds}")
        return cls([_Deadline(seconds)])

    @classmethod
    def any(cls, signals: Iterable[AbortSignal]) -> AbortSignal:
        """A signal that aborts with the first of `signals` to do so."""
        return cls(source for signal in signals for source in signal._sources)

    @property
    def aborted(self) -> bool:
        if self._abort is None:
            for source in self._sources:
                if source.poll():
                    self._abort = min(filter(None, (other.poll() for other in self._sources)))
                    break
        return self._abort is not None

    @property
    def reason(self) -> str:
        """Why it aborted. Empty until then, or if no reason was given."""
        return self._abort[1] if self.aborted and self._abort else ""

    def throw_if_aborted(self) -> None:
        if self.aborted:
            raise AbortError(self.reason)

    def add_listener(self, callback: Callable[[], object]) -> Callable[[], None]:
        """Calls `callback()` once on abort, or now if already aborted. Returns a function that removes it.

        The callback runs on the thread that aborts, so it should not block. What it raises is logged.
        """
        pending = [callback]
        removers: list[_Remove] = []

        def remove() -> None:
            pending.clear()
            for remover in removers:
                remover()

        def call_once() -> None:
            try:
                due = pending.pop()
            except IndexError:
                return
            remove()
            try:
                due()
            except Exception:
                _log.exception("An abort listener failed")

        if self.aborted:
            call_once()
            return remove
        removers.extend([source.listen(call_once) for source in self._sources])
        if not pending:  # It fired before every remover was known.
            remove()
        return remove

    def wait(self, timeout: float | None = None) -> bool:
        """Blocks until the signal aborts or `timeout` seconds pass. Returns whether it aborted."""
        # Setting a threading.Event from a SIGINT handler can deadlock with its own thread's wait.
        latch = threading.Lock()
        latch.acquire()
        remove = self.add_listener(latch.release)
        try:
            return latch.acquire(timeout=-1 if timeout is None else max(timeout, 0)) or self.aborted
        finally:
            remove()

    async def wait_async(self) -> None:
        """Returns once the signal has aborted."""
        loop = asyncio.get_running_loop()
        aborted = asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody waits.
                loop.call_soon_threadsafe(aborted.set)

        remove = self.add_listener(wake)
        try:
            await aborted.wait()
        finally:
            remove()

    def __repr__(self) -> str:
        return f"<AbortSignal aborted: {self.reason!r}>" if self.aborted else "<AbortSignal>"


class AbortController:
    """Makes a signal, and is the only way to abort it."""

    def __init__(self) -> None:
        self._switch = _Switch()
        self.signal = AbortSignal([self._switch])

    def abort(self, reason: str = "") -> None:
        """Aborts the signal and calls its listeners. Later calls change nothing."""
        self._switch.fire(reason)
