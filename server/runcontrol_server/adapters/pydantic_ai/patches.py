"""Where the adapter changes Pydantic AI's own code. Outside a run, it does as before."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from pydantic_ai import Agent
from pydantic_ai.agent import AbstractAgent, WrapperAgent

from runcontrol_server.adapters.common.patches import Patcher
from runcontrol_server.adapters.pydantic_ai.bridge import Bridge, running_tool
from runcontrol_server.agent import current_run

_pydantic_ai = Patcher("pydantic-ai-slim", "2.85.0")


@functools.cache
def install() -> None:
    """An agent that a tool delegates to inherits nothing from its caller, so `Agent.iter` adds the bridge."""
    _pydantic_ai.replace("pydantic_ai:Agent.iter", "self, user_prompt, capabilities", _add_bridge)


def _add_bridge(iterate: Callable[..., Any]) -> Callable[..., Any]:
    def bridged(self: Agent[Any, Any], *arguments: Any, capabilities: Any = None, **options: Any) -> Any:
        tool = running_tool.get()
        if tool is not None and not any(isinstance(it, Bridge) for it in capabilities or ()):
            run = current_run()
            author = self.name if self.name and self.name != run.agent else tool or "helper"
            # Outside a tool it is a summariser or a guard, whose text is not for the user.
            capabilities = [*(capabilities or ()), Bridge(run, author, silent=not tool)]
        return iterate(self, *arguments, capabilities=capabilities, **options)

    return bridged


def pausable(agent: AbstractAgent[Any, Any]) -> AbstractAgent[Any, Any]:
    """A copy that may end with deferred calls. A run's own `output_type` would refuse output validators."""
    agent = copy.copy(agent)
    if isinstance(agent, WrapperAgent):
        agent.wrapped = pausable(agent.wrapped)
    elif isinstance(agent, Agent):
        if not hasattr(getattr(agent, "_output_schema", None), "allows_deferred_tools"):
            raise _pydantic_ai.misfit("an agent has no _output_schema.allows_deferred_tools")
        agent._output_schema = copy.copy(agent._output_schema)
        agent._output_schema.allows_deferred_tools = True
    return agent
