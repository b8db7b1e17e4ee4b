"""Hosts an agent of the OpenAI Agents SDK."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import agents
from agents.run_config import DEFAULT_MAX_TURNS

from runcontrol_server.adapters.openai_agents import clients, patches
from runcontrol_server.adapters.openai_agents.calls import Calls
from runcontrol_server.adapters.openai_agents.conversation import Conversation, Conversations
from runcontrol_server.adapters.openai_agents.copies import can_be_found, check_names
from runcontrol_server.adapters.openai_agents.declared import any_checks_replies, context_type
from runcontrol_server.adapters.openai_agents.recall import Notes
from runcontrol_server.adapters.openai_agents.run import goes_on, run_served
from runcontrol_server.adapters.openai_agents.speech import Speech
from runcontrol_server.adapters.openai_agents.state import Context, ContextType
from runcontrol_server.agent import Agent, Document, Run

__all__ = ["adapt", "host"]


def adapt(agent: Any, options: dict[str, str]) -> Agent | None:
    return host(agent) if isinstance(agent, agents.Agent) else None


def host(
    agent: agents.Agent[Any],
    *,
    context: Callable[[Run], Any] | None = None,
    run_config: agents.RunConfig | Callable[[Run], agents.RunConfig] | None = None,
    hooks: agents.RunHooks[Any] | None = None,
    max_turns: int | None = DEFAULT_MAX_TURNS,
) -> Agent:
    """The options are those of the SDK's runner. One that is a function of the run is called for each run."""
    patches.install()
    check_names(agent)
    kind = None if context else context_type(agent)
    typed = ContextType(kind) if kind else None
    fixed_config = run_config if isinstance(run_config, agents.RunConfig) else agents.RunConfig()
    checks_replies = any_checks_replies(agent, fixed_config, hooks)
    clients.load(agent, fixed_config)

    async def run_agent(run: Run) -> None:
        document = Document(run)
        lasting = Context(typed, run, document) if typed else None
        value = lasting.value if lasting else context(run) if context else run.state
        config = run_config(run) if callable(run_config) else fixed_config
        config = replace(config, group_id=config.group_id or run.session_id)
        calls = Calls(run, Notes(document, goes_on(document)))
        group = Conversations(run, document, calls, lasting.save if lasting else run.state.save)
        conversation = Conversation(group, config, hooks, max_turns, Speech(run, checks_replies))
        try:
            await run_served(agent, conversation, value)
        finally:
            group.save_context()

    description = agent.handoff_description or ""
    return Agent(
        run_agent,
        "openai-agents",
        description,
        client_tools=True,
        checks_replies=checks_replies,
        can_continue=can_be_found(agent),
        takes_history=True,
    )
