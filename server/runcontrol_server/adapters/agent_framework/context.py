"""What the patched framework needs to know of the run that it is called in."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from agent_framework import Content, FunctionTool

from runcontrol_server.adapters.agent_framework.memory import Memory
from runcontrol_server.adapters.agent_framework.speech import Speaker
from runcontrol_server.agent import Document, Run, ToolUse

# What middleware calls to go on to the next one.
Next = Callable[[], Awaitable[None]]


@dataclass
class AgentCall:
    """One `agent.run`. Only an agent whose words the caller is shown has a speaker."""

    author: str
    speaker: Speaker | None = None
    memory: Memory | None = None


@dataclass
class Hosting:
    run: Run
    document: Document
    # These two go to `agent.run`, for each agent whose session the ledger keeps.
    options: dict[str, Any]
    function_invocation_kwargs: dict[str, Any]
    # The calls of those agents, by the id of the session object.
    agent_calls: dict[int, AgentCall] = field(default_factory=dict)
    # The tools that models were offered, by the author and the tool's name.
    tools: dict[tuple[str, str], FunctionTool] = field(default_factory=dict)
    # The ids of the tool calls in every prompt and reply so far.
    call_ids: set[str | None] = field(default_factory=set)
    # The calls that began and then asked for the user's input, by their id.
    waiting: dict[str | None, ToolUse] = field(default_factory=dict)
    # The framework's reports of usage that have been counted. Each is kept so that its id stays its own.
    counted: dict[int, object] = field(default_factory=dict)

    def note_tools(self, author: str, options: Any) -> None:
        for tool in options.get("tools") or []:
            if isinstance(tool, FunctionTool):
                self.tools[author, tool.name] = tool

    def prepare_call(self, call: Content, author: str) -> ToolUse:
        name = call.name or call.tool_name or call.type.removesuffix("_tool_call")
        return self.run.tool(name, call.parse_arguments(), id=call.call_id or "", author=author)


current: ContextVar[Hosting | None] = ContextVar("runcontrol_agent_framework", default=None)
