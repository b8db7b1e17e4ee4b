"""Gives each graph its store, and sends the calls of the stores that graphs bring where they belong."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.store.base import BaseStore, Op, PutOp, TTLConfig
from langgraph.store.memory import InMemoryStore

from runcontrol_server.adapters.langgraph.shape import Graph
from runcontrol_server.adapters.langgraph.stores import foreign, values
from runcontrol_server.adapters.langgraph.stores.index import Index
from runcontrol_server.adapters.langgraph.stores.ledger import LedgerStore
from runcontrol_server.agent import MemoryWrite, Run, Seeds, current_run

# The ledger's store that stands in for each in-memory one.
_replacements: WeakKeyDictionary[InMemoryStore, LedgerStore] = WeakKeyDictionary()


@dataclass(frozen=True)
class StoreConfig:
    """The `store` of a `langgraph.json`."""

    index: Index | None = None
    ttl: TTLConfig | None = None
    # What its `path` names: a store, or a function that opens one.
    own: Any = None


def default_store(config: StoreConfig) -> BaseStore:
    return config.own if isinstance(config.own, BaseStore) else LedgerStore(config.index, config.ttl)


def with_store(graph: Graph, config: StoreConfig) -> Graph:
    """An in-memory store stays the object that it is, since nodes may use it as a global."""
    watch_all_stores()
    graph = graph.copy({"store": default_store(config)}) if graph.store is None else graph
    for each in graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True)):
        _replace_if_in_memory(getattr(each, "store", None), config)
    return graph


def _replace_if_in_memory(store: BaseStore | None, config: StoreConfig) -> None:
    if isinstance(store, InMemoryStore) and _is_only_in_memory(store) and store not in _replacements:
        own: Any = store.index_config
        index = Index(own | {"embed": store.embeddings}) if own else config.index
        _replacements[store] = LedgerStore(index, config.ttl, _seeds_of(store))


class _FromReplacement:
    """An in-memory store has slots, so the attributes that give it a time to live are its class's."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, store: BaseStore, kind: object) -> Any:
        return getattr(_replacement_of(store) or BaseStore, self._name)


def _is_only_in_memory(store: InMemoryStore) -> bool:
    """A subclass with its own way of writing may keep its items elsewhere."""
    return all(getattr(type(store), name) is getattr(InMemoryStore, name) for name in ("batch", "abatch"))


def _seeds_of(store: InMemoryStore) -> Seeds:
    writes = []
    for namespace, items in store._data.items():
        for key, item in items.items():
            value, extra = values.dump(item.value)
            vectors = list(store._vectors.get(namespace, {}).get(key, {}).values())
            writes.append(MemoryWrite(namespace, key, value, vectors=vectors, extra=extra))
    return Seeds(writes)


@functools.cache
def watch_all_stores() -> None:
    def watch_with_subclasses(kind: Any) -> None:
        for subclass in kind.__subclasses__():
            _watch(subclass)
            watch_with_subclasses(subclass)

    def on_new_subclass(kind: type[BaseStore], /, **options: Any) -> None:
        super(BaseStore, kind).__init_subclass__(**options)
        _watch(kind)

    for name in "supports_ttl", "ttl_config":
        setattr(InMemoryStore, name, _FromReplacement(name))
    watch_with_subclasses(BaseStore)
    BaseStore.__init_subclass__ = classmethod(on_new_subclass)  # type: ignore[method-assign,assignment]


def _watch(kind: type[BaseStore]) -> None:
    """Every other method of a store goes through these two."""
    for name, wrap in ("batch", _routed), ("abatch", _routed_async):
        if name in vars(kind) and not issubclass(kind, LedgerStore):
            setattr(kind, name, functools.wraps(vars(kind)[name])(wrap(vars(kind)[name])))


def _run_if_any() -> Run | None:
    try:
        return current_run()
    except LookupError:
        return None


def _replacement_of(store: BaseStore) -> LedgerStore | None:
    return _replacements.get(store) if isinstance(store, InMemoryStore) else None


def _note_new_seeds(store: Any, ops: list[Op]) -> None:
    """The import of a later agent can add to a store that an earlier one has brought."""
    if (replacement := _replacement_of(store)) and any(isinstance(op, PutOp) for op in ops):
        replacement.seeds = _seeds_of(store)


def _routed(batch: Callable[..., Any]) -> Callable[..., Any]:
    def routed(self: BaseStore, ops: Iterable[Op]) -> Any:
        ops = list(ops)
        if not (run := _run_if_any()):
            results = batch(self, ops)
            _note_new_seeds(self, ops)
            return results
        if replacement := _replacement_of(self):
            return replacement.batch(ops)
        with (
            foreign.Writes(run, self, ops) as writes,
            writes.effect(batch(self, writes.reads) if writes.reads else []),
        ):
            return batch(self, ops)

    return routed


def _routed_async(batch: Callable[..., Any]) -> Callable[..., Any]:
    async def routed(self: BaseStore, ops: Iterable[Op]) -> Any:
        ops = list(ops)
        if not (run := _run_if_any()):
            results = await batch(self, ops)
            _note_new_seeds(self, ops)
            return results
        if replacement := _replacement_of(self):
            return await replacement.abatch(ops)
        with (
            foreign.Writes(run, self, ops) as writes,
            writes.effect(await batch(self, writes.reads) if writes.reads else []),
        ):
            return await batch(self, ops)

    return routed
