"""Puts every LangChain tool behind the ledger's admission, and runs each call once.

A callback cannot do this: it has no way to stand in for a call that already ran, and a resume runs the
whole of a paused node again. So patches.py wraps `BaseTool.run` and `arun`.
"""

import asyncio
import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from langchain_core.messages import InvalidToolCall, ToolMessage
from langchain_core.tools import BaseTool
from langgraph._internal._constants import CONFIG_KEY_SCRATCHPAD, CONFIG_KEY_SEND, RESUME
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.prebuilt import ToolRuntime
from langgraph.types import Interrupt

from runcontrol_server.adapters.langgraph import messages
from runcontrol_server.adapters.langgraph.shape import path_of
from runcontrol_server.agent import Outcome, Run, RunStopped, ToolResult, ToolUse, encodable

current_calls: ContextVar["Calls | None"] = ContextVar("runcontrol_langgraph_calls", default=None)
running_tool: ContextVar[str] = ContextVar("runcontrol_langgraph_tool", default="")
_under_check: ContextVar["Check | None"] = ContextVar("runcontrol_langgraph_check", default=None)

_UNCHECKED = {"error": "The tool ran, but its result was not passed on by the agent's middleware."}


@dataclass(eq=False)
class Call:
    ns: str
    id: str
    name: str
    args: Any
    author: str
    # The answers to its own `interrupt()` calls, and the numbers that its subgraphs have in the node.
    answers: list[Any] = field(default_factory=list)
    subgraphs: list[int] = field(default_factory=list)
    # One value, once it has returned.
    output: list[Any] = field(default_factory=list)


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
    held: list[tuple[ToolUse, Outcome]] = field(default_factory=list)

    def passed(self, output: Any) -> Any:
        """Takes what the middleware made of the last attempt."""
        if self.held:
            use, outcome = self.held.pop()
            use.end(_result(output)[0], outcome)
        return output


class Calls:
    def __init__(
        self, run: Run, root_agent: str | None, earlier: list[Call], before_call: Callable[[], None]
    ) -> None:
        self._run = run
        self._before_call = before_call
        self._root_agent = root_agent
        # Those of the nodes that have not finished, and those of them that a node has yet to make again.
        self.kept = list(earlier)
        self._earlier = earlier
        # What to tell the model of each call that the user declined, by the call's id.
        self.refusals: dict[str, str] = {}
        # The calls whose arguments are not whole, with their authors. LangChain never runs them.
        self.malformed: list[tuple[InvalidToolCall, str]] = []
        # The model's ids for calls of tools with `return_direct`.
        self.direct: set[str] = set()
        self.pauses: dict[int, tuple[Interrupt, Pause]] = {}
        self._running: dict[str | int, None] = {}
        self._loop = asyncio.get_running_loop()
        self._change: asyncio.Event | None = None
        self._closed = False

    def author(self, metadata: Mapping[str, Any]) -> str:
        """A sub-agent's name, else that of the tool or node with the subgraph. Empty in the root graph."""
        name = metadata.get("lc_agent_name")
        if name and name != self._root_agent:
            return str(name)
        nodes = path_of(metadata.get("langgraph_checkpoint_ns", ""))[:-1]
        return running_tool.get() or (nodes[-1] if nodes else "")

    def note(self, error: GraphInterrupt, pause: Pause) -> None:
        """An interrupt is seen first where it was raised, and then by each node around that."""
        for interrupt in error.args[0]:
            self.pauses.setdefault(id(interrupt), (interrupt, pause))

    def forget(self, ns: str) -> None:
        """The node finished, so no resume runs it again."""
        for call in self._kept_in(ns):
            self.kept.remove(call)
        for key, (_, pause) in list(self.pauses.items()):
            if pause.ns == ns or pause.ns.startswith(f"{ns}|"):
                self.pauses.pop(key, None)

    def _kept_in(self, ns: str) -> list[Call]:
        return [call for call in list(self.kept) if call.ns == ns]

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
        ns, id = metadata.get("langgraph_checkpoint_ns", ""), options.get("tool_call_id") or ""
        args = tool._filter_injected_args(input) if isinstance(input, dict) else {"input": input}
        if tool.return_direct:
            self.direct.add(id)
        # A node that also calls the model gets new ids when it runs again.
        alike = [call for call in self._earlier if (call.ns, call.name) == (ns, tool.name)]
        found = [call for call in alike if call.id == id] or [call for call in alike if call.args == args]
        if found:
            call = found[0]
            self._earlier.remove(call)
        else:
            call = Call(ns, "" if id in self._running else id, tool.name, args, self.author(metadata))
            self.kept.append(call)
        self._before_call()
        use = self._run.tool(call.name, args, id=call.id, author=call.author)
        call.id = use.id
        if refusal := self.refusals.get(call.id):
            call.output = [messages.refusal_message(call.name, call.id, refusal)]
        _isolate(call, self._kept_in(ns), input, options)
        check = _under_check.get()
        return _Attempt(call, use, id, check if check and check.call_id == id else None)

    @contextmanager
    def checking(self, call_id: str) -> Iterator[Check]:
        check = Check(call_id)
        with self._awaited(id(check)):
            token = _under_check.set(check)
            try:
                yield check
            finally:
                _under_check.reset(token)
                for use, outcome in check.held:
                    use.end(_UNCHECKED, outcome)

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
                raise
            except GraphBubbleUp:
                use.end(None)
                raise
            except Exception as error:
                use.fail(error)
                result = ToolResult(call.id, "failed", repr(error), None)
                call.output = [messages.tool_message(call.name, result)]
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
    call: Call
    use: ToolUse
    # The id that the model gave it this time, if a model asked for it.
    model_id: str
    check: Check | None

    def replay(self) -> Any:
        (output,) = self.call.output
        if not isinstance(output, ToolMessage):
            return output
        return output.model_copy(update={"tool_call_id": self.model_id}) if self.model_id else output.content

    def end(self, output: Any) -> Any:
        result: tuple[Any, Outcome] = _result(output) if self.model_id else (output, "succeeded")
        if self.check:
            self.check.held.append((self.use, result[1]))
        else:
            self.use.end(*result)
        self.call.output = [output]
        return output


def _result(output: Any) -> tuple[Any, Outcome]:
    """What the model will read. This also makes the output's messages fit to be sent."""
    results = [message for message in messages.written(output) if isinstance(message, ToolMessage)]
    for result in results:
        result.content = encodable(result.content)
    if not results:
        return output, "succeeded"
    return results[-1].content, "failed" if results[-1].status == "error" else "succeeded"


def _isolate(call: Call, siblings: list[Call], input: Any, options: dict[str, Any]) -> None:
    """LangGraph hands a node's answers and subgraph checkpoints to its calls in the order that they ask.

    With parallel calls, or one that is not run again, a call would get another's. So each keeps its own.
    """
    shared = (options.get("config") or {}).get("configurable") or {}
    if not (pad := shared.get(CONFIG_KEY_SCRATCHPAD)):
        return
    numbers = iter(list(call.subgraphs))
    for _ in call.subgraphs:
        pad.subgraph_counter()

    def next_subgraph() -> int:
        number = next(numbers, None)
        if number is None:
            taken = {number for sibling in siblings for number in sibling.subgraphs}
            number = next(free for free in iter(pad.subgraph_counter, None) if free not in taken)
            call.subgraphs.append(number)
        return number

    own = {
        CONFIG_KEY_SCRATCHPAD: replace(
            pad,
            resume=list(call.answers),
            get_null_resume=lambda consume=False: None,
            interrupt_counter=count().__next__,
            subgraph_counter=next_subgraph,
        ),
        CONFIG_KEY_SEND: lambda writes: shared[CONFIG_KEY_SEND](
            [write for write in writes if write[0] != RESUME]
        ),
    }
    options["config"] = {**options["config"], "configurable": shared | own}
    for name, value in input.items() if isinstance(input, dict) else ():
        if isinstance(value, ToolRuntime):
            input[name] = copy.copy(value)
            input[name].config = {**value.config, "configurable": value.config["configurable"] | own}
