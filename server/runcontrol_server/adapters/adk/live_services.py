"""ADK's services during a live call, where a write may come between two exchanges."""

import functools
from collections.abc import Awaitable, Callable
from contextlib import aclosing, nullcontext
from typing import Any

from google.adk.agents import BaseAgent, Context, InvocationContext
from google.adk.events import Event
from google.adk.sessions import BaseSessionService, Session
from google.genai import types

from runcontrol_server.adapters.adk.artifacts import Artifacts
from runcontrol_server.adapters.adk.credentials import Credentials
from runcontrol_server.adapters.adk.history import History
from runcontrol_server.adapters.adk.ledger_memory import LedgerMemory
from runcontrol_server.adapters.adk.live_exchanges import Exchanges
from runcontrol_server.adapters.adk.memory import Memory
from runcontrol_server.adapters.adk.models import Models, Responses
from runcontrol_server.adapters.adk.records import Note
from runcontrol_server.adapters.adk.served import Served
from runcontrol_server.adapters.adk.sessions import Listener, SessionService
from runcontrol_server.adapters.adk.steps import Events, Steps
from runcontrol_server.agent import encodable


class LiveSessions(SessionService):
    def __init__(self, exchanges: Exchanges, served: Served, history: History, listener: Listener) -> None:
        super().__init__(exchanges.run, served, history, listener)
        self._exchanges = exchanges

    async def append_event(self, session: Session, event: Event) -> Event:
        if event.partial:
            return event
        stored = self._as_stored(event)
        if not (stored.content or stored.error_code or stored.output is not None or _has_actions(stored)):
            self._listener.on_event(stored)
            return event
        # What a callback sets as the call opens waits for the first exchange, and makes no empty run.
        can_wait = event.author != "user" and not stored.content
        async with nullcontext() if can_wait else self._exchanges.held():
            # A workflow finds its nodes' events by their invocation.
            if not stored.node_info.path:
                stored.invocation_id = self._exchanges.invocation_id
            await super().append_event(session, stored)
        if stored.turn_complete and stored.content:
            # A guardrail has answered in the model's place.
            await self._exchanges.end()
        return event

    async def append_aside(self, author: str, content: types.Content) -> None:
        """Adds to the history something that nobody has said."""
        event = encodable(Event(author=author, invocation_id=self._exchanges.invocation_id, content=content))
        await BaseSessionService.append_event(self, self.session, event)
        self.journal.write(Note(), self.vault.scrub(event, {}))

    def _as_stored(self, event: Event) -> Event:
        """Without media. A transcript becomes text, which is all that ADK's memory and summaries read."""
        changes: dict[str, Any] = {}
        if event.content:
            parts = [part for part in event.content.parts or () if not part.inline_data]
            changes["content"] = types.Content(role=event.content.role, parts=parts) if parts else None
        for field, role in ("input_transcription", "user"), ("output_transcription", "model"):
            if (transcript := getattr(event, field)) and transcript.text:
                changes["content"] = types.Content(role=role, parts=[types.Part(text=transcript.text)])
                changes[field] = types.Transcription(finished=True)
        return event.model_copy(update=changes)


def _has_actions(event: Event) -> bool:
    return any(vars(event.actions).values())


def _in_exchange(write: Callable[..., Awaitable[Any]]) -> Any:
    @functools.wraps(write)
    async def write_in_exchange(service: Any, *arguments: Any, **options: Any) -> Any:
        async with service.exchanges.held():
            return await write(service, *arguments, **options)

    return write_in_exchange


class _Live:
    """Comes first among a class's bases, and passes the other arguments on."""

    def __init__(self, exchanges: Exchanges, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.exchanges = exchanges


class LiveArtifacts(_Live, Artifacts):
    save_artifact = _in_exchange(Artifacts.save_artifact)
    delete_artifact = _in_exchange(Artifacts.delete_artifact)


class LiveCredentials(_Live, Credentials):
    save_credential = _in_exchange(Credentials.save_credential)


class LiveLedgerMemory(_Live, LedgerMemory):
    add_events_to_memory = _in_exchange(LedgerMemory.add_events_to_memory)
    add_memory = _in_exchange(LedgerMemory.add_memory)
    delete_memory = _in_exchange(LedgerMemory.delete_memory)


class LiveMemory(_Live, Memory):
    add_session_to_memory = _in_exchange(Memory.add_session_to_memory)
    add_events_to_memory = _in_exchange(Memory.add_events_to_memory)
    add_memory = _in_exchange(Memory.add_memory)
    delete_memory = _in_exchange(Memory.delete_memory)


class LiveModels(_Live, Models):
    """For the ordinary model calls of callbacks, tools and workflow nodes, whose usage counts at once."""

    async def call(self, *arguments: Any) -> Responses:
        async with self.exchanges.held(), aclosing(super().call(*arguments)) as responses:
            async for response in responses:
                yield response


class LiveSteps(_Live, Steps):
    """An exchange is never taken up by a later attempt, so no step is recorded."""

    # The stages of a SequentialAgent that were over before the call was connected again.
    finished: frozenset[str] = frozenset()

    async def of_model(self, flow: Any, context: InvocationContext, begin: Callable[[], Events]) -> Events:
        async with self.exchanges.held(), aclosing(begin()) as events:
            async for event in events:
                yield event

    async def of_callbacks(
        self,
        context: InvocationContext,
        before: bool,
        own: list[Any],
        call: Callable[[list[Any]], Awaitable[Event | None]],
    ) -> Event | None:
        return None if context.agent and context.agent.name in self.finished else await call(own)

    async def of_opaque(
        self, agent: BaseAgent, context: InvocationContext, begin: Callable[[], Events]
    ) -> Events:
        """Takes the place of a stage that is finished."""
        return
        yield

    async def of_node(
        self, runner: Any, resume_inputs: Any, run_node: Callable[[], Awaitable[Context]]
    ) -> Context:
        return await run_node()
