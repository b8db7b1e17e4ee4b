"""A workflow object holds the state of one execution, so each run gets a copy."""

from collections.abc import Iterable
from copy import copy, deepcopy
from itertools import chain
from types import MethodType
from typing import Any

from agent_framework import (
    AgentExecutor,
    BaseAgent,
    BaseChatClient,
    Executor,
    FunctionTool,
    MCPStdioTool,
    MCPStreamableHTTPTool,
    Workflow,
    WorkflowAgent,
)

from runcontrol_server.adapters.agent_framework import attributes
from runcontrol_server.adapters.agent_framework.pickles import Pickles

# They keep no state of a session, and may hold connections.
_SHARED = (BaseAgent, BaseChatClient, FunctionTool, MCPStdioTool, MCPStreamableHTTPTool)
_GRAPH_MODULES = ("agent_framework._workflows.", "agent_framework_orchestrations.")


def _parts(value: Any) -> Iterable[Any] | None:
    """None for what is not a container or a piece of the graph."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list | tuple | set):
        return value
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, Executor) or type(value).__module__.startswith(_GRAPH_MODULES):
        return getattr(value, "__dict__", {}).values()
    return None


class Blueprint:
    """What cannot be copied, such as an HTTP client or a lock, is shared by the copies."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow
        self._shared: dict[int, Any] = {}
        found: list[Any] = [workflow]
        seen = set()
        others = []
        for value in found:
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, _SHARED) and not isinstance(value, WorkflowAgent):
                self._shared[id(value)] = value
            elif (parts := _parts(value)) is not None:
                found += parts
            else:
                others.append(value)
        executors = list({id(part): part for part in found if isinstance(part, Executor)}.values())
        self._executors = [executor for executor in executors if isinstance(executor, AgentExecutor)]
        self._others = [executor for executor in executors if attributes.are_unsaved(executor)]
        self.agents = [executor.agent for executor in self._executors]
        self.pickles = Pickles(map(_code, executors), chain.from_iterable(map(_declared, executors)))
        for value in others:
            try:
                deepcopy(value, dict(self._shared))
            except Exception:
                self._shared[id(value)] = value

    def copy(self, streams: bool) -> Workflow:
        """Each `AgentExecutor` gets a shallow copy of its agent."""
        copies = dict(self._shared)
        workflow = deepcopy(self._workflow, copies)
        for original in self._executors:
            executor = copies[id(original)]
            agent = executor._agent = copy(executor.agent)
            for name in "middleware", "context_providers":
                if parts := getattr(agent, name, None):
                    setattr(agent, name, [_rebound(part, copies) for part in parts])
        for other in self._others:
            attributes.save_changes(copies[id(other)], other, self.pickles)
        if not streams:
            # The workflow's events are always streamed, which would make its executors stream too.
            vars(workflow._runner.context)["set_streaming"] = lambda streaming: None
        return workflow


def _code(executor: Executor) -> Any:
    return getattr(executor, "_original_func", type(executor))


def _declared(executor: Executor) -> list[Any]:
    """The types that its handlers take and give. A response handler is known by its request and response."""
    asked = chain.from_iterable(getattr(executor, "_response_handlers", ()))
    return [*executor.input_types, *executor.output_types, *executor.workflow_output_types, *asked]


def _rebound(part: Any, copies: dict[int, Any]) -> Any:
    """An executor may hear from its agent through middleware that both hold, as a handoff's does."""
    if id(part) in copies:
        return copies[id(part)]
    held = {
        name: copies[id(value)]
        for name, value in getattr(part, "__dict__", {}).items()
        if copies.get(id(value), value) is not value
    }
    if held:
        part = copy(part)
        vars(part).update(held)
    return part
