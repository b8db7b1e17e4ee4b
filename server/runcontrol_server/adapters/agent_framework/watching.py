"""What the middleware of every agent that runs inside a run has in common."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from agent_framework import (
    FunctionTool,
)

from runcontrol_server.adapters.agent_framework.memory import Memory
from runcontrol_server.adapters.agent_framework.speech import Speaker
from runcontrol_server.agent import Document, Run


@dataclass
class AgentCall:
    """One `agent.run`. Only an agent whose words the caller is shown has a speaker."""

    author: str
    speaker: Speaker | None = None
    memory: Memory | None = None


@dataclass
class FrameworkRun:
    run: Run
    document: Document
    # The agents whose sessions the ledger keeps, by the id of the session object.
    agent_calls: dict[int, AgentCall] = field(default_factory=dict)
    # The tools that models were offered, by the author and the tool's name.
    tools: dict[tuple[str, str], FunctionTool] = field(default_factory=dict)


current: ContextVar[FrameworkRun | None] = ContextVar("runcontrol_agent_framework", default=None)
running_tool: ContextVar[FunctionTool | None] = ContextVar("runcontrol_agent_framework_tool", default=None)
