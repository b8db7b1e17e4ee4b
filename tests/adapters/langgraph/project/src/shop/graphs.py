import os
from contextlib import asynccontextmanager
from dataclasses import dataclass

from langgraph.graph import START, MessagesState, StateGraph
from langgraph_sdk.runtime import ServerRuntime

GREETING = os.environ["SHOP_GREETING"]


def greeter(name):
    def greet(state):
        return {"messages": [("ai", f"{GREETING} {name} {len(state['messages'])}")]}

    return StateGraph(MessagesState).add_node(greet).add_edge(START, "greet")


builder = greeter("builder")
compiled = greeter("compiled").compile()


def factory(config):
    return greeter(config["configurable"]["user_id"]).compile()


@asynccontextmanager
async def managed():
    yield greeter("managed")


@dataclass
class Context:
    name: str = "nobody"


async def with_runtime(config, server: ServerRuntime[Context]):
    return greeter(f"{server.execution_runtime.context.name}_{config['configurable']['kind']}")
