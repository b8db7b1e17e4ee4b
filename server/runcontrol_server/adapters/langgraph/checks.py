"""Finds the middleware with which a prebuilt agent can check or rewrite its model's replies."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from langgraph.pregel import Pregel

# The nodes that follow the model's in `create_agent` and `create_react_agent`.
REVIEWERS = (".after_model", ".after_agent", "post_model_hook")

# True in a run that streams tokens, and whose graph had no checks that could be found when it was loaded.
expects_no_checks: ContextVar[bool] = ContextVar("runcontrol_langgraph_no_checks", default=False)

# Middleware from these modules leaves the text of a reply alone.
_HARMLESS = (
    *(
        f"langchain.agents.middleware.{name}"
        for name in (
            "context_editing",
            "human_in_the_loop",
            "model_call_limit",
            "model_fallback",
            "model_refusal",
            "model_retry",
            "model_router",
            "provider_tool_search",
            "shell_tool",
            "todo",
            "tool_",
            "types.dynamic_prompt",
        )
    ),
    *(
        f"deepagents.middleware.{name}"
        for name in (
            "_parent_notifier",
            "_prompt_caching",
            "_tool_exclusion",
            "async_subagents",
            "filesystem",
            "memory",
            "skills",
            "subagents",
            "summarization",
            "unsupported_content",
        )
    ),
    "langchain_anthropic.middleware.",
    "langchain_openai.middleware.model_router",
    "langchain_openai.middleware.prompt_caching",
)


@dataclass(frozen=True)
class Checks:
    """Those of one graph, without its subgraphs."""

    # The node that returns the model's reply, if the graph is a prebuilt agent.
    model_node: str = ""
    in_model_node: bool = False
    # The names of the later nodes that can check the reply.
    nodes: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return self.in_model_node or bool(self.nodes)


def checks_of(graph: Pregel[Any, Any, Any, Any]) -> Checks:
    if "post_model_hook" in graph.nodes:
        return Checks("agent", nodes=frozenset({"post_model_hook"}))
    model = getattr(graph.nodes["model"].bound, "afunc", None) if "model" in graph.nodes else None
    if getattr(model, "__module__", "") != "langchain.agents.factory":
        return Checks()
    reviewers: dict[str, Any] = {
        name: node.bound for name, node in graph.nodes.items() if name.endswith(REVIEWERS)
    }
    nodes = (name for name, node in reviewers.items() if _can_check(node.afunc or node.func))
    return Checks("model", any(map(_can_check, _model_wrappers(model, set()))), frozenset(nodes))


def _model_wrappers(value: Any, seen: set[int]) -> Iterator[Any]:
    """An agent keeps no list of its middleware, so the hooks are found in its model node's closure."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if inspect.ismethod(value) and hasattr(value.__self__, "wrap_model_call"):
        # The closure also has the hooks around tools, which never see a reply.
        middleware: Any = value.__self__
        if value not in (middleware.wrap_tool_call, middleware.awrap_tool_call):
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _model_wrappers(item, seen)
    elif inspect.isfunction(value):
        for cell in value.__closure__ or ():
            # A cell is empty if its variable was never set.
            with suppress(ValueError):
                yield from _model_wrappers(cell.cell_contents, seen)


def _can_check(hook: Any) -> bool:
    name = f"{hook.__module__}.{hook.__qualname__}"
    if name.startswith("langchain.agents.middleware.pii."):
        return bool(hook.__self__.apply_to_output)
    return not name.startswith(_HARMLESS)
