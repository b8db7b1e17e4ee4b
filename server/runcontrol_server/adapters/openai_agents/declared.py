"""Reads from an agent what the SDK never needs to know: its context's type, and whether it checks replies."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from agents import Agent, FunctionTool, Handoff, RunConfig, RunContextWrapper, RunHooks

from runcontrol_server.adapters.openai_agents.copies import reachable
from runcontrol_server.adapters.openai_agents.hooks import own_hooks

# These hooks are given a reply, which they can change or raise at.
_REPLY_HOOKS = ("on_llm_end", "on_end", "on_agent_end")


def any_checks_replies(root: Agent[Any], config: RunConfig, run_hooks: RunHooks[Any] | None) -> bool:
    return any(checks_replies(agent, config, run_hooks) for agent in reachable(root))


def checks_replies(agent: Agent[Any], config: RunConfig, run_hooks: RunHooks[Any] | None) -> bool:
    if agent.output_guardrails or config.output_guardrails or agent.output_type not in (None, str):
        return True
    methods = (getattr(hooks, name, None) for hooks in (own_hooks(agent), run_hooks) for name in _REPLY_HOOKS)
    return any(method and getattr(method, "__module__", "") != "agents.lifecycle" for method in methods)


def may_answer_with(agent: Agent[Any], tool: FunctionTool) -> bool:
    """Whether the tool's result can become the agent's answer."""
    behaviour = agent.tool_use_behavior
    if isinstance(behaviour, dict):
        return not {tool.name, tool.qualified_name}.isdisjoint(behaviour.get("stop_at_tool_names", []))
    return behaviour != "run_llm_again"


def context_type(root: Agent[Any]) -> type | None:
    """The most specific class that is declared. None if a mapping will do."""
    found = [
        kind
        for agent in reachable(root, through_tools=True)
        for hint in _hints(agent)
        for kind in _classes(hint)
        if kind not in (Any, object, type(None)) and not issubclass(kind, Mapping)
    ]
    return max(found, key=lambda kind: len(set(found) & set(kind.__mro__)), default=None)


def _hints(agent: Agent[Any]) -> Iterator[Any]:
    yield from get_args(getattr(agent, "__orig_class__", None))
    for function in filter(inspect.isroutine, _callbacks(agent)):
        # An annotation may name what is imported only for type checkers.
        with suppress(NameError):
            for hint in get_type_hints(function).values():
                origin = get_origin(hint)
                if isinstance(origin, type) and issubclass(origin, RunContextWrapper):
                    yield from get_args(hint)


def _callbacks(agent: Agent[Any]) -> Iterator[Any]:
    yield agent.instructions
    for tool in agent.tools:
        if isinstance(tool, FunctionTool):
            yield getattr(tool, "__wrapped__", tool.on_invoke_tool)
            yield from (tool.is_enabled, tool.needs_approval)
    yield from (entry.is_enabled for entry in agent.handoffs if isinstance(entry, Handoff))
    yield from (guardrail.guardrail_function for guardrail in agent.input_guardrails)
    yield from (guardrail.guardrail_function for guardrail in agent.output_guardrails)
    yield from (getattr(agent.hooks, name) for name in dir(agent.hooks) if name.startswith("on_"))


def _classes(hint: Any) -> list[type]:
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    return [kind for option in options if isinstance(kind := get_origin(option) or option, type)]
