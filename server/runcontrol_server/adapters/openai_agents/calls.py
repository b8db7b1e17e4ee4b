"""Copies of function tools that report to the ledger."""

import asyncio
import copy
import inspect
from functools import partial
from typing import Any

from agents import (
    FunctionTool,
    ToolGuardrailFunctionOutput,
    ToolInputGuardrail,
    ToolInputGuardrailData,
    UserError,
)
from agents.tool import default_tool_timeout_error_message

from runcontrol_server.adapters.common.calls import new_call_id, unique_call_id
from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.agent import AgentError, ClientTool, Run, ToolUse


async def _never(context: object, arguments: str) -> None:
    raise AgentError("A client tool is run by the caller")


def client_tool(tool: ClientTool) -> FunctionTool:
    """Needing approval is what makes the SDK pause at it."""
    return FunctionTool(
        tool.name, tool.description, tool.schema, _never, strict_json_schema=False, needs_approval=True
    )


class Calls:
    """The function calls of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._running: dict[str, ToolUse] = {}
        # The running calls whose result will be the description of an error.
        self.failed: set[str] = set()
        # The agent of each call that is one, from `Agent.as_tool`.
        self.agents: dict[str, object] = {}
        # The ids of all calls in the history, and of all that this run's models have made.
        self.ids: set[str] = set()
        # Those of this run whose arguments are not a JSON object, as when a reply is cut short.
        self.malformed: set[str] = set()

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
                    self.malformed.add(item.call_id)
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
        # Unlike a hook, a guardrail runs in the call's own task, and after the tool's other guardrails.
        async def admit(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
            call_id = data.context.tool_call_id
            arguments = items.parsed(data.context.tool_arguments)
            use = self._run.tool(tool.name, arguments, id=call_id, author=author)
            self._running[call_id] = await use.start()
            if task := asyncio.current_task():
                task.add_done_callback(partial(self._end_if_raised, call_id))
            if tool._agent_instance:
                self.agents[call_id] = tool._agent_instance
            return ToolGuardrailFunctionOutput.allow()

        tool = copy.copy(original)
        tool.tool_input_guardrails = [*(tool.tool_input_guardrails or []), ToolInputGuardrail(admit)]
        self._notice_errors(tool)
        if tool.timeout_seconds is not None:
            self._notice_timeouts(tool)
        return tool

    def end(self, call_id: str, result: Any) -> None:
        if use := self._running.pop(call_id, None):
            use.end(result, "failed" if call_id in self.failed else "succeeded")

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
