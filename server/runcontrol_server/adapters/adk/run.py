"""One run of an ADK app."""

import asyncio
import copy
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any, Self

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent
from google.adk.agents.run_config import RunConfig, StreamingMode, ToolThreadPoolConfig  # type: ignore[attr-defined]
from google.adk.events import Event
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import PluginManager
from google.adk.sessions import Session
from google.adk.utils._schema_utils import validate_schema
from google.genai import types

from runcontrol_server.adapters.adk import checks, failures, interrupts, marks, rest
from runcontrol_server.adapters.adk.artifacts import Artifacts
from runcontrol_server.adapters.adk.calls import Calls, current_tool
from runcontrol_server.adapters.adk.client_tools import OfferClientTools
from runcontrol_server.adapters.adk.credentials import Credentials, jsonable
from runcontrol_server.adapters.adk.history import History, text_of, user_content
from runcontrol_server.adapters.adk.journal import enclosure
from runcontrol_server.adapters.adk.ledger_memory import LedgerMemory
from runcontrol_server.adapters.adk.memory import Memory
from runcontrol_server.adapters.adk.models import Models, Responses
from runcontrol_server.adapters.adk.open_calls import HIDDEN, Origin
from runcontrol_server.adapters.adk.served import Served
from runcontrol_server.adapters.adk.sessions import SessionService
from runcontrol_server.adapters.adk.speech import Speech
from runcontrol_server.adapters.adk.steps import Steps
from runcontrol_server.adapters.adk.temp import lasting
from runcontrol_server.agent import Input, PastRun, Run, RunStopped, encodable

log = logging.getLogger("runcontrol.agent")

current_adk_run: ContextVar["AdkRun | None"] = ContextVar("runcontrol_adk_run", default=None)

# A hung tool keeps its thread, so ADK's four would soon starve the other runs.
_THREADS = ToolThreadPoolConfig(max_workers=4096)


class _Abort(asyncio.Event):
    """ADK's abort signal. ADK cancels its tools when it is set, so it must wait out a stop's grace.

    It must also be set by the time that the cancellation reaches ADK, or plugins miss their `after_run`.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._signal = run.signal
        self._task = asyncio.current_task()

    def is_set(self) -> bool:
        return super().is_set() or bool(self._task and self._task.cancelling() and self._signal.aborted)


class _AfterScreening(PluginManager):
    """The plugins have seen the user's message in an earlier attempt."""

    async def run_on_user_message_callback(self, **_: Any) -> None:
        return None


class AdkRun:
    def __init__(self, served: Served, run: Run, history: History) -> None:
        self._served = served
        self._run = run
        self.history = history
        self._abort = _Abort(run)
        self._speech = Speech(run)
        # These two are set if the run came by ADK's REST API.
        self._request = rest.request_of(run)
        self._relay = rest.Relay(run) if self._request else None
        self._sessions = sessions = SessionService(run, served, history, self)
        earlier = (entry.event for entry in sessions.replay.entries if entry.event)
        self.models = Models(run, history.events, earlier)
        self.steps = Steps(run, sessions, self._abort)
        self.calls = Calls(run, sessions, self._abort, served.checks_events)
        self._memory = Memory(run, sessions, served.memory) if served.memory else None
        # The latest event that said, gave or failed at something.
        self._last: Event | None = None
        self._output: Any = None
        runner = self._runner = copy.copy(served.runner)
        runner.session_service = sessions
        runner.artifact_service = Artifacts(run)
        runner.memory_service = self._memory or LedgerMemory(run, sessions)
        runner.credential_service = Credentials(sessions.vault)
        self._unscreened = [] if run.answers else history.unscreened()
        # The user's message as an earlier attempt stored it.
        stored = [] if run.answers else sessions.replay.messages()[len(self._unscreened) :]
        self._message = stored[0] if stored else None
        if run.input.tools or self._message:
            runner.plugin_manager = _AfterScreening() if self._message else PluginManager()
            offers = [OfferClientTools(run)] if run.input.tools else []
            runner.plugin_manager.plugins = [*offers, *served.app.plugins]

    @classmethod
    async def begin(cls, served: Served, run: Run) -> Self:
        history = History(run, served.screens_input, served.root.name)
        await history.read()
        return cls(served, run, history)

    async def play(self) -> None:
        run = self._run
        current_adk_run.set(self)
        enclosure.set("" if self._served.can_continue else None)
        try:
            if self._request and self._request.remember:
                await self._remember()
            elif run.answers:
                await self._resume()
            else:
                await self._answer()
            if run.signal.aborted:
                raise RunStopped
            self._sessions.replay.finish()
            if self._relay:
                self._relay.end()
            self._conclude()
        except BaseException as error:
            self.calls.keep_interim_results()
            if better := failures.explained(error):
                raise better from None
            raise
        finally:
            self.calls.end_unchecked()
            if self._relay:
                self._relay.flush()
            if self._memory:
                self._memory.register_writes()

    async def _answer(self) -> None:
        session, stored = self._sessions.session, self._sessions.replay.messages()
        for index, past in enumerate(self._unscreened):
            await self._sessions.append_event(
                session, stored[index] if index < len(stored) else await self._screen(past)
            )
        if self._message and self._message.content:
            self._use_invocation_id(self._message.invocation_id)
            message = self._message.content.model_copy(deep=True)
            await self._invoke(message, state_delta=copy.deepcopy(self._message.actions.state_delta))
        elif request := self._request:
            # So a caller can cancel the run by the id that its events have.
            self._use_invocation_id(self._run.run_id, unless_resumed=True)
            sent = rest.message_of(request, self._run.input)
            await self._invoke(sent, invocation_id=request.invocation_id, state_delta=self._given_state())
        else:
            await self._invoke(user_content(self._run.input))

    def _given_state(self) -> dict[str, Any]:
        """The server has set it already. ADK also shows it in the user's event."""
        state, keys = self._sessions.session.state, self._request.state_keys if self._request else ()
        return copy.deepcopy(lasting({key: state[key] for key in keys if key in state}))

    async def _remember(self) -> None:
        session, memory = self._sessions.session, self._runner.memory_service
        assert memory
        await memory.add_session_to_memory(session)
        if self._memory:
            # They would be dropped if the session waits for input, as the run then ends with interrupts.
            await self._memory.write_now()

    async def _screen(self, past: PastRun) -> Event:
        message = user_content(await self._run.input_of(past) or Input("", [], None, []))
        context = self._runner._new_invocation_context(
            self._sessions.session, new_message=message, run_config=self._config()
        )
        screened = await context.plugin_manager.run_on_user_message_callback(
            invocation_context=context, user_message=message
        )
        return Event(author="user", invocation_id=context.invocation_id, content=screened or message)

    def _use_invocation_id(self, id: str, *, unless_resumed: bool = False) -> None:
        """If it were passed to `run_async`, ADK would try to resume the invocation by its own rules."""
        new_context = self._runner._new_invocation_context

        def with_id(session: Session, **fields: Any) -> InvocationContext:
            if not (unless_resumed and fields.get("invocation_id")):
                fields["invocation_id"] = id
            return new_context(session, **fields)

        self._runner._new_invocation_context = with_id  # type: ignore[method-assign]

    async def _resume(self) -> None:
        messages: list[list[types.Part]] = []
        for origin, parts in interrupts.responses(self._run, self._sessions, self._request).items():
            hidden = [
                part for part in parts if part.function_response and part.function_response.name in HIDDEN
            ]
            # Results that shared an event with a confirmation would never reach the model.
            if hidden and (shown := [part for part in parts if part not in hidden]):
                await self._sessions.append_event(
                    self._sessions.session, origin.event("user", shown, author="user")
                )
            messages.append(hidden or parts)
        if self._request and (unasked := rest.message_of(self._request, self._run.input)):
            messages.append(unasked.parts or [])
        # ADK hands a message to the one agent that made its first call, but a workflow resumes all its steps.
        if not isinstance(self._served.root, BaseAgent):
            messages = [[part for parts in messages for part in parts]]
        given = self._given_state()
        for parts in messages:
            await self._invoke(types.Content(role="user", parts=parts), state_delta=given)
            given = {}

    def _config(self) -> RunConfig:
        return RunConfig(
            streaming_mode=StreamingMode.SSE if self._run.streams_tokens else StreamingMode.NONE,
            tool_thread_pool_config=_THREADS,
            custom_metadata=self._run.input.settings or None,
            service_tier=self._request.service_tier if self._request else None,
        )

    async def _invoke(self, message: types.Content | None, **options: Any) -> None:
        session = self._sessions.lend()
        events = self._runner.run_async(
            user_id=session.user_id,
            session_id=session.id,
            new_message=message,
            run_config=self._config(),
            abort_signal=self._abort,
            **options,
        )
        async with aclosing(events):
            async for event in events:
                if event.partial and self._relay:
                    self._relay.send(self._sessions.vault.scrub(encodable(event), {}))
                if event.partial and event.content and event.content.parts:
                    self._speech.voice(Origin.of(event)).stream(event.content.parts)

    async def read_model(self, responses: Responses, context: InvocationContext, reply: Event) -> Responses:
        """Stands between a model and the agent that called it.

        ADK spends far longer on a token than the rest of the server does, and stores none of them. So
        tokens that none of the app's code could see on the way go straight to the run.
        """
        if self._run.signal.aborted:
            self._abort.set()
            raise RunStopped
        name = context.agent.name if context.agent else ""
        origin = Origin(name, context.invocation_id, context.branch, context.isolation_scope)
        ours = context.session is self._sessions.session
        if ours:
            self._speech.begin_reply(origin)
        direct = ours and name in self._served.unwatched and not current_tool.get()
        # An agent that a workflow's function runs was not there to be found when the app was loaded.
        withheld = not self._served.checks_replies and checks.checks_replies(context.agent)
        voice, relay, shared = None, self._relay, b""
        try:
            async for response in responses:
                if not response.partial:
                    voice, shared = None, b""
                    yield response
                elif withheld:
                    continue
                elif not direct or response.error_code:
                    yield response
                elif relay and not relay.send_text(
                    response, shared := shared or relay.shared_fields(reply, context)
                ):
                    # The rest go the same way, or they would overtake this one.
                    direct = False
                    yield response
                elif (content := response.content) and content.parts:
                    if voice is None:
                        # ADK's telemetry times the first chunk, and warns of a stopped call with no usage.
                        yield LlmResponse(partial=True, usage_metadata=response.usage_metadata)
                        voice = self._speech.voice(origin)
                    voice.stream(content.parts)
        finally:
            await responses.aclose()

    def is_opaque(self, agent: BaseAgent) -> bool:
        """In an app that cannot continue, a pause may as well come between a custom agent's own steps."""
        return self._served.can_continue and marks.is_opaque(agent)

    async def pass_plugins(self, event: Event, show: Callable[[], Awaitable[Event]]) -> Event:
        if self._sessions.replay.has_played(event):
            self._sessions.replay.undo_changes(event)
            return event
        event = await show()
        if not event.partial and self._sessions.journal.expects_private(event):
            self._sessions.store_private(event)
        return event

    def on_event(self, event: Event) -> None:
        self.calls.end_checked(event)
        self._speech.finish(event)
        if self._relay and event.author != "user":
            self._relay.send(self._sessions.as_stored(event))
        self.on_played(event)

    def on_repeat(self, event: Event) -> None:
        self._speech.withdraw(Origin.of(event))

    def on_played(self, event: Event) -> None:
        if event.author != "user" and (event.content or event.error_code or event.output is not None):
            self._last = event
        if event.output is not None and any("/" not in path for path in event.node_info.output_for or ()):
            self._output = event.output
        if (
            event.author != "user"
            and event.get_function_responses()
            and self._leaves_a_call_unanswered(event)
        ):
            # Or ADK would ask the model again at once, with a prompt in which that call has no result.
            event.actions.skip_summarization = True

    def _leaves_a_call_unanswered(self, event: Event) -> bool:
        return any(
            call.long_running and call.interim is None and not call.held and call.name not in HIDDEN
            for call in self._sessions.open_calls.values()
            if call.origin == Origin.of(event)
        )

    def _conclude(self) -> None:
        last, root = self._last, self._served.root
        if last:
            failures.check_ending(last, self._sessions.vault)
        self._speech.withdraw_abandoned()
        interrupts.raise_interrupts(self._run, self._sessions, self.calls)
        speaker = root.find_agent(last.author) if last and isinstance(root, BaseAgent) else None
        if last and isinstance(speaker, LlmAgent) and speaker.output_schema and (text := text_of(last)):
            try:
                self._output = validate_schema(speaker.output_schema, text)
            except ValueError:
                log.warning(
                    "The reply of %s does not fit its output_schema, so the run has no output", last.author
                )
        if self._output is not None:
            self._run.set_output(self._sessions.vault.redact(jsonable(self._output)))
