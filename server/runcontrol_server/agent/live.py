"""A live call, as its agent sees it."""

import inspect
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar

from runcontrol_server.agent.run import Run
from runcontrol_server.agent.values import within
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.live import Acknowledge, ClearMedia, Frame, Play
from runcontrol_server.contract.reports import Report
from runcontrol_server.contract.unicode import printable

T = TypeVar("T")
_LIVE = "__runcontrol_live__"


class Exchange(Protocol):
    """`async with live.exchange(text) as run:`. An adapter with callbacks uses `start` and `end`."""

    async def start(self) -> Run:
        """Waits until the exchange before it has ended, and this one is stored."""

    async def end(self, error: BaseException | None = None) -> None:
        """Waits for the run's tool calls. A cancellation counts as a barge-in, and any other error fails it.

        After a failure, or a tool call that was cut off, the live function is stopped and called again.
        """

    async def __aenter__(self) -> Run: ...

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...


class LiveHost(Protocol):
    """What a `Live` needs from the worker that hosts it."""

    def send(self, report: Report, size: int = 0, *, now: bool = False) -> None: ...

    async def next_frame(self) -> Frame | None: ...

    def exchange(self, text: str, data_json: str) -> Exchange: ...

    def open_run(self) -> Run | None: ...

    def note_barge_in(self) -> None: ...


class Live:
    """One connection of an agent to a call. Any stop ends it, and the call goes on with a new one.

    `play` and `barge_in` may be called from any thread.
    """

    def __init__(self, host: LiveHost, context: Run, reconnected: bool) -> None:
        # The session as this connection found it: history, state and settings. It can only be read.
        self.context = context
        # False for the call's first connection.
        self.reconnected = reconnected
        self._host = host

    def __aiter__(self) -> Self:
        """The caller's frames, until it has no more to send. Media that waits for too long is dropped."""
        return self

    async def __anext__(self) -> Frame:
        if frame := await self._host.next_frame():
            return frame
        raise StopAsyncIteration

    @property
    def run(self) -> Run | None:
        """The run of the exchange that is open."""
        return self._host.open_run()

    def exchange(self, text: str = "", *, data: Any = None) -> Exchange:
        """A run for what the caller has said and the answer to it. `run.hear` adds to `text` later."""
        text, data_json = printable(text), "" if data is None else jsontext.dumps(data)
        within(limits.LIVE_FRAME, len(text.encode()) + len(data_json.encode()), "An exchange's input")
        return self._host.exchange(text, data_json)

    def acknowledge(self, frame: Frame) -> None:
        """Says that a message needs no exchange. Otherwise the next connection would get it again."""
        if frame.is_message:
            self._host.send(Acknowledge(frame), frame.size, now=True)

    def play(self, data: bytes, media_type: str, *, author: str = "") -> None:
        """Sends media to the caller at once. It is not stored."""
        data = bytes(memoryview(data))
        within(limits.LIVE_FRAME, len(data), "A frame of media")
        if not 0 < len(media_type) <= limits.MEDIA_TYPE:
            raise ValueError(f"a media type has 1 to {limits.MEDIA_TYPE} characters")
        self._host.send(
            Play(data, printable(media_type), printable(author)[: limits.ID]), len(data), now=True
        )

    def barge_in(self) -> None:
        """The caller has spoken over the answer. It drops its audio, and the open exchange is incomplete."""
        self._host.note_barge_in()
        self._host.send(ClearMedia(), now=True)


LiveFunction = Callable[[Live], Awaitable[None]]


def with_live(function: LiveFunction) -> Callable[[T], T]:
    """Gives a plain agent the function that holds its live calls."""

    if not inspect.iscoroutinefunction(function):
        raise TypeError("with_live takes an async function of one argument, the live call")

    def mark(agent: T) -> T:
        vars(agent)[_LIVE] = function
        return agent

    return mark


def live_function_of(agent: object) -> LiveFunction | None:
    parts = agent, getattr(agent, "func", None)
    return next(filter(None, (getattr(part, "__dict__", {}).get(_LIVE) for part in parts)), None)
