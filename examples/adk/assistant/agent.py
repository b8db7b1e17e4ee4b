"""An ordinary ADK agent. Give it `model="gemini-2.5-flash"` and an API key to make it a real one."""

import asyncio
import re

from google.adk.agents import Agent
from google.adk.models import BaseLlm, LlmResponse
from google.genai import types

# ADK logs a warning for each reply that has no usage.
NO_TOKENS = types.GenerateContentResponseUsageMetadata(prompt_token_count=0, candidates_token_count=0)


async def research(topic: str) -> dict:
    """Researches a topic in depth, which takes about a minute."""
    await asyncio.sleep(60)
    return {"findings": f"Much has been written about {topic}."}


class OfflineModel(BaseLlm):
    """Calls the tool when asked to "research X". Otherwise it lists the user's messages in its prompt."""

    model: str = "offline"

    async def generate_content_async(self, llm_request, stream=False):
        said = [
            part.text
            for message in llm_request.contents
            if message.role == "user"
            for part in message.parts
            if part.text
        ]
        verb, _, topic = said[-1].strip().partition(" ") if said else ("", "", "")
        calls = []
        if result := llm_request.contents[-1].parts[-1].function_response:
            text = result.response["findings"]
        elif verb.lower() == "research" and topic:
            text = f"Researching {topic}. This takes about a minute."
            calls = [types.Part.from_function_call(name="research", args={"topic": topic})]
        else:
            text = "Your messages in my prompt: " + ", ".join(f'"{message}"' for message in said)
        for piece in re.findall(r"[^:.]+[:.]*", text) if stream else ():
            yield LlmResponse(content=types.ModelContent(piece), partial=True)
        yield LlmResponse(content=types.ModelContent([text, *calls]), usage_metadata=NO_TOKENS)


root_agent = Agent(
    name="assistant",
    description='Lists your messages in its prompt. Say "research X" to start a tool that takes a minute.',
    model=OfflineModel(),
    instruction="Help the user. Use the research tool when you are asked to research something.",
    tools=[research],
)
