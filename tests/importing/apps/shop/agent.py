"""An agent that every ADK release from 1.4 on can run, each with the features that it has."""

from google.adk import __version__
from google.adk.agents import LlmAgent
from google.adk.tools import FunctionTool, LongRunningFunctionTool, ToolContext
from google.genai import types

# It has confirmations, compaction and rewinds.
IS_MODERN = tuple(map(int, __version__.split(".")[:2])) >= (1, 18)
MODEL = "gemini-2.5-flash"


def remember(key: str, value: str, tool_context: ToolContext) -> dict:
    tool_context.state[key] = value
    return {"remembered": key}


async def save(name: str, text: str, tool_context: ToolContext) -> dict:
    return {"version": await tool_context.save_artifact(name, types.Part(text=text))}


async def load(name: str, tool_context: ToolContext) -> dict:
    part = await tool_context.load_artifact(name)
    return {"text": part.text if part else None}


def refund(amount: int) -> dict:
    return {"refunded": amount}


def order(item: str) -> dict:
    return {"status": "pending"}


root_agent = LlmAgent(
    name="shop",
    model=MODEL,
    instruction="Cart: {cart?}. Plan: {plan?}. City: {user:city?}. Tier: {user:tier?}. Sale: {app:sale?}.",
    tools=[
        remember,
        save,
        load,
        FunctionTool(refund, require_confirmation=True) if IS_MODERN else refund,
        LongRunningFunctionTool(order),
    ],
    sub_agents=[LlmAgent(name="billing", model=MODEL, instruction="You handle bills.")],
)
