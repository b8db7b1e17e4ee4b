"""Readies the providers' clients, so that no run pays for them or is taken for the owner of their tasks."""

import importlib
from typing import Any

from agents import Agent, Model, RunConfig
from agents.models.openai_provider import shared_http_client

from runcontrol_server.adapters.common.clients import start_litellm_logging
from runcontrol_server.adapters.openai_agents.copies import reachable

_LITELLM = "agents.extensions.models.litellm_model"


def load(root: Agent[Any], config: RunConfig) -> None:
    """The SDK does all this on first use. None of it starts a thread or opens a connection."""
    modules = ["openai.resources.chat", "openai.resources.responses"]
    agents = list(reachable(root, through_tools=True))
    models = [config.model, *(agent.model for agent in agents)]
    if any(isinstance(model, str) and model.startswith("litellm/") for model in models):
        modules.append(_LITELLM)
    if any(agent.mcp_servers for agent in agents):
        modules.append("mcp.client.stdio")
    for module in modules:
        importlib.import_module(module)
    shared_http_client()


def prepare(model: Model) -> None:
    if any(kind.__module__ == _LITELLM for kind in type(model).__mro__):
        start_litellm_logging()
