"""The workflows of test_workflows.py."""

import enum
import threading
from argparse import Namespace
from dataclasses import dataclass
from typing import Never

from agent_framework import (
    Agent,
    Executor,
    InMemoryHistoryProvider,
    RunContext,
    WorkflowBuilder,
    WorkflowContext,
    WorkflowExecutor,
    executor,
    handler,
    response_handler,
    step,
    workflow,
)
from agent_framework.orchestrations import (
    ConcurrentBuilder,
    HandoffBuilder,
    MagenticBuilder,
    SequentialBuilder,
)

from tests.adapters.agent_framework.agents import masking
from tests.conformance import script, tools
from tests.conformance.kits.agent_framework import client, guarded

model = client("responses")


@dataclass
class Order:
    item: str
    price: int


@dataclass
class Question:
    prompt: str


class Decision(enum.Enum):
    BUY = "buy"
    SKIP = "skip"


class Buyer(Executor):
    def __init__(self):
        super().__init__("buyer")
        self.bought = []
        self.cannot_be_copied = threading.Lock()

    @handler
    async def ask(self, order: Order, ctx: WorkflowContext) -> None:
        ctx.set_state("asked", ctx.get_state("asked", 0) + 1)
        await ctx.request_info(Question(order.item), Decision)

    @response_handler
    async def decide(self, question: Question, decision: Decision, ctx: WorkflowContext[Never, list]) -> None:
        if decision is Decision.BUY:
            self.bought.append(question.prompt)
        await ctx.yield_output(self.bought)

    async def on_checkpoint_save(self):
        return {"bought": self.bought}

    async def on_checkpoint_restore(self, state):
        self.bought = state["bought"]


shop = WorkflowBuilder(start_executor=Buyer()).build()
inner = WorkflowExecutor(
    WorkflowBuilder(start_executor=Buyer()).build(), "inner", allow_direct_output=True, propagate_request=True
)
nested = WorkflowBuilder(start_executor=inner).build()


@executor(id="intake")
async def intake(text: str, ctx: WorkflowContext[str]) -> None:
    ctx.set_state("taken", ctx.get_state("taken", 0) + 1)
    if text == "unstorable":
        ctx.set_state("function", lambda: None)
    if text == "foreign":
        ctx.set_state("arguments", Namespace())
    await ctx.send_message(text)


worker = Agent(model, name="worker", tools=[*tools.FREE, guarded])
pipeline = WorkflowBuilder(start_executor=intake).add_edge(intake, worker).build()


@executor(id="calls_an_agent")
async def calls_an_agent(text: str, ctx: WorkflowContext[Never, str]) -> None:
    steps = [["call", "echo", {"text": text, "seconds": 0}]], [["say", "draft"], ["usage", 5, 1]]
    await ctx.yield_output((await worker.run(script.script(*steps))).text.upper())


by_hand = WorkflowBuilder(start_executor=calls_an_agent).build()
wrapped = WorkflowBuilder(start_executor=worker).build().as_agent("wrapped")
wrapping = WorkflowBuilder(start_executor=wrapped).build()

team = [
    Agent(
        model,
        id=name,
        name=name,
        tools=[*tools.FREE, guarded],
        context_providers=providers,
        require_per_service_call_history_persistence=True,
    )
    for name, providers in [("a", []), ("b", [InMemoryHistoryProvider()])]
]
handoff = HandoffBuilder(participants=team).with_start_agent(team[0]).build()
reviewed = SequentialBuilder(participants=[worker]).with_request_info().build()
magentic = MagenticBuilder(participants=[worker], manager_agent=Agent(model, name="manager")).build()
concurrent = ConcurrentBuilder(participants=team).build()


@executor(id="detour")
async def detour(text: str, ctx: WorkflowContext[str]) -> None:
    await ctx.send_message(text)


@executor(id="slow")
async def slow(text: str, ctx: WorkflowContext[str]) -> None:
    if text == "hang":
        await script.hang()
    await ctx.send_message(text)


@executor(id="join")
async def join(texts: list[str], ctx: WorkflowContext[Never, list[str]]) -> None:
    await ctx.yield_output(texts)


uneven = (
    WorkflowBuilder(start_executor=intake)
    .add_chain([intake, detour, slow])
    .add_fan_in_edges([intake, slow], join)
    .build()
)

checked = WorkflowBuilder(start_executor=masking).build()


@step
async def draft(order: Order) -> Question:
    return Question((await worker.run(order.item)).text)


@workflow
async def functional(order: Order, ctx: RunContext) -> dict:
    question = await draft(order)
    decision = await ctx.request_info(question, Decision)
    count = await ctx.request_info("How many?", int)
    return {"decision": decision.value, "total": count * order.price}


@workflow
async def shout(text: str) -> str:
    return (await worker.run(text)).text.upper()


functional_agent = shout.build().as_agent()
