"""Copies of agents for one conversation of one run. The user's objects are shared, and never changed."""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from agents import Agent, FunctionTool, Handoff, Tool, handoff

from runcontrol_server.adapters.openai_agents import handoffs, servers
from runcontrol_server.adapters.openai_agents.hooks import Hooks, own_hooks
from runcontrol_server.agent import AgentError

if TYPE_CHECKING:
    from runcontrol_server.adapters.openai_agents.conversation import Conversation

T = TypeVar("T")


def named(root: Agent[Any], name: str) -> Agent[Any] | None:
    """The agent of that name among those that handoffs lead to."""
    return next((agent for agent in reachable(root) if agent.name == name), None)


def reachable(root: Agent[Any], *, through_tools: bool = False) -> Iterator[Agent[Any]]:
    found, seen = [root], {id(root)}
    for agent in found:
        yield agent
        tools = [tool for tool in agent.tools if through_tools and isinstance(tool, FunctionTool)]
        for target in *map(handoffs.target_of, agent.handoffs), *(tool._agent_instance for tool in tools):
            if target and id(target) not in seen:
                seen.add(id(target))
                found.append(target)


def check_names(served: Agent[Any]) -> None:
    """The ledger knows the agent that has the turn by its name, also in an agent that is a tool."""
    for root in reachable(served, through_tools=True):
        ((name, count),) = Counter(agent.name for agent in reachable(root)).most_common(1)
        if count > 1:
            raise AgentError(
                f"{root.name!r} and its handoffs include two agents named {name!r}, so a session could not "
                "tell which has the turn. Give each a name of its own"
            )


def can_be_found(root: Agent[Any]) -> bool:
    """Whether a later attempt could tell where a handoff led."""
    return all(handoffs.target_of(entry) for agent in reachable(root) for entry in agent.handoffs)


class Originals:
    """What each of a run's copies was made from. The agent's code can pass back a copy or its clone."""

    def __init__(self) -> None:
        # By `id`: the copy, which this keeps alive, and its original.
        self._known: dict[int, tuple[Any, Any]] = {}

    def note(self, made: T, original: object) -> T:
        self._known[id(made)] = made, original
        return made

    def of(self, value: T) -> T:
        return self._known[id(value)][1] if id(value) in self._known else value


class Copies:
    def __init__(self, conversation: "Conversation", extra_tools: Sequence[Tool]) -> None:
        self._conversation = conversation
        self._originals = conversation.group.originals
        # They have no original, so a clone that runs in another conversation loses them.
        self._extra_tools = [self._originals.note(tool, None) for tool in extra_tools]
        self._made: dict[int, Agent[Any]] = {}

    def of(self, agent: Agent[Any]) -> Agent[Any]:
        original = self._originals.of(agent)
        if id(original) not in self._made:
            self._made[id(original)] = self._originals.note(self._copy(original), original)
        return self._made[id(original)]

    def _copy(self, original: Agent[Any]) -> Agent[Any]:
        agent: Any = copy.copy(original)
        unconnected = list(original.mcp_servers)

        async def get_mcp_tools(context: Any) -> list[Tool]:
            while unconnected:
                await servers.connect(unconnected.pop(0))
            return self._watched(await type(agent).get_mcp_tools(agent, context), agent.name)

        agent.hooks = Hooks(self._conversation, own_hooks(original))
        tools = list(filter(None, map(self._originals.of, original.tools)))
        own = {tool.name for tool in tools}
        extra = [tool for tool in self._extra_tools if tool.name not in own]
        agent.tools = [*self._watched(tools, agent.name), *extra]
        agent.handoffs = [self._handoff(self._originals.of(entry), agent) for entry in original.handoffs]
        if agent.name in self._conversation.resumed_callers and agent.reset_tool_choice:
            # The SDK does this once it has seen a call, or a forced call would be made again.
            agent.model_settings = replace(agent.model_settings, tool_choice=None)
        agent.get_mcp_tools = get_mcp_tools
        return agent  # type: ignore[no-any-return]

    def _watched(self, tools: list[Tool], author: str) -> list[Tool]:
        group = self._conversation.group
        group.tools.update({(author, tool.name): tool for tool in tools if isinstance(tool, FunctionTool)})
        return [
            self._originals.note(group.calls.watched(tool, author), tool)
            if isinstance(tool, FunctionTool)
            else tool
            for tool in tools
        ]

    def _handoff(self, entry: Agent[Any] | Handoff[Any, Any], source: Agent[Any]) -> Handoff[Any, Any]:
        original = entry if isinstance(entry, Handoff) else handoff(entry)
        return self._originals.note(handoffs.watched(original, source, self._conversation, self.of), entry)
