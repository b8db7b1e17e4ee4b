"""An agent of Microsoft Agent Framework."""

from agent_framework import Agent, FunctionInvocationContext, tool
from agent_framework.anthropic import AnthropicClient
from agent_framework.gemini import GeminiChatClient
from agent_framework.openai import OpenAIChatClient, OpenAIChatCompletionClient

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
CLIENTS = {
    "anthropic": AnthropicClient,
    "chat": OpenAIChatCompletionClient,
    "gemini": GeminiChatClient,
    "responses": OpenAIChatClient,
}


def client(provider):
    return CLIENTS[provider](model=MODELS[provider], api_key=API_KEY)


async def remember(key: str, value: str, context: FunctionInvocationContext) -> str:
    context.session.state[key] = value
    return "remembered"


async def recall(key: str, context: FunctionInvocationContext) -> str:
    return tools.found(context.session.state.get(key))


guarded = tool(tools.guarded, approval_mode="always_require")


def build(provider):
    model = client(provider)
    helper = Agent(model, name="helper", tools=tools.FREE).as_tool(arg_name="request")
    return Agent(model, "Follow the script.", tools=[*tools.FREE, guarded, remember, recall, helper])


agent = build("responses")
on_chat = build("chat")
on_anthropic = build("anthropic")
on_gemini = build("gemini")
typed = Agent(agent.client, default_options={"response_format": tools.Verdict})
