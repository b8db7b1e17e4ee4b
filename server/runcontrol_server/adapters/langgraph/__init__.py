"""Hosts LangGraph graphs, LangChain's `create_agent` among them."""

from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from runcontrol_server.adapters.langgraph import patches, project
from runcontrol_server.adapters.langgraph.run import GraphRun
from runcontrol_server.adapters.langgraph.shape import Graph, Shape
from runcontrol_server.agent import Agent, AgentError, Run

__all__ = ["adapt", "host", "load"]


def adapt(value: Any, options: dict[str, str]) -> Agent | None:
    graph = value.compile() if isinstance(value, StateGraph) else value
    return host(graph) if isinstance(graph, Pregel) else None


def load(folder: Path, options: dict[str, str]) -> dict[str, Agent]:
    return {
        name: (host if isinstance(found, Pregel) else _host_factory)(found, description=description)
        for name, (found, description) in project.read(folder).items()
    }


def host(graph: Graph, *, context: Callable[[Run], Any] | None = None, description: str = "") -> Agent:
    """`context` gives each run's `runtime.context`."""
    patches.install()
    shape = Shape(graph)

    async def run_graph(run: Run) -> None:
        await GraphRun(run, shape).play(context(run) if context else _default_context(graph, run))

    return Agent(run_graph, "langgraph", description, client_tools=shape.takes_tools)


def _host_factory(factory: Callable[..., Any], *, description: str) -> Agent:
    patches.install()

    async def run_graph(run: Run) -> None:
        async with AsyncExitStack() as stack:
            graph = await project.build(factory, run, stack)
            await GraphRun(run, Shape(graph)).play(_default_context(graph, run))

    return Agent(run_graph, "langgraph", description)


def _default_context(graph: Graph, run: Run) -> Any:
    """Tools trust their context, so nothing that a caller can set goes into it."""
    schema = graph.context_schema
    if schema is None:
        return None
    has_user = any("user_id" in getattr(it, "__annotations__", {}) for it in schema.__mro__)
    try:
        return schema(user_id=run.user_id) if has_user else schema()
    except (TypeError, ValueError) as error:
        raise AgentError(
            f"The graph's context, {schema.__name__}, has required fields. "
            "Serve runcontrol_server.adapters.langgraph.host(graph, context=...) to fill them."
        ) from error
