"""A worker's event loop. It is asyncio's own, and notes which run asked it for what."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import partial
from typing import Any
from weakref import WeakSet

from runcontrol_server.agent.scope import scopes

# The context of the worker's own callbacks.
NO_RUN = Context()
NO_RUN.run(scopes.variable.set, None)
# The timer with which aiohttp closes idle connections is set by whichever run used one last.
_HOUSEKEEPING = "aiohttp.helpers"


class Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        # The tasks whose owner is known. `asyncio.Task(...)` makes one without asking the loop.
        self.known_tasks: WeakSet[asyncio.Task[Any]] = WeakSet()
        # The children that were started in a `shared` block.
        self.shared_pids: set[int] = set()
        # The stock handful of threads would make parallel tools wait for each other.
        self.set_default_executor(ThreadPoolExecutor(4096, "runcontrol-agent"))

    def reopen(self) -> None:
        """In a worker. It stays the loop that the agents were loaded with, since they may have kept it."""
        self.__init__()  # type: ignore[misc]
        self.make_current()

    def make_current(self) -> None:
        """An agent's module may have closed a loop of its own, or have chosen uvloop."""
        if sys.version_info < (3, 12):
            # This loop asks the policy to watch its child processes, which uvloop's cannot.
            asyncio.set_event_loop_policy(None)
        asyncio.set_event_loop(self)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self.known_tasks.add(task)
        if scope := scopes.current(options.get("context")):
            scope.tasks.add(task)
            task.add_done_callback(scope.tasks.discard, context=NO_RUN)
        return task

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        timer = super().call_at(when, callback, *args, context=context)
        if (scope := scopes.current(context)) and getattr(callback, "__module__", "") != _HOUSEKEEPING:
            scope.timers.add(timer)
        return timer

    async def create_server(self, *args: Any, **options: Any) -> asyncio.Server:
        server: asyncio.Server = await super().create_server(*args, **options)
        _note_server(server.is_serving)
        return server

    async def create_unix_server(self, *args: Any, **options: Any) -> asyncio.Server:
        server: asyncio.Server = await super().create_unix_server(*args, **options)
        _note_server(server.is_serving)
        return server

    async def create_datagram_endpoint(self, *args: Any, **options: Any) -> Any:
        transport, protocol = await super().create_datagram_endpoint(*args, **options)
        _note_server(lambda: not transport.is_closing())
        return transport, protocol

    async def subprocess_exec(self, *args: Any, **options: Any) -> Any:
        return await self._start_child(super().subprocess_exec(*args, **options))

    async def subprocess_shell(self, *args: Any, **options: Any) -> Any:
        return await self._start_child(super().subprocess_shell(*args, **options))

    async def _start_child(self, starting: Awaitable[Any]) -> Any:
        transport, protocol = await starting
        if scopes.current() is None:
            self.shared_pids.add(transport.get_pid())
        return transport, protocol

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func = partial(_without_stop_iteration, func)
        return super().run_in_executor(executor, func, *args)


def _note_server(is_open: Callable[[], bool]) -> None:
    if scope := scopes.current():
        scope.servers.append(is_open)


def _without_stop_iteration(function: Callable[..., Any], *args: Any) -> Any:
    """Before Python 3.12, a future refuses StopIteration and then never ends."""
    try:
        return function(*args)
    except StopIteration as error:
        raise RuntimeError("a function in a thread raised StopIteration") from error
