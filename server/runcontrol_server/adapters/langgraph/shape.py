"""What a graph takes and gives."""

from collections.abc import Iterator
from typing import Any

from langgraph.channels import BinaryOperatorAggregate, EphemeralValue, LastValue, UntrackedValue
from langgraph.channels.delta import DeltaChannel
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.types import Overwrite

from runcontrol_server.adapters.langgraph.checks import Checks, checks_of

Graph = Pregel[Any, Any, Any, Any]
# The names of the nodes that lead from the root graph to a subgraph or a node.
Path = tuple[str, ...]


def path_of(ns: str) -> Path:
    """A namespace also has each node's task id, and a number for a node's second or later subgraph."""
    return tuple(part.partition(":")[0] for part in ns.split("|") if not part.isdigit())


class Shape:
    def __init__(self, graph: Graph) -> None:
        # A subgraph's `checkpointer=True`, or False, would refuse the session's saver.
        self.graph = graph.copy({"checkpointer": None}) if isinstance(graph.checkpointer, bool) else graph
        self.inputs: set[str] = set()
        if isinstance(graph, CompiledStateGraph):
            self.inputs = set(graph.builder.schemas[graph.builder.input_schema]) - {"__root__"}
        self.chat = "messages" in self.inputs
        # With no reducer, an input takes the place of the earlier messages.
        self.replaces = isinstance(
            graph.channels.get("messages"), LastValue | EphemeralValue | UntrackedValue
        )
        self.takes_tools = self.chat and "tools" in self.inputs
        self.agent_name: str | None = (graph.config or {}).get("metadata", {}).get("lc_agent_name")
        # The graphs whose nodes write to the conversation, each with its checks.
        self.speakers = dict(_speakers(graph, ()))
        self.checks_replies = any(checks_of(each) for each in self.graphs())
        # Code of the author's own may take the last message for all that is new, as a guard usually does.
        own_checks = self.speakers[()]
        has_hooks = any(name.endswith((".before_agent", ".before_model")) for name in graph.nodes)
        self.reads_every_message = own_checks.model_node == "model" and not (
            has_hooks or own_checks.in_model_node
        )

    def graphs(self) -> list[Graph]:
        """The graph, and each subgraph that LangGraph can find."""
        subgraphs = (subgraph for _, subgraph in self.graph.get_subgraphs(recurse=True))
        return [self.graph, *(subgraph for subgraph in subgraphs if isinstance(subgraph, Pregel))]

    def overwrite(self, name: str, value: Any, is_set: bool = True) -> Any:
        channel = self.graph.channels[name]
        if isinstance(channel, BinaryOperatorAggregate):
            # A channel with no value yet would keep the wrapper itself.
            return Overwrite(value) if is_set or channel.is_available() else value
        reduces = isinstance(channel, DeltaChannel) or (name == "messages" and not self.replaces)
        return Overwrite(value) if reduces else value


def _speakers(graph: Graph, path: Path) -> Iterator[tuple[Path, Checks]]:
    """A subgraph that is itself a node hands its messages on. One that a function invokes may not."""
    yield path, checks_of(graph)
    if "messages" in graph.channels:
        for name, node in graph.nodes.items():
            if isinstance(node.bound, Pregel) and "messages" in node.bound.output_channels:
                yield from _speakers(node.bound, (*path, name))
