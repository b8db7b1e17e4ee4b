"""Every call that a run makes to a model, whether an agent, a callback, a tool or a summarizer makes it."""

from collections.abc import AsyncGenerator, Iterable
from contextvars import ContextVar
from dataclasses import dataclass

from google.adk.events import Event
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.genai import types

from runcontrol_server.adapters.adk import prompts, warm
from runcontrol_server.adapters.adk.usage import Meter
from runcontrol_server.adapters.common.calls import unique_call_id
from runcontrol_server.adapters.common.clients import start_litellm_logging
from runcontrol_server.agent import Run

Responses = AsyncGenerator[LlmResponse, None]

# These clients can make a call, with the arguments missing, of one that the token limit cut off.
_COMPLETE_CUT_CALLS = ("LiteLlm", "OpenAILlm", "OpenAIResponsesLlm")


@dataclass(slots=True)
class _Call:
    # It was passed on to another model, as by a FallbackModel, and is counted there.
    delegated: bool = False


_current_call: ContextVar[_Call | None] = ContextVar("runcontrol_adk_model_call", default=None)


class Models:
    def __init__(self, run: Run, events: list[Event], earlier: Iterable[Event]) -> None:
        """`earlier` are the events of the earlier attempts."""
        self._run = run
        self._claude = prompts.ClaudePrompts(events)
        self._call_ids = {call.id for event in earlier for call in event.get_function_calls()}

    async def call(self, model: BaseLlm, client: str, request: LlmRequest, responses: Responses) -> Responses:
        """`responses` has not begun. `client` names the class whose method gives them."""
        if outer := _current_call.get():
            outer.delegated = True
        if client == "LiteLlm":
            warm.import_litellm()
            start_litellm_logging()
        digest = self._fit(model, client, request)
        call, meter = _Call(), Meter(self._run, model, request)
        try:
            while True:
                token = _current_call.set(call)
                try:
                    response = await anext(responses)
                except StopAsyncIteration:
                    return
                finally:
                    _current_call.reset(token)
                if not call.delegated:
                    meter.read(response)
                if not response.partial:
                    if client in _COMPLETE_CUT_CALLS:
                        _fail_cut_call(response)
                    if not call.delegated:
                        self._tell_calls_apart(response)
                    if digest:
                        self._claude.bind(response, digest)
                yield response
        finally:
            meter.close()
            await responses.aclose()

    def _fit(self, model: BaseLlm, client: str, request: LlmRequest) -> str | None:
        if any(part.inline_data for content in request.contents for part in content.parts or ()):
            prompts.change_parts(request, prompts.text_file_as_text)
        if getattr(model, "use_interactions_api", False) and not request.previous_interaction_id:
            prompts.change_parts(request, prompts.thought_as_signature)
        name = request.model or model.model
        if client == "AnthropicLlm" or (client == "LiteLlm" and "claude" in name.lower()):
            return self._claude.fit(request)
        return None

    def _tell_calls_apart(self, response: LlmResponse) -> None:
        """Some providers use an id again. ADK and a later attempt would take two such calls for one."""
        for call in response.get_function_calls():
            if call.id:
                call.id = unique_call_id(call.id, self._call_ids)


def _fail_cut_call(response: LlmResponse) -> None:
    """The reply becomes the error that ADK's Anthropic client gives in this case."""
    parts = response.content and response.content.parts
    if response.finish_reason == types.FinishReason.MAX_TOKENS and parts and parts[-1].function_call:
        response.content, response.error_code = None, types.FinishReason.MAX_TOKENS
        response.error_message = "The token limit cut off a tool call."
