"""Agents for what the conformance kit does not reach."""

import asyncio
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from fastmcp.client.transports import StdioTransport
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    AgentRunResult,
    ApprovalRequired,
    BinaryContent,
    CallDeferred,
    CustomEvent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    RequestUsage,
    RunContext,
    TextPart,
    Tool,
    UsageLimits,
)
from pydantic_ai.agent import WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, ProcessHistory
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models import infer_model
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.ui import StateDeps

from runcontrol_server.adapters.pydantic_ai import host
from runcontrol_server.agent import current_run
from tests.conformance import tools
from tests.providers import MODELS, PNG

CHAT = infer_model(f"openai-chat:{MODELS['chat']}")
CLAUDE = infer_model(f"anthropic:{MODELS['anthropic']}")
GUARDED = Tool(tools.guarded, requires_approval=True)


async def hang():
    current_run().emit("hanging")
    await asyncio.Event().wait()


def worker() -> int:
    return os.getpid()


def list_files(fail: bool) -> str:
    name = os.fsdecode(b"report-\xe9.txt")
    if fail:
        raise ModelRetry(f"Cannot read {name}")
    return name


_ORDINARY = [GUARDED, tools.echo, worker, list_files]
on_chat = Agent(CHAT, tools=_ORDINARY)
on_anthropic = Agent(CLAUDE, tools=_ORDINARY)
on_gemini = Agent(f"google:{MODELS['gemini']}", tools=_ORDINARY)
on_responses = Agent(f"openai-responses:{MODELS['responses']}", tools=_ORDINARY)
unmetered = Agent(CHAT, model_settings={"extra_body": {"stream_options": {"include_usage": False}}})


@dataclass(kw_only=True)
class ProgressEvent(CustomEvent):
    done: int


async def pay(ctx: RunContext, path: str, amount: int) -> str:
    if amount > 10 and not ctx.tool_call_approved:
        raise ApprovalRequired(metadata={"why": "large"})
    await ctx.emit(ProgressEvent(done=amount))
    return await tools.note(path, str(amount))


async def later() -> str:
    raise CallDeferred


async def picky() -> str:
    raise ModelRetry("Try another way.")


async def photo() -> BinaryContent:
    return BinaryContent(PNG, media_type="image/png")


async def ask_directly() -> str:
    messages = [ModelRequest.user_text_prompt("Decide.")]
    async with model_request_stream(CHAT, messages) as stream:
        async for _ in stream:
            pass
    return (await model_request(CHAT, messages)).text


async def read_metadata(ctx: RunContext) -> dict:
    return ctx.metadata


dynamic = Agent(
    CHAT, tools=[pay, later, picky, photo, ask_directly, read_metadata, tools.hang], metadata={"team": "eu"}
)
finishing = Agent(CHAT, output_type=[str, tools.note, tools.hang, picky])

delegating = Agent(CHAT)
_clerk = Agent(CHAT, name="clerk", tools=[GUARDED, tools.echo])
_MAY_PAUSE = [str, DeferredToolRequests]


@delegating.tool_plain
async def delegate(request: str) -> str:
    return (await _clerk.run(request)).output


@delegating.tool_plain
async def delegate_and_ignore(request: str):
    return (await _clerk.run(request, output_type=_MAY_PAUSE)).output


@delegating.tool
async def delegate_and_ask(ctx: RunContext, request: str) -> str:
    if ctx.tool_call_approved:
        paused = ctx.tool_call_metadata
        history = ModelMessagesTypeAdapter.validate_json(paused["messages"])
        approved = DeferredToolResults(approvals={paused["id"]: True})
        return (await _clerk.run(message_history=history, deferred_tool_results=approved)).output
    result = await _clerk.run(request, output_type=_MAY_PAUSE)
    (call,) = result.output.approvals
    raise ApprovalRequired({"messages": result.all_messages_json().decode(), "id": call.tool_call_id})


def list_parts(messages, info):
    kinds = [part.part_kind for message in messages for part in message.parts]
    return ModelResponse([TextPart(" ".join(kinds))])


unstreamed = Agent(FunctionModel(list_parts), system_prompt="Be brief.")
garbling = Agent(FunctionModel(lambda messages, _: ModelResponse([TextPart(f"{len(messages)} \ud83d")])))


def billed_by(provider, model):
    """For providers that the stand-in does not speak."""
    usage = RequestUsage(input_tokens=1000, output_tokens=100)
    response = ModelResponse([TextPart("ok")], usage=usage, provider_name=provider)
    return Agent(FunctionModel(lambda *_: response, model_name=model))


on_bedrock = billed_by("bedrock", "us.amazon.nova-pro-v1:0")
on_groq = billed_by("groq", "llama-3.3-70b-versatile")

_validated = Agent(CHAT, tools=[GUARDED])
_validated.output_validator(lambda text: text.upper())
validated = WrapperAgent(_validated)


class Redact(AbstractCapability):
    async def after_model_request(self, ctx, *, request_context, response):
        if response.text == "refused by a capability":
            raise ValueError
        if "secret" in (response.text or ""):
            return replace(response, parts=[TextPart("[removed]")])
        return response


guarded = Agent(CHAT, capabilities=[Redact()], tools=[tools.echo])


@guarded.output_validator
async def refuse(ctx: RunContext, text: str) -> str:
    if text == "refused by a validator":
        raise ValueError
    if text == "It is 41.":
        raise ModelRetry("Count again.")
    if text == "first":
        ctx.enqueue("Go on.")
    if text == "hang":
        await hang()
    return text


class Screen(AbstractCapability):
    async def wrap_run(self, ctx, *, handler):
        return AgentRunResult("No.") if ctx.prompt == "answer" else await handler()

    async def before_model_request(self, ctx, request_context):
        if ctx.prompt == "raise":
            raise ValueError
        if ctx.prompt == "hang":
            await hang()
        return request_context


screened = Agent(CHAT, capabilities=[Screen()])


def summarise(messages):
    """Folds the first turn into the second's message, in place."""
    if len(messages) < 5:
        return messages
    messages[2].parts[0].content = f"{messages[0].parts[0].content}+{messages[2].parts[0].content}"
    return messages[2:]


compacting = Agent(CHAT, capabilities=[ProcessHistory(summarise)])


class Cart(BaseModel):
    items: list[str] = []
    paid: bool | int = False


shop = Agent(CHAT, deps_type=StateDeps[Cart], system_prompt="Sell.")


@shop.tool
async def add(ctx: RunContext[StateDeps[Cart]], item: str) -> int:
    ctx.deps.state.items.append(item)
    return len(ctx.deps.state.items)


@shop.tool
async def check_out(ctx: RunContext[StateDeps[Cart]]) -> None:
    ctx.deps.state.paid = True


counting = Agent(FunctionModel(list_parts), deps_type=StateDeps[Cart], system_prompt="Count.")
_needy = Agent(CHAT, deps_type=str)


@_needy.tool
async def whoami(ctx: RunContext[str]) -> list:
    return [ctx.deps, ctx.metadata]


supplied = host(
    _needy,
    deps=lambda run: run.user_id,
    usage_limits=UsageLimits(request_limit=2),
    metadata=lambda ctx: {"for": ctx.deps},
)

_transport = StdioTransport(sys.executable, [str(Path(__file__).parents[1] / "mcp_server.py")])
with_mcp = Agent(CHAT, toolsets=[MCPToolset(_transport, init_timeout=120)])
