"""What a tool call gave ADK beside its result, kept from the moment at which it returns.

ADK makes one event of all the calls of a batch, and so has nothing of a call while another is running.
"""

import json
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import msgspec
from google.adk.agents import Context
from google.adk.events import Event
from google.adk.tools.base_tool import BaseTool
from google.genai import types

from runcontrol_server.adapters.adk.records import Note, task_number
from runcontrol_server.adapters.adk.sessions import SessionService
from runcontrol_server.adapters.common.calls import new_call_id
from runcontrol_server.agent import Run, ToolResult


class Waiting(msgspec.Struct):
    """A call that waits for an answer, as its interrupt is to show it."""

    name: str
    args: Any
    id: str
    author: str
    parameters: dict[str, Any] | None


class Returned(msgspec.Struct, omit_defaults=True):
    # ADK's id for the call.
    id: str
    closed: bool = False
    waiting: Waiting | None = None
    # The record has the result too. Otherwise it has only the result's images and files.
    whole: bool = False


class Returns:
    def __init__(self, run: Run, sessions: SessionService) -> None:
        self._run = run
        self._sessions = sessions
        self._entries = sessions.replay.calls

    def write(self, returned: Returned, place: str | None, context: Context, event: Event | None) -> None:
        """`event` is None for a workflow's tool, and for a long-running one that returned nothing."""
        sessions, delta = self._sessions, context.actions.state_delta
        private = context.session is not sessions.session
        if private and place is None:
            return
        note = Note("call", place or "", private=private, temp=sessions.temp.keep(delta), data=returned)
        if event:
            parts = (event.content and event.content.parts) or []
            if not returned.whole:
                response = event.get_function_responses()[0].model_copy(update={"response": None})
                # An AgentTool's answer is also there as text, if the model is not to summarise it.
                parts = [types.Part(function_response=response), *(types.Part(text="") for _ in parts[1:])]
            event = event.model_copy(
                update={"content": types.Content(role="user", parts=parts), "partial": True}
            )
            public = sessions.storable(delta) if private else sessions.write_state(delta)
            event = sessions.vault.scrub(event, public)
        elif not returned.whole:
            # The session gets these changes from the node's own event.
            note.private = True
            actions = context.actions.model_copy(update={"route": context.route})
            event = sessions.vault.scrub(Event(actions=actions, partial=True), sessions.storable(delta))
        sessions.journal.write(note, event)

    def earlier(self) -> Iterator[Returned]:
        return (msgspec.convert(data, Returned) for data in self._sessions.replay.data("call"))

    def find(self, place: str | None) -> Returned | None:
        entry = self._entries.get(place) if place else None
        return msgspec.convert(entry.note.data, Returned) if entry else None

    def has_result(self, place: str, stored: ToolResult | None) -> bool:
        returned = self.find(place)
        return bool(stored or (returned and returned.whole))

    def event(self, tool: BaseTool, context: Context, place: str, stored: ToolResult | None) -> Event | None:
        """The event that ADK made of the call, or one that tells the model why there is none."""
        returned = self.find(place)
        response = types.FunctionResponse(id=context.function_call_id, name=tool.name)
        content, actions = (
            types.Content(role="user", parts=[types.Part(function_response=response)]),
            context.actions,
        )
        if returned and (returned.whole or not returned.waiting):
            entry = self._entries[place]
            if entry.event is None:
                return None
            recorded = entry.event.model_copy(deep=True)
            content, actions = recorded.content or content, recorded.actions
            response = recorded.get_function_responses()[0]
            actions.state_delta |= self._sessions.temp.values(entry.note.temp)
        if stored and not (returned and returned.whole):
            response.response = stored.value if isinstance(stored.value, dict) else {"result": stored.value}
            for part in (content.parts or [])[1:]:
                answer = (
                    response.response["result"]
                    if response.response.keys() == {"result"}
                    else response.response
                )
                part.text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
        return Event(
            invocation_id=context.invocation_id,
            author=context.agent_name,
            branch=context.branch,
            content=content,
            actions=actions,
        )

    def put_back_actions(self, place: str | None, context: Context) -> None:
        """Gives a workflow's tool node what its tool had set."""
        entry = self._entries[place or ""]
        if entry.event:
            context.state.update(
                entry.event.actions.state_delta | self._sessions.temp.values(entry.note.temp)
            )
            context.actions.artifact_delta.update(entry.event.actions.artifact_delta)
            if entry.event.actions.route is not None:
                context.route = entry.event.actions.route

    def node_call_id(self, place: str | None) -> str:
        """ADK gives a workflow's tool a new id each time, so the ledger's follows from its place."""
        if place is None:
            return new_call_id()
        task = task_number(self._run)
        return f"call_{blake2b(f'{task} {place}'.encode(), digest_size=12).hexdigest()}"
