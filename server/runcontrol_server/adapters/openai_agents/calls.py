"""Copies of function tools that report to the ledger."""

import copy
import inspect
from typing import Any

from agents import FunctionTool, ToolGuardrailFunctionOutput, ToolInputGuardrail, ToolInputGuardrailData
from agents.tool import default_tool_timeout_error_message

from runcontrol_server.adapters.openai_agents import items
from runcontrol_server.agent import AgentError, ClientTool, Run, ToolUse


async def _never(context: object, arguments: str) -> None:
    raise AgentError("A client tool is run by the caller")


def client_tool(tool: ClientTool) -> FunctionTool:
    """Needing approval is what makes the SDK pause at it."""
    parameters = tool.schema
    return FunctionTool(
        tool.name, tool.description, parameters, _never, strict_json_schema=False, needs_approval=True
    )


class Calls:
    """The function calls of one run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._running: dict[str, ToolUse] = {}
        self._failed: set[str] = set()
        # The calls that are agents, from `Agent.as_tool`.
        self.agents: set[str] = set()

    def watched(self, original: FunctionTool, author: str) -> FunctionTool:
        # Unlike a hook, a guardrail runs in the tool's own context, so a stop finds its child processes.
        async def admit(data: ToolInputGuardrailData) -> ToolGuardrailFunctionOutput:
            id = data.context.tool_call_id
            arguments = items.arguments_of({"arguments": data.context.tool_arguments})
            self._running[id] = await self._run.tool(tool.name, arguments, id=id, author=author).start()
            if tool._is_agent_tool:
                self.agents.add(id)
            return ToolGuardrailFunctionOutput.allow()

        tool = copy.copy(original)
        tool.tool_input_guardrails = [*(tool.tool_input_guardrails or []), ToolInputGuardrail(admit)]
        self._notice_errors(tool)
        if tool.timeout_seconds is not None:
            self._notice_timeouts(tool)
        return tool

    def end(self, id: str, result: Any) -> None:
        # If a stop reaches a tool's task before its parent, the SDK makes a result of the cancellation.
        self._run.check()
        if use := self._running.pop(id, None):
            use.end(result, "failed" if id in self._failed else "succeeded")
            self._failed.discard(id)

    def _notice_errors(self, tool: FunctionTool) -> None:
        """The SDK turns an exception into an ordinary result, and tells only this callback."""
        invoker: Any = tool.on_invoke_tool
        if handled := getattr(invoker, "_on_handled_error", None):

            def on_error(tool: FunctionTool, error: Exception, arguments: str, context: Any) -> None:
                self._failed.add(context.tool_call_id)
                handled(tool, error, arguments, context)

            invoker._on_handled_error = on_error

    def _notice_timeouts(self, tool: FunctionTool) -> None:
        describe = tool.timeout_error_function

        async def on_timeout(context: Any, error: Any) -> str:
            self._failed.add(context.tool_call_id)
            if describe is None:
                return default_tool_timeout_error_message(
                    tool_name=error.tool_name, timeout_seconds=error.timeout_seconds
                )
            text = describe(context, error)
            return await text if inspect.isawaitable(text) else text

        tool.timeout_error_function = on_timeout
