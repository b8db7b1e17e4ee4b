"""The saver and its records, with no server."""

import operator
from typing import Annotated, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage
from langchain_core.runnables import Runnable
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Send
from pydantic import BaseModel

from runcontrol_server.adapters.langgraph import thread
from runcontrol_server.adapters.langgraph.listener import TokenListener
from runcontrol_server.adapters.langgraph.lists import Lists
from runcontrol_server.adapters.langgraph.records import decode
from runcontrol_server.adapters.langgraph.saver import LedgerSaver

CONFIG = {"configurable": {"thread_id": "session"}}


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    for name in "LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2":
        monkeypatch.setenv(name, "false")


def saver_over(records):
    """It knows only what the records say, as in a new worker."""
    read = thread.Thread()
    for data in records:
        read.apply(*decode(data))
    return LedgerSaver(thread.Recorder(read, records.append, JsonPlusSerializer()), "session")


async def test_the_saver_passes_langgraphs_conformance_suite():
    @checkpointer_test(name="LedgerSaver")
    async def saver():
        yield saver_over([])

    report = await validate(saver)
    ran = {name: result for name, result in report.results.items() if result.detected}
    print({name: result.tests_passed for name, result in ran.items()})
    assert {name: result.failures for name, result in ran.items()} == {
        name: [] for name in ("put", "put_writes", "get_tuple", "list", "delete_thread")
    }


@given(st.lists(st.lists(st.integers(0, 6), max_size=12), max_size=8))
def test_shared_lists_come_back_as_they_were_added(lists):
    table = Lists()
    numbers = [table.add(items) for items in lists]
    assert [table.copy().get(number) for number in numbers] == lists


class Typed(BaseModel):
    messages: Annotated[list[AnyMessage], add_messages]


class Delta(TypedDict):
    messages: Annotated[list, DeltaChannel(lambda old, new: sum(new, old), snapshot_frequency=3)]


class Transcribed(TypedDict):
    messages: Annotated[list, TranscriptChannel]


class Growing(MessagesState):
    text: Annotated[str, operator.add]
    files: Annotated[dict, operator.or_]


def single(state, node=lambda _: {"messages": [AIMessage("a" * 500)]}):
    return StateGraph(state).add_node("only", node).add_edge(START, "only")


def grow(state):
    words = f"{len(state['messages']):>500}"
    return {"messages": [AIMessage("a")], "text": words, "files": {words: words}}


GRAPHS = {
    "subgraph": single(MessagesState, single(MessagesState).compile()),
    "object_state": single(Typed, single(Typed).compile()),
    "send": StateGraph(MessagesState)
    .add_node("only", lambda _: {"messages": [AIMessage("a")]})
    .add_conditional_edges(START, lambda state: Send("only", state)),
    "delta_channel": single(Delta),
    "transcript_channel": single(Transcribed),
    "text_and_dict": single(Growing, grow),
}


@pytest.mark.parametrize("name", GRAPHS)
async def test_a_late_turn_takes_no_more_room_than_an_early_one(name):
    records, sizes = [], []
    for turn in range(30):
        graph = GRAPHS[name].compile(saver_over(records))
        state = await graph.ainvoke({"messages": [HumanMessage(f"{turn:>500}")]}, CONFIG)
        sizes.append(sum(map(len, records)))
    assert [int(message.text) for message in state["messages"][::2]] == list(range(30))
    assert sizes[29] - sizes[23] < 1.15 * (sizes[11] - sizes[5])


async def test_the_listener_leaves_nodes_on_the_fast_path():
    """With any other handler that makes models stream, LangGraph calls each node's `astream`."""

    class Node(Runnable):
        def invoke(self, input, config=None, **_):
            return {"messages": [AIMessage("invoked")]}

        async def astream(self, input, config=None, **_):
            yield {"messages": [AIMessage("streamed")]}

    class Deaf(TokenListener):
        ignore_chain = True

    graph = single(MessagesState, Node()).compile()
    state = await graph.ainvoke({"messages": []}, {"callbacks": [Deaf(None, None, None, None)]})
    assert state["messages"][0].text == "invoked"
