"""The agents and workflows of test_steps.py. Each traces what it does, and waits at a gate."""

import asyncio
import json
from dataclasses import dataclass
from typing import Never

from agent_framework import (
    Agent,
    Content,
    ContextProvider,
    Executor,
    FunctionInvocationContext,
    HistoryProvider,
    MessageInjectionMiddleware,
    RunContext,
    WorkflowBuilder,
    WorkflowContext,
    WorkflowEvent,
    WorkflowExecutor,
    agent_middleware,
    chat_middleware,
    executor,
    function_middleware,
    handler,
    response_handler,
    step,
    tool,
    workflow,
)
from agent_framework.orchestrations import (
    ConcurrentBuilder,
    GroupChatBuilder,
    HandoffBuilder,
    MagenticBuilder,
    SequentialBuilder,
)

from runcontrol_server.agent import current_run, read_only, safe_to_repeat
from tests.conformance import tools
from tests.conformance.kits.agent_framework import PROVIDERS, client
from tests.conformance.script import script
from tests.providers import PNG

model = client("responses")


def trace(line):
    with open(current_run().input.settings["path"], "a") as file:
        file.write(f"{line}\n")


@read_only
@tool
async def gate() -> str:
    return await tools.wait_for_file(current_run().input.settings["path"] + ".go")


@tool
async def mark(line: str) -> str:
    trace(line)
    return f"marked {line}"


@tool(approval_mode="always_require")
async def risky(line: str) -> str:
    trace(line)
    return f"risked {line}"


async def photo() -> list[Content]:
    return [Content.from_text("here"), Content.from_text("it is"), Content.from_data(PNG, "image/png")]


async def unlock(context: FunctionInvocationContext) -> str:
    context.add_tools([photo])
    return "unlocked"


class Notes(ContextProvider):
    async def before_run(self, *, agent, session, context, state):
        state["turns"] = state.get("turns", 0) + 1
        session.state["visits"] = session.state.get("visits", 0) + 1

        async def jot(line: str) -> str:
            state["notes"] = [*state.get("notes", []), line]
            return json.dumps(state)

        context.extend_tools(self.source_id, [jot])

    async def after_run(self, *, agent, session, context, state):
        trace(f"after_run {state} {len(context.response.messages)}")


class Audit(HistoryProvider):
    async def get_messages(self, session_id, **_):
        return []

    async def save_messages(self, session_id, messages, **_):
        trace(f"audit {[message.role for message in messages]}")


@agent_middleware
async def around_run(context, call_next):
    await call_next()
    trace(f"run {context.result.text!r}")


@chat_middleware
async def around_model(context, call_next):
    await call_next()
    trace(f"model {len(context.messages)}")


@function_middleware
async def around_tool(context, call_next):
    await call_next()
    trace(f"tool {context.function.name}")


def watched(**options):
    return Agent(
        model,
        tools=[gate, mark, unlock, tools.explode],
        middleware=[around_run, around_model, around_tool],
        context_providers=[Notes("notes"), Audit("audit", load_messages=False)],
        **options,
    )


observed = watched()
saving = watched(require_per_service_call_history_persistence=True)
limited = Agent(client("responses"), tools=[gate, mark], default_options={"response_format": tools.Verdict})
limited.client.function_invocation_configuration["max_iterations"] = 3


def member(name, provider="responses", **options):
    return Agent(client(provider), id=name, name=name, description=name, tools=[gate, mark, risky], **options)


clerk = member("clerk")
thinking_responses, thinking_chat, thinking_anthropic, thinking_gemini = (
    SequentialBuilder(participants=[member("a", provider)]).build() for provider in PROVIDERS
)
repeating = Agent(model, tools=[safe_to_repeat(clerk.as_tool(arg_name="request"))])

ERRAND = script([["call", "mark", {"line": "errand"}]], [["call", "gate", {}]], [["say", "done"]])


@dataclass
class Parcel:
    weights: dict[int, str]


class Loop(Executor):
    """It keeps its count in an attribute, and saves nothing itself."""

    def __init__(self):
        super().__init__("loop")
        self.rounds = 0

    @handler
    async def turn(self, _: str | list[Parcel], ctx: WorkflowContext[Parcel, dict]) -> None:
        self.rounds += 1
        trace(f"round {self.rounds}")
        if self.rounds < 3:
            await ctx.send_message(Parcel({self.rounds: "kg"}))
        else:
            await ctx.request_info(f"{ctx.get_state('quick')} {ctx.get_state('table')}", str)

    @response_handler
    async def end(self, request: str, response: str, ctx: WorkflowContext[Never, dict]) -> None:
        await ctx.yield_output({"request": request, "rounds": self.rounds})


@executor(id="quick")
async def quick(parcel: Parcel, ctx: WorkflowContext[Parcel, str]) -> None:
    trace(f"quick {parcel}")
    ctx.set_state("quick", ctx.get_state("quick", 0) + 1)
    ctx.set_state("table", parcel.weights)
    await ctx.yield_output("same")
    await ctx.send_message(parcel)


@executor(id="slow")
async def slow(parcel: Parcel, ctx: WorkflowContext[Parcel, str]) -> None:
    await ctx.yield_output("same")
    await ctx.add_event(WorkflowEvent("progress", executor_id="slow", data=1))
    if 1 in parcel.weights:
        await ctx.yield_output((await clerk.run(ERRAND)).text)
    await ctx.send_message(parcel)


loop = Loop()
fanned = (
    WorkflowBuilder(start_executor=loop)
    .add_fan_out_edges(loop, [quick, slow])
    .add_fan_in_edges([quick, slow], loop)
    .build()
)


def relay(name):
    async def pass_on(text: str, ctx: WorkflowContext[str, str | dict]) -> None:
        trace(name)
        await ctx.yield_output({"last": name} if name == "before" else name)
        await ctx.send_message(text)

    return executor(id=name)(pass_on)


def chain(*executors):
    return WorkflowBuilder(start_executor=executors[0]).add_chain(executors).build()


inner = WorkflowExecutor(chain(relay("inside"), member("a")), "inner", allow_direct_output=True)
nesting = chain(relay("before"), inner)
nesting_agent = chain(relay("before"), SequentialBuilder(participants=[member("a")]).build().as_agent("team"))


@executor(id="locks")
async def locks(text: str, ctx: WorkflowContext[object]) -> None:
    await gate.func()
    trace("locks")
    await ctx.send_message(lambda: text)


@executor(id="unlocks")
async def unlocks(make: object, ctx: WorkflowContext[str]) -> None:
    trace("unlocks")
    await ctx.send_message("open")


@executor(id="count")
async def count(text: str, ctx: WorkflowContext[Never, int]) -> None:
    await ctx.yield_output(int((await clerk.run(text)).text))


counting = WorkflowBuilder(start_executor=count).build()
unstorable = chain(locks, unlocks, relay("after"))

sequential = SequentialBuilder(participants=[member("a"), member("b")]).build().as_agent("both")
side_by_side = ConcurrentBuilder(participants=[member("a"), Agent(model, name="b", tools=[mark])]).build()
team = [member(name, require_per_service_call_history_persistence=True) for name in "ab"]
handing = HandoffBuilder(participants=team).with_start_agent(team[0]).build()
chatting = GroupChatBuilder(
    participants=[member("a"), member("b")],
    selection_func=lambda state: "ab"[state.current_round % 2],
    max_rounds=2,
    intermediate_output_from="all_other",
).build()
managed = MagenticBuilder(participants=[member("a")], manager_agent=Agent(model, name="manager")).build()


@step
async def weigh(number: int, ctx: RunContext) -> Parcel:
    trace(f"weigh {number}")
    ctx.set_state("weighed", ctx.get_state("weighed", 0) + 1)
    return Parcel({number: "kg"})


@step
async def run_errand() -> str:
    return (await clerk.run(ERRAND)).text


@workflow
async def stepping(text: str, ctx: RunContext) -> dict:
    first, second = await asyncio.gather(weigh(1), weigh(2))
    errand = await run_errand()
    third = await weigh(1)
    answer = await ctx.request_info(errand, str)
    return {"parcels": repr([first, second, third]), "weighed": ctx.get_state("weighed"), "answer": answer}


@executor(id="order")
async def order(parcel: Parcel, ctx: WorkflowContext[Never, str]) -> None:
    trace(parcel)
    await gate.func()


ordering = WorkflowBuilder(start_executor=order).build()


async def equip(context: FunctionInvocationContext) -> str:
    context.add_tools([tool(lambda: "made", name="made")])
    return "equipped"


equipping = Agent(model, tools=[equip, gate])


async def marked_closure(line):
    """A finished tool call, and then a value that cannot be pickled."""
    reply = await clerk.run(script([["call", "mark", {"line": line}]], [["say", line]]))
    return lambda: reply.text


@executor(id="makes")
async def makes(text: str, ctx: WorkflowContext[object]) -> None:
    await ctx.send_message(await marked_closure("made"))


@executor(id="takes")
async def takes(make: object, ctx: WorkflowContext[object]) -> None:
    await ctx.send_message(await marked_closure(f"took {make()}"))


@executor(id="waits")
async def waits(make: object, ctx: WorkflowContext[str, str]) -> None:
    await ctx.yield_output((await clerk.run(ERRAND)).text)


_first = relay("before")
unstorable_fan = (
    WorkflowBuilder(start_executor=_first)
    .add_edge(_first, makes)
    .add_fan_out_edges(makes, [takes, waits])
    .build()
)
unstorable_inside = chain(
    relay("before"), WorkflowExecutor(chain(makes, takes, waits), "inner", allow_direct_output=True)
)


@step(replay_key=lambda earlier: "second" if earlier else "first")
async def make_closure(earlier: object) -> object:
    return await marked_closure(f"took {earlier()}" if earlier else "made")


@workflow
async def unstorable_steps(text: str) -> str:
    async def both():
        return await make_closure(await make_closure(None))

    made, errand = await asyncio.gather(both(), run_errand())
    return f"{made()} {errand}"


injecting = Agent(model, middleware=[MessageInjectionMiddleware()])
