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

from runcontrol_server.adapters.adk.client_tools import CallersTool
from runcontrol_server.adapters.adk.credentials import jsonable
from runcontrol_server.adapters.adk.history import media_record
from runcontrol_server.adapters.adk.open_calls import INPUT
from runcontrol_server.adapters.adk.sessions import SessionService
from runcontrol_server.agent import AgentError, Answer, Outcome, Run, RunStopped, ToolUse, encodable

Runner = Callable[[], Awaitable[Any]]

current_tool: ContextVar[BaseTool | None] = ContextVar("runcontrol_adk_tool", default=None)


def _outcome(result: Any) -> Outcome:
    """An MCP tool reports its failure in its result."""
    return "failed" if isinstance(result, dict) and result.get("isError") is True else "succeeded"


class Calls:
    def __init__(self, run: Run, sessions: SessionService, abort: asyncio.Event, checks_events: bool) -> None:
        # The calls that wait for an answer, by ADK's id for them.
        self.waiting: dict[str, tuple[ToolUse, BaseTool]] = {}
        self.closed: set[str] = set()
        self._run = run
        self._sessions = sessions
        self._abort = abort
        self._running: set[str] = set()
        self._answers = {answer.context["call"]: answer for answer in run.answers if answer.call}
        self._cannot_pause: AgentError | None = None
        self._checks_events = checks_events
        # The calls that have returned, and whose results a plugin may yet mask in their event.
        self._unchecked: dict[str, tuple[ToolUse, Outcome]] = {}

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
        if isinstance(tool, CallersTool) or tool.name == INPUT:
            event = await execute(run_tool)
            # A callback may have answered in the caller's place.
            self.closed.update([id] if event else [])
            return event
        ledger_id = id if ours and id not in self._running else ""
        answer = self._apply_answer(ledger_id, args)
        refused = bool(answer and answer.refused)
        use: ToolUse | None = None
        outcome: Outcome = "not_run"

        def prepare() -> ToolUse:
            shown = self._shown(args)
            return self._run.tool(tool.name, shown, id=ledger_id, author=context.agent_name)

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
        try:
            event = await execute(run_admitted)
            # An `on_tool_error` callback may have caught it on its way out of the AgentTool.
            if self._cannot_pause and isinstance(tool, AgentTool):
                raise self._cannot_pause
        except Exception as error:
            if use:
                use.fail(error)
            raise
        finally:
            self._running.discard(ledger_id)
            current_tool.set(outer)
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
        if ours and event:
            self._sessions.write_state(actions.state_delta)
            if response and response.parts:
                self._run.record(media_record(event, response))
        if ours and (held or (tool.is_long_running and outcome == "succeeded")):
            self.waiting[id] = use or prepare(), tool
            return event
        self.closed.add(id)
        if not refused and (use or event):
            use = use or await self._start(prepare())
            if self._checks_events and ledger_id and event:
                self._unchecked[id] = use, outcome
            else:
                use.end(self._shown(result), outcome)
        if not ours and (held or (tool.is_long_running and not event)):
            self._check_can_pause(tool, outer)
        return event

    async def of_node(self, tool: BaseTool, args: dict[str, Any], context: Context, execute: Runner) -> Any:
        """A tool that is a step of a workflow. ADK knows its call by the step's path."""
        id = confirmation_interrupt_id(context.node_path)
        answer = self._apply_answer(id, args)
        if answer and answer.refused:
            return {"error": answer.refusal}
        ledger_id = answer.call.id if answer and answer.call else ""
        use = await self._start(self._run.tool(tool.name, self._shown(args), id=ledger_id, author=tool.name))
        token = current_tool.set(tool)
        try:
            result = encodable(await execute())
        except Exception as error:
            use.fail(error)
            raise
        finally:
            current_tool.reset(token)
        if isinstance(result, RequestInput) and result.interrupt_id == id:
            self.waiting[id] = use, tool
        elif isinstance(result, _AuthPending):
            use.end({"error": "The tool needs a credential."}, "not_run")
        else:
            use.end(self._shown(result), _outcome(result))
        return result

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
        """For a run that ends early: a long-running tool that had returned was not cut off."""
        for id, (use, _) in self.waiting.items():
            call = self._sessions.open_calls.get(id)
            if call and call.interim is not None:
                use.end(call.interim)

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
