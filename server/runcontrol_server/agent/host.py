"""What a `Run` needs from the worker that hosts it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from runcontrol_server.agent.usage import ModelCall
from runcontrol_server.contract.reports import Question, Report

Asking = Callable[[int], Question]


@dataclass(slots=True, eq=False)
class OpenMessage:
    id: str
    author: str
    reasoning: bool
    size: int = 0


class Host(Protocol):
    """Every method may be called from any thread."""

    def send(self, report: Report, size: int = 0, *, now: bool = False) -> None:
        """Queues a report of about `size` bytes. `now` sends it without waiting for company."""

    def send_text(self, message: OpenMessage, text: str) -> None: ...

    def together(self) -> AbstractContextManager[None]:
        """What is sent in this block is stored in one commit, unless a question is asked in it."""

    async def ask(self, question: Asking) -> bytes | None: ...

    def ask_blocking(self, question: Asking) -> bytes | None: ...

    def begin_call(self, call_id: str) -> None: ...

    def end_call(self, call_id: str, cut_off: bool = False) -> None:
        """A call that is `cut_off` never returned, so its tool may still be at work."""

    def shield(self, entering: bool) -> None: ...

    def finish(self) -> None:
        """Unwinds the agent, and ends the run as if it had returned."""

    def price(self, call: ModelCall) -> float | None: ...
