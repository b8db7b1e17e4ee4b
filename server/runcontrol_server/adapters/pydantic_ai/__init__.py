"""Hosts Pydantic AI agents."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import pydantic_ai
from pydantic_ai.agent import AbstractAgent

from runcontrol_server.adapters.pydantic_ai import patches
from runcontrol_server.adapters.pydantic_ai.run import PydanticRun
from runcontrol_server.adapters.pydantic_ai.state import Deps
from runcontrol_server.agent import Agent, Run

__all__ = ["adapt", "host"]

# The banner would land in the server's log, and it checks for a new version over the network.
os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")

# A worker's first run would otherwise import these.
for _module in "anyio._backends._asyncio", "genai_prices.data":
    importlib.import_module(_module)


def adapt(value: Any, options: dict[str, str]) -> Agent | None:
    return host(value) if isinstance(value, AbstractAgent) else None


def host(
    agent: AbstractAgent[Any, Any], *, deps: Callable[[Run], Any] | None = None, **options: Any
) -> Agent:
    """`deps` gives each run's dependencies. Other options, such as `usage_limits`, go to `agent.run`."""
    patches.install()
    typed = Deps(type(None) if deps else agent.deps_type)
    pausable = patches.pausable(agent)
    # Any capability but the stock ones may be a guard.
    screens_input = bool(
        options.get("capabilities") or _capabilities(agent) - _capabilities(pydantic_ai.Agent())
    )

    async def run_agent(run: Run) -> None:
        await PydanticRun(run, pausable, (deps or typed.build)(run), typed.dump).play(options, screens_input)

    return Agent(run_agent, "pydantic-ai", agent.description or "", client_tools=True)


def _capabilities(agent: AbstractAgent[Any, Any]) -> set[type]:
    kinds: set[type] = set()
    agent.root_capability.apply(lambda it: kinds.add(type(it)))
    return kinds
