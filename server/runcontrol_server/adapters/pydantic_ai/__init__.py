"""Hosts Pydantic AI agents."""

import importlib
import os
from collections.abc import Callable
from typing import Any

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.messages import ModelMessagesTypeAdapter

from runcontrol_server.adapters.pydantic_ai import patches
from runcontrol_server.adapters.pydantic_ai.guards import Guards
from runcontrol_server.adapters.pydantic_ai.run import PydanticRun
from runcontrol_server.adapters.pydantic_ai.state import Deps, RunDeps
from runcontrol_server.agent import Agent, Run

__all__ = ["adapt", "host"]

# The banner would land in the server's log, and it checks for a new version over the network.
os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")

# Each worker's first run would otherwise do these.
importlib.import_module("genai_prices.data")
ModelMessagesTypeAdapter.rebuild()


def adapt(value: Any, options: dict[str, str]) -> Agent | None:
    return host(value) if isinstance(value, AbstractAgent) else None


def host(
    agent: AbstractAgent[Any, Any], *, deps: Callable[[Run], Any] | None = None, **options: Any
) -> Agent:
    """`deps` gives each run's dependencies. Other options, such as `usage_limits`, go to `agent.run`."""
    patches.install()
    patches.install_for_mcp()
    typed = Deps(type(None) if deps else agent.deps_type)
    pausable, guards = patches.pausable(agent), Guards(agent, options)

    async def run_agent(run: Run) -> None:
        built = RunDeps(typed, run, (deps or typed.build)(run))
        await PydanticRun(run, pausable, guards, built).play(options)

    description = agent.description or ""
    return Agent(
        run_agent,
        "pydantic-ai",
        description,
        client_tools=True,
        checks_replies=guards.check_replies,
        can_continue=True,
        takes_history=True,
    )
