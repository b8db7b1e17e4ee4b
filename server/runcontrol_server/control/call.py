"""A call in progress: the memory that it holds, and the means of ending it from outside."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from runcontrol_server.contract.errors import Refused
from runcontrol_server.control.budget import Budgets, Pace, Share


class Call:
    """A `with call:` block can be cut off, and then raises the refusal. Blocks do not nest.

    The block is cancelled just as when its client leaves, so a run sees its caller disconnect.
    """

    __slots__ = ("_cancelled", "_refusal", "_task", "frames", "pace", "request", "response", "transcript")

    def __init__(self, budgets: Budgets) -> None:
        self.pace = Pace()
        self.request = Share(budgets.requests, self.pace)
        self.response = Share(budgets.responses, self.pace)
        self.transcript = Share(budgets.transcripts, self.pace)
        self.frames = Share(budgets.frames, self.pace)
        self._task: asyncio.Task[Any] | None = None
        self._refusal: Refused | None = None
        self._cancelled = False

    def __enter__(self) -> None:
        if self._refusal:
            raise self._refusal
        self._task = asyncio.current_task()

    def __exit__(self, *_: object) -> None:
        task, self._task = self._task, None
        if self._cancelled and task and self._refusal:
            self._cancelled = False
            # If another has cancelled the task as well, that cancellation goes on.
            if not task.uncancel():
                raise self._refusal from None

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Within a block, puts off being cut off until this part is over."""
        self.__exit__()
        yield
        self.__enter__()

    def cut_off(self, refusal: Refused) -> None:
        """Outside a block, it takes effect when the next one begins."""
        if not self._refusal:
            self._refusal = refusal
            self._cancelled = bool(self._task and self._task.cancel())

    def end_for_slowness(self) -> None:
        self.cut_off(Refused("SERVER_FULL", "The client was too slow, and other calls needed the memory"))

    def close(self) -> None:
        self.pace.rest()
        # A refusal's traceback would keep the call's frames, and its request, until the next collection.
        self._refusal = None
        for share in self.request, self.response, self.transcript, self.frames:
            share.release()
