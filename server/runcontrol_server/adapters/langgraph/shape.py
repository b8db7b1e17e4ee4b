"""What a graph takes and gives."""

from typing import Any

from langgraph.channels import BinaryOperatorAggregate, EphemeralValue, LastValue, UntrackedValue
from langgraph.channels.delta import DeltaChannel
from langgraph.graph.state import CompiledStateGraph
from langgraph.pregel import Pregel
from langgraph.types import Overwrite

Graph = Pregel[Any, Any, Any, Any]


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

    def overwrite(self, name: str, value: Any, is_set: bool = True) -> Any:
        channel = self.graph.channels[name]
        if isinstance(channel, BinaryOperatorAggregate):
            # A channel with no value yet would keep the wrapper itself.
            return Overwrite(value) if is_set or channel.is_available() else value
        reduces = isinstance(channel, DeltaChannel) or (name == "messages" and not self.replaces)
        return Overwrite(value) if reduces else value
