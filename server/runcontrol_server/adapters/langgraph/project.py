"""A folder with a `langgraph.json`."""

import inspect
import json
import os
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, get_args, get_type_hints

from dotenv import load_dotenv
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph_sdk.runtime import _ExecutionRuntime

from runcontrol_server.adapters.langgraph.settings import default_context, run_config
from runcontrol_server.adapters.langgraph.shape import Graph
from runcontrol_server.adapters.langgraph.stores.index import Index
from runcontrol_server.adapters.langgraph.stores.supply import StoreConfig
from runcontrol_server.agent import AgentError, Run, import_source


def read(folder: Path) -> tuple[dict[str, tuple[Any, str]], StoreConfig]:
    """Each graph, or its factory, with its description. Variables that are already set win over `env`."""
    try:
        config = json.loads((folder / "langgraph.json").read_bytes())
    except ValueError as error:
        raise AgentError(f"langgraph.json is not JSON: {error}") from None
    graphs = config.get("graphs") if isinstance(config, dict) else None
    if not graphs or not isinstance(graphs, dict):
        raise AgentError('langgraph.json has no "graphs"')
    if config.get("auth"):
        raise AgentError(
            'langgraph.json has "auth", whose handlers RunControl does not run, so nothing would check its '
            'callers. Remove "auth", and authenticate them with `runcontrol serve --auth-file` '
            "(see docs/authentication.md)"
        )
    env = config.get("env") or {}
    if isinstance(env, str):
        load_dotenv(folder / env)
    else:
        for name, value in env.items():
            os.environ.setdefault(name, str(value))
    for dependency in config.get("dependencies", []):
        if dependency.startswith("."):
            sys.path += [str(path.resolve()) for path in (folder / dependency, folder / dependency / "src")]
    found, errors = {}, []
    for name, entry in graphs.items():
        try:
            found[name] = _find(folder, name, entry)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0] if len(errors) == 1 else ExceptionGroup("Several graphs are broken", errors)
    return found, _store_config(folder, config.get("store") or {})


def _store_config(folder: Path, store: Any) -> StoreConfig:
    if not (
        isinstance(store, dict) and all(isinstance(store.get(key) or {}, dict) for key in ("index", "ttl"))
    ):
        raise AgentError('In langgraph.json, "store" and its "index" and "ttl" must be objects')
    if path := store.get("path"):
        return StoreConfig(own=_imported(folder, path, "the store"))
    if index := store.get("index"):
        embed = index.get("embed")
        if not isinstance(embed, str):
            raise AgentError(
                'In langgraph.json, "store.index" needs "embed": provider:model or file.py:function'
            )
        if embed.partition(":")[0].endswith(".py"):
            index = index | {"embed": _imported(folder, embed, "the store's embed")}
    return StoreConfig(Index(index) if index else None, store.get("ttl"))


def _imported(folder: Path, path: object, what: str) -> Any:
    source, _, attribute = str(path).rpartition(":")
    if not source:
        raise AgentError(f"{what} must be given as file.py:attribute or module:attribute")
    return attrgetter(attribute)(import_source(str(folder / source) if source.endswith(".py") else source))


def _find(folder: Path, name: str, entry: Any) -> tuple[Any, str]:
    entry = entry if isinstance(entry, dict) else {"path": entry}
    found = _imported(folder, entry.get("path"), f"the graph {name!r}")
    if isinstance(found, Pregel | StateGraph):
        found = _compiled(found)
    elif not callable(found) or len(set(kinds := _parameters(found).values())) < len(kinds):
        raise AgentError(f"the graph {name!r} is neither a graph nor a function of its config and runtime")
    return found, entry.get("description", "")


def _parameters(factory: Callable[..., Any]) -> dict[str, str]:
    """Whether each parameter that the factory is given is its "runtime" or its "config"."""
    kinds = {}
    for name, parameter in inspect.signature(factory).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name == "runtime" or "ServerRuntime" in str(parameter.annotation):
            kinds[name] = "runtime"
        elif name == "config" or parameter.default is parameter.empty:
            kinds[name] = "config"
    return kinds


def _runtime(factory: Callable[..., Any], parameter: str, run: Run, store: BaseStore) -> Any:
    """What LangGraph's own server gives as a `ServerRuntime[Context]`, without a user."""
    schemas: tuple[Any, ...] = ()
    # An annotation may name what is imported only for type checkers.
    with suppress(NameError):
        schemas = get_args(get_type_hints(factory).get(parameter))
    context = default_context(schemas[0] if schemas else None, run)
    return _ExecutionRuntime(access_context="threads.create_run", store=store, context=context)


async def build(factory: Callable[..., Any], run: Run, store: BaseStore, stack: AsyncExitStack) -> Graph:
    arguments = {
        name: run_config(run) if kind == "config" else _runtime(factory, name, run, store)
        for name, kind in _parameters(factory).items()
    }
    return _compiled(await _opened(factory(**arguments), stack))


async def open_store(config: StoreConfig, stack: AsyncExitStack) -> StoreConfig:
    """A store that a function gives is opened for each run."""
    if config.own is None or isinstance(config.own, BaseStore):
        return config
    store = await _opened(config.own() if callable(config.own) else config.own, stack)
    if not isinstance(store, BaseStore):
        raise AgentError(f'The "store.path" of langgraph.json gave a {type(store).__name__}, not a store')
    return StoreConfig(own=store)


async def _opened(made: Any, stack: AsyncExitStack) -> Any:
    if inspect.isawaitable(made):
        made = await made
    if isinstance(made, AbstractAsyncContextManager):
        made = await stack.enter_async_context(made)
    elif isinstance(made, AbstractContextManager):
        made = stack.enter_context(made)
    return made


def _compiled(graph: Any) -> Graph:
    if isinstance(graph, StateGraph):
        return graph.compile()
    if isinstance(graph, Pregel):
        return graph
    raise AgentError(f"The graph's factory gave a {type(graph).__name__}, not a graph")
