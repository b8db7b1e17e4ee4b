"""Which run the calling code belongs to, and what that run has under way."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn
from weakref import WeakSet


class RunStopped(asyncio.CancelledError):
    """The run is stopping. Let it propagate, like any cancellation."""


@dataclass(eq=False, slots=True)
class RunScope:
    # The `Run`, once there is one.
    run: Any = None
    # What its code has asked of the loop.
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    timers: WeakSet[asyncio.TimerHandle] = field(default_factory=WeakSet)
    # Each tells whether a socket that it listens on is still open.
    servers: list[Callable[[], bool]] = field(default_factory=list)
    # A stop was asked for, so no tool call may begin.
    stopping: bool = False
    # The stop's grace is over, and the run is being unwound.
    cancelled: bool = False
    # The tasks and threads that have had their one exception. Their clean-up must not get another.
    unwinding: set[asyncio.Task[Any] | int] = field(default_factory=set)

    def stop_here(self) -> NoReturn:
        self.unwinding.add(current_task_or_thread())
        raise RunStopped


def current_task_or_thread() -> asyncio.Task[Any] | int:
    on_loop = threading.current_thread() is threading.main_thread()
    return (asyncio.current_task() if on_loop else None) or threading.get_ident()


class Scopes:
    """The worker's one instance is `scopes`."""

    def __init__(self) -> None:
        # Gives the run of code that has no context to go by, as in a new thread. A worker sets it.
        self.by_default: Callable[[], RunScope | None] = lambda: None
        # Notes the threads and processes that start within it as no run's. A worker sets it.
        self.sharing: Callable[[], AbstractContextManager[None]] = nullcontext
        # None in a `shared` block.
        self.variable: ContextVar[RunScope | None] = ContextVar("runcontrol_scope")

    def current(self, context: Context | None = None) -> RunScope | None:
        try:
            return self.variable.get() if context is None else context[self.variable]
        except LookupError:
            return self.by_default()


scopes = Scopes()


@contextmanager
def shared() -> Iterator[None]:
    """Tasks, threads and processes that start in this block serve all the worker's runs, and end with it."""
    token = scopes.variable.set(None)
    try:
        with scopes.sharing():
            yield
    finally:
        scopes.variable.reset(token)
