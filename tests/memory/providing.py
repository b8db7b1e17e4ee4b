"""An Agent Framework agent with a context provider that could save outside the ledger."""

from agent_framework import Agent, ContextProvider
from agent_framework.openai import OpenAIChatCompletionClient


class Saves(ContextProvider):
    async def after_run(self, **_):
        pass


saving = Agent(
    OpenAIChatCompletionClient(model="gpt-4o"), context_providers=[Saves("mem"), ContextProvider("idle")]
)
