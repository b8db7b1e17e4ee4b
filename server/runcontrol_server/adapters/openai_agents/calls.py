"""Copies of function tools that report to the ledger."""

import asyncio
import copy
import inspect
from contextvars import ContextVar
from functools import partial
from typing import Any

from agents import (
    Agent,
    FunctionTool,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    UserError,
)
from agents.tool import default_tool_timeout_error_message

from runcontrol_server.adapters.common.attempts import earlier_ids
from runcontrol_server.adapters.common.calls import new_call_id, unique_call_id
from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.adapters.openai_agents.marks import safety_of_tool
from runcontrol_server.adapters.openai_agents.recall import Notes, is_the_tools_own
from runcontrol_server.agent import AgentError, ClientTool, Run, ToolResult, ToolUse

# The id of the outermost call that the running code is part of, and whether that call may be repeated.
_outer: ContextVar[tuple[str, bool]] = ContextVar("runcontrol_openai_agents_call", default=("", False))


async def _never(context: object, arguments: str) -> None:
    raise AgentError("A client tool is run by the caller")


def client_tool(tool: ClientTool) -> FunctionTool:
    """Needing approval is what makes the SDK pause at it."""
    return FunctionTool(
        tool.name, tool.description, tool.schema, _never, strict_json_schema=False, needs_approval=True
    )


class Calls:
    """The function calls of one run."""

    def __init__(self, run: Run, notes: Notes) -> None:
        self._run = run
        self._notes = notes
        self._running: dict[str, ToolUse] = {}
        # The running calls whose result will be the description of an error.
        self.failed: set[str] = set()
        # The agent of each call that is one, from `Agent.as_tool`.
        self.agents: dict[str, object] = {}
        # The ids of all calls in the history, and of all that this run's models have made.
        self.ids = earlier_ids(run)
        # By call id, the arguments in this run that are not a JSON object, as when a reply is cut short.
        self.malformed: dict[str, str] = {}
        # The agents whose `tool_use_behavior` is set aside for a step, each with what that was.
        self._set_aside: list[tuple[Agent[Any], Any]] = []

    def with_unique_ids(self, output: list[Any]) -> list[Any]:
        """Some providers give every call one id, or count from 0 in each reply.

        The SDK would fail the run at such a call, skip it, or drop the earlier one from the prompt.
        """
        unique, seen = [], set()
        for item in output:
            if getattr(item, "type", None) == "function_call":
                if (call := (item.call_id, item.name, item.arguments)) in seen:
                    # The SDK, too, takes an exact repeat within a reply for one call.
                    continue
                seen.add(call)
                if (unique_id := unique_call_id(item.call_id or new_call_id(), self.ids)) != item.call_id:
                    item = item.model_copy(update={"call_id": unique_id})
                if not isinstance(items.parsed(item.arguments), dict):
                    self.malformed[item.call_id] = item.arguments
            unique.append(item)
        return unique

    def mended(self, history: list[Any]) -> list[Any]:
        """Most providers refuse every request that has a malformed call, so it is shown with no arguments."""
        if not self.malformed:
            return history
        return [
            {**item, "arguments": "{}"}
            if items.is_call(item) and items.call_id(item) in self.malformed
            else item
            for item in history
        ]

    def watched(self, original: FunctionTool, author: str) -> FunctionTool:
        def prepare(data: ToolInputGuardrailData) -> ToolUse:
            arguments, safety = items.parsed(data.context.tool_arguments), safety_of_tool(original)
            return self._run.tool(
                tool.name, arguments, id=data.context.tool_call_id, author=author, safety=safety
            )

        # A guardrail's answer takes the place of the tool, of its other guardrails and of its hooks.
        async def recall(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
            earlier = prepare(data).recall(among=self._notes.earlier_inner_calls(_outer.get()[0]))
            if earlier is None:
                return ToolGuardrailFunctionOutput.allow()
            if not is_the_tools_own(earlier):
                self._have_model_answer(data.agent)
            return ToolGuardrailFunctionOutput.reject_content(
                self._notes.recalled(earlier, original, data.agent)
            )

        # Unlike a hook, a guardrail runs in the call's own task, and after the tool's other guardrails.
        async def admit(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
            call_id, (outer_id, may_repeat) = data.context.tool_call_id, _outer.get()
            if may_repeat:
                self._notes.note_inner_call(outer_id, call_id)
            elif not outer_id:
                _outer.set((call_id, bool(safety_of_tool(original))))
            self._running[call_id] = await prepare(data).start()
            if task := asyncio.current_task():
                task.add_done_callback(partial(self._end_if_raised, call_id))
            if tool._agent_instance:
                self.agents[call_id] = tool._agent_instance
            return ToolGuardrailFunctionOutput.allow()

        tool = copy.copy(original)
        first = [ToolInputGuardrail[Any](recall)] if self._run.attempts else []
        tool.tool_input_guardrails = [*first, *(tool.tool_input_guardrails or []), ToolInputGuardrail(admit)]
        self._notice_errors(tool)
        if tool.timeout_seconds is not None:
            self._notice_timeouts(tool)
        return tool

    def earlier_result(self, call: items.Item) -> ToolResult | None:
        """What an earlier attempt had for it, without regard to marks."""
        if not self._run.attempts:
            return None
        return self._run.tool(items.name_of(call), id=items.call_id(call)).recall()

    def end(self, call_id: str, result: Any) -> None:
        if use := self._running.pop(call_id, None):
            with self._run.together():
                outer_id, may_repeat = _outer.get()
                if may_repeat or outer_id in ("", call_id):
                    self._notes.note_result(call_id, result)
                use.end(result, "failed" if call_id in self.failed else "succeeded")

    def enter(self, call_id: str) -> None:
        """Makes what follows part of a running call's step, as when its agent goes on after an approval."""
        if use := self._running.get(call_id):
            use.step.enter()

    def leave_open(self, call_id: str) -> None:
        """Ends the step of a call whose result has to wait for what comes after it."""
        if use := self._running.get(call_id):
            use.step.end()

    def _have_model_answer(self, agent: Agent[Any]) -> None:
        """A note about a call must not become the answer, as a result can."""
        self._set_aside.append((agent, agent.tool_use_behavior))
        agent.tool_use_behavior = "run_llm_again"

    def restore_behaviours(self) -> None:
        while self._set_aside:
            agent, behaviour = self._set_aside.pop()
            agent.tool_use_behavior = behaviour

    def _end_if_raised(self, call_id: str, task: asyncio.Task[Any]) -> None:
        """No hook hears of an error that ends the run, such as that of a tool without a failure function."""
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and (use := self._running.pop(call_id, None)):
            use.fail(unwrapped(error))

    def _notice_errors(self, tool: FunctionTool) -> None:
        """The SDK turns an exception into an ordinary result, and tells only this callback."""
        invoker: Any = tool.on_invoke_tool
        if handled := getattr(invoker, "_on_handled_error", None):

            def on_error(tool: FunctionTool, error: Exception, arguments: str, context: Any) -> None:
                self.failed.add(context.tool_call_id)
                handled(tool, error, arguments, context)

            invoker._on_handled_error = on_error

    def _notice_timeouts(self, tool: FunctionTool) -> None:
        describe = tool.timeout_error_function

        async def on_timeout(context: Any, error: Any) -> str:
            self.failed.add(context.tool_call_id)
            if describe is None:
                return default_tool_timeout_error_message(
                    tool_name=error.tool_name, timeout_seconds=error.timeout_seconds
                )
            text = describe(context, error)
            return await text if inspect.isawaitable(text) else text

        tool.timeout_error_function = on_timeout


def unwrapped(error: Exception) -> Exception:
    """The SDK raises a `UserError` from what a tool raised."""
    cause = error.__cause__
    return cause if isinstance(error, UserError) and isinstance(cause, Exception) else error
