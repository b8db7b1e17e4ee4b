"""The runs of a live call inside a worker. They share its connection's tasks, threads and stop."""

import asyncio
import time
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent import AgentError, Run
from runcontrol_server.agent.host import Asking, Host, OpenMessage
from runcontrol_server.agent.usage import ModelCall
from runcontrol_server.contract.live import BeginExchange, EndExchange
from runcontrol_server.contract.reports import AddUndo, Admit, Emit, Report, Seal, Start

if TYPE_CHECKING:
    from runcontrol_server.worker.connections import HostedConnection


class ExchangeHost:
    """The `Host` of a run that may write only while it is open, or its words would go to a later one."""

    def __init__(self, connection: Host) -> None:
        self.is_open = False
        self.has_finished = False
        self._connection = connection

    def _must_be_open(self) -> None:
        if not self.is_open:
            raise AgentError("A live agent can write only to an exchange that is open")

    def send(self, report: Report, size: int = 0, *, now: bool = False) -> None:
        if type(report) is Emit and not self.is_open and _is_result(report):
            # The end of the run has closed its calls, and only the first result of a call counts.
            return
        self._must_be_open()
        self._connection.send(report, size, now=now)

    def send_text(self, message: OpenMessage, text: str) -> None:
        self._must_be_open()
        self._connection.send_text(message, text)

    def together(self) -> AbstractContextManager[None]:
        return self._connection.together()

    async def ask(self, question: Asking) -> bytes | None:
        return await self._connection.ask(self._checked(question))

    def ask_blocking(self, question: Asking) -> bytes | None:
        return self._connection.ask_blocking(self._checked(question))

    def _checked(self, question: Asking) -> Asking:
        if not self.is_open and isinstance(question(0), Admit | AddUndo | Seal):
            self._must_be_open()
        return question

    def begin_call(self, call_id: str) -> None:
        self._connection.begin_call(call_id)

    def end_call(self, call_id: str, cut_off: bool = False) -> None:
        self._connection.end_call(call_id, cut_off)

    def shield(self, entering: bool) -> None:
        self._connection.shield(entering)

    def finish(self) -> None:
        self.has_finished = True
        self._connection.finish()

    def price(self, call: ModelCall) -> float | None:
        return self._connection.price(call)


def _is_result(report: Emit) -> bool:
    return pb.Event.FromString(report.event).HasField("tool_result")


class HostedExchange:
    """It lives in a task of its own, so that it gets its end even if the agent's task is cancelled."""

    def __init__(self, connection: "HostedConnection", text: str, data_json: str) -> None:
        self.run: Run | None = None
        self.barged_in = False
        self._connection = connection
        self._host = ExchangeHost(connection)
        self._question = partial(BeginExchange, text=text, data_json=data_json)
        self._task: asyncio.Task[None] | None = None
        self._begun, self._agent_is_done = asyncio.Event(), asyncio.Event()
        self._error: BaseException | None = None

    async def start(self) -> Run:
        if self._task:
            raise AgentError("An exchange can be started only once")
        self._task = self._connection.attend(self, self._live())
        try:
            await self._begun.wait()
        except BaseException as error:
            self.let_go(error)
            raise
        if self.run is None:
            # The server has refused it, or it could not begin. Either way the connection is being stopped.
            await asyncio.Event().wait()
        assert self.run
        return self.run

    async def end(self, error: BaseException | None = None) -> None:
        self.let_go(error)
        if self._task and not self._connection.scope.cancelled:
            await asyncio.wait([self._task])

    def let_go(self, error: BaseException | None = None) -> None:
        """The agent has no more to add."""
        if not self._agent_is_done.is_set():
            self._agent_is_done.set()
            if not isinstance(error, asyncio.CancelledError):
                self._error = error
            elif not self._host.has_finished:
                self.barged_in = True

    async def __aenter__(self) -> Run:
        return await self.start()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self.end(error)

    async def _live(self) -> None:
        connection = self._connection
        async with connection.turn:
            answer = None if connection.is_ending else await connection.ask(self._question)
            if answer is None:
                self._begun.set()
                return
            self._host.is_open = True
            has_completed = False
            try:
                has_completed = await self._work(msgspec.msgpack.decode(answer, type=Start))
            except Exception as error:
                self._error = error
            self._begun.set()
            if connection.scope.stopping and not has_completed:
                # The run ends with the connection, which need not wait out the rest of a grace.
                connection.ask_to_stop(time.monotonic(), "")
            else:
                done, must_disconnect = connection.end_exchange(self._error)
                self._host.is_open = False
                connection.send(EndExchange(done, self.barged_in, must_disconnect), now=True)

    async def _work(self, start: Start) -> bool:
        """Tells whether the run has completed."""
        run = self.run = await self._connection.begin_exchange(self, self._host, start)
        self._begun.set()
        await self._agent_is_done.wait()
        if not self._error:
            await self._connection.calls_ended()
        run.state.save()
        if self._error or self.barged_in or self._connection.scope.stopping:
            return False
        await run._complete()
        return True
