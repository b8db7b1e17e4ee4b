"""One agent, with a tool for each of ADK's services and pauses."""

import os
import time
from pathlib import Path

from fastapi.openapi.models import APIKey
from google.adk.agents import LlmAgent
from google.adk.auth import AuthConfig, AuthCredential
from google.adk.tools import FunctionTool, LongRunningFunctionTool, ToolContext
from google.genai import types


def note(key: str, value: str, tool_context: ToolContext) -> dict:
    """Sets a key of the state."""
    tool_context.state[key] = {"snake_case": value}
    return {"noted_key": key}


def where(tool_context: ToolContext) -> dict:
    """Tells what the agent knows of its session."""
    session, config = tool_context.session, tool_context.run_config
    known = {key: value for key, value in tool_context.state.to_dict().items() if value is not None}
    return {
        "ids": [session.app_name, session.user_id, session.id],
        "state": known,
        "of": config.custom_metadata,
    }


async def save(name: str, text: str, tool_context: ToolContext) -> dict:
    """Saves an artifact."""
    return {"version": await tool_context.save_artifact(name, types.Part(text=text))}


async def load(name: str, tool_context: ToolContext) -> dict:
    """Loads an artifact."""
    part = await tool_context.load_artifact(name)
    return {"part": part and part.model_dump(mode="json", exclude_none=True)}


async def recall(query: str, tool_context: ToolContext) -> dict:
    """Searches memory."""
    found = await tool_context.search_memory(query)
    return {"found": sorted(memory.content.parts[0].text for memory in found.memories)}


def pay(amount: int) -> dict:
    """Pays, once the user has confirmed it."""
    return {"paid": amount}


def order(item: str) -> dict:
    """Begins an order, which reports later."""
    return {"status": "pending", "item": item}


def sign_in(tool_context: ToolContext) -> dict:
    """Needs a key."""
    config = AuthConfig(
        auth_scheme=APIKey.model_validate({"in": "header", "name": "X-Key"}),
        raw_auth_credential=AuthCredential(auth_type="apiKey", api_key="the-apps-own-key"),
        credential_key="shop",
    )
    if credential := tool_context.get_auth_response(config):
        return {"key_length": len(credential.api_key)}
    tool_context.request_credential(config)
    return {"status": "asked"}


def crash() -> dict:
    """Raises."""
    raise RuntimeError("out of order")


def tick(path: str) -> dict:
    """Blocks, and adds to a file for as long as it does."""
    while not Path(f"{path}.stop").exists():
        with open(path, "a") as file:
            file.write(".")
        time.sleep(0.01)
    return {"ticked": True}


def tick_if_allowed(path: str) -> dict:
    """Ticks, once the user has confirmed it."""
    return tick(path)


def process() -> dict:
    """Tells which process runs the agent."""
    return {"id": os.getpid()}


def large(size: int) -> dict:
    """Gives so much text."""
    return {"text": 'é"' * (size // 2)}


root_agent = LlmAgent(
    name="clerk",
    description="Runs a shop.",
    model="gemini-2.5-flash",
    instruction="Serve the customer.",
    output_key="last_answer",
    tools=[
        *(note, where, save, load, recall, sign_in, crash, tick, process, large),
        FunctionTool(pay, require_confirmation=True),
        FunctionTool(tick_if_allowed, require_confirmation=True),
        LongRunningFunctionTool(order),
    ],
)
