"""Records the tasks, threads and processes that unmodified agent code starts, in the scope of its run."""

import asyncio
import contextvars
import functools
import os
import subprocess
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

import anyio.to_thread
import uvloop

from runcontrol_server.agent.scope import current_scope
from runcontrol_server.telemetry.libraries import is_library
from runcontrol_server.worker.authorship import is_agents

# Libraries that start a connection's tasks in whichever run needs it first, and then share it.
_SHARING_LIBRARIES = ("mcp", "psycopg_pool", "logging_worker")


@functools.cache
def _is_shared(filename: str) -> bool:
    inside = filename.rpartition("-packages")[2]
    return is_library(filename) and any(name in inside for name in _SHARING_LIBRARIES)


def _make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    context = options.get("context")
    scope = current_scope.get() if context is None else context.get(current_scope)
    if scope and (code := getattr(coroutine, "cr_code", None)) and _is_shared(code.co_filename):
        context = options["context"] = contextvars.copy_context() if context is None else context.copy()
        context.run(current_scope.set, None)
        scope = None
    options.pop("eager_start", None)
    task = asyncio.Task(coroutine, loop=loop, **options)
    if scope:
        scope.tasks.add(task)
        task.add_done_callback(scope.tasks.discard, context=_NO_RUN)
    return task


_NO_RUN = contextvars.Context()


def _adopt(pid: int, stdin: object) -> None:
    if scope := current_scope.get():
        scope.adopt_process(pid, piped_input=stdin == subprocess.PIPE)


def _reclaim(child: subprocess.Popen[Any] | asyncio.subprocess.Process) -> None:
    if (scope := current_scope.get()) and child.returncode is None:
        scope.reclaim_process(child.pid)


def _without_stop_iteration(function: Callable[..., Any], *args: Any) -> Any:
    """Before Python 3.12, a future refuses StopIteration and then never ends."""
    try:
        return function(*args)
    except StopIteration as error:
        raise RuntimeError("a function in a thread raised StopIteration") from error


class Loop(uvloop.Loop):
    def __init__(self) -> None:
        super().__init__()
        self.set_task_factory(_make_task)
        # A hung tool keeps its thread, so the stock handful would soon starve the other runs.
        self.set_default_executor(ThreadPoolExecutor(4096, "runcontrol-agent"))

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func = functools.partial(_without_stop_iteration, func)
        return super().run_in_executor(executor, func, *args)

    async def subprocess_exec(self, *args: Any, **options: Any) -> Any:
        return await _start_child(super().subprocess_exec(*args, **options), options)

    async def subprocess_shell(self, *args: Any, **options: Any) -> Any:
        return await _start_child(super().subprocess_shell(*args, **options), options)


async def _start_child(starting: Awaitable[Any], options: dict[str, Any]) -> Any:
    """A stop lets the start finish. uvloop would kill the child alone, and its own children would be lost."""

    async def start() -> Any:
        transport, protocol = await starting
        _adopt(transport.get_pid(), options.get("stdin", subprocess.PIPE))
        return transport, protocol

    # Made directly, the task is not among the run's, so the stop does not cancel it.
    task, scope = asyncio.Task(start()), current_scope.get()
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        if not (scope and scope.stopping):
            task.cancel()
        await asyncio.wait([task])
        raise


def _owned(function: Callable[..., Any]) -> Callable[..., Any]:
    scope = current_scope.get()
    return scope.owning(function) if scope else function


def _is_for_the_run(started: threading.Thread | BaseProcess, starter: FrameType) -> bool:
    """What a library starts on its own code is a pool's or a monitor's, and serves every run."""
    if not current_scope.get():
        return False
    target = getattr(started, "_target", None) or getattr(started, "function", None) or started.run
    code = getattr(getattr(target, "func", target), "__code__", None)
    return any(it and is_agents(it.co_filename) for it in (starter.f_code, code))


def install() -> None:
    """Call it before agent code is imported, since that may keep references to what is replaced."""
    submit = ThreadPoolExecutor.submit
    start = threading.Thread.start
    submit_job = ProcessPoolExecutor.submit
    start_process = BaseProcess.start
    popen = subprocess.Popen.__init__
    communicate = subprocess.Popen.communicate
    communicate_async = asyncio.subprocess.Process.communicate
    run_sync = anyio.to_thread.run_sync

    def owned_submit(self: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(self, _owned(function), *args, **kwargs)

    def owned_start(self: threading.Thread) -> None:
        if _is_for_the_run(self, sys._getframe(1)):
            self.run = _owned(self.run)  # type: ignore[method-assign]
        start(self)

    def owned_submit_job(self: ProcessPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        job = submit_job(self, function, *args, **kwargs)
        if scope := current_scope.get():
            scope.jobs.add(job)
            job.add_done_callback(scope.jobs.discard)
        return job

    def owned_start_process(self: BaseProcess) -> None:
        owned = _is_for_the_run(self, sys._getframe(1))
        start_process(self)
        if owned and self.pid:
            _adopt(self.pid, None)

    @functools.wraps(popen)
    def owned_popen(self: subprocess.Popen[Any], *args: Any, **options: Any) -> None:
        try:
            popen(self, *args, **options)
        finally:
            # A stop can land between the fork and the return.
            if getattr(self, "pid", None) and self.returncode is None:
                _adopt(self.pid, options.get("stdin"))

    def owned_communicate(self: subprocess.Popen[Any], *args: Any, **options: Any) -> Any:
        _reclaim(self)
        return communicate(self, *args, **options)

    async def owned_communicate_async(self: asyncio.subprocess.Process, *args: Any, **options: Any) -> Any:
        _reclaim(self)
        return await communicate_async(self, *args, **options)

    def owned_system(command: str) -> int:
        code = subprocess.call(command, shell=True)
        return code << 8 if code >= 0 else -code

    async def owned_run_sync(func: Any, *args: Any, **options: Any) -> Any:
        return await run_sync(_owned(func), *args, **options)

    replacements: list[tuple[object, str, object]] = [
        (ThreadPoolExecutor, "submit", owned_submit),
        (threading.Thread, "start", owned_start),
        (ProcessPoolExecutor, "submit", owned_submit_job),
        (BaseProcess, "start", owned_start_process),
        (subprocess.Popen, "__init__", owned_popen),
        (subprocess.Popen, "communicate", owned_communicate),
        (asyncio.subprocess.Process, "communicate", owned_communicate_async),
        (os, "system", owned_system),
        (anyio.to_thread, "run_sync", owned_run_sync),
    ]
    for holder, name, replacement in replacements:
        setattr(holder, name, replacement)
