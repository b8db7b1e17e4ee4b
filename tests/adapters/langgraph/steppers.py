"""Graphs that are paused or killed on their way. `hold` is where: it waits for the file `{path}.go`."""

import asyncio
import operator
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain.agents.middleware import ModelCallLimitMiddleware, after_agent, after_model, wrap_tool_call
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.channels import UntrackedValue
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt

from runcontrol_server.agent import current_run, read_only, safe_to_repeat
from tests.adapters.langgraph.graphs import loop, respond, single
from tests.conformance import tools
from tests.conformance.kits.langgraph import chat, claude


def hold():
    if not (go := Path(f"{current_run().labels['path']}.go")).exists():
        current_run().emit("waiting", os.getpid())
    while not go.exists():
        time.sleep(0.005)


def log(line):
    tools._append(current_run().labels["path"], line)


def work(name):
    log(name)
    if name == "b":
        hold()
    return name


def saying(name):
    return name, lambda state: {"messages": [AIMessage(work(name))]}


def sequence(*nodes, state=MessagesState):
    return StateGraph(state).add_sequence(nodes).add_edge(START, nodes[0][0])


def around(middle):
    return sequence(saying("a"), ("middle", middle), saying("d")).compile()


chain = sequence(*map(saying, "abcd")).compile()
_inner = sequence(*map(saying, "bc")).compile()
as_node = around(_inner)


async def invoke_inner(state):
    with suppress(Exception):
        return await _inner.ainvoke(state)
    return log("fallback")


invoked = around(invoke_inner)
invoked_in_a_thread = around(lambda state: _inner.invoke(state))
handled = (
    sequence(saying("a"), saying("b"))
    .add_node(*saying("c"), error_handler=lambda state: log("handler"))
    .add_node(*saying("d"))
    .add_edge("b", "c")
    .add_edge("c", "d")
    .compile()
)
remembered = sequence(*map(saying, "ab"), ("rest", sequence(*map(saying, "cd")).compile(True))).compile()
_forgetful = sequence(("b", lambda state: {"messages": [AIMessage(take.invoke("b"))]}), saying("c"))
unsaved = around(_forgetful.compile(checkpointer=False))


@tool
@safe_to_repeat
def take(name: str) -> str:
    """Does a piece of work."""
    return work(name)


@entrypoint()
async def tasks(request):
    first = await task(tell)(request)
    return [first, *[await task(work)(name) for name in "abcd"]]


async def tell(request):
    return (await chat.ainvoke(request)).text


@entrypoint()
def tasks_in_threads(request):
    return [
        task(lambda: chat.invoke(request).text)().result(),
        *(task(work)(name).result() for name in "abcd"),
    ]


class Fanned(TypedDict):
    done: Annotated[list, operator.add]


fanned = (
    StateGraph(Fanned)
    .add_node("each", lambda name: {"done": [work(name)]})
    .add_node("last", lambda state: {"done": [work("d")]})
    .add_conditional_edges(START, lambda state: [Send("each", name) for name in "abc"])
    .add_edge("each", "last")
    .compile()
    .with_config(max_concurrency=1)
)
in_parallel = (
    StateGraph(MessagesState)
    .add_node("a", lambda state: {"messages": [("ai", work("a"))]})
    .add_node(*saying("b"))
    .add_edge(START, "a")
    .add_edge(START, "b")
    .compile()
)


class Planned(MessagesState):
    plan: str


@tool
def plan(line: str, id: Annotated[str, InjectedToolCallId]) -> Command:
    """Sets the plan."""
    log(line)
    return Command(update={"plan": line, "messages": [ToolMessage("planned", tool_call_id=id)]})


@tool(response_format="content_and_artifact")
def draw(line: str) -> tuple[str, dict]:
    """Gives an artifact."""
    log(line)
    return "drawn", {"size": 3}


async def ask_and_act(state):
    reply = await claude.bind_tools([plan, draw]).ainvoke(state["messages"])
    if not reply.tool_calls:
        return {"messages": [reply]}
    command, drawn = await ToolNode([plan, draw]).ainvoke({"messages": [reply]})
    await asyncio.to_thread(hold)
    written = [reply, *command.update["messages"], *drawn["messages"]]
    return {"messages": written, "plan": f"{command.update['plan']} {written[-1].artifact['size']}"}


all_in_one = single(ask_and_act, Planned)


@tool
def number(line: str) -> set:
    """Gives a value that is not JSON."""
    log(line)
    return {len(Path(current_run().labels["path"]).read_text().split())}


@tool
def look_up(key: str) -> str:
    """Raises."""
    log(key)
    raise KeyError(key)


def call_directly(state):
    values = [number.invoke("n"), number.invoke("n")]
    try:
        look_up.invoke("k")
    except KeyError as error:
        values.append(error.args)
    hold()
    return {"messages": [AIMessage(repr([*values, number.invoke("n")]))]}


def call_first(state):
    number.invoke("n")


calling = sequence(("first", call_first), ("second", call_directly)).compile()


def ask_twice(state):
    name = interrupt("Name?")
    hold()
    return {"messages": [AIMessage(f"{name} is {interrupt('Age?')}")]}


def ask_alone(state):
    return {"messages": [AIMessage(interrupt("Age?") + interrupt("Town?"))]}


def ask_and_hold(state):
    interrupt("Ready?")
    hold()


questions = single(ask_twice)
questions_in_parallel = (
    StateGraph(MessagesState)
    .add_node(ask_alone)
    .add_node(ask_and_hold)
    .add_edge(START, "ask_alone")
    .add_edge(START, "ask_and_hold")
    .compile()
)


def beside_a_hold(graph):
    """The subgraph comes to its breakpoint, but the run cannot end yet."""

    async def run_then_hold(state):
        try:
            return await graph.ainvoke(state)
        finally:
            await asyncio.to_thread(hold)

    return single(run_then_hold)


break_before = beside_a_hold(loop().compile(interrupt_before=["tools"]))
break_after = beside_a_hold(loop().compile(interrupt_after=["model"]))


def choose(state):
    if not Path(f"{current_run().labels['path']}.go").exists():
        raise ConnectionError
    return "d"


misrouted = sequence(saying("a")).add_node(*saying("d")).add_conditional_edges("a", choose).compile()


def shout(state):
    hold()
    reply = state["messages"][-1]
    return {"messages": [AIMessage(reply.text.upper(), id=reply.id)]}


rewriting = sequence(("respond", respond), ("shout", shout)).compile()
checked = create_agent(claude, middleware=[after_model(lambda state, runtime: shout(state))])


@read_only
@tool
def wait() -> str:
    """Waits."""
    hold()
    return "waited"


limited = create_agent(chat, [tools.note, wait], middleware=[ModelCallLimitMiddleware(run_limit=2)])
looping = (
    StateGraph(Fanned)
    .add_node("each", lambda state: {"done": [work("abcdefgh"[len(state["done"])])]})
    .add_edge(START, "each")
    .add_conditional_edges("each", lambda state: END if len(state["done"]) == 8 else "each")
    .compile()
    .with_config(recursion_limit=4)
)
_hold_at_the_end = after_agent(lambda state, runtime: hold())
structured = create_agent(chat, response_format=ToolStrategy(tools.Verdict), middleware=[_hold_at_the_end])
returning = create_agent(chat, [tool(tools.note, return_direct=True)], middleware=[_hold_at_the_end])


@wrap_tool_call
async def stamp(request, handler):
    result = await handler(request)
    return result.model_copy(update={"content": f"{result.content}!"})


async def in_one_node(state):
    return await ToolNode([tools.note, wait], awrap_tool_call=stamp.awrap_tool_call).ainvoke(state)


stamping = sequence(("ask", respond), ("act", in_one_node), ("answer", respond)).compile()


class SignedIn(MessagesState):
    token: Annotated[str, UntrackedValue]


def use_token(state: SignedIn):
    return {"messages": [chat.invoke(f"The token is {state.get('token')}")]}


untracked = sequence(
    ("sign_in", lambda state: {"token": "t"}), saying("b"), ("use", use_token), state=SignedIn
).compile()


async def invoke_untracked(state):
    with suppress(Exception):
        return await untracked.ainvoke(state)


untracked_inside = around(invoke_untracked)
