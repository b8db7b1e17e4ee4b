"""Keeps a model's own responses from making its provider refuse later prompts."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai import ModelMessage, ModelResponse, RunContext, TextPart, ThinkingPart, ToolCallPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import ModelRequestContext

from runcontrol_server.adapters.common.calls import unique_call_id
from runcontrol_server.adapters.common.text import is_blank
from runcontrol_server.agent import encodable


@dataclass
class Sendable(AbstractCapability[Any]):
    # The call ids that are taken. A history processor may have dropped some of them from the messages.
    taken: set[str] = field(default_factory=set)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        """Providers refuse some of what their models write. This changes the request, and not the history."""
        is_claude = _is_claude(request_context.model.model_name)
        mended = _without_blank_text if is_claude else _without_last_reasoning
        request_context.messages = list(map(mended, request_context.messages))
        return request_context

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """Some providers repeat call ids, and a stream can break a character in two."""
        if response.tool_calls:
            earlier = (each for each in ctx.messages if isinstance(each, ModelResponse))
            self.taken.update(
                call.tool_call_id for each in earlier if each is not response for call in each.tool_calls
            )
            response = _with_unique_ids(response, self.taken)
        return encodable(response)


def drop_claudes_thinking(messages: list[ModelMessage]) -> None:
    """For when the tools have changed, since Claude refuses thinking that it signed with other tools."""
    for message in messages:
        if isinstance(message, ModelResponse) and _is_claude(message.model_name):
            message.parts = [part for part in message.parts if not isinstance(part, ThinkingPart)]


def _is_claude(model_name: str | None) -> bool:
    """Several providers serve it, and each keeps this word in its name."""
    return "claude" in (model_name or "")


def _without_blank_text(message: ModelMessage) -> ModelMessage:
    if not isinstance(message, ModelResponse):
        return message
    parts = [part for part in message.parts if not (isinstance(part, TextPart) and is_blank(part.content))]
    return message if len(parts) == len(message.parts) else replace(message, parts=parts)


def _without_last_reasoning(message: ModelMessage) -> ModelMessage:
    """OpenAI's Responses, whose reasoning has such ids, refuses reasoning that nothing follows."""
    while (
        isinstance(message, ModelResponse)
        and message.parts
        and isinstance(last := message.parts[-1], ThinkingPart)
        and (last.id or "").startswith("rs_")
    ):
        message = replace(message, parts=message.parts[:-1])
    return message


def _with_unique_ids(response: ModelResponse, taken: set[str]) -> ModelResponse:
    parts = list(response.parts)
    for index, part in enumerate(parts):
        if isinstance(part, ToolCallPart):
            call_id = unique_call_id(part.tool_call_id, taken)
            if call_id != part.tool_call_id:
                parts[index] = replace(part, tool_call_id=call_id)
    return response if parts == response.parts else replace(response, parts=parts)
