"""Which parts of an app can see a model's tokens, and which can check or rewrite a reply."""

from collections.abc import Callable, Iterator
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.planners import BuiltInPlanner
from google.adk.plugins import BasePlugin
from google.adk.workflow import BaseNode

_STOCK_AGENTS = (LlmAgent, SequentialAgent, ParallelAgent, LoopAgent)
# ADK's plugins that are given each reply, and never touch its text.
_OBSERVERS = {
    "BigQueryAgentAnalyticsPlugin",
    "DebugLoggingPlugin",
    "LoggingPlugin",
    "ModelConsultObservabilityPlugin",
    "ToolCallIntegrityPlugin",
}


def _is_adks(method: Callable[..., Any]) -> bool:
    return str(getattr(method, "__module__", "")).startswith("google.adk.")


def overrides(plugins: list[BasePlugin], *names: str) -> list[Callable[..., Any]]:
    """The plugins' own versions of these callbacks."""
    found = ((getattr(plugin, name), getattr(BasePlugin, name)) for plugin in plugins for name in names)
    return [callback for callback, stock in found if getattr(callback, "__func__", None) is not stock]


def only_observes(callback: Callable[..., Any]) -> bool:
    return _is_adks(callback) and getattr(callback, "__qualname__", "").partition(".")[0] in _OBSERVERS


def checks_replies(node: BaseNode | None) -> bool:
    if isinstance(node, LlmAgent):
        # The built-in planner only turns on the model's own reasoning.
        rewrites = node.planner and type(node.planner) is not BuiltInPlanner
        if node.after_model_callback or node.output_schema or rewrites:
            return True
    return isinstance(node, BaseAgent) and _is_in_custom_agent(node)


def _is_in_custom_agent(agent: BaseAgent) -> bool:
    """The events of a custom agent's sub-agents pass through its code."""
    if not all(map(_is_adks, (agent.run_async, agent._run_async_impl))):
        return True
    return agent.parent_agent is not None and _is_in_custom_agent(agent.parent_agent)


def unwatched(agent: BaseNode) -> Iterator[BaseAgent]:
    """The agents whose tokens no agent can see. A watcher also sees those of its sub-agents."""
    if not isinstance(agent, BaseAgent) or type(agent) not in _STOCK_AGENTS:
        return
    if isinstance(agent, LlmAgent) and (agent.after_model_callback or agent.planner or agent.code_executor):
        return
    yield agent
    for child in agent.sub_agents:
        yield from unwatched(child)
