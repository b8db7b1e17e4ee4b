"""An agent's tool calls, each admitted by the run before it starts."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    ToolCallPart,
    ToolDefinition,
    ToolReturn,
    UserError,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailedError, ToolRetryError
from pydantic_ai.output import OutputContext

from runcontrol_server.adapters.pydantic_ai.values import jsonable
from runcontrol_server.agent import AgentError, Run, encodable

# Empty in the served agent, and the name of the tool inside one. None where no such agent is running.
running_tool: ContextVar[str | None] = ContextVar("runcontrol_pydantic_ai_tool", default=None)


@dataclass
class Calls(AbstractCapability[Any]):
    run: Run
    # Empty for the served agent.
    author: str = ""
    before_output_function: Callable[[RunContext[Any]], None] = lambda _: None
    after_tool: Callable[[], None] = lambda: None
    # The JSON Schema of each tool's arguments, and the arguments that calls were approved with.
    parameters: dict[str, Any] = field(default_factory=dict)
    approved_args: dict[str, Any] = field(default_factory=dict)

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        self.parameters.update((tool.name, tool.parameters_json_schema) for tool in tool_defs)
        return tool_defs

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        return await self._admitted(call, args, handler)

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        """An output function is a tool whose result ends the run."""
        call = output_context.tool_call
        if call and output_context.has_function and not ctx.partial_output:
            self.before_output_function(ctx)
            return await self._admitted(call, output, handler)
        return await handler(output)

    async def _admitted(self, call: ToolCallPart, args: Any, handler: Any) -> Any:
        shown = self.approved_args.pop(call.tool_call_id, call.args_as_dict())
        # A sub-agent's ids need not differ from its parent's.
        call_id = "" if self.author else call.tool_call_id
        use = await self.run.tool(call.tool_name, shown, id=call_id, author=self.author).start()
        try:
            result = await _execute(call.tool_name, args, handler)
        except (ApprovalRequired, CallDeferred):
            # Only the served agent's calls can wait for an interrupt.
            if self.author:
                use.end({"error": "The call was deferred."}, "not_run")
            raise
        except (ModelRetry, ToolRetryError, ToolFailedError) as error:
            # The model reads this error, so it must be encodable as a result is.
            vars(error).update(encodable(vars(error)))
            use.end({"error": str(error)}, "failed")
            raise
        except Exception as error:
            use.fail(error)
            raise
        self.after_tool()
        use.end(jsonable(result.return_value if isinstance(result, ToolReturn) else result))
        return result


async def _execute(tool: str, args: Any, handler: Any) -> Any:
    token = running_tool.set(tool)
    try:
        result = await handler(args)
    except UserError as error:
        if "DeferredToolRequests" in str(error):
            raise _cannot_pause(tool) from error
        raise
    finally:
        running_tool.reset(token)
    if isinstance(result, DeferredToolRequests):
        raise _cannot_pause(tool)
    return encodable(result)


def _cannot_pause(tool: str) -> AgentError:
    """Pydantic AI could resume the sub-agent only by running the whole tool, and its effects, again."""
    return AgentError(
        f"The agent inside the tool {tool!r} needs an approval or a deferred result, and Pydantic AI cannot "
        f"pause there. Have {tool!r} raise ApprovalRequired, or give it requires_approval=True"
    )
