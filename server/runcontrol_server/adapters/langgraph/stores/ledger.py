"""LangGraph's `BaseStore`, as a face of the run's memory."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from langgraph.store.base import (
    BaseStore,
    GetOp,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    TTLConfig,
    validate_op_namespace,
)

from runcontrol_server.adapters.langgraph.stores import values
from runcontrol_server.adapters.langgraph.stores.index import Index, Vectors
from runcontrol_server.agent import Memory, MemoryItem, MemoryWrite, Seeds, current_run


class LedgerStore(BaseStore):
    """It belongs to no run, so a graph may keep it. Each call goes to the run that makes it."""

    supports_ttl = True

    def __init__(self, index: Index | None, ttl: TTLConfig | None, seeds: Seeds | None = None) -> None:
        self.index = index
        self.ttl_config = ttl
        self.seeds = seeds or Seeds()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        ops = list(ops)
        embedded = self.index.embed(*_texts(self.index, ops)) if self.index else ({}, {})
        return Memory.blocking(self._perform(ops, *embedded))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        ops = list(ops)
        embedded = await self.index.embed_async(*_texts(self.index, ops)) if self.index else ({}, {})
        return await self._perform(ops, *embedded)

    async def _perform(self, ops: list[Op], of_texts: Vectors, of_queries: Vectors) -> list[Result]:
        """As in LangGraph's own stores, a batch's reads do not see its writes."""
        memory = current_run().memory.starting_from(self.seeds)
        results: list[Result] = []
        writes = []
        for op in ops:
            validate_op_namespace(op)
            if isinstance(op, PutOp):
                texts = self.index.texts(op) if self.index else []
                writes.append(_write(op, [of_texts[text] for text in texts]))
            results.append(None if isinstance(op, PutOp) else await _read(memory, op, of_queries))
        await memory.write(writes)
        return results


def _texts(index: Index, ops: list[Op]) -> tuple[list[str], list[str]]:
    texts = [text for op in ops if isinstance(op, PutOp) for text in index.texts(op)]
    queries = [op.query for op in ops if isinstance(op, SearchOp) and op.query]
    return list(dict.fromkeys(texts)), list(dict.fromkeys(queries))


def _write(put: PutOp, vectors: list[Sequence[float]]) -> MemoryWrite:
    if put.value is None:
        return MemoryWrite(put.namespace, put.key, None)
    value, extra = values.dump(put.value)
    seconds = None if put.ttl is None else put.ttl * 60
    return MemoryWrite(put.namespace, put.key, value, seconds, vectors=vectors, extra=extra)


async def _read(memory: Memory, op: Op, of_queries: Vectors) -> Result:
    match op:
        case GetOp():
            item = await memory.get(op.namespace, op.key, refresh=op.refresh_ttl)
            return Item(**_fields(item)) if item else None
        case SearchOp():
            found = await memory.search(
                op.namespace_prefix,
                where=values.as_json(op.filter or {}),
                vector=of_queries.get(op.query or ""),
                limit=op.limit,
                offset=op.offset,
                refresh=op.refresh_ttl,
            )
            return [SearchItem(**_fields(item), score=item.score) for item in found]
        case ListNamespacesOp():
            conditions = op.match_conditions or ()
            path = next((each.path for each in conditions if each.match_type == "prefix"), ())
            return await memory.namespaces(
                tuple(takewhile(lambda label: label != "*", path)),
                matches=lambda namespace: all(_matches(each, namespace) for each in conditions),
                max_depth=op.max_depth,
                limit=op.limit,
                offset=op.offset,
            )
    raise ValueError(f"Unknown operation type: {type(op)}")


def _matches(condition: MatchCondition, namespace: tuple[str, ...]) -> bool:
    step = {"prefix": 1, "suffix": -1}[condition.match_type]
    pairs = zip(condition.path[::step], namespace[::step], strict=False)
    return len(namespace) >= len(condition.path) and all(wanted in ("*", label) for wanted, label in pairs)


def _fields(item: MemoryItem) -> dict[str, Any]:
    return {
        "namespace": item.namespace,
        "key": item.key,
        "value": values.load(item),
        "created_at": item.created,
        "updated_at": item.updated,
    }
