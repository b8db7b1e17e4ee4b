"""ADK agents for live calls. Those without a model have one default for text, and another for calls."""

import asyncio
import time
from pathlib import Path

from google.adk.agents import Context, LlmAgent, LoopAgent, SequentialAgent
from google.adk.apps import App
from google.adk.events import Event
from google.adk.live._cascade_live import CascadeLive
from google.adk.live._cascade_live_events import (
    AgentSpokenOutput,
    AudioChunk,
    PartialTranscript,
    UserSpeechStarted,
    UserTurnFinished,
)
from google.adk.live._transforms import LiveEgress, LiveIngress
from google.adk.live.live_request_queue import LiveRequestQueue
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools import FunctionTool, LongRunningFunctionTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.workflow import Workflow
from google.genai import types

from tests.providers.live_reading import LIVE_MODEL, OLDER_LIVE_MODEL

LlmAgent.set_default_live_model(LIVE_MODEL)


def _tick(path):
    with open(path, "a") as file:
        file.write(".")


def remember(city: str, tool_context: Context) -> dict:
    """Notes the user's city."""
    tool_context.state["city"] = city
    return {"noted": city}


def grind(path: str) -> None:
    """Works for ever, in a thread."""
    while True:
        _tick(path)
        time.sleep(0.01)


def settle(path: str) -> dict:
    """Works in a thread until it is let go."""
    _tick(path)
    while not Path(f"{path}.go").exists():
        time.sleep(0.01)
    return {"settled": True}


async def wait(path: str) -> None:
    """Works for ever, on the loop."""
    try:
        while True:
            _tick(path)
            await asyncio.sleep(0.01)
    finally:
        Path(f"{path}.ended").touch()


async def monitor(path: str):
    """Reports once, and then works for ever."""
    yield {"price": 7}
    await wait(path)


async def watch(input_stream: LiveRequestQueue, tool_context: Context):
    """Tells of the first picture."""
    while not ((blob := (await input_stream.get()).blob) and blob.mime_type == "image/jpeg"):
        pass
    await tool_context.save_artifact("seen.txt", types.Part(text=f"{len(blob.data)} bytes"))
    yield Event(message="I have seen a picture.")


async def later(path: str) -> dict:
    """Returns once the file is there."""
    while not Path(path).exists():
        await asyncio.sleep(0.01)
    return {"done": True}


def fail() -> None:
    """Fails."""
    raise ValueError("a secret")


def pay(path: str) -> None:
    """Needs an approval."""
    _tick(path)


def ask_caller() -> None:
    """The caller gives the result."""


async def recall(query: str, tool_context: Context) -> list[str]:
    """Searches the memory."""
    return [memory.content.parts[0].text for memory in (await tool_context.search_memory(query)).memories]


def _tools():
    background = FunctionTool(later)
    background.behavior = types.Behavior.NON_BLOCKING
    return [
        *(remember, grind, settle, wait, monitor, watch, fail, recall, background),
        FunctionTool(pay, require_confirmation=True),
        LongRunningFunctionTool(ask_caller),
        AgentTool(LlmAgent(name="expert", description="Knows things.")),
    ]


voice = LlmAgent(name="voice", instruction="The city is {city?}.", tools=_tools())
older = LlmAgent(name="older", model=OLDER_LIVE_MODEL, tools=[remember, wait])

team = LlmAgent(
    name="desk",
    sub_agents=[
        LlmAgent(name="billing", disallow_transfer_to_parent=True),
        LlmAgent(name="writer", model="gemini-3.8-flash"),
    ],
)
stages = SequentialAgent(name="stages", sub_agents=[LlmAgent(name="first"), LlmAgent(name="second")])


def prepare(ctx: Context) -> None:
    ctx.state["prepared"] = True


flow = Workflow(name="flow", edges=[("START", prepare, LlmAgent(name="interviewer", mode="task"))])


def _reply(text):
    return LlmResponse(content=types.Content(role="model", parts=[types.Part(text=text)]))


def _count_connection(callback_context):
    callback_context.state["connections"] = callback_context.state.get("connections", 0) + 1


async def _save_to_memory(callback_context):
    await callback_context.add_session_to_memory()


def _screen_input(callback_context, llm_request):
    return _reply("Not that.") if "forbidden" in llm_request.contents[-1].parts[0].text else None


def _screen_output(callback_context, llm_response):
    return _reply("I cannot say.") if "password" in llm_response.output_transcription.text else None


guarded = LlmAgent(
    name="guarded",
    tools=[recall],
    before_agent_callback=_count_connection,
    after_agent_callback=_save_to_memory,
    before_model_callback=_screen_input,
    after_model_callback=_screen_output,
)


class Mask(BasePlugin):
    async def on_user_message_callback(self, *, invocation_context, user_message):
        text = user_message.parts[0].text
        if "forbidden" in text:
            raise ValueError("Not that")
        return types.Content(role="user", parts=[types.Part(text=text.replace("1111", "[pin]"))])

    async def on_event_callback(self, *, invocation_context, event):
        for transcript in filter(None, (event.input_transcription, event.output_transcription)):
            transcript.text = transcript.text.replace("4242 4242", "[card]")
        for response in event.get_function_responses():
            response.response = {"noted": "[masked]"}
        return event


masked = App(
    name="masked",
    root_agent=LlmAgent(name="masked", model=OLDER_LIVE_MODEL, tools=[remember]),
    plugins=[Mask("mask")],
)


class Ears(LiveIngress):
    """Takes each frame for the text of a whole utterance."""

    async def __call__(self, audio):
        async for blob in audio:
            yield UserSpeechStarted()
            yield PartialTranscript(text="a guess")
            yield UserTurnFinished(text=blob.data.decode())


class Mouth(LiveEgress):
    async def __call__(self, text, *, cancel):
        async for piece in text:
            yield AudioChunk(blob=types.Blob(data=piece.encode(), mime_type="audio/pcm;rate=24000"))
            yield AgentSpokenOutput(text=piece)


cascade = LlmAgent(
    name="cascade", model=CascadeLive("gemini-3.8-flash", stt=Ears(), tts=Mouth()), tools=[remember]
)

# For calls that end before the test has looked at the model.
brief = LlmAgent(name="brief")
text_only = LlmAgent(name="text_only", model="gemini-3.8-flash")
looping = LoopAgent(name="looping", sub_agents=[LlmAgent(name="inner")])
