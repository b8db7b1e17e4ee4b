"""Google ADK agents, workflows and apps, with the ledger as their only store."""

import sys
from functools import partial
from pathlib import Path

from google.adk.apps import App
from google.adk.cli.utils.agent_loader import AgentLoader
from google.adk.workflow import BaseNode

from runcontrol_server.adapters.adk import inquiries, live_patches, patches, warm
from runcontrol_server.adapters.adk.run import AdkRun
from runcontrol_server.adapters.adk.served import Served
from runcontrol_server.agent import Agent, AgentError, Run

live_patches.install()
patches.install()
warm.up()


def adapt(value: object, options: dict[str, str]) -> Agent | None:
    if not isinstance(value, App | BaseNode):
        return None
    return _agent(Served(value, value.name, Path.cwd(), options))


def load(path: Path, options: dict[str, str]) -> dict[str, Agent]:
    # ADK imports a folder by its name alone, and would serve whichever module already has it.
    if (module := sys.modules.get(path.name)) and str(path) not in getattr(module, "__path__", ()):
        raise AgentError(f"another module is already named {path.name!r}. Rename the folder")
    value = AgentLoader(str(path.parent)).load_agent(path.name)
    language = "yaml" if (path / "root_agent.yaml").exists() else "python"
    return {path.name: _agent(Served(value, path.name, path.parent, options), language)}


def _agent(served: Served, language: str = "python") -> Agent:
    for toolset in served.toolsets():
        patches.keep_open(toolset)
    patches.share_mcp_servers()
    warm.import_clients(served.nodes())
    warm.clients(served.nodes())

    async def run_agent(run: Run) -> None:
        await (await AdkRun.begin(served, run)).play()

    return Agent(
        run_agent,
        "adk",
        served.root.description,
        client_tools=True,
        checks_replies=served.checks_replies,
        can_continue=served.can_continue,
        inquire=partial(inquiries.answer, served, language),
        takes_history=True,
        live=live_patches.live_function(served),
    )
