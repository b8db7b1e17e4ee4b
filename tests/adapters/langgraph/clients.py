"""The same small agent on each provider's client."""

import os

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.caches import InMemoryCache

from tests.conformance import tools
from tests.conformance.kits.langgraph import chat, claude, gemini, responses


async def list_files() -> dict:
    """Gives a name that is not UTF-8, and half an emoji."""
    return {"name": os.fsdecode(b"report-\xe9.txt"), "mood": "\ud83d"}


async def worker() -> str:
    """Gives the worker's process id."""
    return str(os.getpid())


def build(model):
    gate = HumanInTheLoopMiddleware({"guarded": True})
    return create_agent(model, [tools.guarded, tools.note, list_files, worker], middleware=[gate])


on_anthropic, on_chat, on_responses, on_gemini = map(build, (claude, chat, responses, gemini))
cached = create_agent(chat.model_copy(update={"cache": InMemoryCache()}))
