"""Background tasks of the server."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from runcontrol_server.contract.errors import Refused

T = TypeVar("T")
log = logging.getLogger("runcontrol")
_running: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Runs `work` to its end, whether or not anyone waits for it, and logs what it did not expect."""
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_on_done)
    return task


def _on_done(task: asyncio.Task[Any]) -> None:
    _running.discard(task)
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, Refused):
        log.error("A background task failed", exc_info=error)
