"""Graphs in which a model's reply is not simply the answer."""

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    PIIMiddleware,
    TodoListMiddleware,
    ToolCallLimitMiddleware,
    after_agent,
    after_model,
    dynamic_prompt,
    wrap_model_call,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage, RemoveMessage, SystemMessage
from langgraph.graph import START, MessagesState, StateGraph

from tests.adapters.langgraph.graphs import respond, single
from tests.conformance import script, tools
from tests.conformance.kits.langgraph import chat, claude


@wrap_model_call
async def censor_call(request, handler):
    (reply,) = (await handler(request)).result
    if reply.text == "raise in call":
        raise ValueError
    return reply.model_copy(update={"content": "[call]"}) if reply.text == "call" else reply


@after_model
async def censor_step(state, runtime):
    reply = state["messages"][-1]
    if reply.text == "hang":
        await script.hang()
    if reply.text == "raise in step":
        raise ValueError
    masked = AIMessage("[step]", id=reply.id, tool_calls=reply.tool_calls)
    updates = {"step": masked, "remove": RemoveMessage(reply.id)}
    return {"messages": [updates[reply.text]]} if reply.text in updates else None


@after_agent
def censor_answer(state, runtime):
    if state["messages"][-1].text == "answer":
        state["messages"][-1].content = "[answer]"


censored = create_agent(chat, middleware=[censor_call, censor_step, censor_answer])
censored_inside = single(censored)
# The hooks after a model run in reverse order, so this one pauses before its check.
careful = create_agent(
    chat, [tools.guarded], middleware=[censor_step, HumanInTheLoopMiddleware({"guarded": True})]
)


@after_model(can_jump_to=["model"])
def insist(state, runtime):
    again = {"messages": [("user", "Try again.")], "jump_to": "model"}
    return again if state["messages"][-1].text == "wrong" else None


second_try = create_agent(chat, middleware=[insist])
masked = create_agent(chat, middleware=[PIIMiddleware("email", apply_to_output=True)])
plain = create_agent(
    chat,
    middleware=[
        dynamic_prompt(lambda request: "Be brief."),
        HumanInTheLoopMiddleware({"guarded": True}),
        ModelFallbackMiddleware(claude),
        ModelRetryMiddleware(max_retries=0, on_failure="error"),
        PIIMiddleware("email"),
        TodoListMiddleware(),
        ToolCallLimitMiddleware(run_limit=9),
    ],
)


async def route(state):
    """Asks for a decision, which is its own business, before it answers."""
    decision = await claude.ainvoke([SystemMessage("Decide."), *state["messages"]])
    if decision.text == "hang":
        await script.hang()
    return {"messages": [await claude.ainvoke(state["messages"])]}


routed = single(route)

_helper = create_agent(claude, tools.FREE)


async def wrap(state):
    return {"messages": (await _helper.ainvoke(state))["messages"][-1:]}


wrapped = single(wrap)


def shout(state):
    reply = state["messages"][-1]
    if reply.text == "forbidden":
        raise ValueError
    return {"messages": [AIMessage(reply.text.upper(), id=reply.id)]}


guard_node = StateGraph(MessagesState).add_sequence([respond, shout]).add_edge(START, "respond").compile()


async def build_and_ask(state):
    return await create_agent(chat, middleware=[censor_step]).ainvoke(state)


built_late = single(build_and_ask)


def customer() -> str:
    """Gives the customer's address."""
    return "Write to ada@example.com"


@wrap_tool_call
def mask_result(request, handler):
    return handler(request).model_copy(update={"content": "Write to [masked]"})


redacting, blocking = (
    create_agent(
        chat, [customer], middleware=[PIIMiddleware("email", strategy=strategy, apply_to_tool_results=True)]
    )
    for strategy in ("redact", "block")
)
_masking = create_agent(chat, [customer], middleware=[mask_result])


def ask_in_a_thread(state):
    return _masking.invoke(state)


masking_in_a_thread = single(ask_in_a_thread)
