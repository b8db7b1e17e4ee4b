"""ADK's memory service, as a face of the run's memory. It finds what ADK's in-memory service would."""

from collections.abc import Mapping, Sequence
from typing import Any
from uuid import uuid4

from google.adk.events import Event
from google.adk.memory import BaseMemoryService
from google.adk.memory._utils import format_timestamp
from google.adk.memory.base_memory_service import SearchMemoryResponse
from google.adk.memory.in_memory_memory_service import _extract_searchable_words, _extract_words_lower
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.genai import types

from runcontrol_server.adapters.adk.sessions import SessionService
from runcontrol_server.agent import MemoryWrite, Run, encodable, json_text

_RESULTS = 10
# A fork has its source's events, so a search can find one several times.
_RESULTS_WITH_REPEATS = 4 * _RESULTS
_LARGEST_FILES = 2**20
_MEMORIES, _DELETED = "memories", "deleted"


class LedgerMemory(BaseMemoryService):
    """Whichever user a call names, it reaches only the memory of the session's owner."""

    def __init__(self, run: Run, sessions: SessionService) -> None:
        self._run = run
        self._sessions = sessions
        self._memory = run.memory.space("adk")

    def _namespace(self, app_name: str, kind: str) -> tuple[str, ...]:
        # As JSON, an id cannot have a character that a namespace refuses.
        return json_text([app_name, self._sessions.owner()]), kind

    def _key(self, memory_id: str | None) -> str:
        """Each session has a copy of its own, which a rewind of another leaves alone."""
        return json_text([self._run.session_id, memory_id])

    async def search_memory(self, *, app_name: str, user_id: str, query: str) -> SearchMemoryResponse:
        found = await self._memory.search(
            self._namespace(app_name, _MEMORIES),
            words=_extract_searchable_words(encodable(query)),
            # Some scripts have no spaces between their words.
            fragments=[word for word in _extract_words_lower(encodable(query)) if not word.isascii()],
            limit=_RESULTS_WITH_REPEATS,
        )
        entries = {item.value["id"]: item.extra for item in found}
        memories = map(MemoryEntry.model_validate_json, list(entries.values())[:_RESULTS])
        return SearchMemoryResponse(memories=list(memories))

    async def add_session_to_memory(self, session: Session) -> None:
        await self.add_events_to_memory(app_name=session.app_name, events=session.events)

    async def add_events_to_memory(self, *, app_name: str, events: Sequence[Event], **_: Any) -> None:
        """An event is written once, by the first run that adds it, and not again after it was deleted."""
        memories, deleted = self._namespace(app_name, _MEMORIES), self._namespace(app_name, _DELETED)
        spoken = [event for event in self._sessions.memorable(list(events)) if _text(event.content)]
        known = await self._memory.read((memories, self._key(event.id)) for event in spoken)
        new = [event for event in spoken if (memories, self._key(event.id)) not in known]
        barred = await self._memory.read((deleted, event.id) for event in new)
        entries = [
            MemoryEntry(
                id=event.id,
                content=event.content,
                author=event.author,
                timestamp=format_timestamp(event.timestamp),
            )
            for event in new
            if event.content and (deleted, event.id) not in barred
        ]
        await self._memory.write(self._write(memories, entry) for entry in entries)

    async def add_memory(
        self,
        *,
        app_name: str,
        user_id: str,
        memories: Sequence[MemoryEntry],
        custom_metadata: Mapping[str, object] | None = None,
    ) -> None:
        namespace, writes = self._namespace(app_name, _MEMORIES), []
        for entry in memories:
            metadata = {**(custom_metadata or {}), **entry.custom_metadata}
            entry = entry.model_copy(update={"id": entry.id or uuid4().hex, "custom_metadata": metadata})
            writes.append(self._write(namespace, entry))
        await self._memory.write(writes)

    async def delete_memory(self, *, app_name: str, user_id: str, memory_id: str | None = None) -> None:
        memories = self._namespace(app_name, _MEMORIES)
        while memory_id and (
            copies := await self._memory.search(memories, where={"id": memory_id}, limit=256)
        ):
            bar = MemoryWrite(self._namespace(app_name, _DELETED), memory_id, {})
            await self._memory.write([bar, *(MemoryWrite(memories, copy.key, None) for copy in copies)])

    def _write(self, namespace: tuple[str, ...], entry: MemoryEntry) -> MemoryWrite:
        parts = [part for part in entry.content.parts or () if not part.thought]
        if sum(len(part.inline_data.data or b"") for part in parts if part.inline_data) > _LARGEST_FILES:
            parts = [part for part in parts if not part.inline_data]
        content = entry.content.model_copy(update={"parts": parts})
        entry = encodable(entry.model_copy(update={"content": content}))
        return MemoryWrite(
            namespace,
            self._key(entry.id),
            {"id": entry.id},
            words=_extract_searchable_words(_text(entry.content)),
            extra=entry.model_dump_json(exclude_none=True, fallback=str).encode(),
        )


def _text(content: types.Content | None) -> str:
    parts = content.parts or () if content else ()
    return " ".join(part.text for part in parts if part.text and not part.thought)
