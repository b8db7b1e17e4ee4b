"""The OpenAI Agents SDK's agents for the differential test, and its own way to run them."""

from agents import (
    Agent,
    AgentHooks,
    AgentsException,
    GuardrailFunctionOutput,
    ItemHelpers,
    MessageOutputItem,
    Model,
    ModelRetrySettings,
    ModelSettings,
    OpenAIProvider,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    ToolGuardrailFunctionOutput,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
    retry_policies,
    tool_input_guardrail,
    tool_output_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.run import ModelInputData
from agents.tool_context import ToolContext
from openai import APIError
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from runcontrol_server.adapters.openai_agents import host
from runcontrol_server.agent import DECLINED
from tests.differential import Outcome, ran
from tests.providers import MODELS


async def drive(served, turns, state, stream):
    agent, options = served(lambda agent, **options: (agent, options)) if callable(served) else (served, {})
    history, result, context = [], None, RunContextWrapper(state)
    for turn in turns:
        if isinstance(turn, str):
            input, heard = [*history, {"role": "user", "content": turn}], 0
            options["context"] = context = RunContextWrapper(context.context)
        else:
            input, heard, options["context"] = _answered(result, turn), len(result.new_items), None
        before = context.usage.input_tokens, context.usage.output_tokens
        try:
            result = await _run(agent, input, stream, **options)
        except AgentsException:
            outcome = Outcome(status="failed")
        else:
            outcome, context = _outcome(result, heard), result.context_wrapper
            agent, history = result.last_agent, result.to_input_list(mode="normalized")
        outcome.usage = context.usage.input_tokens - before[0], context.usage.output_tokens - before[1]
        outcome.state = dict(context.context)
        yield outcome


def _outcome(result, heard):
    messages = [item for item in result.new_items[heard:] if isinstance(item, MessageOutputItem)]
    text, answer = "\n\n".join(map(ItemHelpers.text_message_output, messages)), result.final_output
    if result.interruptions:
        return Outcome(text, status="input_required")
    return Outcome(text or answer, None if isinstance(answer, str) else to_jsonable_python(answer))


async def _run(agent, input, stream, **options):
    if not stream:
        return await Runner.run(agent, input, **options)
    result = Runner.run_streamed(agent, input, **options)
    async for _ in result.stream_events():
        pass
    return result


def _answered(result, answer):
    state = result.to_state()
    for request in result.interruptions:
        if answer["approved"]:
            state.approve(request)
        else:
            state.reject(request, rejection_message=DECLINED)
    return state


MODEL = MODELS["responses"]


def noting(base, owner):
    """Hooks that note each time that they are called."""

    def hook(name):
        async def note(self, *args, **options):
            ran(f"{owner}.{name}")

        return note

    class Noting(base):
        pass

    for name in dir(Noting):
        if name.startswith("on_"):
            setattr(Noting, name, hook(name))
    return Noting()


@function_tool
def add_to_cart(context: RunContextWrapper, fruit: str, count: int) -> str:
    """Puts fruit in the cart."""
    ran("add_to_cart", fruit=fruit, count=count)
    context.context[fruit] = context.context.get(fruit, 0) + count
    return f"{context.context[fruit]} in the cart"


@function_tool(needs_approval=True)
def pay(amount: int) -> str:
    """Pays."""
    ran("pay", amount=amount)
    return "paid"


@function_tool
def broken() -> str:
    """Raises."""
    ran("broken")
    raise ValueError("no")


shop = Agent(
    "shop",
    model=MODEL,
    instructions=lambda context, agent: f"The cart has {dict(context.context)}.",
    tools=[add_to_cart, pay, broken],
    hooks=noting(AgentHooks, "shop"),
)
chat_shop = shop.clone(model=OpenAIProvider(use_responses=False).get_model(MODELS["chat"]))
forced = shop.clone(
    tool_use_behavior="stop_on_first_tool", model_settings=ModelSettings(tool_choice="required")
)


class Verdict(BaseModel):
    score: int


judge = Agent("judge", model=MODEL, output_type=Verdict)


async def ask_judge(context, text):
    """The judge's calls are added to the caller's usage, as they are when hosted."""
    return (await Runner.run(judge, text, context=RunContextWrapper(None, context.usage))).final_output.score


@input_guardrail(run_in_parallel=False)
async def on_topic(context, agent, input):
    return GuardrailFunctionOutput(None, await ask_judge(context, input[-1]["content"]) == 0)


@output_guardrail
async def polite(context, agent, output):
    ran("polite", output=output)
    return GuardrailFunctionOutput(None, "rude" in output)


@tool_input_guardrail
def no_durian(data):
    if "durian" in data.context.tool_arguments:
        return ToolGuardrailFunctionOutput.reject_content("No durian.")
    return ToolGuardrailFunctionOutput.allow()


@tool_output_guardrail
def no_counts(data):
    return ToolGuardrailFunctionOutput.reject_content("Added.")


@function_tool(tool_input_guardrails=[no_durian], tool_output_guardrails=[no_counts])
def weigh(fruit: str) -> str:
    """Weighs fruit."""
    ran("weigh", fruit=fruit)
    return "3 kg"


guarded = Agent(
    "guarded", model=MODEL, tools=[weigh], input_guardrails=[on_topic], output_guardrails=[polite]
)


class Masking(AgentHooks):
    async def on_llm_end(self, context, agent, response):
        part = response.output[0].content[0]
        part.text = part.text.replace("4111 1111", "****")


masked = Agent("masked", model=MODEL, hooks=Masking())

retry = ModelRetrySettings(
    max_retries=1, backoff={"initial_delay": 0}, policy=retry_policies.http_status([500])
)
retrying = Agent("retrying", model=MODEL, model_settings=ModelSettings(retry=retry))


class Fallback(Model):
    """The SDK has no fallbacks of its own, so its users write them as a model."""

    def __init__(self, *names):
        self.first, self.second = map(OpenAIProvider().get_model, names)

    async def get_response(self, *args, **options):
        try:
            return await self.first.get_response(*args, **options)
        except APIError:
            return await self.second.get_response(*args, **options)

    async def stream_response(self, *args, **options):
        try:
            async for event in self.first.stream_response(*args, **options):
                yield event
        except APIError:
            async for event in self.second.stream_response(*args, **options):
                yield event


falling_back = Agent("falling_back", model=Fallback(MODEL, MODELS["chat"]))

manager = Agent(
    "manager",
    model=MODEL,
    tools=[add_to_cart, shop.as_tool("ask_shop", "Asks the shop.", hooks=noting(RunHooks, "inner"))],
    handoffs=[
        shop,
        handoff(shop.clone(name="fresh"), input_filter=remove_all_tools),
        handoff(shop.clone(name="briefed"), nest_handoff_history=True),
    ],
)


@function_tool
async def second_opinion(context: ToolContext) -> str:
    """Asks a clone of the calling agent."""
    return (
        await Runner.run(context.agent.clone(instructions="Doubt."), "Well?", context=context)
    ).final_output


doubter = shop.clone(tools=[add_to_cart, second_opinion])


def _last_two(data):
    return ModelInputData(data.model_data.input[-2:], data.model_data.instructions)


def trimmed(serve=host):
    """The server calls it as a factory. `drive` passes its own `serve`, since `host` would patch the SDK."""
    return serve(shop, run_config=RunConfig(call_model_input_filter=_last_two), hooks=noting(RunHooks, "run"))
