"""Where the adapter changes Pydantic AI's own code. Outside a run, it does as before."""

import copy
import functools
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import Agent, CustomEvent
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.toolsets._deferred_capability_loader import _registered_capability_id

from runcontrol_server.adapters.common.clients import share_fastmcp_servers
from runcontrol_server.adapters.common.patches import Patcher
from runcontrol_server.adapters.pydantic_ai import usage
from runcontrol_server.adapters.pydantic_ai.calls import Calls, place
from runcontrol_server.adapters.pydantic_ai.directions import Recalled
from runcontrol_server.adapters.pydantic_ai.position import Position
from runcontrol_server.adapters.pydantic_ai.prompts import Sendable
from runcontrol_server.adapters.pydantic_ai.values import jsonable
from runcontrol_server.agent import current_run

_pydantic_ai = Patcher("pydantic-ai-slim", "2.85.0")

Function = Callable[..., Any]


@functools.cache
def install() -> None:
    replace = _pydantic_ai.replace
    replace("pydantic_ai:Agent.iter", "self, user_prompt, capabilities", _admit_calls)
    replace("pydantic_ai:RunContext.emit", "self, event", _forward_events)
    for method in "load_capability", "unload_capability":
        replace(f"pydantic_ai:RunContext.{method}", "self, capability", _note_capability_change)
    submitter = "pydantic_ai._agent_graph:_GraphOutputSubmitter"
    replace(f"{submitter}.discard_submission", "self, tool_call_id", _keep_recalled_submission)
    replace("pydantic_ai._agent_graph:_record_billed_usage", "usage, billed", _count_response)
    replace("pydantic_ai._agent_graph:_record_attempts_usage", "usage, attempts", _count_attempts)
    replace("pydantic_ai.direct:_prepare_model", "model, instrument", _count_direct_calls)
    # position.py reads and sets these.
    for field in "run_step", "output_retries_used":
        _pydantic_ai.require(f"pydantic_ai._agent_graph:GraphAgentState.{field}")
    _pydantic_ai.require("pydantic_ai.tool_manager:ToolManager.ctx")
    # directions.py uses these.
    _pydantic_ai.require("pydantic_ai:RunContext._live_output_submitter")
    for field in "status", "output", "refusal", "exhausted":
        _pydantic_ai.require(f"pydantic_ai._output:OutputSubmission.{field}")
    # guards.py reads these.
    _pydantic_ai.require("pydantic_ai.capabilities:Hooks._get", "self, key")
    _pydantic_ai.require("pydantic_ai._fallback:FallbackPredicates", "exception_handlers, response_handlers")
    if not hasattr(Agent(), "_output_validators"):
        raise _pydantic_ai.misfit("an agent has no _output_validators")


def install_for_mcp() -> None:
    """The MCP client is optional and slow to import, so it is patched only once an agent has imported it."""
    if "pydantic_ai.mcp" in sys.modules:
        share_fastmcp_servers()


def _in_run() -> bool:
    """A task that a tool starts in `shared()` inherits `place` but has no run."""
    try:
        current_run()
    except LookupError:
        return False
    return place.get() is not None


def _admit_calls(iterate: Function) -> Function:
    """An agent that another one runs inherits no capabilities from it, and no hook is given the graph."""

    @asynccontextmanager
    async def followed(running: Any, position: Position) -> AsyncIterator[Any]:
        async with running as agent_run:
            position.follow(agent_run)
            yield agent_run

    def patched(self: Agent[Any, Any], *arguments: Any, capabilities: Any = None, **options: Any) -> Any:
        install_for_mcp()
        within = place.get()
        if not (within and _in_run()):
            return iterate(self, *arguments, capabilities=capabilities, **options)
        if any(isinstance(capability, Calls) for capability in capabilities or ()):
            return followed(iterate(self, *arguments, capabilities=capabilities, **options), within.position)
        run = current_run()
        author = self.name if self.name and self.name != run.agent else within.tool or "helper"
        capabilities = [*(capabilities or ()), Calls(run, within, author), Sendable()]
        return iterate(self, *arguments, capabilities=capabilities, **options)

    return patched


def _forward_events(emit: Function) -> Function:
    """A capability that listened for these events would make the model stream."""

    async def patched(self: Any, event: Any) -> Any:
        emitted = await emit(self, event)
        if isinstance(emitted, CustomEvent) and emitted.ui and _in_run():
            current_run().emit(emitted.name, jsonable(emitted.to_payload()))
        return emitted

    return patched


def _note_capability_change(change: Function) -> Function:
    def patched(self: Any, capability: Any, **options: Any) -> Any:
        changed = change(self, capability, **options)
        # A hook of an agent inside the tool has no call's id, and changes only that agent.
        if self.tool_call_id and (within := place.get()):
            capability_id = _registered_capability_id(capability, self)
            within.capability_changes.append((change.__name__, capability_id, options))
        return changed

    return patched


def _keep_recalled_submission(discard: Function) -> Function:
    def patched(self: Any, tool_call_id: str) -> None:
        if not isinstance(self.ctx.deps.output_submissions.get(tool_call_id), Recalled):
            discard(self, tool_call_id)

    return patched


def _count_response(record: Function) -> Function:
    """No hook sees every response that is billed, such as a compaction's or one that a guard cut short."""

    def patched(total: Any, billed: Any) -> None:
        record(total, billed)
        if _in_run():
            usage.count_response(billed)

    return patched


def _count_attempts(record: Function) -> Function:
    def patched(total: Any, attempts: Any) -> None:
        record(total, attempts)
        if attempts and _in_run():
            for attempt in attempts:
                usage.count_attempt(attempt)

    return patched


def _count_direct_calls(prepare: Function) -> Function:
    def patched(model: Any, instrument: Any) -> Any:
        prepared = prepare(model, instrument)
        return usage.CountedModel(prepared) if _in_run() else prepared

    return patched


def pausable(agent: AbstractAgent[Any, Any]) -> AbstractAgent[Any, Any]:
    """A copy that may end with deferred calls. A run's own `output_type` would refuse output validators."""
    agent = copy.copy(agent)
    if isinstance(agent, WrapperAgent):
        agent.wrapped = pausable(agent.wrapped)
    elif isinstance(agent, Agent):
        if not hasattr(getattr(agent, "_output_schema", None), "allows_deferred_tools"):
            raise _pydantic_ai.misfit("an agent has no _output_schema.allows_deferred_tools")
        agent._output_schema = copy.copy(agent._output_schema)
        agent._output_schema.allows_deferred_tools = True
    return agent
