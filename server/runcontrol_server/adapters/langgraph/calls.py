"""Puts every LangChain tool behind the ledger's admission, and runs each call once.

A callback cannot do this: it has no way to stand in for a call that already ran, and a resume runs the
whole of a paused node again. So patches.py wraps `BaseTool.run` and `arun`.
"""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from langchain_core.messages import InvalidToolCall
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Interrupt

from runcontrol_server.adapters.common.attempts import earlier_ids
from runcontrol_server.adapters.common.calls import new_call_id
from runcontrol_server.adapters.langgraph import messages, outputs
from runcontrol_server.adapters.langgraph.isolation import isolate
from runcontrol_server.adapters.langgraph.kept import Call, KeptCalls
from runcontrol_server.adapters.langgraph.nodes import current_node, running_tool
from runcontrol_server.adapters.langgraph.speech import Speech
from runcontrol_server.adapters.langgraph.thread import Recorder
from runcontrol_server.agent import (
    AgentError,
    Outcome,
    Run,
    RunStopped,
    ToolFailed,
    ToolResult,
    ToolUse,
)

current_calls: ContextVar["Calls | None"] = ContextVar("runcontrol_langgraph_calls", default=None)
_under_check: ContextVar["Check | None"] = ContextVar("runcontrol_langgraph_check", default=None)

_UNCHECKED = {"error": "The tool ran, but its result was not passed on by the agent's middleware."}


@dataclass
class Pause:
    """Where an interrupt was raised: in a node with this input, or in a tool."""

    ns: str
    author: str
    input: Any = None
    call: Call | None = None


@dataclass
class Check:
    """Middleware around one of the model's calls. It may mask a result, or run the tool several times."""

    call_id: str
    # The attempts that have returned, and whose results are not yet stored.
    held: list[tuple["_Attempt", Outcome]] = field(default_factory=list)

    def passed(self, output: Any) -> Any:
        """Takes what the middleware made of the last attempt."""
        if self.held:
            attempt, outcome = self.held.pop()
            attempt.store(outputs.result_of(output)[0], outcome, output, checked=True)
        return output


class Calls:
    def __init__(self, run: Run, recorder: Recorder, speech: Speech) -> None:
        self._run = run
        self._speech = speech
        self.kept = KeptCalls(run, recorder)
        self.earlier_ids = earlier_ids(run)
        # What to tell the model of each call that the user declined, by the call's id.
        self.refusals: dict[str, str] = {}
        # The calls whose arguments are not whole, with their authors. LangChain never runs them.
        self.malformed: list[tuple[InvalidToolCall, str]] = []
        self.pauses: dict[int, tuple[Interrupt, Pause]] = {}
        self._running: dict[str | int, None] = {}
        self._loop = asyncio.get_running_loop()
        self._change: asyncio.Event | None = None
        self._closed = False

    def author(self, metadata: Mapping[str, Any]) -> str:
        return self._speech.author(metadata, running_tool.get())

    def note(self, error: GraphInterrupt, pause: Pause) -> None:
        """An interrupt is seen first where it was raised, and then by each node around that."""
        for interrupt in error.args[0]:
            self.pauses.setdefault(id(interrupt), (interrupt, pause))

    def forget(self, ns: str) -> None:
        """The node finished, so no resume runs it again."""
        self.kept.forget(ns)
        for key, (_, pause) in list(self.pauses.items()):
            if pause.ns == ns or pause.ns.startswith(f"{ns}|"):
                self.pauses.pop(key, None)

    async def fail_malformed(self) -> None:
        for call, author in self.malformed:
            use = self._run.tool(call["name"] or "unknown", call["args"], id=call["id"] or "", author=author)
            await use.start()
            use.end({"error": "The call's arguments were cut off or malformed, so it did not run."}, "failed")

    async def settle(self) -> None:
        """An interrupt ends a node without waiting for its other calls, whose results must not be lost."""
        self._change = asyncio.Event()
        while self._running:
            await self._change.wait()
            self._change.clear()
        self._closed = True

    def prepare(self, tool: BaseTool, input: Any, options: dict[str, Any]) -> "_Attempt":
        if self._closed:
            raise RunStopped
        metadata = (options.get("config") or {}).get("metadata") or {}
        node, id = current_node.get(), options.get("tool_call_id") or ""
        ns = node.home if node else metadata.get("langgraph_checkpoint_ns", "")
        args = tool._filter_injected_args(input) if isinstance(input, dict) else {"input": input}
        check = outer if (outer := _under_check.get()) and outer.call_id == id else None
        held = [attempt for attempt, _ in check.held] if check else []
        earlier = self.kept.claim(ns, tool.name, id, args)
        call = earlier or Call(ns, id, tool.name, args, self.author(metadata), model_id=id)
        call.returns_directly = tool.return_direct
        if not earlier:
            self.kept.calls.append(call)
            if not id or id in self._running or held:
                call.id = new_call_id()
        self._speech.before_call()
        safety, within = outputs.safety_of_tool(tool), held[-1].use.step if held else None

        def new_use() -> ToolUse:
            return self._run.tool(
                call.name, args, id=call.id, author=call.author, safety=safety, within=within
            )

        use = new_use()
        result = use.recall()
        if refusal := self.refusals.get(call.id):
            call.output = [messages.refusal_message(call.name, call.id, refusal)]
        elif result and (not earlier or call.asks or (call.lost and safety)):
            # The result under this id is another call's, or is none that the node could go on with.
            call.id, call.lost, result = new_call_id(), False, None
            use = new_use()
        attempt = _Attempt(self._run, self.kept, call, use, id, check, result)
        isolate(call, self.kept.of_node(ns), input, options, lambda: self.kept.record(call))
        if not attempt.is_finished:
            call.model_id, call.asks = id, False
            self.kept.record(call)
        return attempt

    @contextmanager
    def checking(self, call_id: str) -> Iterator[Check]:
        check = Check(call_id)
        with self._awaited(id(check)):
            token = _under_check.set(check)
            try:
                yield check
            finally:
                _under_check.reset(token)
                for attempt, outcome in check.held:
                    attempt.use.end(_UNCHECKED, outcome)

    @contextmanager
    def _awaited(self, key: str | int) -> Iterator[None]:
        """`settle` waits for this block."""
        self._running[key] = None
        try:
            yield
        finally:
            self._running.pop(key, None)
            if self._change:
                self._loop.call_soon_threadsafe(self._change.set)

    @contextmanager
    def running(self, attempt: "_Attempt") -> Iterator[None]:
        call, use = attempt.call, attempt.use
        with self._awaited(call.id):
            # A sub-agent's call may have the id of the call that runs it.
            token, outer_check = running_tool.set(call.name), _under_check.set(None)
            try:
                yield
            except GraphInterrupt as error:
                self.note(error, Pause(call.ns, call.author, call=call))
                self.kept.record(call, asks=True)
                use.step.end()
                raise
            except Exception as error:
                attempt.fail(error)
                raise
            except asyncio.CancelledError as error:
                # A node's timeout cancels a call too, and the run then goes on.
                use.__exit__(type(error), error, None)
                raise
            finally:
                running_tool.reset(token)
                _under_check.reset(outer_check)


@dataclass
class _Attempt:
    run: Run
    kept: KeptCalls
    call: Call
    use: ToolUse
    # The id that the model gave it this time, if a model asked for it.
    model_id: str
    check: Check | None
    # What the ledger has from an earlier attempt of the run.
    result: ToolResult | None

    @property
    def is_finished(self) -> bool:
        return bool(self.call.output or self.result)

    def replay(self) -> Any:
        call, result = self.call, self.result
        error = outputs.error_from(call.error)
        if error and (isinstance(error, GraphBubbleUp) or not self.model_id):
            raise error
        if call.lost:
            raise AgentError(
                f"The earlier call of {call.name!r} returned a value that cannot be stored, and may not run "
                "again. Mark the tool as read_only or safe_to_repeat if it may"
            )
        if result and not self.model_id and result.outcome != "succeeded":
            raise ToolFailed(call.name, result)
        if result and not call.output:
            call.output = [messages.tool_message(call.name, result) if self.model_id else result.value]
        output = outputs.readdressed(call.output[0], call.model_id or call.id, self.model_id)
        call.model_id = self.model_id
        return output

    def end(self, output: Any) -> Any:
        result: tuple[Any, Outcome] = outputs.result_of(output) if self.model_id else (output, "succeeded")
        if self.check:
            self.check.held.append((self, result[1]))
        else:
            self.store(*result, output)
        self.call.output = [output]
        return output

    def store(self, result: Any, outcome: Outcome, output: Any, checked: bool = False) -> None:
        with self.run.together():
            if checked or not outputs.is_all_in_result(output, self.call.name, bool(self.model_id)):
                self.kept.record(self.call, output=[output], checked=checked)
            self.use.end(result, outcome)

    def fail(self, error: Exception) -> None:
        call = self.call
        call.output = [messages.tool_message(call.name, ToolResult(call.id, "failed", repr(error), None))]
        if isinstance(error, GraphBubbleUp) or not self.model_id:
            call.error = outputs.parts_of(error)
        with self.run.together():
            if not self.kept.record(call, output=call.output, error=call.error):
                call.error = []
            if isinstance(error, GraphBubbleUp):
                self.use.end(None)
            else:
                self.use.fail(error)
