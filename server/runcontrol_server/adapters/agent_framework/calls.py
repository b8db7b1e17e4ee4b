"""Puts each tool call in the ledger before its tool starts."""

from typing import Any

from agent_framework import (
    Content,
    FunctionInvocationContext,
    FunctionMiddleware,
    MiddlewareTermination,
)
from agent_framework.exceptions import UserInputRequiredException

from runcontrol_server.adapters.agent_framework.guards import Next
from runcontrol_server.adapters.agent_framework.watching import AgentCall, running_tool
from runcontrol_server.agent import Run


def _shown(result: Any) -> Any:
    contents = [result] if isinstance(result, Content) else result
    if not isinstance(contents, list) or not all(isinstance(it, Content) for it in contents):
        return result
    if all(it.type == "text" for it in contents):
        return "\n".join(it.text for it in contents if it.text)
    return [it.to_dict() for it in contents]


class ToolCalls(FunctionMiddleware):
    def __init__(self, run: Run, agent_call: AgentCall) -> None:
        self._run = run
        self._agent_call = agent_call

    async def process(self, context: FunctionInvocationContext, call_next: Next) -> None:
        tool, id = context.function, context.metadata["call_id"]
        use = await self._run.tool(
            tool.name, context.arguments, id=id, author=self._agent_call.author
        ).start()
        running_tool.set(tool)

        def end(result: Any) -> None:
            # Middleware may ask for approval in place of a result, and then the call waits.
            if not (isinstance(result, Content) and result.user_input_request):
                use.end(_shown(result))

        try:
            await call_next()
        except MiddlewareTermination as termination:
            end(termination.result if context.result is None else context.result)
            raise
        except UserInputRequiredException:
            raise
        except Exception as error:
            use.__exit__(type(error), error, None)
            raise
        else:
            end(context.result)
        finally:
            if self._agent_call.memory:
                self._agent_call.memory.store_state()
