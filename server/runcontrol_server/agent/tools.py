"""One tool call, from its admission to its result."""

import asyncio
from collections.abc import Collection
from types import TracebackType
from typing import Any, Self

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.earlier import EarlierCalls
from runcontrol_server.agent.files import put_blob
from runcontrol_server.agent.host import Asking, Host
from runcontrol_server.agent.state import State
from runcontrol_server.agent.steps import Step
from runcontrol_server.agent.values import OUTCOMES, AgentError, Outcome, ToolResult
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.reports import CUT_OFF, NOT_NOW, Admit, Emit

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

    The block is entered only once the call is durable, and never after a stop. Its end is a step boundary.
    An adapter whose framework has callbacks rather than a block uses `start` and `end`.
    """

    def __init__(
        self, host: Host, step: Step, state: State, earlier: EarlierCalls, call: pb.ToolCall, has_id: bool
    ) -> None:
        self._host = host
        self._scope = step.steps.scope
        self._state = state
        self._earlier = earlier
        self._call = call
        # The id of the earlier attempt's call that this one stands for. None until it is looked for.
        self._earlier_id = call.tool_call_id if has_id else None
        self.step = step
        self.result: Any = None

    @property
    def id(self) -> str:
        return self._call.tool_call_id

    def recall(self, *, among: Collection[str] = ()) -> ToolResult | None:
        """The result that this call had in an earlier attempt, which it also puts in `result`.

        A call with an id of its own is found by that, or by its name and arguments `among` the calls with
        these ids. Any other is found by its name and arguments. None means that the call is still to run.
        """
        call, earlier = self._call, self._earlier
        if self._earlier_id is None:
            self._earlier_id = earlier.claim_alike(call.name, call.args_json) or self.id
            self.step.name = call.tool_call_id = self._earlier_id
            self.step.note_call(self.id)
        elif among and self._earlier_id == self.id and self.id not in earlier.results:
            self._earlier_id = earlier.claim_alike(call.name, call.args_json, among) or self.id
        found = earlier.results.get(self._earlier_id)
        if found is None or (call.safety and found.call_id in earlier.unsettled):
            return None
        self.result = found.value
        return found

    async def start(self) -> Self:
        """Raises RunStopped if the run is stopping. While it is pausing, this waits for that."""
        while True:
            question = self._begin_to_ask(blocking=False)
            try:
                answer = await self._host.ask(question)
            except BaseException:
                self._withdraw()
                raise
            if self._is_admitted(answer):
                return self
            await self.step.wait()

    def start_blocking(self) -> Self:
        while not self._is_admitted(self._host.ask_blocking(self._begin_to_ask(blocking=True))):
            self.step.wait_blocking()
        return self

    def end(self, result: Any, outcome: Outcome = "succeeded") -> None:
        """Only the first result of a call counts."""
        # A call whose result is stored does not run again, so its changes to the state must be stored too.
        with self._host.together():
            send_result(self._host, self.id, result, outcome)
            try:
                self._state.save()
            finally:
                self._host.end_call(self.id)

    def fail(self, error: Exception) -> None:
        """Ends a call whose tool raised. Only an AgentError's message is shown."""
        shown = str(error) if isinstance(error, AgentError) else f"The tool raised {type(error).__name__}"
        self.end({"error": shown}, "failed")

    def _begin_to_ask(self, blocking: bool) -> Asking:
        if self.recall():
            raise AgentError(
                f"The call of {self._call.name!r} was made in an earlier attempt, and may not run again. "
                "Use run.call, or ask use.recall() for its result"
            )
        nested = self.step.is_nested(blocking)
        self.step.enter()
        return lambda id: Admit(id, self._call.SerializeToString(), nested)

    def _is_admitted(self, answer: bytes | None) -> bool:
        if answer:
            self.step.end()
            if answer == NOT_NOW:
                return False
            raise AgentError(answer.decode())
        if answer is None or self._scope.stopping:
            self._withdraw()
            self._scope.stop_here()
        self._host.begin_call(self.id)
        return True

    def _withdraw(self) -> None:
        send_result(self._host, self.id, {"error": "The run was stopped before this call began."}, "not_run")
        self.step.end()

    def __enter__(self) -> Self:
        return self.start_blocking()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._leave(error)
        if error is None and not self._scope.stopping:
            self.step.wait_blocking()

    def _leave(self, error: BaseException | None) -> None:
        # A call that a stop cut off stays open, and the end of the run closes it as unknown.
        if error is None:
            self.end(self.result)
        elif isinstance(error, Exception):
            self.fail(error)
        elif isinstance(error, asyncio.CancelledError) and not self._scope.stopping:
            send_result(self._host, self.id, {"error": CUT_OFF}, "unknown")
            self._host.end_call(self.id, cut_off=True)
        else:
            self.step.end()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._leave(error)
        if error is None and not self._scope.stopping:
            await self.step.wait()
