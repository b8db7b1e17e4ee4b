"""Hosts an agent or a workflow of Microsoft Agent Framework."""

from functools import partial
from typing import Any

from agent_framework import (
    AgentMiddlewareLayer,
    FunctionalWorkflow,
    RawAgent,
    SupportsAgentRun,
    Workflow,
    WorkflowAgent,
)

from runcontrol_server.adapters.agent_framework import patches
from runcontrol_server.adapters.agent_framework.run import run_agent
from runcontrol_server.adapters.agent_framework.templates import Template
from runcontrol_server.adapters.agent_framework.workflows import run_workflow
from runcontrol_server.agent import Agent, AgentError


def adapt(target: Any, options: dict[str, str]) -> Agent | None:
    if isinstance(target, RawAgent) and not isinstance(target, AgentMiddlewareLayer):
        raise AgentError("a RawAgent takes no middleware, so its tool calls cannot be stored. Use Agent")
    if isinstance(target, FunctionalWorkflow):
        raise AgentError("a functional workflow cannot be served. Build one with WorkflowBuilder")
    if isinstance(target, Workflow | WorkflowAgent):
        workflow = target if isinstance(target, Workflow) else target.workflow
        run = partial(run_workflow, Template(workflow))
    elif isinstance(target, SupportsAgentRun):
        run = partial(run_agent, target)
    else:
        return None
    patches.install()
    return Agent(run, "agent-framework", target.description or "", client_tools=True)
