"""Starts what serves all of a worker's runs."""

from collections.abc import Callable
from contextvars import Context
from typing import TypeVar

from runcontrol_server.agent import shared

T = TypeVar("T")


def lasting(start: Callable[[], T]) -> T:
    """A task keeps its context alive, and a run's has its whole conversation, so this gives an empty one."""
    return Context().run(shared()(start))
