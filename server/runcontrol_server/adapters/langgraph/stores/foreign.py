"""Writes to a store that is not the ledger's. Each is an effect, which a rewind takes back if it can."""

import asyncio
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore, GetOp, Item, Op, PutOp
from langgraph.store.memory import InMemoryStore

from runcontrol_server.adapters.langgraph.stores import values
from runcontrol_server.agent import Run

_names: WeakKeyDictionary[BaseStore, str] = WeakKeyDictionary()
# A store may pass its operations on to its base class, to a thread or to another store. They count once.
_under_way: set[int] = set()


def _find_name(store: BaseStore) -> str:
    for module_name, module in list(sys.modules.items()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is store:
                return f"{module_name}:{name}"
            # `isinstance` would ask the value for its class, which wakes a lazy proxy.
            if Pregel in type(value).__mro__ and value.store is store:
                return f"{module_name}:{name}.store"
    return ""


def _name_of(store: BaseStore) -> str:
    """How another worker finds the same store. Empty if it cannot."""
    try:
        if store not in _names:
            _names[store] = _find_name(store)
        return _names[store]
    except TypeError:
        # A store that is a dataclass has no hash.
        return _find_name(store)


class Writes:
    """Those of one batch."""

    def __init__(self, run: Run, store: BaseStore, ops: list[Op]) -> None:
        self._run = run
        self._store = store
        self._ops = [op for op in ops if isinstance(op, PutOp) and id(op) not in _under_way]
        self._puts = list({(op.namespace, op.key): op for op in self._ops}.values())
        self._name = _name_of(store) if self._puts else ""
        if type(store) is InMemoryStore:
            # Another worker has other items in it. One that is no global goes with the run that made it.
            self._puts, self._name = self._puts if self._name else [], ""
        # What has to be read first, to know the earlier values.
        self.reads = [GetOp(op.namespace, op.key, refresh_ttl=False) for op in self._puts if self._name]

    def __enter__(self) -> Self:
        _under_way.update(map(id, self._ops))
        return self

    def __exit__(self, *error: object) -> None:
        _under_way.difference_update(map(id, self._ops))

    def effect(self, earlier: Sequence[Item | None]) -> AbstractContextManager[None]:
        if not self._puts:
            return nullcontext()
        verb = "delete" if all(put.value is None for put in self._puts) else "put"
        shown = {"items": [[*put.namespace, put.key] for put in self._puts]}
        undo = None
        if self._name:
            # A value that has no stored form cannot be put back.
            with suppress(TypeError):
                changes = [_change(*pair) for pair in zip(self._puts, earlier, strict=True)]
                undo = partial(take_back, store=self._name, changes=changes)
        return self._run.effect(f"{type(self._store).__name__}.{verb}", shown, undo=undo)


def _change(put: PutOp, earlier: Item | None) -> dict[str, Any]:
    return {
        "namespace": put.namespace,
        "key": put.key,
        "written": None if put.value is None else values.digest(put.value),
        "earlier": None if earlier is None else values.to_text(earlier.value),
        "index": put.index,
        "ttl": put.ttl,
    }


async def take_back(store: str, changes: list[dict[str, Any]]) -> None:
    """Puts each earlier value back, unless someone has written another since. Ledgers hold this name."""
    found: BaseStore = pkgutil.resolve_name(store)

    async def perform(op: Op) -> Any:
        try:
            return (await found.abatch([op]))[0]
        except NotImplementedError:
            return (await asyncio.to_thread(found.batch, [op]))[0]

    for change in changes:
        namespace, key, earlier = tuple(change["namespace"]), change["key"], change["earlier"]
        item = await perform(GetOp(namespace, key, refresh_ttl=False))
        if (None if item is None else values.digest(item.value)) == change["written"]:
            value = None if earlier is None else values.from_text(earlier)
            await perform(PutOp(namespace, key, value, change["index"], change["ttl"]))
