"""Does once, as the agents are loaded, what ADK would otherwise do in each worker's first run."""

import asyncio
import functools
import importlib
from collections.abc import Iterable
from contextlib import suppress
from inspect import isfunction

from google.adk.agents import LlmAgent
from google.adk.events import Event
from google.adk.models import BaseLlm
from google.adk.models.google_llm import Gemini
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import BaseNode
from google.genai import types

_LAZY_MODULES = (
    "agents._agent_router",
    "apps.compaction",
    "auth.auth_preprocessor",
    "flows.llm_flows.auto_flow",
    "models.google_llm",
    "tools.google_search_tool",
    "tools.vertex_ai_search_tool",
    "workflow._llm_agent_wrapper",
    "workflow._node_runner_utils",
)
# google-genai builds a type's validator on first use.
_LAZY_TYPES = (
    *(Event, LlmRequest, LlmResponse, types.Blob, types.Content, types.Part, types.Tool),
    *(types.FunctionCall, types.FunctionDeclaration, types.FunctionResponse),
    *(types.GenerateContentConfig, types.GenerateContentResponse, types.LiveConnectConfig),
    *(types.AudioTranscriptionConfig, types.File, types.ModelContent, types.UserContent),
)


def up() -> None:
    for name in _LAZY_MODULES:
        importlib.import_module(f"google.adk.{name}")
    for model in _LAZY_TYPES:
        model.model_rebuild()


def import_clients(nodes: Iterable[BaseNode]) -> None:
    """ADK imports LiteLLM for the first call, which would take seconds in each new worker."""
    for node in nodes:
        # An unknown model or a missing package is for a run to report.
        with suppress(ValueError, ImportError):
            if isinstance(node, LlmAgent) and _is_litellm(node.canonical_model):
                import_litellm()


@functools.cache
def import_litellm() -> None:
    importlib.import_module("google.adk.models.lite_llm")._ensure_litellm_imported()


def _is_litellm(model: BaseLlm) -> bool:
    return any(kind.__name__ == "LiteLlm" for kind in type(model).__mro__)


def clients(nodes: Iterable[BaseNode]) -> None:
    """A Gemini client reads all certificates three times as it is made, and connects only later."""

    async def make_clients() -> None:
        for node in nodes:
            # A missing key or an unknown model is for a run to report.
            with suppress(Exception):
                if isinstance(node, LlmAgent) and type(model := node.canonical_model) is Gemini:
                    _ = model.api_client
            with suppress(Exception):
                _declare_functions(node)

    # ADK keeps a client for each loop, and the runs will use this one.
    with suppress(RuntimeError):
        asyncio.get_event_loop().run_until_complete(make_clients())


def _declare_functions(node: BaseNode) -> None:
    """ADK builds a function's declaration once, when a request first needs it."""
    tools = [FunctionTool(tool) if isfunction(tool) else tool for tool in getattr(node, "tools", ())]
    LlmRequest().append_tools([tool for tool in tools if type(tool) is FunctionTool])
