"""An agent of the OpenAI Agents SDK."""

from agents import (
    Agent,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunContextWrapper,
    function_tool,
)
from agents.extensions.models.litellm_model import LitellmModel
from openai import AsyncOpenAI
from pydantic import BaseModel

from tests.conformance import tools
from tests.providers import API_KEY, MODELS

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
    "steps",
}
PROVIDERS = ["responses", "chat", "anthropic", "gemini"]


def on(provider):
    """The options that put an agent on that provider's client."""
    name = MODELS[provider]
    if provider in ("responses", "chat"):
        kind = OpenAIResponsesModel if provider == "responses" else OpenAIChatCompletionsModel
        return {"model": kind(name, AsyncOpenAI(api_key=API_KEY))}
    # The SDK sends Claude's thinking back only to a model that is asked to reason.
    settings = ModelSettings(reasoning={"effort": "low"})
    return {"model": LitellmModel(f"{provider}/{name}", api_key=API_KEY), "model_settings": settings}


async def remember(context: RunContextWrapper, key: str, value: str) -> str:
    context.context[key] = value
    return "remembered"


async def recall(context: RunContextWrapper, key: str) -> str:
    return tools.found(context.context.get(key))


class Request(BaseModel):
    request: str


def as_tool(agent, **options):
    return agent.as_tool(
        agent.name,
        "Helps.",
        parameters=Request,
        input_builder=lambda given: given["params"]["request"],
        **options,
    )


FREE = [function_tool(function) for function in tools.FREE]
guarded = function_tool(tools.guarded, needs_approval=True)


def build(provider):
    helper = Agent("helper", tools=FREE, **on(provider))
    return helper.clone(
        name="agent", tools=[*FREE, guarded, function_tool(remember), function_tool(recall), as_tool(helper)]
    )


agent = build("responses")
on_chat = build("chat")
on_anthropic = build("anthropic")
on_gemini = build("gemini")
typed = Agent("typed", model=agent.model, output_type=tools.Verdict)
