"""Where the adapter changes the framework's own code. Outside a run, it does as before."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from agent_framework import (
    FunctionTool,
)

from runcontrol_server.adapters.agent_framework import guards
from runcontrol_server.adapters.agent_framework.calls import ToolCalls
from runcontrol_server.adapters.agent_framework.models import ModelCalls, note_tools
from runcontrol_server.adapters.agent_framework.speech import Speaker, followed
from runcontrol_server.adapters.agent_framework.watching import AgentCall, current, running_tool
from runcontrol_server.adapters.common.patches import Patcher

_framework = Patcher("agent-framework-core", "1.26.0")


@functools.cache
def install() -> None:
    """Neither `as_tool` nor an executor passes middleware on, so it is added where every agent starts."""
    _framework.replace("agent_framework:AgentMiddlewareLayer.run", "self, messages, session", _watch)


def _is_agents_tool(tool: FunctionTool, agent: object) -> bool:
    return getattr(tool, "_wrapped_agent", None) is agent


def _watch(plain_run: Callable[..., Any]) -> Callable[..., Any]:
    def watched_run(self: Any, messages: Any = None, **options: Any) -> Any:
        framework_run = current.get()
        if framework_run is None:
            return plain_run(self, messages, **options)
        kept = framework_run.agent_calls.get(id(options.get("session")))
        agent_call = kept or AgentCall(self.name or framework_run.run.agent)
        tool = running_tool.get()
        if tool and not kept and _is_agents_tool(tool, self):
            agent_call = AgentCall(self.name or tool.name, Speaker(framework_run.run, self.name or tool.name))
        agent = copy.copy(self)
        own = guards.around(list(self.middleware or []), agent_call.memory)
        agent.middleware = [
            ToolCalls(framework_run.run, agent_call),
            ModelCalls(framework_run, agent_call),
            *own,
        ]
        agent.context_providers = list(
            agent_call.memory.providers if agent_call.memory else self.context_providers
        )
        defaults = getattr(agent, "default_options", {})
        note_tools(framework_run, agent_call, defaults)
        if agent_call.memory and defaults.get("store", getattr(agent.client, "STORES_BY_DEFAULT", False)):
            # A history that the provider keeps cannot be rewound.
            agent.default_options = {**defaults, "store": False}
        started = plain_run(agent, messages, **options)
        return (
            followed(started, agent_call.speaker, lambda _: None)
            if agent_call.speaker and not kept
            else started
        )

    return watched_run
