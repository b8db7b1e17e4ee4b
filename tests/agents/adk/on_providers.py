"""ADK agents on real clients."""

import os
import re

from google.adk.agents import Context, LlmAgent
from google.adk.agents.context_cache_config import ContextCacheConfig
from google.adk.apps import App
from google.adk.integrations.openai import OpenAIResponsesLlm
from google.adk.models import Gemini, LiteLlm
from google.adk.models.anthropic_llm import AnthropicLlm
from google.adk.plugins import LoggingPlugin
from google.adk.tools import AgentTool, ToolContext
from google.adk.workflow import RetryConfig, Workflow, node
from google.genai import types

from tests.conformance import tools
from tests.conformance.kits.adk import guarded
from tests.providers import MODELS, PNG

GEMINI = Gemini(model=MODELS["gemini"])
CLAUDE = AnthropicLlm(model=MODELS["anthropic"])


async def photo() -> dict:
    return {"place": "Oslo", "image": types.Part.from_bytes(data=PNG, mime_type="image/png")}


def list_folder(tool_context: ToolContext) -> dict:
    name = tool_context.state["file"] = os.fsdecode(b"report-\xe9.txt")
    return {"name": name}


def surroundings(tool_context: ToolContext) -> dict:
    return {"pid": os.getpid(), "settings": dict(tool_context.custom_metadata)}


def on(model, name="agent", **options):
    given = [tools.echo, tools.hang, guarded, photo, list_folder, surroundings]
    return LlmAgent(name=name, model=model, tools=given, **options)


gemini = on(GEMINI)
interactions = on(Gemini(model=MODELS["interactions"], use_interactions_api=True))
claude = on(CLAUDE)
litellm_claude = on(LiteLlm(model=f"anthropic/{MODELS['anthropic']}", thinking={"type": "adaptive"}))
litellm = on(LiteLlm(model=f"openai/{MODELS['chat']}"))
responses = on(OpenAIResponsesLlm(model=MODELS["responses"]))


def mask_cards(callback_context, llm_response):
    for part in llm_response.content.parts:
        if part.text:
            part.text = re.sub(r"\d{16}", "[card]", part.text)


masked = on(GEMINI, after_model_callback=mask_cards)
logged = App(name="logged", root_agent=gemini, plugins=[LoggingPlugin()])
cached = App(
    name="cached",
    root_agent=on(GEMINI, instruction="Be brief. " * 3000),
    context_cache_config=ContextCacheConfig(cache_intervals=1),
)
long_cached = App(name="long", root_agent=claude, context_cache_config=ContextCacheConfig(ttl_seconds=3600))

retry = RetryConfig(max_attempts=2, initial_delay=0)
recovering = Workflow(name="recovering", edges=[("START", node(on(GEMINI), retry_config=retry))])


@node(rerun_on_resume=True)
async def run_masked(ctx: Context, node_input: str):
    await ctx.run_node(on(GEMINI, after_model_callback=mask_cards), node_input)


dynamic = Workflow(name="dynamic", edges=[("START", run_masked)])
delegating = LlmAgent(
    name="delegating",
    model=GEMINI,
    tools=[AgentTool(on(GEMINI, "clerk"))],
    on_tool_error_callback=lambda **_: {"error": "Carry on."},
)
