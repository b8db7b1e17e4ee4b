"""One ADK invocation holds a whole call, but the ledger has a run for each exchange. This joins the two."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from typing import Any, cast
from uuid import uuid4

from runcontrol_server.agent import Exchange, Live, Run


class Exchanges:
    def __init__(self, live: Live) -> None:
        self.live = live
        # What ADK's services hold for the whole call. It stands for the run of the moment.
        self.run = cast(Run, _Forward(self, lambda run: run))
        # ADK's id for the events of this exchange, or of the next if none is open.
        self.invocation_id = f"e-{uuid4()}"
        # The caller and the model are at an exchange, so only the end of the answer ends its run.
        self.conversing = False
        # Set from the model's first word or call until the exchange ends.
        self.answering = asyncio.Event()
        # Held while a message of the model or of the caller is dealt with, so that it stays in one exchange.
        self.turn = asyncio.Lock()
        # Each is called as an exchange ends, while its run can still be written.
        self.on_end: list[Callable[[], None]] = []
        self._latest = live.context
        self._open: Exchange | None = None
        self._changing = asyncio.Lock()
        self._ended = asyncio.Event()
        self._holders = 0
        self._deferred: list[Callable[[Run], object]] = []

    async def converse(self, text: str = "") -> None:
        self.conversing = True
        await self._start(text)

    async def end(self) -> None:
        async with self._changing:
            if exchange := self._open:
                for notify in self.on_end:
                    notify()
                self._open, self.invocation_id = None, f"e-{uuid4()}"
            self.conversing = False
            self.answering.clear()
            self._ended.set()
            if exchange:
                await exchange.end()

    async def until_answered(self) -> None:
        while self.answering.is_set():
            self._ended.clear()
            await self._ended.wait()

    async def close(self) -> None:
        """Stores what was waiting for a next exchange."""
        if self._deferred:
            await self._start()
        await self.end()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """For work that must be stored now. Between two exchanges it gets a run of its own."""
        self._holders += 1
        try:
            await self._start()
            yield
        finally:
            self._holders -= 1
        if not (self._holders or self.conversing):
            await self.end()

    def write(self, action: Callable[[Run], object]) -> None:
        """Between two exchanges it waits for the next."""
        if self._open:
            action(self._latest)
        else:
            self._deferred.append(action)

    async def _start(self, text: str = "") -> None:
        async with self._changing:
            # A connection that is being stopped gets no new exchange.
            if self._open or self._latest.signal.aborted:
                return
            exchange = self.live.exchange(text)
            self._latest = await exchange.start()
            self._open = exchange
            deferred, self._deferred = self._deferred, []
            for action in deferred:
                action(self._latest)


# The methods of a `Run`, of its state and of its secrets that only write, and give nothing back.
_WRITES = {"add_unknown_usage", "add_usage", "emit", "end_message", "record", "say", "set", "stay"}


class _Forward:
    """Passes each use on to a part of the latest run."""

    def __init__(self, exchanges: Exchanges, part: Callable[[Run], Any]) -> None:
        self._exchanges = exchanges
        self._part = part

    def __getattr__(self, name: str) -> Any:
        exchanges, part = self._exchanges, self._part
        if name in _WRITES:
            return lambda *args, **options: exchanges.write(
                lambda run: getattr(part(run), name)(*args, **options)
            )
        if name == "state":
            return _ForwardState(exchanges, lambda run: run.state)
        if name in ("secrets", "memory"):
            return _Forward(exchanges, lambda run: getattr(run, name))
        if name == "space":
            return lambda space: _Forward(exchanges, lambda run: run.memory.space(space))
        return getattr(part(exchanges._latest), name)

    def together(self) -> AbstractContextManager[None]:
        return self._exchanges._latest.together() if self._exchanges._open else nullcontext()


class _ForwardState(_Forward):
    def write(self, values: dict[str, Any]) -> None:
        if values:
            self._exchanges.write(lambda run: run.state.write(values))

    def __delitem__(self, key: str) -> None:
        self._exchanges.write(lambda run: run.state.pop(key, None))

    def __contains__(self, key: str) -> bool:
        return key in self._exchanges._latest.state

    def __getitem__(self, key: str) -> Any:
        return self._exchanges._latest.state[key]
