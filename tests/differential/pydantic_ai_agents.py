"""Pydantic AI's agents for the differential test, and its own way to run them."""

import os
from dataclasses import replace

from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRequest,
    ModelResponse,
    ModelRetry,
    NativeOutput,
    RunContext,
    RunUsage,
    TextOutput,
    TextPart,
    ToolDenied,
)
from pydantic_ai.capabilities import Hooks, ModelFallback, ProcessHistory
from pydantic_ai.exceptions import AgentRunError, SkipModelRequest
from pydantic_ai.models import infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.ui import StateDeps
from pydantic_core import to_jsonable_python

from runcontrol_server.agent import DECLINED
from tests.differential import Outcome, ran
from tests.providers import MODELS


async def drive(agent, turns, state, stream):
    async def read_events(_, events):
        async for _ in events:
            pass

    history, deps, output = [], StateDeps(state), None
    for turn in turns:
        spent = RunUsage()
        if isinstance(turn, str):
            given = {"user_prompt": turn}
        else:
            verdict = turn["approved"] or ToolDenied(DECLINED)
            approvals = {call.tool_call_id: verdict for call in output.approvals}
            given = {"deferred_tool_results": DeferredToolResults(approvals=approvals)}
        handler = read_events if stream else None
        try:
            result = await agent.run(
                **given, message_history=history, deps=deps, usage=spent, event_stream_handler=handler
            )
        except AgentRunError:
            ending = {"status": "failed"}
        else:
            history, output = result.all_messages(), result.output
            ending = _ending(result)
        yield Outcome(**ending, state=dict(deps.state), usage=(spent.input_tokens, spent.output_tokens))


def _ending(result):
    output = result.output
    if isinstance(output, DeferredToolRequests):
        return {"status": "input_required"}
    return {
        "text": output if isinstance(output, str) else "",
        "output": None if output == result.response.text else to_jsonable_python(output),
    }


CHAT = infer_model(f"openai-chat:{MODELS['chat']}")
CLAUDE = infer_model(f"anthropic:{MODELS['anthropic']}")
GEMINI = infer_model(f"google:{MODELS['gemini']}")
RESPONSES = infer_model(f"openai-responses:{MODELS['responses']}")

shop = Agent(
    CLAUDE, instructions="Sell fruit.", deps_type=StateDeps[dict], output_type=[str, DeferredToolRequests]
)


@shop.tool
def add_to_cart(ctx: RunContext[StateDeps[dict]], fruit: str, count: int) -> str:
    """Puts fruit in the cart."""
    ran("add_to_cart", fruit=fruit, count=count)
    if count > 9:
        raise ModelRetry("That is too many.")
    ctx.deps.state[fruit] = ctx.deps.state.get(fruit, 0) + count
    return f"{ctx.deps.state[fruit]} in the cart"


@shop.tool_plain(requires_approval=True)
def pay() -> str:
    ran("pay")
    return "paid"


@shop.tool
def remind(ctx: RunContext[StateDeps[dict]]) -> str:
    ctx.enqueue("Mention the sale.")
    return "soon"


class Verdict(BaseModel):
    score: int


judge = Agent(CHAT, output_type=Verdict)
native_judge = Agent(GEMINI, output_type=NativeOutput(Verdict))


@judge.output_validator
@native_judge.output_validator
def cap_score(verdict: Verdict) -> Verdict:
    if verdict.score < 0:
        raise ModelRetry("Be kind.")
    return Verdict(score=min(verdict.score, 10))


counter = Agent(RESPONSES, system_prompt="Count.")


@counter.output_validator
def check_count(ctx: RunContext, text: str) -> str:
    ran("check_count", text=text, partial=ctx.partial_output)
    if "41" in text:
        raise ModelRetry("Count again.")
    return text.replace("1234", "****")


def split(text: str) -> list[str]:
    return text.split()


splitter = Agent(CHAT, output_type=TextOutput(split))

hooks = Hooks()


@hooks.on.before_model_request
def answer_from_cache(ctx, request_context):
    ran("before_model_request")
    if ctx.prompt == "cached":
        raise SkipModelRequest(ModelResponse([TextPart("From the cache.")]))
    return request_context


@hooks.on.after_model_request
def mask(ctx, *, request_context, response):
    if response.text == "Rude.":
        raise ModelRetry("Be polite.")
    if "4111" in (response.text or ""):
        return replace(response, parts=[TextPart("[masked]")])
    return response


@hooks.on.tool_execute
async def double(ctx, *, call, tool_def, args, handler):
    return await handler({"number": 2 * args["number"]})


hooked = Agent(CHAT, capabilities=[hooks])


@hooked.tool_plain
def square(number: int) -> int:
    ran("square", number=number)
    return number**2


def is_unsure(response: ModelResponse) -> bool:
    return response.text == "Unsure."


failing_over = Agent(FallbackModel(CHAT, CLAUDE))
second_opinion = Agent(CHAT, capabilities=[ModelFallback(CLAUDE, fallback_on=is_unsure)])

_researcher = Agent(GEMINI, tools=[square])


async def hand_over(ctx: RunContext, question: str) -> str:
    return (await _researcher.run(question, usage=ctx.usage)).output


manager = Agent(RESPONSES, tools=[hand_over])
router = Agent(CHAT, output_type=hand_over)

_summariser = Agent(CHAT, instructions="Summarise.")


async def summarise(ctx: RunContext, messages):
    if len(messages) < 5:
        return messages
    summary = await _summariser.run("Sum up.", message_history=messages[:-1], usage=ctx.usage)
    return [ModelRequest.user_text_prompt(summary.output), messages[-1]]


forgetful = Agent(CHAT, capabilities=[ProcessHistory(summarise)])

# The two sides are different processes, so this agent's requests differ.
inconstant = Agent(CHAT, instructions=lambda: f"You are process {os.getpid()}.")
