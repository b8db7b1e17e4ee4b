"""Hosts an agent or a workflow of Microsoft Agent Framework."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from agent_framework import (
    AgentMiddlewareLayer,
    FunctionalWorkflow,
    FunctionalWorkflowAgent,
    FunctionalWorkflowDefinition,
    RawAgent,
    SupportsAgentRun,
    Workflow,
    WorkflowAgent,
)

from runcontrol_server.adapters.agent_framework import middleware, patches, warm
from runcontrol_server.adapters.agent_framework.blueprints import Blueprint
from runcontrol_server.adapters.agent_framework.context import Hosting, current
from runcontrol_server.adapters.agent_framework.functional import FunctionalBlueprint, run_functional
from runcontrol_server.adapters.agent_framework.records import Records
from runcontrol_server.adapters.agent_framework.run import run_agent
from runcontrol_server.adapters.agent_framework.workflows import run_workflow
from runcontrol_server.agent import Agent, AgentError, Run

__all__ = ["adapt", "host"]

_FUNCTIONAL = FunctionalWorkflow | FunctionalWorkflowDefinition | FunctionalWorkflowAgent
_PerRun = Callable[[Run], dict[str, Any]]


def adapt(target: Any, options: dict[str, str]) -> Agent | None:
    return host(target) if isinstance(target, SupportsAgentRun | Workflow | _FUNCTIONAL) else None


def host(
    target: Any, *, options: _PerRun | None = None, function_invocation_kwargs: _PerRun | None = None
) -> Agent:
    """Each callable gives that argument of `agent.run`, for the agent or for each agent of the workflow."""
    patches.install()
    play: Callable[[Hosting], Awaitable[None]]
    if isinstance(target, _FUNCTIONAL):
        if options or function_invocation_kwargs:
            raise AgentError("a functional workflow runs its agents itself, so host() can give them nothing")
        function = FunctionalBlueprint(target)
        play, agents, pickles = partial(run_functional, function), [], function.pickles
    elif isinstance(target, Workflow | WorkflowAgent):
        blueprint = Blueprint(target if isinstance(target, Workflow) else target.workflow)
        play, agents, pickles = partial(run_workflow, blueprint), blueprint.agents, blueprint.pickles
    else:
        play, agents, pickles = partial(run_agent, target), [target], None
    for agent in agents:
        _check(agent)
        warm.prepare(agent)

    async def start(run: Run) -> None:
        kwargs = (function_invocation_kwargs or _settings)(run)
        hosting = Hosting(run, Records(run), options(run) if options else {}, kwargs, pickles)
        current.set(hosting)
        with hosting.progress.at("work").entered():
            await play(hosting)

    return Agent(
        start,
        "agent-framework",
        target.description or "",
        client_tools=not isinstance(target, _FUNCTIONAL),
        checks_replies=any(map(middleware.checks_replies, agents)),
        can_continue=pickles is not None or middleware.shows_steps(target),
        # A workflow's executors, and a remote agent's service, keep histories of their own.
        takes_history=pickles is None and isinstance(target, AgentMiddlewareLayer),
    )


def _settings(run: Run) -> dict[str, Any]:
    """The framework passes its own values under keys that start with an underscore."""
    return {key: value for key, value in run.input.settings.items() if not key.startswith("_")}


def _check(agent: SupportsAgentRun) -> None:
    if isinstance(agent, RawAgent) and not isinstance(agent, AgentMiddlewareLayer):
        raise AgentError("a RawAgent takes no middleware, so its steps cannot be stored. Use Agent")
    defaults = getattr(agent, "default_options", {})
    if defaults.get("conversation") or str(defaults.get("conversation_id")).startswith("conv_"):
        raise AgentError(
            "the agent's options name a conversation at its provider, which all sessions would share and "
            "no rewind would reach. Leave that option out: the ledger keeps each session's history"
        )
