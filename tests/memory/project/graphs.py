"""Graphs that do to their store what their input says."""

import json
import os
import random
import time
from contextlib import asynccontextmanager
from datetime import date
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedStore, ToolNode
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore, GetOp, Item, SearchItem
from langgraph.store.memory import InMemoryStore


def embed(texts):
    return [[chance.gauss(0, 1) for _ in range(6)] for chance in map(random.Random, texts)]


async def embed_async(texts):
    return embed(texts)


def shown(result):
    if isinstance(result, list):
        return [*map(shown, result)]
    if isinstance(result, SearchItem):
        return [list(result.namespace), result.key, result.value, result.score]
    return result.value if isinstance(result, Item) else result and list(result)


def call(store, step, prefix=""):
    method, arguments, options = step
    arguments = [tuple(each) if isinstance(each, list) else each for each in arguments]
    return getattr(store, prefix + method)(*arguments, **options)


class State(TypedDict):
    steps: list
    minutes_later: float
    results: list


def graph_of(node, **options):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile(**options)


async def through_argument(state, *, store: BaseStore):
    return {"results": [shown(await call(store, step, "a")) for step in state["steps"]]}


def through(find_store):
    def node(state):
        real = time.time_ns
        time.time_ns = lambda: real() + int(state.get("minutes_later", 0) * 60e9)
        try:
            return {"results": [shown(call(find_store(), step)) for step in state["steps"]]}
        finally:
            time.time_ns = real

    return node


supplied = graph_of(through_argument)
threaded = graph_of(through(get_store))


def factory(runtime):
    return graph_of(through(lambda: runtime.store))


@tool
def save(text: str, store: Annotated[BaseStore, InjectedStore]) -> str:
    """Saves a memory."""
    store.put(("saved",), text, {"text": text, "on": date(2020, 1, 2)})
    return "saved"


def ask_to_save(state):
    arguments = {"text": state["messages"][-1].content}
    return {"messages": [AIMessage("", tool_calls=[{"name": "save", "args": arguments, "id": "1"}])]}


async def recall(state, runtime: Runtime):
    (item,) = await runtime.store.asearch(("saved",), query=state["messages"][0].content, limit=1)
    return {"messages": [AIMessage(f"{item.key} {item.score:.2f} {item.value['on']!r}")]}


remembering = StateGraph(MessagesState).add_sequence([ask_to_save, ToolNode([save]), recall])
remembering.add_edge(START, "ask_to_save")


def seeded_store():
    store = InMemoryStore(index={"embed": embed, "dims": 6, "fields": ["title"]})
    for title in "abc":
        store.put(("seeded", "books"), title, {"title": title})
    return store


in_memory = seeded_store()
brought = graph_of(through(lambda: in_memory), store=in_memory)
of_subgraph = InMemoryStore()
nested = graph_of(graph_of(through(lambda: of_subgraph), store=of_subgraph))


class FileStore(BaseStore):
    """A store of the agent's own, with a file for each key."""

    def batch(self, ops):
        results = []
        for op in ops:
            path = Path(os.environ["STORE_FOLDER"], op.key)
            if isinstance(op, GetOp) and path.exists():
                times = dict.fromkeys(["created_at", "updated_at"], "2020-01-01")
                results.append(Item(value=json.loads(path.read_text()), key=op.key, namespace=(), **times))
                continue
            if not isinstance(op, GetOp):
                path.unlink(missing_ok=True) if op.value is None else path.write_text(json.dumps(op.value))
            results.append(None)
        return results

    async def abatch(self, ops):
        return self.batch(ops)


foreign = graph_of(through_argument, store=FileStore())


@asynccontextmanager
async def open_store():
    yield FileStore()
