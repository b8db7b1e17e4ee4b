"""Graphs that are built by hand, for what the conformance kit's `create_agent` does not reach."""

import asyncio
import operator
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypedDict

from fastmcp.client import Client
from fastmcp.client.transports import StdioTransport
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.mcp import MCPAdapter
from langchain_core.messages import AIMessage, AnyMessage
from langchain_core.tools import tool
from langgraph.cache.memory import InMemoryCache
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.runtime import Runtime
from langgraph.types import CachePolicy, interrupt
from pydantic import BaseModel, Field

from runcontrol_server.adapters.langgraph import host
from tests.conformance import script, tools
from tests.conformance.kits.langgraph import chat, claude

ALL = [*tools.FREE, tools.guarded]


def single(node, state=MessagesState, **options):
    return StateGraph(state, **options).add_node("only", node).add_edge(START, "only").compile()


def asking(path: str, line: str) -> str:
    """Appends a line, if the answer is yes."""
    if interrupt({"question": f"{line}?"}) != "yes":
        return f"skipped {line}"
    tools._append(path, line)
    return f"wrote {line}"


reviewed = create_agent(chat, ALL, middleware=[HumanInTheLoopMiddleware({"guarded": True})], name="clerk")


direct = create_agent(chat, [tool(tools.echo, return_direct=True)])


async def delegate(request: str) -> str:
    """Asks another agent."""
    return (await reviewed.ainvoke({"messages": [("user", request)]}))["messages"][-1].text


def loop(state=MessagesState, route=tools_condition):
    async def model(state):
        bound = claude.bind_tools(state["tools"]) if state.get("tools") else claude
        return {"messages": [await bound.ainvoke(state["messages"])]}

    graph = StateGraph(state).add_node(model).add_node("tools", ToolNode([*ALL, asking, delegate]))
    return graph.add_edge(START, "model").add_conditional_edges("model", route).add_edge("tools", "model")


class WithTools(MessagesState):
    tools: list


def theirs_end(state):
    theirs = {each["name"] for each in state.get("tools", [])}
    return "tools" if {call["name"] for call in state["messages"][-1].tool_calls} - theirs else "__end__"


class Appended(TypedDict):
    messages: Annotated[list, operator.add]


by_hand = loop().compile()
appended = loop(Appended).compile()
front_end = loop(WithTools, theirs_end).compile()
stepped = loop().compile(interrupt_before=["tools"])
nested = single(reviewed)
remembering = single(loop().compile(checkpointer=True))
per_call = create_agent(
    chat,
    ALL,
    middleware=[
        HumanInTheLoopMiddleware(
            {
                "guarded": True,
                "note": {"allowed_decisions": ["approve"]},
                "echo": {"allowed_decisions": ["respond"]},
            },
            interrupt_mode="per_call",
        )
    ],
)


def two_questions(state):
    tool(tools.sleep_then_note).invoke({"path": state["messages"][-1].text, "seconds": 0})
    name, age = interrupt("Name?"), interrupt({"message": "Age?"}, response_schema=int)
    return {"messages": [{"role": "assistant", "content": f"{name} is {age}"}]}


form = single(two_questions)


class Tally(TypedDict, total=False):
    number: int
    seen: Annotated[list, operator.add]
    large: str


def count(state):
    get_stream_writer()({"counting": state["number"]})
    return {"seen": [state["number"]], "large": "x" * state["number"]}


tally = single(count, Tally)


class Branches(MessagesState):
    quick: str


async def slow(state):
    if state["messages"][-1].text == "hang":
        await script.hang()


branches = (
    StateGraph(Branches)
    .add_node("fast", lambda state: {"quick": state.get("quick", "") + "!", "messages": [AIMessage("fast")]})
    .add_node(slow)
    .add_edge(START, "fast")
    .add_edge(START, "slow")
    .compile()
)


@task
async def double(number):
    return 2 * number


@entrypoint()
async def functional(number, *, previous=None):
    return (previous or 0) + await double(number) + interrupt("Add?")


@dataclass
class Context:
    user_id: str
    tone: str = "calm"


def describe(state, runtime: Runtime[Context]):
    return {"messages": [AIMessage(f"{runtime.context.user_id} {runtime.context.tone}")]}


with_context = single(describe, context_schema=Context)


class AliasedContext(BaseModel):
    user_id: str = Field("", alias="userId")
    tone: str = "calm"


aliased = single(describe, context_schema=AliasedContext)


def per_run(config):
    def greet(state):
        return {"messages": [AIMessage(greeting)]}

    greeting = config["configurable"]["greeting"]
    return single(greet)


@dataclass
class Account:
    user_id: str
    tone: str


needy = single(describe, context_schema=Account)
supplied = host(needy, context=lambda run: Account(run.user_id, run.labels["tone"]))


class Typed(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages]


def vandal(state):
    """Changes an old message in place, and says what it was."""
    first = state.messages[0]
    before, first.content = first.content, f"{first.content}!"
    return {"messages": [AIMessage(before)]}


in_place = single(single(vandal, Typed), Typed)


class Replaced(TypedDict):
    messages: list


unreduced = single(
    lambda state: {"messages": [*state["messages"], AIMessage(str(len(state["messages"])))]}, Replaced
)

_mcp = MCPAdapter(Client(StdioTransport(sys.executable, [str(Path(__file__).parents[1] / "mcp_server.py")])))


async def connected(state):
    return await create_agent(chat, await _mcp.list_tools()).ainvoke(state)


with_mcp = single(connected)


threaded = single(lambda state: {"messages": [chat.invoke(state["messages"])]})


def show_config(state, config):
    given = config["configurable"]
    return {"messages": [AIMessage(f"{given['model']} {given['user_id']}")]}


configured = single(show_config)


async def impatient(state):
    with suppress(TimeoutError):
        await asyncio.wait_for(tool(tools.hang).ainvoke({"path": state["messages"][-1].text}), 0.5)
    return {"messages": [AIMessage("gave up")]}


timed = single(impatient)


class Joke(TypedDict, total=False):
    topic: str
    joke: str


async def tell(state):
    await chat.ainvoke(script.script([["say", "funny enough"]]))
    return {"joke": (await chat.ainvoke(state["topic"])).text}


joker = single(tell, Joke)


class Ticket(TypedDict):
    request: str


def open_ticket(state: Ticket):
    return {"messages": [("user", state["request"])]}


async def respond(state):
    return {"messages": [await chat.ainvoke(state["messages"])]}


ticket = (
    StateGraph(MessagesState, input_schema=Ticket)
    .add_node(open_ticket)
    .add_node(respond)
    .add_node("tools", ToolNode(ALL))
    .add_edge(START, "open_ticket")
    .add_edge("open_ticket", "respond")
    .add_conditional_edges("respond", tools_condition)
    .compile()
)


def greet(state):
    return {"messages": [("ai", "Hello.")]}


def ask_name(state):
    return {"messages": [("ai", f"Hello, {interrupt('Name?')}.")]}


greeting = single(
    StateGraph(MessagesState).add_sequence([greet, ask_name]).add_edge(START, "greet").compile()
)

memoised = (
    StateGraph(MessagesState)
    .add_node(respond, cache_policy=CachePolicy(key_func=lambda state: state["messages"][-1].text))
    .add_edge(START, "respond")
    .compile(cache=InMemoryCache())
)
