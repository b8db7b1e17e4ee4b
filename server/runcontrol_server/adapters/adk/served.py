"""What all the runs of one app share."""

from collections.abc import Iterator
from pathlib import Path

from google.adk.agents import BaseAgent
from google.adk.apps import App
from google.adk.cli.service_registry import load_services_module
from google.adk.cli.utils.service_factory import create_memory_service_from_options
from google.adk.memory import BaseMemoryService, InMemoryMemoryService
from google.adk.runners import Runner
from google.adk.sessions import InMemorySessionService
from google.adk.tools._node_tool import NodeTool
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.workflow import BaseNode, Workflow

from runcontrol_server.adapters.adk import checks, marks
from runcontrol_server.agent import AgentError

# By the name of its app, for an undo action to find.
memory_services: dict[str, BaseMemoryService] = {}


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
            memory = create_memory_service_from_options(base_dir=folder, memory_service_uri=uri)
        except ValueError as error:
            raise AgentError(f"--adk-memory: {error}") from None
        # None for the ledger's, which also takes the place of one that would differ in each worker.
        self.memory = None if type(memory) is InMemoryMemoryService else memory
        memory_services[name] = memory
        self.screens_input = bool(checks.overrides(self.app.plugins, "on_user_message_callback"))
        self.checks_events = not all(
            map(checks.only_observes, checks.overrides(self.app.plugins, "on_event_callback"))
        )
        watchers = checks.overrides(self.app.plugins, "on_event_callback", "after_model_callback")
        # The agents whose tokens nothing in the app can see or change.
        self.unwatched = set() if watchers else {agent.name for agent in checks.unwatched(self.root)}
        # What an agent under an AgentTool says is a tool's result, and is never streamed.
        speakers = _nodes(self.root, set(), into_tools=False)
        self.checks_replies = any(map(checks.checks_replies, speakers)) or not all(
            map(checks.only_observes, watchers)
        )
        nodes = self.nodes()
        self.can_continue = not marks.is_opaque(self.root) and not any(
            marks.is_opaque(node) and marks.replaces_lifecycle(node) for node in nodes
        )
        # A later attempt runs some of the app's own code again, which must find the state as it was.
        self.reruns_code = self.can_continue and any(
            not isinstance(node, BaseAgent) or (marks.is_custom(node) and not marks.is_opaque(node))
            for node in nodes
        )

    def nodes(self) -> list[BaseNode]:
        return list(_nodes(self.root, set(), into_tools=True))

    def toolsets(self) -> list[BaseToolset]:
        tools = (tool for node in self.nodes() for tool in getattr(node, "tools", ()))
        return [tool for tool in tools if isinstance(tool, BaseToolset)]


def _nodes(node: BaseNode, seen: set[int], *, into_tools: bool) -> Iterator[BaseNode]:
    if id(node) in seen:
        return
    seen.add(id(node))
    yield node
    children: list[BaseNode] = [
        tool.agent for tool in getattr(node, "tools", ()) if into_tools and isinstance(tool, AgentTool)
    ]
    children += [
        tool.node for tool in getattr(node, "tools", ()) if into_tools and isinstance(tool, NodeTool)
    ]
    steps = node.graph.nodes if isinstance(node, Workflow) and node.graph else []
    for child in *children, *steps, *getattr(node, "sub_agents", ()):
        yield from _nodes(child, seen, into_tools=into_tools)
