"""Agents whose position is more than their messages."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from fastmcp.client.transports import StdioTransport
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
    UsageLimits,
)
from pydantic_ai.capabilities import AbstractCapability, Capability
from pydantic_ai.mcp import MCPToolset

from runcontrol_server.adapters.pydantic_ai import host
from runcontrol_server.agent import current_run, read_only, safe_to_repeat
from tests.adapters.disturbing import constant, lingering
from tests.adapters.pydantic_ai.agents import CHAT, GUARDED, Cart, pay, picky
from tests.conformance import tools
from tests.providers import MODELS, PNG


class Receipt(BaseModel):
    total: int


@dataclass
class Visit:
    state: Cart
    seen: set[int] = field(default_factory=set)


async def buy(ctx: RunContext[Visit], path: str) -> Receipt:
    await tools.note(path, "bought")
    ctx.deps.state.items.append("tea")
    ctx.deps.seen.add(7)
    ctx.enqueue("Mention the offer.", priority="when_idle")
    return Receipt(total=3)


async def snap() -> ToolReturn:
    return ToolReturn("snapped", content=["The shelf:", BinaryContent(PNG, media_type="image/png")])


async def tell(ctx: RunContext[Visit]) -> str:
    counts = ctx.run_step, ctx.usage.requests, ctx.usage.tool_calls
    return f"{ctx.prompt} {ctx.deps.state.items} {ctx.deps.seen} {counts}"


class Totals(AbstractCapability):
    async def wrap_tool_execute(self, ctx, *, call, tool_def, args, handler):
        result = await handler(args)
        return f"total {result.total}" if call.tool_name == "buy" else result


def shopper(model):
    own = [buy, snap, tell, picky, pay, GUARDED, tools.look_for_file]
    return Agent(model, deps_type=Visit, tools=own, capabilities=[Totals()], instructions="Shop.")


shopper_on_chat = shopper(CHAT)
shopper_on_anthropic = shopper(f"anthropic:{MODELS['anthropic']}")
shopper_on_gemini = shopper(f"google:{MODELS['gemini']}")
shopper_on_responses = shopper(f"openai-responses:{MODELS['responses']}")

judging = Agent(CHAT, output_type=tools.Verdict, tools=[tools.look_for_file], retries=2)


@judging.output_validator
async def high_enough(ctx: RunContext, verdict: tools.Verdict) -> tools.Verdict:
    if verdict.score < 5:
        raise ModelRetry("Too low.")
    return tools.Verdict(answer=f"retry {ctx.retry}", score=verdict.score)


judging_at_length = lingering(host(judging))
proofreading = Agent(CHAT)


@proofreading.output_validator
async def proofread(text: str) -> str:
    if text.startswith("/"):
        await current_run().call(tools.look_for_file, path=text)
        raise ModelRetry("That is a path.")
    return text


signing = Agent(CHAT, output_type=tools.note, tools=[tools.look_for_file])
_inner = Agent(CHAT, name="inner", tools=[tools.note, tools.look_for_file])
researching = Agent(CHAT, tools=[tools.note, tools.look_for_file])


@safe_to_repeat
@researching.tool
async def research(ctx: RunContext, request: str) -> str:
    return (await _inner.run(request, usage=ctx.usage)).output


rationed = host(researching, usage_limits=UsageLimits(request_limit=4, tool_calls_limit=4))


marked = Agent(
    CHAT,
    output_type=read_only(constant("output")),
    tools=[constant("plain"), read_only(Tool(constant("above")))],
    toolsets=[FunctionToolset([safe_to_repeat(constant("plain"))]).prefixed("other")],
)
_transport = StdioTransport(sys.executable, [str(Path(__file__).parents[1] / "hinting_mcp_server.py")])
hinted = Agent(CHAT, toolsets=[MCPToolset(_transport, init_timeout=120)])


async def settle(ctx: RunContext, args: dict) -> str:
    await ctx.submit_output("final_result", args)
    return "settled"


submitting = Agent(CHAT, output_type=Receipt, tools=[settle, tools.look_for_file], end_strategy="exhaustive")
submitting_to_a_function = Agent(
    CHAT, output_type=tools.note, tools=[settle, tools.look_for_file], end_strategy="exhaustive"
)


def open_refunds(ctx: RunContext) -> bool:
    return ctx.load_capability("refunds")


_refunds = Capability(id="refunds", description="Refunds.", tools=[constant("refund")], defer_loading=True)
loading = Agent(CHAT, tools=[open_refunds, tools.look_for_file], capabilities=[_refunds])
