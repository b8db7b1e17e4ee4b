"""One connection of an ADK app to a live call, on ADK's `run_live`."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Self

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent, SequentialAgent
from google.adk.events import Event
from google.adk.live.live_request_queue import LiveRequest
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.sessions import Session
from google.genai import types

from runcontrol_server.adapters.adk import failures, live_options, live_services
from runcontrol_server.adapters.adk.calls import current_tool
from runcontrol_server.adapters.adk.history import History
from runcontrol_server.adapters.adk.journal import enclosure
from runcontrol_server.adapters.adk.live_connection import ModelConnection, play
from runcontrol_server.adapters.adk.live_exchanges import Exchanges
from runcontrol_server.adapters.adk.live_input import Requests, check_not_forged, request_of
from runcontrol_server.adapters.adk.live_speech import LiveSpeech
from runcontrol_server.adapters.adk.live_tools import LiveCalls
from runcontrol_server.adapters.adk.live_turns import words
from runcontrol_server.adapters.adk.run import _THREADS, AdkRun, _Abort, current_adk_run
from runcontrol_server.adapters.adk.served import Served
from runcontrol_server.adapters.adk.speech import Speech
from runcontrol_server.agent import AgentError, Live

# Once the caller has no more to send, the model has so many seconds to show that it heard something, and
# then so many to begin its answer.
_TIME_TO_HEAR, _TIME_TO_ANSWER = 5, 30
_MOST_PARTS = 256


class AdkCall(AdkRun):
    """It has a run's hooks too, for the agents under an AgentTool and the steps of a workflow."""

    calls: LiveCalls
    steps: live_services.LiveSteps
    _sessions: live_services.LiveSessions
    _relay = None

    def __init__(self, served: Served, live: Live, history: History) -> None:
        self._live = live
        self._exchanges = exchanges = Exchanges(live)
        self._served, self.history = served, history
        self._run = run = exchanges.run
        self._run_config = live_options.run_config(run.input.settings)
        live_options.check_modalities(served, self._run_config)
        self._run_config.tool_thread_pool_config = _THREADS
        self._abort = _Abort(run)
        self._speech, self._live_speech = Speech(run), LiveSpeech(exchanges, served.checks_events)
        self._sessions = sessions = live_services.LiveSessions(exchanges, served, history, self)
        self.models = live_services.LiveModels(exchanges, run, history.events, ())
        self.steps = live_services.LiveSteps(exchanges, run, sessions, self._abort)
        self.calls = LiveCalls(exchanges, sessions, self._abort, served.checks_events)
        self._requests = Requests()
        self._connection: ModelConnection | None = None
        self._context: InvocationContext | None = None
        self._has_new_event = True
        # What the caller has typed in partial messages, which a last one has yet to complete.
        self._typed: list[types.Part] = []
        runner = self._runner = copy.copy(served.runner)
        runner.session_service = sessions
        runner.artifact_service = live_services.LiveArtifacts(exchanges, run)
        runner.credential_service = live_services.LiveCredentials(exchanges, sessions.vault)
        runner.memory_service = live_services.LiveLedgerMemory(exchanges, run, sessions)
        if served.memory:
            runner.memory_service = memory = live_services.LiveMemory(exchanges, run, sessions, served.memory)
            exchanges.on_end.append(memory.register_writes)
        runner._find_agent_to_run = self._first_agent  # type: ignore[method-assign]

    @classmethod
    async def connect(cls, served: Served, live: Live) -> Self:
        history = History(live.context, served.screens_input, served.root.name)
        await history.read()
        return cls(served, live, history)

    async def play(self) -> None:
        current_adk_run.set(self)
        enclosure.set(None)
        talking, listening = asyncio.create_task(self._talk()), asyncio.create_task(self._listen())
        try:
            await asyncio.wait([talking, listening], return_when=asyncio.FIRST_COMPLETED)
            if listening.done():
                listening.result()
            await talking
        except Exception as error:
            raise failures.explained(error) or error from error.__cause__
        finally:
            for task in talking, listening:
                # A stop has cancelled them already, and a second cancellation would cut their clean-up short.
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(talking, listening, return_exceptions=True)
        await self._exchanges.close()

    def _first_agent(self, session: Session, root_agent: BaseAgent) -> BaseAgent:
        """A Cancel or a rewind leaves the caller with the agent that last spoke, where ADK would not."""
        found = type(self._runner)._find_agent_to_run(self._runner, session, root_agent)
        speakers = (root_agent.find_agent(event.author) for event in reversed(session.events))
        if self._live.reconnected and (last := next(filter(None, speakers), None)):
            parent = last.parent_agent
            if isinstance(parent, SequentialAgent):
                before = parent.sub_agents[: parent.sub_agents.index(last)]
                self.steps.finished = frozenset(stage.name for stage in before)
                found = parent
            elif isinstance(parent, LlmAgent) and getattr(last, "mode", None) in (None, "chat"):
                found = last
        return found if live_options.can_go_live(found) else root_agent

    # From the model

    async def _talk(self) -> None:
        session = self._sessions.lend()
        events = self._runner.run_live(
            user_id=session.user_id,
            session_id=session.id,
            live_request_queue=self._requests,
            run_config=self._run_config,
        )
        async with aclosing(events):
            # The hooks deal with each event, before ADK goes on to the next.
            async for _ in events:
                pass

    @asynccontextmanager
    async def connect_model(
        self, model: BaseLlm, context: InvocationContext, request: LlmRequest
    ) -> AsyncIterator[ModelConnection]:
        name = context.agent.name if context.agent else ""
        if not live_options.is_live_model(model):
            raise AgentError(f"The agent {name!r} cannot go live, since its model is {model.model}")
        # The first connection must not answer a question that was cancelled. A later one follows a transfer.
        connection = self._connection = ModelConnection(
            model,
            request,
            self._exchanges,
            self.calls,
            author=name,
            is_watched=name not in self._served.unwatched,
            answers_history=self._connection is not None,
        )
        self._context = context
        try:
            await connection.link.open()
            yield connection
        finally:
            await connection.close()

    def is_opaque(self, agent: BaseAgent) -> bool:
        return agent.name in self.steps.finished

    async def pass_plugins(self, event: Event, show: Callable[[], Awaitable[Event]]) -> Event:
        # A guardrail's reply is as partial as the piece that it has blocked, so ADK would not store it.
        if event.turn_complete and event.partial:
            event.partial = False
        event = await show()
        # An agent under an AgentTool talks to its caller, and not to the user.
        if current_tool.get():
            return event
        if event.error_code and event.turn_complete:
            failures.check_ending(event, self._sessions.vault)
        for part in (event.content and event.content.parts) or ():
            if event.author != "user":
                play(self._exchanges, part, event.author)
        if event.partial:
            self._live_speech.stream(event)
        return event

    def on_event(self, event: Event) -> None:
        self._has_new_event = True
        self.calls.end_checked(event)
        self._live_speech.finish(event)

    # From the caller

    async def _listen(self) -> None:
        detects_speech = live_options.detects_speech(self._run_config)
        await self._requests.until_wanted()
        async for frame in self._live:
            if frame.kind == "audio" and self._connection and not self._needs_next_frame():
                await self._connection.send_realtime(types.Blob(data=frame.data, mime_type=frame.media_type))
                continue
            self._has_new_event = False
            request = request_of(frame, detects_speech)
            if request.close:
                break
            if request.content:
                await self._take_message(request, request.content.parts or [])
            if frame.kind == "data" and self._live.run and not request.partial:
                # A result or a change of state goes into the exchange that is open, and opens no other.
                self._live.acknowledge(frame)
            self._requests.send(request)
            await self._requests.until_wanted()
        else:
            await self._finish_exchange(detects_speech)
        async with self._exchanges.turn:
            await self._cut_exchange_short()
        self._requests.close()

    def _needs_next_frame(self) -> bool:
        """Whether ADK does. It renews the instruction after an event, and gives frames to streaming tools."""
        tools = (self._context and self._context._active_background_tools) or {}
        return (
            self._has_new_event or not self._requests.is_wanted or any(t.input_stream for t in tools.values())
        )

    async def _take_message(self, request: LiveRequest, parts: list[types.Part]) -> None:
        if self._live.context.input.untrusted:
            check_not_forged(parts, self._sessions.session.events)
        if results := [part.function_response for part in parts if part.function_response]:
            for result in results:
                await self.calls.take_callers_result(result)
            # ADK would pass it to the model without storing it.
            await self._sessions.append_event(
                self._sessions.session, Event(author="user", content=request.content)
            )
            return
        self._typed += parts
        if len(self._typed) > _MOST_PARTS:
            raise AgentError(f"A message has at most {_MOST_PARTS} parts")
        if request.partial:
            request.content = None
            return
        request.content, self._typed = types.Content(role="user", parts=self._typed), []
        async with self._exchanges.turn:
            await self._cut_exchange_short()
            await self._exchanges.converse(words(request.content))
            if self._served.screens_input:
                request.content = await self._screen_typed(request.content)

    async def _screen_typed(self, message: types.Content) -> types.Content:
        """ADK shows its plugins the user's message only in text mode."""
        context = self._runner._new_invocation_context(
            self._sessions.session, new_message=message, run_config=self._run_config
        )
        screened = await context.plugin_manager.run_on_user_message_callback(
            invocation_context=context, user_message=message
        )
        return screened or message

    async def _cut_exchange_short(self) -> None:
        if self._exchanges.conversing and self._connection:
            await self._connection.supersede()
        await self._exchanges.end()

    async def _finish_exchange(self, detects_speech: bool) -> None:
        """The caller has sent all, such as a recording, and waits for the answer."""
        exchanges = self._exchanges
        if self._connection and self._connection.link.has_unheard_input:
            end = {"audio_stream_end": True} if detects_speech else {"activity_end": types.ActivityEnd()}
            self._requests.send(LiveRequest.model_validate(end))
            with suppress(TimeoutError):
                await asyncio.wait_for(exchanges.answering.wait(), _TIME_TO_HEAR)
        if exchanges.conversing:
            with suppress(TimeoutError):
                await asyncio.wait_for(exchanges.answering.wait(), _TIME_TO_ANSWER)
        await exchanges.until_answered()
