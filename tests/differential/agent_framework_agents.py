"""Agent Framework's agents for the differential test, and its own way to run them."""

import copy
from itertools import groupby
from unittest.mock import patch

from agent_framework import (
    Agent,
    AgentLoopMiddleware,
    AgentResponse,
    AgentResponseUpdate,
    ChatResponse,
    CompactionProvider,
    ContextProvider,
    FunctionInvocationContext,
    InMemoryHistoryProvider,
    Message,
    MiddlewareTermination,
    RunContext,
    SummarizationStrategy,
    ToolApprovalMiddleware,
    agent_middleware,
    chat_middleware,
    function_middleware,
    step,
    tool,
    workflow,
)
from agent_framework.anthropic import AnthropicClient
from agent_framework.exceptions import ChatClientException
from agent_framework.openai import OpenAIChatCompletionClient
from agent_framework.orchestrations import GroupChatBuilder, SequentialBuilder
from pydantic import BaseModel

from tests.differential import Outcome, ran
from tests.providers import API_KEY, MODELS


async def drive(target, turns, state, stream):
    """A response's usage leaves out retries and private calls, so the providers' own reports are added up."""
    target = target if hasattr(target, "run") else target()
    run_turn = _agent_turns(target, state) if isinstance(target, Agent) else _workflow_turns(target)
    for turn in turns:
        parse = OpenAIChatCompletionClient._parse_usage_from_openai
        with patch.object(
            OpenAIChatCompletionClient, parse.__name__, autospec=True, side_effect=parse
        ) as spy:
            try:
                outcome = await run_turn(turn, stream)
            except PermissionError:
                outcome = Outcome(status="failed")
        if reports := [call.args[1] for call in spy.call_args_list]:
            outcome.usage = tuple(
                map(sum, zip(*((r.prompt_tokens, r.completion_tokens) for r in reports), strict=True))
            )
        yield outcome


def _agent_turns(agent, state):
    session, requests = agent.create_session(), []
    session.state.update(state)

    async def run_turn(turn, stream):
        if not isinstance(turn, str):
            turn = Message(
                "user", [request.to_function_approval_response(turn["approved"]) for request in requests]
            )
        started = agent.run(turn, session=session, stream=stream)
        response = await (started.get_final_response() if stream else started) or AgentResponse()
        requests[:] = response.user_input_requests
        usage = response.usage_details or {}
        return Outcome(
            "\n\n".join(_texts(response)),
            response.value and response.value.model_dump(),
            {key: copy.copy(value) for key, value in session.state.items() if key.startswith("cart_")},
            (usage.get("input_token_count", 0), usage.get("output_token_count", 0)),
            "input_required" if requests else "completed",
        )

    return run_turn


def _workflow_turns(flow):
    requests = []

    async def run_turn(turn, stream):
        given = {"message": turn} if isinstance(turn, str) else {"responses": dict.fromkeys(requests, turn)}
        started = flow.run(**given, stream=stream)
        result = await (started.get_final_response() if stream else started)
        requests[:] = [event.request_id for event in result.get_request_info_events()]
        texts = []
        for kind, outputs in groupby(result.get_outputs(), type):
            if kind is AgentResponseUpdate:
                outputs = [AgentResponse.from_updates(list(outputs))]
            texts += (text for output in outputs for text in ([output] if kind is str else _texts(output)))
        return Outcome("\n\n".join(texts), status="input_required" if requests else "completed")

    return run_turn


def _texts(response):
    return [message.text for message in response.messages if message.role == "assistant" and message.text]


model = OpenAIChatCompletionClient(model=MODELS["chat"], api_key=API_KEY)


async def add_to_cart(fruit: str, count: int, context: FunctionInvocationContext) -> str:
    """Puts fruit in the cart."""
    ran("add_to_cart", fruit=fruit, count=count)
    state, key = context.session.state, f"cart_{fruit}"
    state[key] = state.get(key, 0) + count
    return f"{state[key]} in the cart"


def look_up(word: str) -> str:
    """Explains a word."""
    ran("look_up", word=word)
    if word == "error":
        raise LookupError(word)
    return f"{word} is a word"


@tool(approval_mode="always_require")
def pay(amount: int) -> str:
    """Pays."""
    ran("pay", amount=amount)
    return "paid"


claude = AnthropicClient(model=MODELS["anthropic"], api_key=API_KEY)
shop = Agent(claude, "Sell fruit.", tools=[add_to_cart, pay])
one_by_one = Agent(model, tools=[pay, look_up], middleware=[ToolApprovalMiddleware()])
plain = Agent(model, tools=[look_up])


class Verdict(BaseModel):
    score: int


judge = Agent(model, default_options={"response_format": Verdict})


async def after(context, call_next, change):
    await call_next()
    if context.stream:
        context.stream_result_transforms.append(change)
    else:
        context.result = change(context.result)


def masked(response):
    ran("mask")
    for message in response.messages:
        for content in message.contents:
            content.text = content.text and content.text.replace("4111 1111", "****")
    return response


@chat_middleware
async def mask_replies(context, call_next):
    await after(context, call_next, masked)


@agent_middleware
async def guard(context, call_next):
    def checked(response):
        if "forbidden" in response.text:
            raise PermissionError
        return AgentResponse(messages=[Message("assistant", [response.text.upper()])])

    await after(context, call_next, checked)


@function_middleware
async def police(context, call_next):
    if context.arguments["word"] == "stop":
        context.result = "stopped"
        raise MiddlewareTermination
    await call_next()
    context.result = "censored"


masking = Agent(model, tools=[look_up], middleware=[mask_replies])
masking_client = Agent(
    OpenAIChatCompletionClient(model=MODELS["chat"], api_key=API_KEY, middleware=[mask_replies, police]),
    tools=[look_up],
)
guarded = Agent(model, middleware=[guard])


@agent_middleware
async def until_right(context, call_next):
    await call_next()
    if "41" in context.result.text:
        await call_next()


@chat_middleware
async def until_right_or_elsewhere(context, call_next):
    try:
        await call_next()
    except ChatClientException:
        context.options = {**context.options, "model": "gpt-4o"}
        await call_next()
    if isinstance(context.result, ChatResponse) and "41" in context.result.text:
        await call_next()


retrying = Agent(model, middleware=[until_right])
falling_back = Agent(model, middleware=[until_right_or_elsewhere])
looping = Agent(
    model,
    middleware=[
        AgentLoopMiddleware(lambda last_result, **_: "41" in last_result.text, return_final_only=True)
    ],
)
delegating = Agent(model, tools=[Agent(model, name="clerk", tools=[look_up]).as_tool()])


class Topic(ContextProvider):
    async def before_run(self, *, agent, session, context, state):
        reply = await model.get_response([Message("user", ["Name the topic."])], options={"tools": [look_up]})
        context.extend_instructions(
            self.source_id, f"The topic is {reply.text}, and was {state.get('topic')}."
        )
        state["topic"] = reply.text


private = Agent(model, context_providers=[Topic("topic")])
summarising = Agent(
    model,
    context_providers=[
        InMemoryHistoryProvider(skip_excluded=True),
        CompactionProvider(after_strategy=SummarizationStrategy(client=model, target_count=1, threshold=0)),
    ],
)
summarising_prompts = Agent(
    model, compaction_strategy=SummarizationStrategy(client=model, target_count=1, threshold=1)
)


def sequence():
    writer = Agent(model, "Write.", name="writer", tools=[look_up])
    return SequentialBuilder(participants=[writer, Agent(model, "Edit.", name="editor")]).build()


def group_chat():
    speakers = [Agent(model, f"Be {name}.", name=name) for name in ("first", "second")]
    chair = Agent(model, "Choose who speaks.", name="chair")
    return GroupChatBuilder(participants=speakers, orchestrator_agent=chair, max_rounds=3).build()


@step
async def draft(topic: str) -> str:
    return (await plain.run(topic)).text


@workflow
async def _reviewed(topic: str, ctx: RunContext) -> str:
    text = await draft(topic)
    review = await ctx.request_info(text, dict)
    return f"{text} {review['note']}"


def reviewed():
    return _reviewed.build()
