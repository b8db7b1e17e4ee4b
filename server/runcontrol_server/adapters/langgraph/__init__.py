"""Hosts LangGraph graphs, LangChain's `create_agent` among them."""

import inspect
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from runcontrol_server.adapters.langgraph import patches, project
from runcontrol_server.adapters.langgraph.run import GraphRun
from runcontrol_server.adapters.langgraph.settings import default_context
from runcontrol_server.adapters.langgraph.shape import Graph, Shape
from runcontrol_server.adapters.langgraph.stores.supply import (
    StoreConfig,
    default_store,
    watch_all_stores,
    with_store,
)
from runcontrol_server.agent import Agent, Run

__all__ = ["adapt", "host", "load"]


def adapt(value: Any, options: dict[str, str]) -> Agent | None:
    if inspect.isroutine(value):
        return _host_factory(value, StoreConfig(), "")
    graph = value.compile() if isinstance(value, StateGraph) else value
    return host(graph) if isinstance(graph, Pregel) else None


def load(folder: Path, options: dict[str, str]) -> dict[str, Agent]:
    graphs, store = project.read(folder)
    return {
        name: (_host if isinstance(found, Pregel) else _host_factory)(found, store, description)
        for name, (found, description) in graphs.items()
    }


def host(graph: Graph, *, context: Callable[[Run], Any] | None = None, description: str = "") -> Agent:
    """`context` gives each run's `runtime.context`, in the place of one made of the run's settings."""
    return _host(graph, StoreConfig(), description, context)


def _host(
    graph: Graph, store: StoreConfig, description: str, context: Callable[[Run], Any] | None = None
) -> Agent:
    patches.install()
    shape = Shape(with_store(graph, store))

    async def run_graph(run: Run) -> None:
        async with AsyncExitStack() as stack:
            opened = await project.open_store(store, stack)
            await GraphRun(run, shape if opened is store else Shape(with_store(graph, opened))).play(
                context(run) if context else default_context(graph.context_schema, run)
            )

    return Agent(
        run_graph,
        "langgraph",
        description,
        client_tools=shape.takes_tools,
        checks_replies=shape.checks_replies,
        can_continue=True,
        takes_history=shape.chat,
    )


def _host_factory(factory: Callable[..., Any], store: StoreConfig, description: str) -> Agent:
    patches.install()
    watch_all_stores()

    async def run_graph(run: Run) -> None:
        async with AsyncExitStack() as stack:
            opened = await project.open_store(store, stack)
            graph = with_store(await project.build(factory, run, default_store(opened), stack), opened)
            await GraphRun(run, Shape(graph)).play(default_context(graph.context_schema, run))

    # Nothing is known of the graph until a run has begun, so it may have checks.
    return Agent(
        run_graph, "langgraph", description, checks_replies=True, can_continue=True, takes_history=True
    )
