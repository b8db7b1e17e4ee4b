"""The operator's memory service, as one run sees it. Writes wait until the run completes."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from google.adk.events import Event
from google.adk.memory import BaseMemoryService
from google.adk.memory.base_memory_service import SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session

from runcontrol_server.adapters.adk.sessions import SessionService
from runcontrol_server.agent import Run


class Memory(BaseMemoryService):
    """Whichever user a call names, it reaches only the memory of the session's owner."""

    def __init__(self, run: Run, sessions: SessionService, service: BaseMemoryService) -> None:
        self._run = run
        self._sessions = sessions
        self._service = service

    async def search_memory(self, **arguments: Any) -> SearchMemoryResponse:
        return await self._service.search_memory(**self._owned(arguments))

    async def add_session_to_memory(self, session: Session) -> None:
        events = self._sessions.memorable(session.events)
        state = self._run.state.snapshot()
        copy = session.model_copy(update=self._owned({"events": events, "state": state}))
        action = partial(self._service.add_session_to_memory, copy)
        self._run.on_complete("add_session_to_memory", action, {"events": len(events)})

    async def add_events_to_memory(self, *, events: Sequence[Event], **arguments: Any) -> None:
        events = self._sessions.memorable(list(events))
        self._defer("add_events_to_memory", {"events": len(events)}, events=events, **arguments)

    async def add_memory(self, *, memories: Sequence[MemoryEntry], **arguments: Any) -> None:
        self._defer("add_memory", {"memories": len(memories)}, memories=list(memories), **arguments)

    async def delete_memory(self, *, memory_id: str | None = None, **arguments: Any) -> None:
        self._defer("delete_memory", {"memory_id": memory_id}, memory_id=memory_id, **arguments)

    def _owned(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {**arguments, "user_id": self._sessions.owner()}

    def _defer(self, name: str, shown: dict[str, Any], **arguments: Any) -> None:
        method: Callable[..., Awaitable[None]] = getattr(self._service, name)
        if getattr(method, "__func__", None) is getattr(BaseMemoryService, name):
            # Raised now, while the agent can still catch it and take another way.
            raise NotImplementedError(f"This memory service does not support {name}")
        self._run.on_complete(name, partial(method, **self._owned(arguments)), shown)
