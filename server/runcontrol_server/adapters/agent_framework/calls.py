"""Puts each tool call in the ledger before its tool starts."""

from collections.abc import Sequence
from typing import Any

from agent_framework import (
    FunctionInvocationContext,
    FunctionMiddleware,
    FunctionTool,
    MiddlewareFailure,
    MiddlewareTermination,
)
from agent_framework.exceptions import ToolExecutionException, UserInputRequiredException

from runcontrol_server.adapters.agent_framework import offers, outcomes
from runcontrol_server.adapters.agent_framework.context import AgentCall, Hosting, Next
from runcontrol_server.adapters.agent_framework.progress import Progress, enclosing
from runcontrol_server.adapters.agent_framework.tools import note_handoff, safety_of_tool
from runcontrol_server.adapters.common.calls import unique_call_id
from runcontrol_server.agent import AgentError, ToolUse


class _FailsRun(AgentError, MiddlewareFailure):
    """The framework hands a tool's error to the model, unless it is a `MiddlewareFailure`."""


class ToolCalls(FunctionMiddleware):
    """A call that an earlier attempt finished ends as it did then, and reaches no other middleware."""

    def __init__(self, hosting: Hosting, agent_call: AgentCall, middleware: Sequence[Any] = ()) -> None:
        """`middleware` is the agent's own."""
        self._hosting = hosting
        self._agent_call = agent_call
        self._middleware = middleware

    async def process(self, context: FunctionInvocationContext, call_next: Next) -> None:
        hosting, agent_call = self._hosting, self._agent_call
        tool, call_id = context.function, context.metadata["call_id"]
        # Only `ModelSteps` keeps a provider from giving a new call the id of an earlier one.
        is_unfollowed = not (
            agent_call.memory or agent_call.replies or "approval_response" in context.metadata
        )
        if hosting.is_continued and is_unfollowed:
            call_id = unique_call_id(call_id, hosting.call_ids)
        safety = safety_of_tool(tool)
        use = hosting.run.tool(
            tool.name,
            context.arguments,
            id=call_id,
            author=agent_call.author,
            safety=safety,
            within=hosting.unstored,
        )
        calls = enclosing.get().at("calls")
        if hosting.is_continued and await self._end_as_before(use, calls, context, call_next):
            return
        if not agent_call.memory:
            calls.update(**{use.id: calls.value.get(use.id, {})})
        await use.start()
        agent_call.changes.begin_step(context.session)
        # Only a marked tool runs again, so only the steps inside such a one are worth keeping.
        with (enclosing.get().at(f"call#{use.id}") if safety else Progress(None)).entered():
            await self._run(use, calls, context, call_next)

    async def _run(
        self, use: ToolUse, calls: Progress, context: FunctionInvocationContext, call_next: Next
    ) -> None:
        offered = offers.names(context)
        error: BaseException | None = None
        try:
            await _run_tool(context.function, call_next)
        except BaseException as raised:
            error = raised
            raise
        finally:
            result = context.result
            if result is None and isinstance(error, MiddlewareTermination):
                result = error.result
            with self._hosting.run.together():
                changes = self._agent_call.changes.end_step()
                is_cut_off = error is not None and not isinstance(error, Exception)
                kept = outcomes.kept(result, error) | offers.changes(context, offered) | changes
                if kept and not is_cut_off:
                    calls.update(**{use.id: kept})
                if not (offers.can_restore(context, kept) or safety_of_tool(context.function)):
                    self._hosting.run.stay()
                if outcomes.asks_user(result, error):
                    self._hosting.waiting[use.id] = use
                    use.step.end()
                elif error is None or isinstance(error, MiddlewareTermination):
                    use.end(outcomes.shown(result))
                else:
                    use.__exit__(type(error), error, None)

    async def _end_as_before(
        self, use: ToolUse, calls: Progress, context: FunctionInvocationContext, call_next: Next
    ) -> bool:
        """False if the call is still to run."""
        hosting, tool = self._hosting, context.function
        # Code that runs again may ask its model anew, which then gives the same call another id.
        among = () if self._agent_call.memory else hosting.unrecalled & calls.value.keys()
        earlier = use.recall(among=among)
        call_id = earlier.call_id if earlier else use.id
        kept = calls.value.get(call_id, {})
        if outcomes.ASKS in kept:
            hosting.waiting[use.id] = use
        elif not earlier:
            return False
        hosting.unrecalled.discard(call_id)
        self._agent_call.changes.repeat_step(context.session, kept)
        note_handoff(self._middleware, tool.name, use.id)
        if lost := offers.restore(context, kept):
            if not safety_of_tool(tool):
                raise _FailsRun(
                    f"The run cannot go on, since {tool.name!r} added the tool {lost[0]!r}, which is gone. "
                    f"Send a new message instead. If {tool.name!r} may run twice, mark it @safe_to_repeat"
                )
            with enclosing.get().at(f"call#{call_id}").entered():
                await call_next()
        outcomes.restore(context, kept, use.result)
        return True


async def _run_tool(tool: FunctionTool, call_next: Next) -> None:
    """`as_tool` cannot ask for an approval, and would tell the model only that the function failed."""
    try:
        await call_next()
    except (ToolExecutionException, UserInputRequiredException) as error:
        # The framework has no class for this error. Its message names both tools, and what to do instead.
        if getattr(tool, "_wrapped_agent", None) and "its sub-agent requested approval" in str(error):
            raise _FailsRun(str(error)) from error
        raise
