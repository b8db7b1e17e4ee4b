"""What all the runs of one app share."""

from collections.abc import Iterator
from pathlib import Path

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.apps import App
from google.adk.cli.service_registry import load_services_module
from google.adk.cli.utils.service_factory import create_memory_service_from_options
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import BaseNode, Workflow

from runcontrol_server.agent import AgentError

_STOCK_AGENTS = (LlmAgent, SequentialAgent, ParallelAgent, LoopAgent)


class Served:
    def __init__(self, value: App | BaseNode, name: str, folder: Path, options: dict[str, str]) -> None:
        # A folder's or an agent's name need not be one that App would accept.
        self.app = value if isinstance(value, App) else App.model_construct(name=name, root_agent=value)
        # Each run takes a copy, and gives it services of its own.
        self.runner = Runner(app=self.app, app_name=name, session_service=InMemorySessionService())
        self.root = self.runner.agent
        if uri := options.get("adk_memory"):
            load_services_module(str(folder))
        try:
            self.memory = create_memory_service_from_options(base_dir=folder, memory_service_uri=uri)
        except ValueError as error:
            raise AgentError(f"--adk-memory: {error}") from None
        self.screens_input = self._has_plugin("on_user_message_callback")
        watched = self._has_plugin("on_event_callback") or self._has_plugin("after_model_callback")
        # The agents whose tokens nothing in the app can see or change.
        self.unwatched = set() if watched else {it.name for it in _unwatched(self.root)}

    def nodes(self) -> list[BaseNode]:
        return list(_nodes(self.root, set()))

    def toolsets(self) -> list[BaseToolset]:
        tools = (tool for node in self.nodes() for tool in getattr(node, "tools", ()))
        return [tool for tool in tools if isinstance(tool, BaseToolset)]

    def _has_plugin(self, callback: str) -> bool:
        stock = getattr(BasePlugin, callback)
        return any(getattr(getattr(it, callback), "__func__", None) is not stock for it in self.app.plugins)


def _unwatched(agent: BaseNode) -> Iterator[BaseAgent]:
    if isinstance(agent, BaseAgent) and type(agent) in _STOCK_AGENTS:
        # A watcher's sub-agents are left out too, since their events can pass through it.
        if isinstance(agent, LlmAgent) and (
            agent.after_model_callback or agent.planner or agent.code_executor
        ):
            return
        yield agent
        for child in agent.sub_agents:
            yield from _unwatched(child)


def _nodes(node: BaseNode, seen: set[int]) -> Iterator[BaseNode]:
    if id(node) in seen:
        return
    seen.add(id(node))
    yield node
    children = [it.agent for it in getattr(node, "tools", ()) if isinstance(it, AgentTool)]
    steps = node.graph.nodes if isinstance(node, Workflow) and node.graph else []
    for child in *children, *steps, *getattr(node, "sub_agents", ()):
        yield from _nodes(child, seen)
