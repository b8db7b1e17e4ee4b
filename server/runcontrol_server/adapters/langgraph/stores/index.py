"""Embeds the texts of a store's semantic index."""

import asyncio
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from langgraph.store.base import IndexConfig, PutOp, ensure_embeddings, get_text_at_path

from runcontrol_server.agent import AgentError

Vectors = dict[str, Sequence[float]]

graphs_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar(
    "runcontrol_langgraph_loop", default=None
)


class Index:
    def __init__(self, config: IndexConfig) -> None:
        self._embeddings = ensure_embeddings(config.get("embed"))
        self._dimensions = config.get("dims")
        self._fields = config.get("fields") or ["$"]

    def texts(self, put: PutOp) -> list[str]:
        if put.value is None or put.index is False:
            return []
        fields = self._fields if put.index is None else put.index
        return list(dict.fromkeys(text for field in fields for text in get_text_at_path(put.value, field)))

    def embed(self, texts: list[str], queries: list[str]) -> tuple[Vectors, Vectors]:
        loop = graphs_loop.get()
        # Code in a thread can use an `embed` that is a coroutine function, as on LangGraph's own server.
        if (
            loop
            and hasattr(self._embeddings, "afunc")
            and threading.current_thread() is not threading.main_thread()
        ):
            return asyncio.run_coroutine_threadsafe(self.embed_async(texts, queries), loop).result()
        of_texts = self._embeddings.embed_documents(texts) if texts else []
        of_queries = [self._embeddings.embed_query(query) for query in queries]
        return self._paired(texts, of_texts), self._paired(queries, of_queries)

    async def embed_async(self, texts: list[str], queries: list[str]) -> tuple[Vectors, Vectors]:
        of_texts = await self._embeddings.aembed_documents(texts) if texts else []
        of_queries = [await self._embeddings.aembed_query(query) for query in queries]
        return self._paired(texts, of_texts), self._paired(queries, of_queries)

    def _paired(self, texts: list[str], vectors: list[Any]) -> Vectors:
        if len(texts) != len(vectors):
            raise AgentError(f"The store's index gave {len(vectors)} vectors for {len(texts)} texts")
        for length in set(map(len, vectors)):
            if self._dimensions not in (None, length):
                raise AgentError(f"The store's index has dims {self._dimensions}, but `embed` gave {length}")
        return dict(zip(texts, vectors, strict=True))
