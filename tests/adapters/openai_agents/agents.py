"""Agents for what the conformance kit does not reach."""

import asyncio
import json
import os
import sys
import threading
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from agents import (
    Agent,
    AgentHooks,
    GuardrailFunctionOutput,
    HostedMCPTool,
    Model,
    ModelSettings,
    OpenAIProvider,
    RunConfig,
    RunContextWrapper,
    Runner,
    ShellTool,
    ToolGuardrailFunctionOutput,
    ToolOutputImage,
    function_tool,
    handoff,
    input_guardrail,
    output_guardrail,
    set_trace_processors,
    set_tracing_disabled,
    tool_input_guardrail,
)
from agents.extensions.handoff_filters import remove_all_tools
from agents.mcp import MCPServerStdio
from agents.run import ModelInputData
from agents.testing import assistant_message
from agents.tracing.processor_interface import TracingExporter
from agents.tracing.processors import BatchTraceProcessor
from openai.types.responses import Response, ResponseCompletedEvent, ResponseOutputItem
from pydantic import BaseModel, SecretStr, TypeAdapter

from runcontrol_server.adapters.openai_agents import host
from runcontrol_server.agent import AgentError, current_run
from tests.conformance import tools
from tests.conformance.kits.openai_agents import FREE, as_tool, guarded
from tests.conformance.script import hang, script
from tests.providers import MODELS

MODEL = MODELS["responses"]


class Discard(TracingExporter):
    def export(self, items):
        pass


# Traces go nowhere, but by way of the same thread as by default.
set_trace_processors([BatchTraceProcessor(Discard())])
set_tracing_disabled(False)

judge = Agent("judge", model=MODEL)


@input_guardrail(run_in_parallel=False)
async def polite(context, agent, input):
    if input[-1]["content"] == "hang":
        await hang()
    return GuardrailFunctionOutput(None, "rude" in str(input))


@output_guardrail
async def discreet(context, agent, output):
    if output == "unchecked":
        raise ValueError
    if "judge" in output:
        await Runner.run(judge, script([["say", "verdict"], ["usage", 7, 3]]))
    return GuardrailFunctionOutput(None, "secret" in output)


class Announce(AgentHooks):
    async def on_tool_end(self, context, agent, tool, result):
        current_run().emit("own hook", tool.name)


@function_tool(failure_error_function=lambda context, error: "custom failure")
def breaks():
    raise ValueError


@function_tool(timeout=0.01)
async def slow():
    await asyncio.sleep(60)


@tool_input_guardrail
def never(data):
    return ToolGuardrailFunctionOutput.reject_content("not allowed")


@function_tool(failure_error_function=None)
async def fatal():
    raise AgentError("out of paper")


@function_tool
async def odd_name():
    return os.fsdecode(b"report-\xe9.txt")


@function_tool
async def worker():
    return os.getpid()


@function_tool
async def delegate(request: str, approves: bool):
    result = await Runner.run(clerk, request)
    if approves:
        state = result.to_state()
        state.approve(*result.interruptions)
        result = await Runner.run(clerk, state)
    return result.final_output


@function_tool
async def photo():
    return ToolOutputImage(image_url="data:image/png;base64,//4=")


@function_tool
async def seat(context: RunContextWrapper):
    context.context.seat = "1A"


barred = function_tool(tools.note, name_override="barred", needs_approval=True, tool_input_guardrails=[never])
clerk = Agent("clerk", model=MODEL, tools=[*FREE, guarded])
streamer = clerk.clone(name="streamer")
vault = clerk.clone(name="vault")
desk = Agent(
    "desk",
    model=MODEL,
    tools=[
        *FREE,
        *(guarded, breaks, slow, barred, fatal, photo, seat, delegate),
        as_tool(clerk, needs_approval=True),
        as_tool(streamer, on_stream=lambda event: None),
        as_tool(clerk.clone(name="chained"), previous_response_id="resp_known"),
        as_tool(clerk.clone(name="conversing"), conversation_id="conv_known"),
    ],
    handoffs=[clerk, handoff(vault, input_filter=remove_all_tools)],
    input_guardrails=[polite],
    output_guardrails=[discreet],
    hooks=Announce(),
)
direct = Agent("direct", model=MODEL, tools=[guarded], tool_use_behavior="stop_on_first_tool")
direct_and_guarded = direct.clone(name="direct_and_guarded", tools=FREE, output_guardrails=[discreet])
forced = Agent("forced", model=MODEL, tools=[guarded], model_settings={"tool_choice": "required"})
unbounded = host(clerk, max_turns=None)
bounded = host(clerk, max_turns=2)


@input_guardrail
async def slow_to_judge(context, agent, input):
    """It refuses the input once the file that the settings name exists."""
    if path := current_run().input.settings.get("refuse_at"):
        await tools.wait_for_file(path)
    return GuardrailFunctionOutput(None, bool(path))


screened = clerk.clone(name="screened", input_guardrails=[slow_to_judge])

on_responses = Agent("on_responses", model=MODEL, tools=[*FREE, guarded, odd_name, worker])
on_chat = on_responses.clone(model=OpenAIProvider(use_responses=False).get_model(MODELS["chat"]))
on_anthropic, on_gemini = (
    on_responses.clone(
        model=f"litellm/{provider}/{MODELS[provider]}",
        model_settings=ModelSettings(reasoning={"effort": "low"}),
    )
    for provider in ("anthropic", "gemini")
)


@dataclass
class Trip:
    user_id: str
    seat: str = ""
    days: list[date] = field(default_factory=list)
    lock: threading.Event = field(default_factory=threading.Event)
    token: SecretStr | None = None


@function_tool(needs_approval=True)
async def book(context: RunContextWrapper[Trip], day: int) -> str:
    trip = context.context
    # Python lets a tool break an annotation.
    trip.seat, trip.token = day, SecretStr("hidden")
    trip.days.append(date(2030, 1, day))
    return f"{trip.user_id} {[booked.day for booked in trip.days]} {trip.lock.is_set()}"


# Only a sub-agent's tool names the context's type.
travel = Agent("travel", model=MODEL, tools=[as_tool(Agent("booker", model=MODEL, tools=[book]))])


class Airline(BaseModel):
    passenger: str = "Ada"
    flight: int | None = None


def greet(context, agent):
    return f"{context.context.passenger} on {context.context.flight}"


async def assign_flight(context):
    context.context.flight = 7


@function_tool
async def rename(context: RunContextWrapper, name: str):
    context.context.passenger = name


seating = Agent("seating", instructions=greet, model=MODEL, tools=[rename, *FREE])
airline = Agent[Airline]("airline", model=MODEL, handoffs=[handoff(seating, on_handoff=assign_flight)])


def shout(data):
    return ModelInputData(data.model_data.input, data.model_data.instructions.upper())


@input_guardrail(run_in_parallel=False)
async def counted(context, agent, input):
    current_run().emit("checked", agent.name)
    return GuardrailFunctionOutput(None, False)


configured = host(
    Agent("configured", instructions=greet, model="unused", tools=[guarded]),
    context=lambda run: Airline(passenger=run.user_id),
    run_config=RunConfig(model="gpt-4o", call_model_input_filter=shout, input_guardrails=[counted]),
)

chosen = host(
    clerk,
    run_config=lambda run: RunConfig(model=run.input.settings["model"], output_guardrails=[discreet]),
)

server = MCPServerStdio(
    {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "mcp_server.py")]},
    client_session_timeout_seconds=60,
    cache_tools_list=True,
)
connected = Agent("connected", model=MODEL, mcp_servers=[server])


class Verbatim(Model):
    """Plays the kinds of item that the stand-in lacks. The user's message is a list of replies."""

    def get_response(self, *args, **options):
        raise NotImplementedError

    async def stream_response(self, instructions, input, *args, **options):
        current_run().emit("prompt", input)
        given = {item.get("id") for item in input}
        reply = next(
            (reply for reply in json.loads(input[0]["content"]) if reply[0]["id"] not in given), None
        )
        output = TypeAdapter(list[ResponseOutputItem]).validate_python(reply or [assistant_message("done")])
        response = Response.model_construct(id="resp", output=output, usage=None)
        yield ResponseCompletedEvent(type="response.completed", response=response, sequence_number=0)


wiki = {
    "type": "mcp",
    "server_label": "wiki",
    "server_url": "http://127.0.0.1:1",
    "require_approval": "always",
}
shell = ShellTool(executor=lambda request: "ran " + request.data.action.commands[0], needs_approval=True)
equipped = Agent("equipped", model=Verbatim(), tools=[shell, HostedMCPTool(wiki)])
