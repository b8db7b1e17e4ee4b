"""Puts each tool call in the ledger before its tool starts, and its result as soon as it has one."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from google.adk.agents import Context
from google.adk.events import Event, RequestInput
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.workflow._tool_node import _AuthPending
from google.adk.workflow.utils._workflow_hitl_utils import confirmation_interrupt_id

from runcontrol_server.adapters.adk import marks
from runcontrol_server.adapters.adk.client_tools import CallersTool
from runcontrol_server.adapters.adk.credentials import jsonable
from runcontrol_server.adapters.adk.journal import enclosure, inside, place_of, place_of_agent
from runcontrol_server.adapters.adk.open_calls import INPUT
from runcontrol_server.adapters.adk.returns import Returned, Returns, Waiting
from runcontrol_server.adapters.adk.sessions import SessionService
from runcontrol_server.adapters.common.calls import new_call_id
from runcontrol_server.agent import (
    NOT_BEGUN,
    AgentError,
    Answer,
    Outcome,
    Run,
    RunStopped,
    Safety,
    ToolFailed,
    ToolResult,
    ToolUse,
    encodable,
)

Runner = Callable[[], Awaitable[Any]]

current_tool: ContextVar[BaseTool | None] = ContextVar("runcontrol_adk_tool", default=None)


def _outcome(result: Any) -> Outcome:
    """An MCP tool reports its failure in its result."""
    return "failed" if isinstance(result, dict) and result.get("isError") is True else "succeeded"


def _parameters(tool: BaseTool) -> dict[str, Any] | None:
    declaration = tool._get_declaration()
    if declaration and declaration.parameters:
        return declaration.parameters.json_schema.model_dump(mode="json", by_alias=True, exclude_none=True)
    schema: dict[str, Any] | None = declaration.parameters_json_schema if declaration else None
    return schema


class Calls:
    def __init__(self, run: Run, sessions: SessionService, abort: asyncio.Event, checks_events: bool) -> None:
        # The calls that wait for an answer, each with the schema of its arguments, by ADK's id for them.
        self.waiting: dict[str, tuple[ToolUse, dict[str, Any] | None]] = {}
        self.closed: set[str] = set()
        self._run = run
        self._sessions = sessions
        self._abort = abort
        self._returns = Returns(run, sessions)
        self._running: set[str] = set()
        self._answers = {answer.context["call"]: answer for answer in run.answers if answer.call}
        self._cannot_pause: AgentError | None = None
        self._checks_events = checks_events
        # The calls that have returned, and whose results a plugin may yet mask in their event.
        self._unchecked: dict[str, tuple[ToolUse, Outcome]] = {}
        for returned in self._returns.earlier():
            self._settle(returned)

    async def of_model(
        self,
        tool: BaseTool,
        args: dict[str, Any],
        context: Context,
        execute: Callable[[Runner], Awaitable[Event | None]],
        run_tool: Runner,
    ) -> Event | None:
        """`execute` is all that ADK does with a call. Callbacks or a gate may keep it from the tool."""
        id = context.function_call_id or ""
        outer = current_tool.get()
        # An agent under an AgentTool has a session of its own, and cannot pause.
        ours = context.session is self._sessions.session
        if tool.name == INPUT and not ours:
            self._check_can_pause(tool, outer)
        step = inside(place_of_agent(context._invocation_context))
        place = None if step is None else step + id
        has_steps = marks.has_steps(tool, private=not ours)
        ledger_id = id if (ours or place) and id not in self._running else new_call_id()
        answer = self._apply_answer(ledger_id, args)
        refused = bool(answer and answer.refused)

        def prepare() -> ToolUse:
            safety: Safety | None = "safe_to_repeat" if has_steps and place else None
            return self._prepare(tool, args, ledger_id, context.agent_name, safety)

        if self._run.attempts and place:
            earlier = None if refused else prepare().recall()
            if has_steps and earlier and earlier.outcome == "failed" and not self._returns.find(place):
                # One of its steps failed, and that is where the run goes on. The ledger's call is over.
                earlier, ledger_id = None, new_call_id()
            if self._returns.has_result(place, earlier):
                return self._recall_event(tool, context, place, earlier)
            await self._sessions.replay.catch_up(place)
        if isinstance(tool, CallersTool) or tool.name == INPUT:
            await self._wait_while_pausing()
            event = await execute(run_tool)
            # A callback may have answered in the caller's place.
            self._returned(Returned(id, closed=bool(event)), place, context, event, whole=True)
            return event
        use: ToolUse | None = None
        outcome: Outcome = "not_run"

        async def run_admitted() -> Any:
            nonlocal use, outcome
            if answer and refused:
                return {"error": answer.refusal}
            use = await self._start(prepare())
            outcome = "failed"
            result = await run_tool()
            outcome = _outcome(result)
            return result

        self._running.add(ledger_id)
        current_tool.set(tool)
        token = enclosure.set(inside(place) if has_steps else None)
        try:
            event = await execute(run_admitted)
            # An `on_tool_error` callback may have caught it on its way out of the AgentTool.
            if self._cannot_pause and isinstance(tool, AgentTool):
                raise self._cannot_pause
        except BaseException as error:
            self._abandon(use, error)
            raise
        finally:
            self._running.discard(ledger_id)
            current_tool.set(outer)
            enclosure.reset(token)
        actions = context.actions
        held = id in actions.requested_tool_confirmations or id in actions.requested_auth_configs
        response = event.get_function_responses()[0] if event else None
        if response:
            response.response = encodable(response.response)
        result = response.response if response else None
        if result is not None and answer and answer.call:
            if answer.denial_reason:
                # ADK's own gate has a fixed text for a denial.
                result["error"] = answer.refusal
            elif answer.edited and not refused:
                # The call in the model's history keeps the arguments that the model chose.
                result["arguments_as_edited_by_user"] = answer.call.args
        if ours and (held or (tool.is_long_running and outcome == "succeeded")):
            if use is None:
                await self._wait_while_pausing()
            returned = Returned(id, waiting=self._waiting(tool, args, ledger_id, context.agent_name))
            self._returned(returned, place, context, event, whole=True)
            self._abandon(use)
            return event
        if not refused and (use or event):
            use = use or await self._start(prepare())
        cannot_pause = not ours and (held or (tool.is_long_running and not event))
        with self._run.together():
            if not cannot_pause:
                in_ledger = bool(use and outcome != "not_run" and ledger_id == id)
                self._returned(
                    Returned(id, closed=True), place, context, event, whole=not (in_ledger and event)
                )
            if use and self._checks_events and ours and event:
                self._unchecked[id] = use, outcome
            elif use:
                use.end(self._shown(result), outcome)
        if cannot_pause:
            self._check_can_pause(tool, outer)
        return event

    async def of_node(self, tool: BaseTool, args: dict[str, Any], context: Context, execute: Runner) -> Any:
        """A tool that is a step of a workflow. ADK knows its call by the step's path."""
        id = confirmation_interrupt_id(context.node_path)
        answer = self._apply_answer(id, args)
        if answer and answer.refused:
            return {"error": answer.refusal}
        place = place_of(str(context.attempt_count))
        ledger_id = answer.call.id if answer and answer.call else self._returns.node_call_id(place)
        use = self._prepare(tool, args, ledger_id, tool.name)
        # One that had come to ask for approval only asks again.
        returned = self._returns.find(place)
        if returned and returned.waiting:
            ledger_id = new_call_id()
            use = self._prepare(tool, args, ledger_id, tool.name)
        elif earlier := use.recall():
            if returned is None or earlier.outcome == "unknown":
                raise ToolFailed(tool.name, earlier)
            self._returns.put_back_actions(place, context)
            return earlier.value
        await self._start(use)
        tokens = current_tool.set(tool), enclosure.set(None)
        try:
            result = encodable(await execute())
        except BaseException as error:
            self._abandon(use, error)
            raise
        finally:
            current_tool.reset(tokens[0])
            enclosure.reset(tokens[1])
        if isinstance(result, RequestInput) and result.interrupt_id == id:
            self._returned(
                Returned(id, waiting=self._waiting(tool, args, ledger_id, tool.name)), place, context
            )
            self._abandon(use)
        elif isinstance(result, _AuthPending):
            use.end({"error": "The tool needs a credential."}, "not_run")
        else:
            with self._run.together():
                self._returned(Returned(id), place, context)
                use.end(self._shown(result), _outcome(result))
        return result

    def _prepare(
        self, tool: BaseTool, args: dict[str, Any], id: str, author: str, safety: Safety | None = None
    ) -> ToolUse:
        return self._run.tool(
            tool.name, self._shown(args), id=id, author=author, safety=marks.safety(tool) or safety
        )

    def _waiting(self, tool: BaseTool, args: dict[str, Any], id: str, author: str) -> Waiting:
        return Waiting(tool.name, self._shown(args), id, author, jsonable(_parameters(tool)))

    def _returned(
        self,
        returned: Returned,
        place: str | None,
        context: Context,
        event: Event | None = None,
        whole: bool = False,
    ) -> None:
        """`whole` says that the ledger's call will not have the result that the model is to get."""
        self._settle(returned)
        # A plugin may yet mask the result, which must then not have been stored.
        returned.whole = whole and not (self._checks_events and event)
        self._returns.write(returned, place, context, event)

    def _settle(self, returned: Returned) -> None:
        self.waiting.pop(returned.id, None)
        if call := returned.waiting:
            use = self._run.tool(call.name, call.args, id=call.id, author=call.author)
            self.waiting[returned.id] = use, call.parameters
        elif returned.closed:
            self.closed.add(returned.id)

    def _recall_event(
        self, tool: BaseTool, context: Context, place: str, earlier: ToolResult | None
    ) -> Event | None:
        returned = self._returns.find(place)
        if not (returned and returned.whole):
            self._settle(Returned(context.function_call_id or "", closed=True))
        self._sessions.replay.pass_over(place)
        return self._returns.event(tool, context, place, earlier)

    def _abandon(self, use: ToolUse | None, error: BaseException | None = None) -> None:
        """Nothing of the call is running any more, so a pause must not wait for it."""
        if use and isinstance(error, Exception):
            use.fail(error)
        elif use:
            use.step.end()

    async def _wait_while_pausing(self) -> None:
        """For a call that never asks to be admitted."""
        try:
            await self._run.step().wait()
        except RunStopped:
            self._abort.set()
            raise

    def end_checked(self, event: Event) -> None:
        """Takes an event as the plugins have left it."""
        for response in event.get_function_responses():
            if held := self._unchecked.pop(response.id or "", None):
                use, outcome = held
                use.end(self._shown(response.response), outcome)

    def end_unchecked(self) -> None:
        for use, outcome in self._unchecked.values():
            use.end(
                {"error": "The tool ran, but its result was not passed on by the app's plugins."}, outcome
            )

    def keep_interim_results(self) -> None:
        """For a run that ends early: a tool that had returned, and waits for an answer, was not cut off."""
        for id, (use, _) in self.waiting.items():
            call = self._sessions.open_calls.get(id)
            if call and call.interim is not None:
                use.end(call.interim)
            elif call and (call.held or call.name == INPUT):
                use.end({"error": NOT_BEGUN}, "not_run")

    def _check_can_pause(self, tool: BaseTool, outer: BaseTool | None) -> None:
        """ADK would tell the outer model that the agent had stopped, and nobody would ever be asked."""
        if isinstance(outer, AgentTool):
            self._cannot_pause = AgentError(
                f"The tool {tool.name!r} must wait for an answer, but ADK cannot pause {outer.name!r}, which "
                "runs under an AgentTool. List that agent in `sub_agents`, with mode='single_turn'"
            )
            raise self._cannot_pause

    def _apply_answer(self, id: str, args: dict[str, Any]) -> Answer | None:
        """Gives the user's answer to the call, if there is one, and puts any edit into `args`."""
        # An answer holds for one call only, though a model may use an id again.
        answer = self._answers.pop(id, None)
        if answer and answer.call and answer.edited:
            args.clear()
            args.update(jsonable(answer.call.args))
        return answer

    async def _start(self, use: ToolUse) -> ToolUse:
        try:
            return await use.start()
        except RunStopped:
            self._abort.set()
            raise

    def _shown(self, value: Any) -> Any:
        return self._sessions.vault.redact(jsonable(encodable(value)))
