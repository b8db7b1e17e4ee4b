"""The operator's memory service, as one run sees it. Writes wait until the run completes."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from google.adk.events import Event
from google.adk.events._internal_metadata import is_unstored_event
from google.adk.memory import BaseMemoryService
from google.adk.memory.base_memory_service import SearchMemoryResponse
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session

from runcontrol_server.adapters.adk.credentials import jsonable
from runcontrol_server.adapters.adk.records import Note
from runcontrol_server.adapters.adk.served import memory_services
from runcontrol_server.adapters.adk.sessions import SessionService
from runcontrol_server.agent import Run, encodable


def _supports(service: BaseMemoryService, name: str) -> bool:
    return getattr(getattr(service, name), "__func__", None) is not getattr(BaseMemoryService, name)


async def take_back(served: str, app_name: str, user_id: str, ids: list[str]) -> None:
    """The undo action of a write. Ledgers hold this name."""
    for memory_id in ids:
        await memory_services[served].delete_memory(app_name=app_name, user_id=user_id, memory_id=memory_id)


class Memory(BaseMemoryService):
    """Whichever user a call names, it reaches only the memory of the session's owner."""

    def __init__(self, run: Run, sessions: SessionService, service: BaseMemoryService) -> None:
        self._run = run
        self._sessions = sessions
        self._service = service
        # The writes of earlier attempts, as they were recorded. A step that was cut off may ask again.
        self._earlier: list[Any] = sessions.replay.data("memory")
        self._writes: list[tuple[str, dict[str, Any]]] = []

    async def search_memory(self, **arguments: Any) -> SearchMemoryResponse:
        return await self._service.search_memory(**arguments | {"user_id": self._sessions.owner()})

    async def add_session_to_memory(self, session: Session) -> None:
        arguments = {"id": session.id, "app_name": session.app_name, "state": self._run.state.snapshot()}
        self._defer("add_session_to_memory", events=self._sessions.memorable(session.events), **arguments)

    async def add_events_to_memory(self, *, events: Sequence[Event], **arguments: Any) -> None:
        self._defer("add_events_to_memory", events=self._sessions.memorable(list(events)), **arguments)

    async def add_memory(self, *, memories: Sequence[MemoryEntry], **arguments: Any) -> None:
        self._defer("add_memory", memories=list(memories), **arguments)

    async def delete_memory(self, *, memory_id: str | None = None, **arguments: Any) -> None:
        self._defer("delete_memory", memory_id=memory_id, **arguments)

    def register_writes(self) -> None:
        """Call it once the app has ended. In a step, `on_complete` would tie the run to its worker."""
        for name, action, shown, undo in self._take_writes():
            self._run.on_complete(name, action, shown, undo=undo)

    async def write_now(self) -> None:
        """For a run that does nothing else."""
        for name, action, shown, undo in self._take_writes():
            with self._run.effect(name, shown, undo=undo):
                await action()

    def _take_writes(self) -> Iterator[tuple[str, partial[Any], dict[str, Any], partial[Any] | None]]:
        writes = [*map(self._read, self._earlier), *self._writes]
        self._earlier, self._writes = [], []
        for name, arguments in writes:
            shown: dict[str, Any] = {
                key: len(arguments[key]) for key in ("events", "memories") if key in arguments
            }
            shown |= {key: arguments[key] for key in ("memory_id",) if key in arguments}
            arguments["user_id"] = self._sessions.owner()
            method = getattr(self._service, name)
            if name == "add_session_to_memory":
                action = partial(method, self._sessions.session.model_copy(update=arguments))
            else:
                action = partial(method, **arguments)
            yield name, action, shown, self._undo(arguments)

    def _undo(self, arguments: dict[str, Any]) -> partial[Any] | None:
        """Events of earlier turns are left, since an earlier write may have added them."""
        if not _supports(self._service, "delete_memory"):
            return None
        turn = {event.invocation_id for event in self._sessions.session.events[-1:]}
        ids = [event.id for event in arguments.get("events", ()) if event.invocation_id in turn]
        ids += [memory.id for memory in arguments.get("memories", ())]
        if not (ids and all(ids)):
            return None
        served = self._sessions.session.app_name
        app_name = arguments.get("app_name", served)
        return partial(take_back, served=served, app_name=app_name, user_id=arguments["user_id"], ids=ids)

    def _defer(self, name: str, **arguments: Any) -> None:
        if not _supports(self._service, name):
            # Raised now, while the agent can still catch it and take another way.
            raise NotImplementedError(f"This memory service does not support {name}")
        self._writes.append((name, arguments))
        fields = {key: value for key, value in arguments.items() if key != "state"}
        if "events" in fields:
            fields["events"] = self._spans(fields["events"])
        write = [name, self._sessions.vault.redact(jsonable(encodable(fields)))]
        if write in self._earlier:
            self._earlier.remove(write)
        else:
            self._sessions.journal.write(Note("memory", data=write))

    def _stored_events(self) -> list[Event]:
        """ADK also puts a node's input among the session's events, for as long as the node runs."""
        events = self._sessions.memorable(self._sessions.session.events)
        return [event for event in events if not is_unstored_event(event)]

    def _spans(self, events: list[Event]) -> list[Any]:
        """Events that follow each other in the session become the first one's id and their number."""
        stored = self._stored_events()
        indexes = {event.id: index for index, event in enumerate(stored)}
        spans: list[Any] = []
        following = None
        for event in events:
            index = indexes.get(event.id)
            if index is None or stored[index] != event:
                spans.append(event.model_dump_json(exclude_none=True, fallback=str))
                following = None
                continue
            if index != following:
                spans.append([event.id, 0])
            spans[-1][1] += 1
            following = index + 1
        return spans

    def _read(self, write: Any) -> tuple[str, dict[str, Any]]:
        name, arguments = write
        if "memories" in arguments:
            arguments["memories"] = [
                MemoryEntry.model_validate_json(json.dumps(memory)) for memory in arguments["memories"]
            ]
        if "events" in arguments:
            stored, spans, arguments["events"] = self._stored_events(), arguments["events"], []
            indexes = {event.id: index for index, event in enumerate(stored)}
            for span in spans:
                if isinstance(span, str):
                    arguments["events"].append(Event.model_validate_json(span))
                elif span[0] in indexes:
                    arguments["events"] += stored[indexes[span[0]] :][: span[1]]
        if name == "add_session_to_memory":
            arguments["state"] = self._run.state.snapshot()
        return name, arguments
