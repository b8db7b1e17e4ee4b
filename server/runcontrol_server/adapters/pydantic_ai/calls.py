"""An agent's tool calls, each admitted by the run before it starts, or answered from an earlier attempt."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError
from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    ToolCallPart,
    ToolDefinition,
    ToolFailed,
    UserError,
)
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import SkipToolExecution, ToolFailedError, ToolRetryError
from pydantic_ai.output import OutputContext

from runcontrol_server.adapters.pydantic_ai import directions, results
from runcontrol_server.adapters.pydantic_ai.inner_calls import earlier_inner_ids, new_inner_id
from runcontrol_server.adapters.pydantic_ai.marks import safety_of_tool
from runcontrol_server.adapters.pydantic_ai.position import Position
from runcontrol_server.agent import AgentError, Run, ToolResult, ToolUse, encodable


@dataclass(frozen=True)
class Place:
    """Where in the served agent some code runs. Outside its tools, the tool's name and id are empty."""

    position: Position
    tool: str = ""
    call_id: str = ""
    capability_changes: directions.CapabilityChanges = field(default_factory=list)


# None where no served agent is running.
place: ContextVar[Place | None] = ContextVar("runcontrol_pydantic_ai_place", default=None)


@dataclass
class Calls(AbstractCapability[Any]):
    run: Run
    within: Place
    # Empty for the served agent.
    author: str = ""
    before_output_function: Callable[[RunContext[Any]], None] = lambda _: None
    # The arguments that calls were approved with.
    approved_args: dict[str, Any] = field(default_factory=dict)

    def get_ordering(self) -> CapabilityOrdering:
        # The agent's own hooks are then part of the call, and are not run again for one that has finished.
        return CapabilityOrdering(position="outermost")

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: Any, handler: Any
    ) -> Any:
        use, earlier = self._prepare(ctx, call)
        if earlier is None:
            return await self._admitted(ctx, use, call.tool_name, args, handler, is_counted=not self.author)
        note = self.within.position.earlier_note(earlier.call_id)
        directions.repeat(ctx, note)
        if earlier.outcome != "succeeded":
            if "retry" in note and note.get("submitted", {}).get("status") == "rejected":
                # Unlike a ModelRetry, this uses up none of the tool's own retries.
                raise ToolRetryError(results.rejection(call, note["retry"]))
            raise ModelRetry(note["retry"]) if "retry" in note else ToolFailed(_problem(earlier))
        self.within.position.recallable_calls += not self.author
        raise SkipToolExecution(results.joined(earlier.value, note))

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        """An output function is a tool whose result ends the run."""
        call = output_context.tool_call
        if not (call and output_context.has_function) or ctx.partial_output:
            return await handler(output)
        if directions.submission_of(ctx, call.tool_call_id):
            # A tool has submitted the output, so the function is part of that tool's call.
            return await handler(output)
        self.before_output_function(ctx)
        use, earlier = self._prepare(ctx, call)
        if earlier is None:
            return await self._admitted(ctx, use, call.tool_name, output, handler, is_counted=False)
        if earlier.outcome != "succeeded":
            raise ModelRetry(_problem(earlier))
        return earlier.value

    def _prepare(self, ctx: RunContext[Any], call: ToolCallPart) -> tuple[ToolUse, ToolResult | None]:
        """Gives the call, and the result that an earlier attempt had for it."""
        outer_id = self.within.call_id
        # A sub-agent's ids need not differ from its parent's.
        call_id = new_inner_id(outer_id) if self.author else call.tool_call_id
        if deferral := results.deferral_in(self.within.position.earlier_note(call_id)):
            raise deferral
        shown = self.approved_args.pop(call.tool_call_id, call.args_as_dict())
        safety = safety_of_tool(ctx, call.tool_name)
        use = self.run.tool(call.tool_name, shown, id=call_id, author=self.author, safety=safety)
        return use, use.recall(among=earlier_inner_ids(self.run, outer_id))

    async def _admitted(
        self, ctx: RunContext[Any], use: ToolUse, tool: str, args: Any, handler: Any, is_counted: bool
    ) -> Any:
        position = self.within.position
        await use.start()
        changes: directions.CapabilityChanges = []
        try:
            result = await _execute(
                Place(position, tool, self.within.call_id or use.id, changes), args, handler
            )
        except Exception as error:
            with self.run.together():
                self._end_with(use, error, is_counted, directions.noted(ctx, changes))
            raise
        with self.run.together():
            self._succeed(use, result, is_counted, directions.noted(ctx, changes))
        return result

    def _succeed(self, use: ToolUse, result: Any, is_counted: bool, directed: dict[str, Any]) -> None:
        value, note = results.split(result)
        self.within.position.recallable_calls += is_counted
        self.within.position.save_call(use.id, note | directed)
        use.end(value)

    def _end_with(self, use: ToolUse, error: Exception, is_counted: bool, directed: dict[str, Any]) -> None:
        position = self.within.position
        if isinstance(error, SkipToolExecution):
            # Pydantic AI has yet to count this call, and to discard what it submitted.
            directed.pop("submitted", None)
            self._succeed(use, error.result, is_counted=False, directed=directed)
            position.recallable_calls += is_counted
        elif isinstance(error, ApprovalRequired | CallDeferred):
            # Only the served agent's calls can wait for an interrupt.
            if self.author:
                use.end({"error": "The call was deferred."}, "not_run")
            else:
                position.save_call(use.id, results.note_of_deferral(error))
                use.step.end()
        elif isinstance(error, ModelRetry | ToolRetryError | ToolFailed | ToolFailedError):
            # The model reads this error, so it must be encodable as a result is.
            vars(error).update(encodable(vars(error)))
            is_retry = isinstance(error, ModelRetry | ToolRetryError)
            position.save_call(use.id, directed | ({"retry": encodable(str(error))} if is_retry else {}))
            use.end({"error": str(error)}, "failed")
        else:
            # Pydantic AI has the model try again after a ValidationError, too.
            if isinstance(error, ValidationError):
                position.save_call(use.id, directed | {"retry": encodable(str(error))})
            use.fail(error)


def _problem(result: ToolResult) -> str:
    return str(result.value["error"])


async def _execute(inside: Place, args: Any, handler: Any) -> Any:
    token = place.set(inside)
    try:
        result = await handler(args)
    except UserError as error:
        if "DeferredToolRequests" in str(error):
            raise _cannot_pause(inside.tool) from error
        raise
    finally:
        place.reset(token)
    if isinstance(result, DeferredToolRequests):
        raise _cannot_pause(inside.tool)
    return encodable(result)


def _cannot_pause(tool: str) -> AgentError:
    """Pydantic AI could resume the sub-agent only by running the whole tool, and its effects, again."""
    return AgentError(
        f"The agent inside the tool {tool!r} needs an approval or a deferred result, and Pydantic AI cannot "
        f"pause there. Have {tool!r} raise ApprovalRequired, or give it requires_approval=True"
    )
