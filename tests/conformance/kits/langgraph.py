"""LangChain's `create_agent`, with its human-in-the-loop middleware."""

from typing import NotRequired

from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import ToolMessage
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from langgraph.types import Command

from tests.conformance import tools
from tests.providers import API_KEY, MODELS

CAPABILITIES = {
    "reasoning",
    "files",
    "usage",
    "approvals",
    "edits",
    "sub_agents",
    "structured_output",
    "state",
    "steps",
}
PROVIDERS = ["anthropic", "chat", "responses", "gemini"]

claude = ChatAnthropic(model=MODELS["anthropic"], api_key=API_KEY)
chat = ChatOpenAI(model=MODELS["chat"], api_key=API_KEY)
responses = ChatOpenAI(model=MODELS["responses"], api_key=API_KEY, use_responses_api=True)
gemini = ChatGoogleGenerativeAI(model=MODELS["gemini"], api_key=API_KEY)


class State(AgentState):
    plan: NotRequired[str]
    extra: NotRequired[str]


async def remember(key: str, value: str, runtime: ToolRuntime) -> Command:
    """Sets a key of the state."""
    return Command(
        update={key: value, "messages": [ToolMessage("remembered", tool_call_id=runtime.tool_call_id)]}
    )


async def recall(key: str, runtime: ToolRuntime) -> str:
    """Reads a key of the state."""
    return tools.found(runtime.state.get(key))


def build(model):
    sub_agent = create_agent(model, tools.FREE, name="sub_agent")

    async def helper(request: str) -> str:
        """Asks another agent."""
        return (await sub_agent.ainvoke({"messages": [("user", request)]}))["messages"][-1].text

    return create_agent(
        model,
        [*tools.FREE, tools.guarded, remember, recall, helper],
        system_prompt="Follow the script.",
        state_schema=State,
        middleware=[HumanInTheLoopMiddleware({"guarded": True})],
    )


agent = build(claude)
on_chat = build(chat)
on_responses = build(responses)
on_gemini = build(gemini)
typed = create_agent(chat, response_format=ToolStrategy(tools.Verdict))
