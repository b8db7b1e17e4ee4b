"""One tool call, from its admission to its result."""

import asyncio
from types import TracebackType
from typing import Any, Self

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.files import put_blob
from runcontrol_server.agent.host import Host
from runcontrol_server.agent.scope import RunScope
from runcontrol_server.agent.state import State
from runcontrol_server.agent.values import OUTCOMES, AgentError, Outcome
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.reports import CUT_OFF, Admit, Emit

_NUMBERS = {name: number for number, name in OUTCOMES.items()}


def send_result(host: Host, call_id: str, value: Any, outcome: Outcome) -> None:
    event = pb.Event()
    result = event.tool_result
    result.tool_call_id = call_id
    result.outcome = pb.ToolOutcome.ValueType(_NUMBERS[outcome])
    text = jsontext.describe(value)
    if len(data := text.encode()) > limits.INLINE_RESULT:
        result.result_blob.CopyFrom(put_blob(host, data, "application/json"))
    else:
        result.result_json = text
    host.send(Emit(event.SerializeToString()), len(data), now=True)


class ToolUse:
    """`async with run.tool(...) as use:`, or `with` in a thread. Set `use.result` in the block.

    The block is entered only once the call is durable, and never after a stop. An adapter whose
    framework has callbacks rather than a block uses `start` and `end`.
    """

    def __init__(self, host: Host, scope: RunScope, state: State, call: pb.ToolCall) -> None:
        self._host = host
        self._scope = scope
        self._state = state
        self._call = call
        self.id = call.tool_call_id
        self.result: Any = None

    async def start(self) -> Self:
        """Raises RunStopped if the run is stopping."""
        try:
            answer = await self._host.ask(self._question)
        except BaseException:
            self._withdraw()
            raise
        return self._admitted(answer)

    def start_blocking(self) -> Self:
        return self._admitted(self._host.ask_blocking(self._question))

    def end(self, result: Any, outcome: Outcome = "succeeded") -> None:
        """Only the first result of a call counts."""
        send_result(self._host, self.id, result, outcome)
        self._host.end_call(self.id)
        self._state.save()

    def fail(self, error: Exception) -> None:
        """Ends a call whose tool raised. Only an AgentError's message is shown."""
        shown = str(error) if isinstance(error, AgentError) else f"The tool raised {type(error).__name__}"
        self.end({"error": shown}, "failed")

    def _question(self, id: int) -> Admit:
        return Admit(id, self._call.SerializeToString())

    def _admitted(self, answer: bytes | None) -> Self:
        if answer:
            raise AgentError(answer.decode())
        if answer is None or self._scope.stopping:
            self._withdraw()
            self._scope.stop_here()
        self._host.begin_call(self.id)
        return self

    def _withdraw(self) -> None:
        send_result(self._host, self.id, {"error": "The run was stopped before this call began."}, "not_run")

    def __enter__(self) -> Self:
        return self.start_blocking()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        # A call that a stop cut off stays open, and the end of the run closes it as unknown.
        if error is None:
            self.end(self.result)
        elif isinstance(error, Exception):
            self.fail(error)
        elif isinstance(error, asyncio.CancelledError) and not self._scope.stopping:
            send_result(self._host, self.id, {"error": CUT_OFF}, "unknown")
            self._host.end_call(self.id, cut_off=True)

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)
