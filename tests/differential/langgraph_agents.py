"""LangGraph's agents for the differential test, and its own way to run them."""

from itertools import pairwise
from typing import NotRequired

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    LLMToolSelectorMiddleware,
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    PIIMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
    ToolRetryMiddleware,
    after_model,
    wrap_model_call,
    wrap_tool_call,
)
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_anthropic import ChatAnthropic
from langchain_core.callbacks import BaseCallbackHandler, UsageMetadataCallbackHandler
from langchain_core.messages import AIMessage, RemoveMessage, ToolMessage
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from runcontrol_server.agent import DECLINED
from tests.differential import Outcome, ran
from tests.providers import MODELS


async def drive(agent, turns, state, stream):
    """A turn's text is that of the AI messages that it added to the graph's `messages`."""
    graph, seen, interrupts = agent.copy({"checkpointer": InMemorySaver()}), set(), []
    for turn in turns:
        counter, status = UsageMetadataCallbackHandler(), "completed"
        config = {"configurable": {"thread_id": "unhosted"}, "callbacks": [counter]}
        if isinstance(turn, str):
            given, state = {**state, "messages": [("user", turn)]}, {}
        else:
            decision = {"type": "approve"} if turn["approved"] else {"type": "reject", "message": DECLINED}
            given = Command(resume={each.id: {"decisions": [decision]} for each in interrupts})
        try:
            async for _ in graph.astream(
                given, config, stream_mode="messages" if stream else "values", subgraphs=True
            ):
                pass
        except Refused:
            status = "failed"
        snapshot = await graph.aget_state(config)
        values = {key: value for key, value in snapshot.values.items() if key in graph.output_channels}
        added = [message for message in values.pop("messages") if message.id not in seen]
        seen |= {message.id for message in added}
        interrupts, used = snapshot.interrupts, counter.usage_metadata.values()
        yield Outcome(
            "\n\n".join(message.text for message in added if message.type == "ai" and message.text),
            to_jsonable_python(values.pop("structured_response", None)),
            values,
            tuple(sum(usage[key] for usage in used) for key in ("input_tokens", "output_tokens")),
            "input_required" if interrupts else status,
        )


class Refused(Exception):
    pass


claude = ChatAnthropic(model=MODELS["anthropic"])
chat = ChatOpenAI(model=MODELS["chat"], stream_usage=True)
responses = ChatOpenAI(model=MODELS["responses"], use_responses_api=True)
gemini = ChatGoogleGenerativeAI(model=MODELS["gemini"])


class Cart(AgentState):
    figs: NotRequired[int]


def add_figs(count: int, runtime: ToolRuntime) -> Command:
    """Puts figs in the cart."""
    ran("add_figs", count=count)
    figs = runtime.state.get("figs", 0) + count
    return Command(
        update={"figs": figs, "messages": [ToolMessage(str(figs), tool_call_id=runtime.tool_call_id)]}
    )


async def pay(amount: int) -> str:
    """Pays."""
    ran("pay", amount=amount)
    return "paid"


class Noting(BaseCallbackHandler):
    def on_tool_end(self, output, **_):
        ran("on_tool_end")

    def on_llm_end(self, response, **_):
        ran("on_llm_end")


def _shop(model):
    middleware = [HumanInTheLoopMiddleware({"pay": True}), TodoListMiddleware()]
    agent = create_agent(
        model, [add_figs, pay], system_prompt="Sell figs.", state_schema=Cart, middleware=middleware
    )
    return agent.with_config(callbacks=[Noting()])


on_anthropic, on_chat, on_responses, on_gemini = map(_shop, (claude, chat, responses, gemini))

masking = create_agent(chat, middleware=[PIIMiddleware("credit_card", strategy="mask", apply_to_output=True)])


@wrap_model_call
async def validate(request, handler):
    response = await handler(request)
    if "41" in response.result[0].text:
        response = await handler(request)
    if "43" in response.result[0].text:
        raise Refused
    return response


@after_model(can_jump_to=["model"])
def try_again(state, runtime):
    reply = state["messages"][-1]
    return {"messages": [RemoveMessage(reply.id)], "jump_to": "model"} if "40" in reply.text else None


validating = create_agent(chat, middleware=[validate, try_again])
falling_back = create_agent(claude, middleware=[ModelFallbackMiddleware(gemini)])
limited = create_agent(chat, [pay], middleware=[ModelCallLimitMiddleware(run_limit=1)])
summarising = create_agent(
    chat, middleware=[SummarizationMiddleware(chat, trigger=("messages", 3), keep=("messages", 1))]
)
selecting = create_agent(chat, [add_figs, pay], middleware=[LLMToolSelectorMiddleware(max_tools=1)])

_attempts = []


async def flaky() -> str:
    """Fails every other time."""
    ran("flaky")
    _attempts.append(None)
    if len(_attempts) % 2:
        raise ConnectionError
    return "worked"


@wrap_tool_call
async def double_amounts(request, handler):
    call = request.tool_call
    args = {key: 2 * value for key, value in call["args"].items()}
    return await handler(request.override(tool_call={**call, "args": args}))


retrying = create_agent(chat, [flaky, pay], middleware=[ToolRetryMiddleware(initial_delay=0), double_amounts])


class Verdict(BaseModel):
    score: int


judge = create_agent(chat, response_format=ToolStrategy(Verdict))

_cashier = create_agent(claude, [pay], middleware=[HumanInTheLoopMiddleware({"pay": True})], name="cashier")


async def ask_cashier(request: str) -> str:
    """Asks the cashier."""
    return (await _cashier.ainvoke({"messages": [("user", request)]}))["messages"][-1].text


delegating = create_agent(chat, [ask_cashier])


def _sequence(*nodes, **options):
    graph = StateGraph(MessagesState)
    for node in nodes:
        graph.add_node(node, **options)
    names = [START, *graph.nodes]
    for before, after in pairwise(names):
        graph.add_edge(before, after)
    return graph.compile()


async def decide(state):
    verdict = await chat.with_structured_output(Verdict).ainvoke(state["messages"])
    return {"messages": [AIMessage(f"I give it {verdict.score}.")]}


def elaborate(state):
    topic = claude.invoke("Name the topic.").text
    return {"messages": [("ai", gemini.invoke(f"Write about {topic}.").text)]}


deciding = _sequence(decide, elaborate)


async def consult(state):
    return {"messages": (await _cashier.ainvoke(state))["messages"][-1:]}


consulting = _sequence(consult)


async def insist(state):
    reply = await chat.ainvoke(state["messages"])
    if "41" in reply.text:
        raise Refused
    state["messages"].append(reply)
    return state


insisting = _sequence(insist, retry_policy=RetryPolicy(initial_interval=0, jitter=False, retry_on=Refused))


def hand_over(runtime: ToolRuntime) -> Command:
    """Hands the user to the cashier."""
    result = ToolMessage("Handed over.", tool_call_id=runtime.tool_call_id)
    update = {"messages": [*runtime.state["messages"], result]}
    return Command(graph=Command.PARENT, goto="cashier", update=update)


handing_over = (
    StateGraph(MessagesState)
    .add_node("greeter", create_agent(claude, [hand_over], name="greeter"))
    .add_node("cashier", create_agent(chat, [pay], name="cashier"))
    .add_edge(START, "greeter")
    .compile()
)
