import asyncio
from pathlib import Path

from langgraph.graph import START, MessagesState, StateGraph

from runcontrol_server.agent import current_run


def write(state):
    with Path("by-node").open("a") as file:
        file.write("once\n")


async def wait(state):
    if not current_run().attempts:
        current_run().emit("hanging", None)
        await asyncio.Event().wait()


graph = StateGraph(MessagesState).add_sequence([write, wait]).add_edge(START, "write").compile()
