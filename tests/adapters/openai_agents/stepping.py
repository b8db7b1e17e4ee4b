"""Agents whose position is more than their items."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

from agents import (
    Agent,
    AgentHooks,
    GuardrailFunctionOutput,
    Handoff,
    HostedMCPTool,
    RunConfig,
    RunContextWrapper,
    ShellTool,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
)
from agents.mcp import MCPServerStdio
from pydantic import BaseModel

from runcontrol_server.adapters.openai_agents import host
from runcontrol_server.agent import current_run, read_only, safe_to_repeat
from tests.adapters.disturbing import constant, lingering
from tests.adapters.openai_agents import agents
from tests.adapters.openai_agents.agents import MODEL, clerk, photo
from tests.conformance import tools
from tests.conformance.kits.openai_agents import FREE, as_tool


def setting(name):
    return current_run().input.settings.get(name)


async def wait_if_at(place):
    """The run's settings name the place where it waits, and the file that it waits for."""
    if setting("at") == place:
        await tools.wait_for_file(setting("until"))


class Receipt(BaseModel):
    total: int


@dataclass
class Visit:
    events: list[str] = field(default_factory=list)


@function_tool
async def buy(context: RunContextWrapper[Visit], path: str) -> Receipt:
    await tools.note(path, "bought")
    context.context.events.append("bought")
    return Receipt(total=3)


@function_tool
async def nothing(path: str) -> None:
    await tools.note(path, "nothing")


class Diary(AgentHooks):
    async def on_start(self, context, agent):
        context.context.events.append("started")

    async def on_tool_end(self, context, agent, tool, result):
        if tool.name == "buy":
            current_run().emit("receipt", result.total)


def recount(context, agent):
    return " ".join(context.context.events)


def shopper(like):
    # Claude's thinking is bound to the instructions, so only the others' change.
    instructions = None if like is agents.on_anthropic else recount
    return like.clone(tools=[buy, nothing, photo, *FREE], hooks=Diary(), instructions=instructions)


shopper_on_responses = shopper(agents.on_responses)
shopper_on_chat = shopper(agents.on_chat)
shopper_on_anthropic = shopper(agents.on_anthropic)
shopper_on_gemini = shopper(agents.on_gemini)
cashier = Agent(
    "cashier", model=MODEL, tools=[buy, *FREE], output_type=Receipt, tool_use_behavior="stop_on_first_tool"
)
cashier_at_length = lingering(host(cashier))
rationed = host(clerk.clone(model_settings={"tool_choice": "required"}), max_turns=3)


@input_guardrail
async def entry(context, agent, input):
    await wait_if_at(f"{agent.name}'s entry")
    current_run().emit("checked", [agent.name, input[-1].get("content")])
    return GuardrailFunctionOutput(None, setting("refuses") == agent.name)


@output_guardrail
async def review(context, agent, output):
    await wait_if_at("review")
    await current_run().call(tools.echo, text=output, seconds=0)
    return GuardrailFunctionOutput(None, False)


async def open_ticket(context):
    await wait_if_at("ticket")
    await tools.note(setting("log"), "ticket")


async def only_the_message(data):
    await wait_if_at("filter")
    return data.clone(input_history=data.input_history[-1:], pre_handoff_items=(), new_items=())


expert = clerk.clone(name="expert", input_guardrails=[entry], output_guardrails=[review])
_reception = clerk.clone(
    name="reception",
    input_guardrails=[entry],
    handoffs=[handoff(expert, on_handoff=open_ticket, input_filter=only_the_message)],
)
reception = host(_reception, run_config=RunConfig(run_handoff_input_guardrails=True))
stopping = clerk.clone(
    name="stopping", tool_use_behavior={"stop_at_tool_names": ["echo"]}, output_guardrails=[review]
)
researching = clerk.clone(name="researching", tools=[*FREE, safe_to_repeat(as_tool(clerk))])


_server = MCPServerStdio(
    {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "hinting_mcp_server.py")]},
    client_session_timeout_seconds=60,
)
marked = Agent(
    "marked",
    model=MODEL,
    tools=[
        function_tool(constant("plain")),
        read_only(function_tool(constant("above"))),
        function_tool(safe_to_repeat(constant("below"))),
    ],
    mcp_servers=[_server],
    handoffs=[clerk],
)


class Hesitant(agents.Verbatim):
    async def stream_response(self, instructions, input, *args, **options):
        await wait_if_at(input[-1].get("type", "message"))
        async for event in super().stream_response(instructions, input, *args, **options):
            yield event


async def run_command(request):
    await wait_if_at(request.data.action.commands[0])
    return "ran"


hesitant = Agent(
    "hesitant", model=Hesitant(), tools=[ShellTool(executor=run_command), HostedMCPTool(agents.wiki)]
)


async def choose(context, arguments):
    return clerk


routing = Agent("routing", model=MODEL, handoffs=[Handoff("route", "Routes.", {}, choose, "someone")])
