"""Hosts an agent of the OpenAI Agents SDK."""

from collections.abc import Callable
from typing import Any

import agents
import mcp.client.stdio  # noqa: F401  The SDK imports it on first use, which is slow.

from runcontrol_server.adapters.openai_agents import patches
from runcontrol_server.adapters.openai_agents.calls import Calls
from runcontrol_server.adapters.openai_agents.conversation import Shared
from runcontrol_server.adapters.openai_agents.declared import context_type
from runcontrol_server.adapters.openai_agents.run import run_root
from runcontrol_server.adapters.openai_agents.state import Context, ContextType
from runcontrol_server.agent import Agent, Document, Run

__all__ = ["adapt", "host"]


def adapt(agent: Any, options: dict[str, str]) -> Agent | None:
    return host(agent) if isinstance(agent, agents.Agent) else None


def host(
    agent: agents.Agent[Any],
    *,
    context: Callable[[Run], Any] | None = None,
    run_config: agents.RunConfig | None = None,
) -> Agent:
    """`context` gives each run's context object. Both it and `run_config` go to the SDK's runner."""
    patches.install()
    kind = None if context else context_type(agent)
    typed = ContextType(kind) if kind else None
    config = run_config or agents.RunConfig()

    async def run_agent(run: Run) -> None:
        document = Document(run)
        lasting = Context(typed, run, document) if typed else None
        value = lasting.value if lasting else context(run) if context else run.state
        shared = Shared(run, document, Calls(run), lasting.save if lasting else lambda: None)
        try:
            await run_root(agent, shared, value, config)
        finally:
            shared.save_context()

    return Agent(run_agent, "openai-agents", agent.handoff_description or "", client_tools=True)
