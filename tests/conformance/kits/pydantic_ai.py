"""A Pydantic AI agent."""

from pydantic_ai import Agent, RunContext, Tool
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.ui import StateDeps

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
PROVIDERS = ["responses", "anthropic", "chat", "gemini"]
CLIENTS = {
    "anthropic": (AnthropicModel, AnthropicProvider),
    "chat": (OpenAIChatModel, OpenAIProvider),
    "gemini": (GoogleModel, GoogleProvider),
    "responses": (OpenAIResponsesModel, OpenAIProvider),
}


async def remember(ctx: RunContext[StateDeps[dict]], key: str, value: str) -> str:
    ctx.deps.state[key] = value
    return "remembered"


async def recall(ctx: RunContext[StateDeps[dict]], key: str) -> str:
    return tools.found(ctx.deps.state.get(key))


def build(provider):
    model_class, provider_class = CLIENTS[provider]
    model = model_class(MODELS[provider], provider=provider_class(api_key=API_KEY))
    sub_agent = Agent(model, tools=tools.FREE)

    async def helper(ctx: RunContext[StateDeps[dict]], request: str) -> str:
        return (await sub_agent.run(request, usage=ctx.usage)).output

    return Agent(
        model,
        instructions="Follow the script.",
        deps_type=StateDeps[dict],
        tools=[*tools.FREE, Tool(tools.guarded, requires_approval=True), remember, recall, helper],
    )


agent = build("responses")
on_anthropic = build("anthropic")
on_chat = build("chat")
on_gemini = build("gemini")
typed = Agent(agent.model, output_type=tools.Verdict)
