"""Google ADK."""

from google.adk.agents import LlmAgent
from google.adk.integrations.openai import OpenAIResponsesLlm
from google.adk.models import Gemini, LiteLlm
from google.adk.models.anthropic_llm import AnthropicLlm
from google.adk.tools import AgentTool, FunctionTool, ToolContext
from google.genai import types

from tests.conformance import tools
from tests.providers import MODELS

CAPABILITIES = {
    "reasoning",
    "files",
    "usage",
    "approvals",
    "edits",
    "client_tools",
    "sub_agents",
    "structured_output",
    "state",
    "shared_state",
    "artifacts",
    "steps",
}
PROVIDERS = ["gemini", "interactions", "anthropic", "chat", "responses"]
CLIENTS = {
    "gemini": Gemini(model=MODELS["gemini"]),
    "interactions": Gemini(model=MODELS["interactions"], use_interactions_api=True),
    "anthropic": AnthropicLlm(model=MODELS["anthropic"]),
    "chat": LiteLlm(model=f"openai/{MODELS['chat']}"),
    "responses": OpenAIResponsesLlm(model=MODELS["responses"]),
}


def remember(key: str, value: str, tool_context: ToolContext) -> str:
    tool_context.state[key] = value
    return "remembered"


def recall(key: str, tool_context: ToolContext) -> str:
    return tools.found(tool_context.state.get(key))


async def save(name: str, text: str, tool_context: ToolContext) -> str:
    await tool_context.save_artifact(name, types.Part(text=text))
    return "saved"


async def load(name: str, tool_context: ToolContext) -> str:
    part = await tool_context.load_artifact(name)
    return tools.found(part and part.text)


guarded = FunctionTool(tools.guarded, require_confirmation=True)


def build(model):
    helper = AgentTool(LlmAgent(name="helper", model=model, tools=tools.FREE), include_plugins=False)
    return LlmAgent(
        name="agent", model=model, tools=[*tools.FREE, guarded, helper, remember, recall, save, load]
    )


agent, on_interactions, on_anthropic, on_chat, on_responses = (build(CLIENTS[name]) for name in PROVIDERS)
typed = LlmAgent(name="typed", model=agent.model, output_schema=tools.Verdict)
