"""LangGraph's checkpointer interface over one run's recorder."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from itertools import islice
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph._internal._constants import ERROR
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    writes_sort_key,
)
from langgraph.checkpoint.serde.types import _TranscriptWrite
from langgraph.pregel._task_status import CONTROL_WRITES

from runcontrol_server.adapters.langgraph.codec import Value
from runcontrol_server.adapters.langgraph.records import Delete, Place, Put, Writes
from runcontrol_server.adapters.langgraph.thread import Recorder, Saved


class Halted(BaseException):
    """Unwinds a graph whose run is stopping.

    LangGraph takes a node that ends with a cancellation for finished, and goes on to its next checkpoint.
    """


class LedgerSaver(BaseCheckpointSaver[int]):
    """No method waits: reads come from memory, and a record is stored in order with the run's events."""

    def __init__(self, recorder: Recorder, session_id: str, has_start_node: bool = True) -> None:
        """A graph with no start node, such as an `@entrypoint`, takes its input without a step."""
        super().__init__(serde=recorder.codec.serde)
        self._recorder = recorder
        self._thread = recorder.thread
        self._codec = recorder.codec
        self._session_id = session_id
        self._step_sources = ("loop",) if has_start_node else ("loop", "input")

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> Self:
        self.serde = self._codec.serde = super().with_allowlist(extra_allowlist).serde
        return self

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        place = self._place(config)
        with self._recorder.lock:
            id = get_checkpoint_id(config) or self._thread.latest.get(place, "")
            saved = self._thread.checkpoints.get((place, id))
            return self._tuple(place, saved) if saved else None

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        given = config["configurable"] if config else {}
        bound = get_checkpoint_id(before) if before else None

        def matches(place: Place, saved: Saved) -> bool:
            own = self._config(place, saved.id)["configurable"]
            if any(given.get(key) not in (None, own[key]) for key in own) or (bound and saved.id >= bound):
                return False
            metadata = self._codec.decode(saved.header)[1]
            return all(metadata.get(key) == value for key, value in (filter or {}).items())

        with self._recorder.lock:
            found = ((place, saved) for (place, _), saved in reversed(self._thread.checkpoints.items()))
            return iter(
                [self._tuple(*pair) for pair in islice((pair for pair in found if matches(*pair)), limit)]
            )

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        place, parent_id = self._place(config), get_checkpoint_id(config)
        with self._recorder.lock:
            parent = self._thread.checkpoints.get((place, parent_id or ""))
            old = parent.values if parent else {}
            values: dict[str, Value | None] = {
                name: None
                for name in old
                if name in new_versions or name not in checkpoint["channel_versions"]
            }
            for name, value in checkpoint["channel_values"].items():
                if name in values or name not in old:
                    if isinstance(value, _TranscriptWrite):
                        # The channel also loads from a plain list, which takes no more room here.
                        kept = self._codec.decode(old[name])[: value.base] if value.base else []
                        value = kept + [entry.value for entry in value.entries]
                    values[name] = self._codec.encode(value)
            header = self._codec.dump(({**checkpoint, "channel_values": {}}, metadata))
            is_step = metadata.get("source") in self._step_sources
            self._recorder.write(Put(place, checkpoint["id"], parent_id, is_step, header, values))
        return self._config(place, checkpoint["id"])

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        if errors := [value for channel, value in writes if channel == ERROR]:
            # With any output a task counts as finished, even if it failed before it chose the next node.
            writes = [write for write in writes if write[0] in CONTROL_WRITES]
            if isinstance(errors[0], Halted | asyncio.CancelledError):
                return
        with self._recorder.lock:
            encoded = [
                (WRITES_IDX_MAP.get(channel, index), channel, self._codec.encode(value))
                for index, (channel, value) in enumerate(writes)
            ]
            id = config["configurable"]["checkpoint_id"]
            self._recorder.write(Writes(self._place(config), id, task_id, task_path, encoded))

    def delete_thread(self, thread_id: str) -> None:
        self._recorder.write(Delete(self._place({"configurable": {"thread_id": thread_id}})[0]))

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self.get_tuple(config)

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        for saved in self.list(config, **options):
            yield saved

    async def aput(self, *arguments: Any, **options: Any) -> RunnableConfig:
        return self.put(*arguments, **options)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.put_writes(config, writes, task_id, task_path)

    async def adelete_thread(self, thread_id: str) -> None:
        self.delete_thread(thread_id)

    def _place(self, config: RunnableConfig) -> Place:
        """A fork copies the records, so they must not name their session."""
        given = config["configurable"]
        thread = str(given["thread_id"])
        return "" if thread == self._session_id else thread, given.get("checkpoint_ns") or ""

    def _config(self, place: Place, id: str) -> RunnableConfig:
        thread = place[0] or self._session_id
        return {"configurable": {"thread_id": thread, "checkpoint_ns": place[1], "checkpoint_id": id}}

    def _tuple(self, place: Place, saved: Saved) -> CheckpointTuple:
        decode = self._codec.decode
        checkpoint, metadata = decode(saved.header)
        checkpoint["channel_values"] = {name: decode(value) for name, value in saved.values.items()}
        writes = self._thread.writes.get((place, saved.id), {})
        ordered = sorted(writes.items(), key=lambda item: writes_sort_key(item[1][0], *item[0]))
        return CheckpointTuple(
            self._config(place, saved.id),
            checkpoint,
            metadata,
            self._config(place, saved.parent) if saved.parent else None,
            [(task, channel, decode(value)) for (task, _), (_, channel, value) in ordered],
        )
