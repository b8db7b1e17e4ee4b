"""The steps of an ADK app. Each waits while the run is pausing, and is recorded or played back."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from google.adk.agents import BaseAgent, Context, InvocationContext
from google.adk.events import Event
from google.adk.events._node_path_builder import join_node_path
from google.adk.models.llm_request import LlmRequest
from google.adk.workflow import Workflow
from google.adk.workflow.utils._rehydration_utils import _process_rehydrated_output

from runcontrol_server.adapters.adk import checks
from runcontrol_server.adapters.adk.credentials import jsonable
from runcontrol_server.adapters.adk.journal import StepLog, enclosure, inside, place_of, place_of_agent
from runcontrol_server.adapters.adk.open_calls import CREDENTIAL, HIDDEN
from runcontrol_server.adapters.adk.prompts import with_parts
from runcontrol_server.adapters.adk.records import INSIDE
from runcontrol_server.adapters.adk.replay import Entry
from runcontrol_server.adapters.adk.sessions import SessionService
from runcontrol_server.agent import AgentError, Run, RunStopped, Step, encodable

Events = AsyncGenerator[Event, None]


def _asks_for_tools(event: Event) -> bool:
    return any(call.name not in HIDDEN for call in event.get_function_calls())


def _asks_for_code(event: Event) -> bool:
    return bool(event.content and event.content.parts and event.content.parts[-1].executable_code)


def _purpose(event: Event) -> tuple[set[str | None], set[str | None]]:
    """Tells apart the events that follow a batch of calls."""
    names = {call.name for call in event.get_function_calls()}
    return names, {response.id for response in event.get_function_responses()}


class Steps:
    def __init__(self, run: Run, sessions: SessionService, abort: asyncio.Event) -> None:
        # The recorded results of a reply's calls, by the reply's id, while ADK acts on them again.
        self.results: dict[str, Event] = {}
        self._run = run
        self._sessions = sessions
        self._journal = sessions.journal
        self._replay = sessions.replay
        self._abort = abort
        self._nodes: dict[str, Step] = {}

    async def start(self) -> Step:
        try:
            return await self._run.step().start()
        except RunStopped:
            self._abort.set()
            raise

    def _start_batch(self) -> Step:
        """While the run is pausing, each call waits by itself, so that the server learns of it."""
        step = self._run.step()
        if step.is_nested() or not self._run.pausing:
            step.enter()
        return step

    def _log(self, place: str | None, context: InvocationContext, begun: bool = False) -> StepLog:
        return StepLog(self._journal, place, context, context.session is not self._sessions.session, begun)

    async def _play(self, entry: Entry, context: InvocationContext) -> Event | None:
        event = await self._replay.play(entry)
        context.end_invocation |= entry.note.ends_agent
        if event:
            event.invocation_id = context.invocation_id
            event.actions.state_delta |= self._sessions.temp.values(entry.note.temp)
        return event

    # A model call and its tools

    async def of_model(self, flow: Any, context: InvocationContext, begin: Callable[[], Events]) -> Events:
        place, name = place_of_agent(context), context.agent.name if context.agent else ""
        earlier = self._replay.take(place)
        log = self._log(place, context, begun=bool(earlier))
        if place and earlier:
            context.increment_llm_call_count()
            for entry in earlier:
                changes = self._pass_over_calls(place, entry)
                if played := await self._play(entry, context):
                    played.actions.state_delta = changes | played.actions.state_delta
                    yield played
            recorded = [entry.event for entry in earlier if entry.event]
            step, events = self._run.step(), self._rest(flow, context, place, recorded)
        else:
            await self._replay.catch_up(place)
            step, events = await self.start(), begin()
        has_replied = bool(earlier)
        try:
            async with aclosing(events):
                async for event in events:
                    # The events of an agent that this one has transferred to come through here too.
                    if event.partial or event.author != name or self._is_taken(event):
                        yield event
                        continue
                    # ADK adds its own requests to a batch's results, and runs the code that a reply has.
                    ends = _asks_for_tools(event) or not (event.get_function_calls() or _asks_for_code(event))
                    self._journal.expect(event, log, step.end if ends else None)
                    yield event
                    self._journal.check_stored(event)
                    if ends:
                        step.end()
                    if _asks_for_tools(event):
                        has_replied, step = True, self._start_batch()
                    elif not has_replied and event.get_function_responses() and not event.is_final_response():
                        # Those were calls that had waited for an answer, and the model's turn comes now.
                        step = await self.start()
            if context.end_invocation or not log.begun:
                log.end()
        finally:
            step.end()

    def _is_taken(self, event: Event) -> bool:
        return self._journal.expects(event) or self._replay.has_played(event)

    def _pass_over_calls(self, place: str, entry: Entry) -> dict[str, Any]:
        """Gives what sub-agents in the finished calls changed in a state that only events can restore."""
        changes: dict[str, Any] = {}
        if entry.event and entry.event.get_function_responses():
            for inner in self._replay.pass_over(place, entry):
                if entry.note.private and inner.event and inner.note.kind == "step":
                    changes |= inner.event.actions.state_delta
        return changes

    async def _rest(self, flow: Any, context: InvocationContext, place: str, recorded: list[Event]) -> Events:
        """What a step that was played back had still to do."""
        if recorded and _asks_for_code(recorded[-1]) and not self._replay.has_more(place):
            raise AgentError(
                "The run cannot go on, since code that the model wrote was cut off, and may or may not have "
                "had its effect. Send a new message instead"
            )
        replies = [index for index, event in enumerate(recorded) if _asks_for_tools(event)]
        if not replies:
            calls = (call for event in recorded for call in event.get_function_calls())
            context.end_invocation |= any(call.name == CREDENTIAL for call in calls)
            return
        reply, *after = recorded[replies[-1] :]
        results = [event for event in after if event.get_function_responses()]
        answered = {response.id for event in results for response in event.get_function_responses()}
        # A long-running tool may return nothing.
        ended = {
            call.id: self._replay.calls.get(f"{place}{INSIDE}{call.id}")
            for call in reply.get_function_calls()
        }
        answered |= {id for id, entry in ended.items() if entry and not entry.event}
        is_cut_off = bool(ended.keys() - answered) and not self._replay.has_more(place)
        if is_cut_off and reply.content:
            content = with_parts(
                reply.content,
                lambda part: None if part.function_call and part.function_call.id in answered else part,
            )
            reply = reply.model_copy(update={"content": content})
            request, step = await self._request_with_tools(flow, context, reply), self._start_batch()
        elif results:
            # The results may call for a confirmation, a final answer or a transfer.
            self.results[reply.id] = results[-1].model_copy(update={"id": Event.new_id()}, deep=True)
            request, step = LlmRequest(), self._run.step()
        else:
            return
        done = [_purpose(event) for event in after]
        try:
            async with aclosing(
                flow._postprocess_handle_function_calls_async(context, reply, request)
            ) as events:
                async for event in events:
                    step.end()
                    is_own = event.author == reply.author and not self._is_taken(event)
                    if not (is_own and _purpose(event) in done):
                        yield event
        finally:
            step.end()

    async def _request_with_tools(self, flow: Any, context: InvocationContext, reply: Event) -> LlmRequest:
        request = LlmRequest()
        async with aclosing(flow._preprocess_async(context, request)) as events:
            async for event in events:
                await context.session_service.append_event(context.session, event)
        if any(call.name not in request.tools_dict for call in reply.get_function_calls()):
            # A callback may have offered that tool.
            await flow._handle_before_model_callback(context, request, Event(author=reply.author))
        return request

    # The callbacks before and after an agent

    async def of_callbacks(
        self,
        context: InvocationContext,
        before: bool,
        own: list[Any],
        call: Callable[[list[Any]], Awaitable[Event | None]],
    ) -> Event | None:
        """`call` runs the plugins' callbacks, and then those of the agent's `own` that it is given."""
        step, plugins = self._run.step(), context.plugin_manager.plugins
        if not before and isinstance(sys.exception(), asyncio.CancelledError):
            # ADK calls them as it unwinds. An agent that is only paused has its end still before it.
            return await call([] if self._run.pausing else own)
        if context.is_aborted and self._run.signal.aborted:
            raise RunStopped
        part = "before" if before else "after"
        if not (own or checks.overrides(plugins, f"{part}_agent_callback")):
            return None
        place = place_of_agent(context, part)
        if earlier := self._replay.take(place):
            finishes_here = before and not self._replay.has_more(place_of_agent(context, "after"))
            if finishes_here and checks.overrides(plugins, "after_agent_callback"):
                # A plugin that sees an agent end expects to have seen it begin in the same process.
                await call([])
            return await self._play(earlier[0], context)
        await self._replay.catch_up()
        log = self._log(place, context)
        # It never waits, so that a pause in an agent's last step lets the run complete.
        step.is_nested()
        step.enter()
        try:
            if event := await call(own):
                self._journal.expect(event, log)
            else:
                log.end()
            return event
        finally:
            step.end()

    # A custom agent

    async def of_opaque(
        self, agent: BaseAgent, context: InvocationContext, begin: Callable[[], Events]
    ) -> Events:
        """All that it does is one step."""
        place, state = place_of_agent(context, "custom"), context.session.state
        earlier = self._replay.take(place)
        for entry in earlier:
            if played := await self._play(entry, context):
                yield played
        if earlier and earlier[-1].note.last:
            written, temp = earlier[-1].note.data
            state.update(written | self._sessions.temp.values(temp))
            return
        await self._replay.catch_up()
        if earlier:
            raise AgentError(
                f"The run cannot go on, since it was cut off in the custom agent {agent.name!r}, whose code "
                "may not run twice. Send a new message, or mark its `_run_async_impl` as @replayable"
            )
        log, step, events = self._log(place, context), await self.start(), begin()
        known = jsonable(state)
        try:
            log.write()
            while True:
                token = enclosure.set(None)
                try:
                    event = await anext(events, None)
                finally:
                    enclosure.reset(token)
                if event is None:
                    break
                if not event.partial:
                    known |= jsonable(event.actions.state_delta)
                    self._journal.expect(event, log)
                yield event
                self._journal.check_stored(event)
            # Custom agents often write straight into the session's state, for the agents after them.
            written = {key: state[key] for key, value in jsonable(state).items() if known.get(key) != value}
            log.end(data=[self._sessions.storable(written), self._sessions.temp.keep(written)])
        finally:
            step.end()
            await events.aclose()

    # A node of a workflow

    async def of_node(
        self, runner: Any, resume_inputs: Any, run_node: Callable[[], Awaitable[Context]]
    ) -> Context:
        node, parent = runner._node, runner._parent_ctx
        # A node that runs others is only their container, and ADK has made it agree to run again.
        if outer := self._nodes.get(parent.node_path):
            outer.end()
        if isinstance(node, BaseAgent | Workflow):
            return await run_node()
        path = join_node_path(parent.node_path, node.name, runner.run_id)
        place = place_of(path)
        if place and (earlier := self._replay.take(place)):
            context: Context = runner._create_child_context(resume_inputs)
            self._replay.pass_over(place, earlier[0])
            await self._replay.play(earlier[0])
            output, context.route, context._invocation_context.branch = earlier[0].note.data
            context._output_value = _process_rehydrated_output(node, output)
            context._interrupt_ids = set(earlier[0].note.interrupts)
            return context
        await self._replay.catch_up(place)
        step = self._nodes[path] = await self.start()
        self._journal.nodes[path] = place or ""
        token = enclosure.set(inside(place))
        try:
            context = await run_node()
            if not context.error:
                output = self._sessions.vault.redact(jsonable(encodable(context.output)))
                outcome = [output, context.route, context.branch]
                self._log(place, context._invocation_context).end(
                    data=outcome, interrupts=sorted(context.interrupt_ids)
                )
            return context
        finally:
            enclosure.reset(token)
            self._nodes.pop(path, None)
            self._journal.nodes.pop(path, None)
            step.end()
