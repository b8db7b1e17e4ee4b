"""A Pydantic AI agent."""

import json
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from uuid import uuid4

from pydantic_ai import Agent, BinaryContent, RequestUsage, RunContext, Tool
from pydantic_ai.models import Model, StreamedResponse
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.ui import StateDeps

from tests.conformance import script, tools
from tests.providers import API_KEY, MODELS

CAPABILITIES = {
    "reasoning",
    "files",
    "usage",
    "approvals",
    "edits",
    "client_tools",
    "sub_agents",
    "structured_output",
    "state",
    "shared_state",
}
PROVIDERS = ["responses", "chat", "gemini"]
CLIENTS = {
    "anthropic": (AnthropicModel, AnthropicProvider),
    "chat": (OpenAIChatModel, OpenAIProvider),
    "gemini": (GoogleModel, GoogleProvider),
    "responses": (OpenAIResponsesModel, OpenAIProvider),
}


async def remember(ctx: RunContext[StateDeps[dict]], key: str, value: str) -> str:
    ctx.deps.state[key] = value
    return "remembered"


async def recall(ctx: RunContext[StateDeps[dict]], key: str) -> str:
    return tools.found(ctx.deps.state.get(key))


def build(provider):
    model_class, provider_class = CLIENTS[provider]
    model = model_class(MODELS[provider], provider=provider_class(api_key=API_KEY))
    sub_agent = Agent(model, tools=tools.FREE)

    async def helper(ctx: RunContext[StateDeps[dict]], request: str) -> str:
        return (await sub_agent.run(request, usage=ctx.usage)).output

    return Agent(
        model,
        instructions="Follow the script.",
        deps_type=StateDeps[dict],
        tools=[*tools.FREE, Tool(tools.guarded, requires_approval=True), remember, recall, helper],
    )


agent = build("responses")
on_chat = build("chat")
on_gemini = build("gemini")
typed = Agent(agent.model, output_type=tools.Verdict)


# The suite uses nothing below. It is the model of the agents in tests/adapters/.


def entries(messages):
    for part in (part for message in messages for part in message.parts):
        if part.part_kind == "user-prompt":
            for it in [part.content] if isinstance(part.content, str) else part.content:
                yield (
                    script.file(it.media_type, it.data) if isinstance(it, BinaryContent) else script.user(it)
                )
        elif part.part_kind == "text":
            yield script.assistant(part.content)
        elif part.part_kind == "tool-call":
            yield script.call(part.tool_call_id, part.tool_name, part.args_as_dict())
        elif part.part_kind == "tool-return":
            yield script.result(part.tool_call_id, part.model_response_str())


@dataclass
class Reply(StreamedResponse):
    prompt: list
    model_name = "scripted"
    provider_name = provider_url = None
    timestamp = datetime.now(UTC)

    async def _get_event_iterator(self):
        parts, parameters = self._parts_manager, self.model_request_parameters
        async with aclosing(
            script.play(self.prompt, [it.name for it in parameters.function_tools])
        ) as pieces:
            async for piece in pieces:
                if isinstance(piece, script.Output):
                    piece = script.Call(f"call_{uuid4().hex}", parameters.output_tools[0].name, piece.value)
                match piece:
                    case script.Think():
                        for event in parts.handle_thinking_delta(vendor_part_id="think", content=piece.text):
                            yield event
                    case script.Say():
                        for event in parts.handle_text_delta(vendor_part_id="say", content=piece.text):
                            yield event
                    case script.Usage(given, made):
                        self._usage = RequestUsage(input_tokens=given, output_tokens=made)
                    case script.Call(id, name, args):
                        yield parts.handle_tool_call_part(
                            vendor_part_id=id, tool_name=name, args=json.dumps(args), tool_call_id=id
                        )


class Scripted(Model):
    model_name = system = "scripted"

    async def request(self, *_):
        raise NotImplementedError

    @asynccontextmanager
    async def request_stream(self, messages, settings, parameters, run_context=None):
        yield Reply(parameters, list(entries(messages)))
