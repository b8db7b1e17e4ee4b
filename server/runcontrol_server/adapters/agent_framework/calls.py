"""Puts each tool call in the ledger before its tool starts."""

from typing import Any

from agent_framework import (
    Content,
    FunctionInvocationContext,
    FunctionMiddleware,
    FunctionTool,
    MiddlewareFailure,
    MiddlewareTermination,
)
from agent_framework.exceptions import ToolExecutionException, UserInputRequiredException

from runcontrol_server.adapters.agent_framework.context import AgentCall, Hosting, Next
from runcontrol_server.agent import AgentError, ToolUse


class _CannotAsk(AgentError, MiddlewareFailure):
    """The framework hands a tool's error to the model, unless it is a `MiddlewareFailure`."""


class ToolCalls(FunctionMiddleware):
    def __init__(self, hosting: Hosting, agent_call: AgentCall) -> None:
        self._hosting = hosting
        self._agent_call = agent_call

    async def process(self, context: FunctionInvocationContext, call_next: Next) -> None:
        tool, call_id = context.function, context.metadata["call_id"]
        use = self._hosting.run.tool(tool.name, context.arguments, id=call_id, author=self._agent_call.author)
        await use.start()
        try:
            await _run_tool(tool, call_next)
        except MiddlewareTermination as termination:
            self._end(use, termination.result if context.result is None else context.result)
            raise
        except UserInputRequiredException as need:
            if need.contents:
                self._hosting.waiting[use.id] = use
            else:
                use.fail(need)
            raise
        except BaseException as error:
            use.__exit__(type(error), error, None)
            raise
        else:
            self._end(use, context.result)
        finally:
            if self._agent_call.memory:
                self._agent_call.memory.store_state()

    def _end(self, use: ToolUse, result: Any) -> None:
        # Middleware may ask for approval in place of a result.
        if isinstance(result, Content) and result.user_input_request:
            self._hosting.waiting[use.id] = use
        else:
            use.end(_shown(result))


async def _run_tool(tool: FunctionTool, call_next: Next) -> None:
    """`as_tool` cannot ask for an approval, and would tell the model only that the function failed."""
    try:
        await call_next()
    except (ToolExecutionException, UserInputRequiredException) as error:
        # The framework has no class for this error. Its message names both tools, and what to do instead.
        if getattr(tool, "_wrapped_agent", None) and "its sub-agent requested approval" in str(error):
            raise _CannotAsk(str(error)) from error
        raise


def _shown(result: Any) -> Any:
    contents = [result] if isinstance(result, Content) else result
    if not isinstance(contents, list) or not all(isinstance(content, Content) for content in contents):
        return result
    if all(content.type == "text" for content in contents):
        return "\n".join(content.text for content in contents if content.text)
    return [content.to_dict() for content in contents]
