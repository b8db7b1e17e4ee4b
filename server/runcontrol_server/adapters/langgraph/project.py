"""A folder with a `langgraph.json`."""

import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from operator import attrgetter
from pathlib import Path
from typing import Any

from dotenv import load_dotenv
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from runcontrol_server.adapters.langgraph.run import run_config
from runcontrol_server.adapters.langgraph.shape import Graph
from runcontrol_server.agent import AgentError, Run, import_source


def read(folder: Path) -> dict[str, tuple[Any, str]]:
    """Each graph, or its factory, with its description. Variables that are already set win over `env`."""
    try:
        config = json.loads((folder / "langgraph.json").read_bytes())
    except ValueError as error:
        raise AgentError(f"langgraph.json is not JSON: {error}") from None
    graphs = config.get("graphs") if isinstance(config, dict) else None
    if not graphs or not isinstance(graphs, dict):
        raise AgentError('langgraph.json has no "graphs"')
    env = config.get("env") or {}
    if isinstance(env, str):
        load_dotenv(folder / env)
    else:
        for name, value in env.items():
            os.environ.setdefault(name, str(value))
    for dependency in config.get("dependencies", []):
        if dependency.startswith("."):
            sys.path += [str(it.resolve()) for it in (folder / dependency, folder / dependency / "src")]
    return {name: _find(folder, name, entry) for name, entry in graphs.items()}


def _find(folder: Path, name: str, entry: Any) -> tuple[Any, str]:
    entry = entry if isinstance(entry, dict) else {"path": entry}
    source, _, attribute = str(entry.get("path")).rpartition(":")
    if not source:
        raise AgentError(f"the graph {name!r} must be given as file.py:attribute or module:attribute")
    found = attrgetter(attribute)(import_source(str(folder / source) if source.endswith(".py") else source))
    if isinstance(found, Pregel | StateGraph):
        found = _compiled(found)
    elif not callable(found) or len(_required(found)) > 1 or "runtime" in _required(found):
        raise AgentError(f"the graph {name!r} is neither a graph nor a function of at most its config")
    return found, entry.get("description", "")


def _required(factory: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(factory).parameters.values()
    return [it.name for it in parameters if it.default is it.empty and it.kind < it.VAR_POSITIONAL]


async def build(factory: Callable[..., Any], run: Run, stack: AsyncExitStack) -> Graph:
    takes_config = _required(factory) or "config" in inspect.signature(factory).parameters
    made = factory(run_config(run)) if takes_config else factory()
    if inspect.isawaitable(made):
        made = await made
    if isinstance(made, AbstractAsyncContextManager):
        made = await stack.enter_async_context(made)
    elif isinstance(made, AbstractContextManager):
        made = stack.enter_context(made)
    return _compiled(made)


def _compiled(graph: Any) -> Graph:
    if isinstance(graph, StateGraph):
        return graph.compile()
    if isinstance(graph, Pregel):
        return graph
    raise AgentError(f"The graph's factory gave a {type(graph).__name__}, not a graph")
