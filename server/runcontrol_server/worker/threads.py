"""What the threads of a worker are doing, and how one is interrupted."""

import asyncio
import concurrent.futures.thread
import ctypes
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from types import FrameType
from typing import NamedTuple

from anyio._backends._asyncio import WorkerThread

# The loops in which the threads of pools wait for jobs. Frameworks run sync tools in these two.
_POOL_LOOPS = concurrent.futures.thread._worker.__code__, WorkerThread.run.__code__
# What such a thread calls when its job has returned.
_HANDING_OVER = tuple(
    function.__code__
    for function in (Future.set_result, Future.set_exception, asyncio.BaseEventLoop.call_soon_threadsafe)
)
_BETWEEN_JOBS = queue.Queue.get.__code__, queue.Queue.task_done.__code__


class OwnThread(threading.Thread):
    """A thread of the worker's own, which is never taken for a run's."""

    def __init__(self, work: Callable[[], object], name: str) -> None:
        super().__init__(target=work, name=f"runcontrol-{name}", daemon=True)


class Job(NamedTuple):
    """All that a thread does or, in a pool, what it was last handed."""

    thread: int
    # Its outermost frame, which tells it from the thread's other jobs.
    frame: FrameType
    # Nobody waits for a daemon thread, not even Python when it exits.
    daemon: bool


def jobs() -> set[Job]:
    """What the agents' threads are doing now."""
    frames = sys._current_frames()
    found = (
        _job_of(thread, frames[thread.ident])
        for thread in threading.enumerate()
        if thread.ident in frames
        and thread is not threading.main_thread()
        and not isinstance(thread, OwnThread)
    )
    return {job for job in found if job}


def _job_of(thread: threading.Thread, innermost: FrameType) -> Job | None:
    assert thread.ident
    # Before Python 3.12, asyncio has a thread wait for each child. The child is what counts.
    if thread.name.startswith("asyncio-waitpid-"):
        return None
    stack = [frame for frame, _ in traceback.walk_stack(innermost)][::-1]
    for depth, frame in enumerate(stack):
        if frame.f_code in _POOL_LOOPS:
            job = stack[depth + 1 : depth + 3]
            if not job or job[0].f_code in _BETWEEN_JOBS or job[-1].f_code in _HANDING_OVER:
                return None
            return Job(thread.ident, job[0], daemon=False)
    return Job(thread.ident, stack[0], thread.daemon)


def raise_in(thread: int, error: type[BaseException]) -> None:
    """The exception lands when the thread next runs Python code, so a blocking call has to return first."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))
