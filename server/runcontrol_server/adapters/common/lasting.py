"""Starts what serves all of a worker's runs."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

from runcontrol_server.agent import shared

T = TypeVar("T")


def lasting(start: Callable[[], T]) -> T:
    """A task keeps its context alive, and a run's has its whole conversation, so this gives an empty one."""
    return Context().run(shared()(start))


def lasting_task(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """The task lasts, as does all that it starts."""
    return lasting(lambda: asyncio.create_task(work))
