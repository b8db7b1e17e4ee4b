"""The capability through which a run sees an agent: its text, usage and tool calls."""

from collections.abc import AsyncIterable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import (
    AgentStreamEvent,
    ApprovalRequired,
    CallDeferred,
    CallToolsNode,
    CustomEvent,
    ModelMessage,
    ModelResponse,
    ModelRetry,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
    ToolCallPart,
    ToolDefinition,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.exceptions import ToolFailedError, ToolRetryError
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.output import OutputContext
from pydantic_core import to_jsonable_python

from runcontrol_server.adapters.pydantic_ai import usage
from runcontrol_server.agent import Run

# Empty in the served agent, and the name of the tool inside one. None where no such agent is running.
running_tool: ContextVar[str | None] = ContextVar("runcontrol_pydantic_ai_tool", default=None)


def _nothing(*_: object) -> None:
    pass


@dataclass
class Bridge(AbstractCapability[Any]):
    run: Run
    author: str = ""
    silent: bool = False
    save: Callable[[list[ModelMessage]], None] = _nothing
    after_tool: Callable[[], None] = _nothing
    # The JSON Schema of each tool's arguments, and the arguments that calls were approved with.
    parameters: dict[str, Any] = field(default_factory=dict)
    edits: dict[str, Any] = field(default_factory=dict)
    # The copy that the agent runs with, if it is not this one.
    active: "Bridge | None" = None
    # Whether each open message is reasoning, and the response's text before other capabilities saw it.
    _open: dict[tuple[int, int], bool] = field(default_factory=dict)
    _text: str | None = None
    # The messages before a finished response that nothing has yet accepted, or acted on.
    _before_answer: list[ModelMessage] | None = None

    async def for_run(self, ctx: RunContext[Any]) -> "Bridge":
        """Listening to events makes the agent stream, which some models cannot."""
        model = ctx.model
        unable = isinstance(model, FunctionModel) and model.stream_function is None
        unable |= getattr(type(model), "request_stream", None) is Model.request_stream
        if unable or self.silent:
            return self
        self.active = StreamingBridge(
            self.run, self.author, False, self.save, self.after_tool, self.parameters, self.edits
        )
        return self.active

    async def prepare_tools(
        self, ctx: RunContext[Any], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        self.parameters.update((it.name, it.parameters_json_schema) for it in tool_defs)
        return tool_defs

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        self._before_answer = None
        self.save(ctx.messages)
        self._end_messages()
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        if not self._open and not self.silent:
            for index, part in enumerate(response.parts):
                if isinstance(part, TextPart | ThinkingPart):
                    self._say(index, part.content, isinstance(part, ThinkingPart))
        self._text = response.text
        self._before_answer = [it for it in ctx.messages if it is not response]
        usage.count(self.run, response)
        return response

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, CallToolsNode):
            # Text stays open until its response is saved, so that a stop in between finds it unfinished.
            self.save(ctx.messages)
            text = node.model_response.text
            calls = node.model_response.tool_calls
            if any(it.tool_name in self.parameters for it in calls):
                self._before_answer = None
            # An answer stays open while output validators may still refuse it.
            if calls or text != self._text or self.author:
                self._end_messages(None if text == self._text else text or "")
        return node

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
            return await self._admitted(call, output, handler)
        return await handler(output)

    async def _admitted(self, call: ToolCallPart, args: Any, handler: Any) -> Any:
        self._before_answer = None
        id = call.tool_call_id
        shown = self.edits.pop(id) if id in self.edits else call.args_as_dict()
        # A sub-agent's ids need not differ from its parent's.
        use = await self.run.tool(
            call.tool_name, shown, id="" if self.author else id, author=self.author
        ).start()
        token = running_tool.set(call.tool_name)
        try:
            result = await handler(args)
        except (ApprovalRequired, CallDeferred):
            raise
        except (ModelRetry, ToolRetryError, ToolFailedError) as error:
            use.end({"error": str(error)}, "failed")
            raise
        except Exception as error:
            use.fail(error)
            raise
        finally:
            running_tool.reset(token)
        self.after_tool()
        use.end(jsonable(result.return_value if isinstance(result, ToolReturn) else result))
        return result

    def accept_answer(self) -> None:
        self._end_messages()

    def withdraw_answer(self) -> None:
        """For a run that raised. If the model had finished its answer, a guard or a validator refused it."""
        if self._before_answer is not None:
            self.save(self._before_answer)
            self._end_messages("")

    def _say(self, index: int, text: str, reasoning: bool) -> None:
        key = id(self), index
        if key not in self._open:
            for other in [other for other, thinking in self._open.items() if thinking]:
                self.run.end_message(key=other)
            self._open[key] = reasoning
        self.run.say(text, author=self.author, reasoning=reasoning, key=key)

    def _end_messages(self, replacement: str | None = None) -> None:
        for key, reasoning in self._open.items():
            self.run.end_message(None if reasoning else replacement, key=key)
            if replacement and not reasoning:
                replacement = ""
        self._open.clear()


@dataclass
class StreamingBridge(Bridge):
    async def wrap_run_event_stream(
        self, ctx: RunContext[Any], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        async for event in stream:
            if isinstance(event, PartDeltaEvent):
                delta = event.delta
                if isinstance(delta, TextPartDelta | ThinkingPartDelta) and delta.content_delta:
                    self._say(event.index, delta.content_delta, isinstance(delta, ThinkingPartDelta))
            elif isinstance(event, PartStartEvent):
                if isinstance(event.part, TextPart | ThinkingPart) and event.part.content:
                    self._say(event.index, event.part.content, isinstance(event.part, ThinkingPart))
            elif isinstance(event, CustomEvent) and event.ui:
                self.run.emit(event.name, jsonable(event.to_payload()))
            yield event


def jsonable(value: Any) -> Any:
    return to_jsonable_python(value, serialize_unknown=True, bytes_mode="base64")
