"""The same streaming agent in each framework, and how the framework alone runs it for one turn."""

import asyncio

import agent_framework
import agents
import pydantic_ai
from agents.testing import assistant_message
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.runners import InMemoryRunner
from google.genai import types
from openai.types import responses
from pydantic_ai.models.function import FunctionModel

from bench.agents.adk.streamer.agent import root_agent as adk
from bench.agents.graph import graph as langgraph

agents.set_tracing_disabled(True)


async def tokens(count):
    for _ in range(int(count)):
        yield "tok "
        await asyncio.sleep(0)


async def whole(count):
    return "".join([token async for token in tokens(count)])


adk_runner = InMemoryRunner(adk)


async def bare_adk(text):
    session = await adk_runner.session_service.create_session(app_name=adk_runner.app_name, user_id="user")
    config = RunConfig(streaming_mode=StreamingMode.SSE)
    message = types.UserContent(text)
    async for event in adk_runner.run_async(
        user_id="user", session_id=session.id, new_message=message, run_config=config
    ):
        if event.partial:
            yield event.content.parts[0].text


async def bare_langgraph(text):
    async for chunk, _ in langgraph.astream({"messages": [("user", text)]}, stream_mode="messages"):
        yield chunk.text


async def pydantic_reply(messages, _):
    return pydantic_ai.ModelResponse([pydantic_ai.TextPart(await whole(messages[-1].parts[-1].content))])


pydantic = pydantic_ai.Agent(
    FunctionModel(pydantic_reply, stream_function=lambda messages, _: tokens(messages[-1].parts[-1].content))
)


async def bare_pydantic(text):
    async with pydantic.run_stream_events(text) as events:
        async for event in events:
            if event.event_kind == "part_start":
                yield event.part.content
            elif event.event_kind == "part_delta":
                yield event.delta.content_delta


def count_in(input):
    asked = input[-1]["content"]
    return int(asked if isinstance(asked, str) else asked[0]["text"])


class OpenAiModel(agents.Model):
    async def stream_response(self, instructions, input, *_, **__):
        count = count_in(input)
        async for token in tokens(count):
            yield responses.ResponseTextDeltaEvent.model_construct(
                type="response.output_text.delta", delta=token
            )
        output = [assistant_message("tok " * count)]
        response = responses.Response.model_construct(
            id="response", model="scripted", output=output, usage=None
        )
        yield responses.ResponseCompletedEvent(
            type="response.completed", response=response, sequence_number=0
        )

    async def get_response(self, system_instructions, input, *_, **__):
        return agents.ModelResponse([assistant_message(await whole(count_in(input)))], agents.Usage(), None)


openai = agents.Agent("streamer", model=OpenAiModel())


async def bare_openai(text):
    async for event in agents.Runner.run_streamed(openai, text).stream_events():
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
            yield event.data.delta


class MicrosoftClient(
    agent_framework.FunctionInvocationLayer,
    agent_framework.ChatMiddlewareLayer,
    agent_framework.BaseChatClient,
):
    def _inner_get_response(self, *, messages, stream, **_):
        async def updates():
            async for token in tokens(messages[-1].text):
                yield agent_framework.ChatResponseUpdate(
                    role="assistant", contents=[agent_framework.Content.from_text(token)]
                )

        async def response():
            reply = agent_framework.Message("assistant", [await whole(messages[-1].text)])
            return agent_framework.ChatResponse(messages=[reply])

        return self._build_response_stream(updates()) if stream else response()


microsoft = agent_framework.Agent(client=MicrosoftClient(), name="streamer")


async def bare_microsoft(text):
    async for update in microsoft.run(text, session=microsoft.create_session(), stream=True):
        yield update.text
