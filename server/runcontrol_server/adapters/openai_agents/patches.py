"""Watches the agents that run inside the served one: as its tools, in its guardrails, or in its code."""

import asyncio
from contextvars import ContextVar
from typing import Any

from agents import Agent, RunConfig, RunResult, RunResultStreaming, RunState
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.tool_context import ToolContext

from runcontrol_server.adapters.common.patches import Patcher
from runcontrol_server.adapters.openai_agents.conversation import Conversation, Shared

_sdk = Patcher("openai-agents", "0.30.0")

current: ContextVar[Shared | None] = ContextVar("runcontrol_openai_agents", default=None)


def install() -> None:
    """`Agent.as_tool` passes no hooks on, so the SDK's runner is the one place that sees every agent."""
    for method in "run", "run_streamed":
        _sdk.require(f"agents.run:AgentRunner.{method}", "self, starting_agent, input")
    # The adapter's copies of agents and tools read these private fields.
    for field in "FunctionTool._agent_instance", "FunctionTool._is_agent_tool", "Handoff._agent_ref":
        _sdk.require(f"agents:{field}")
    runner = get_default_agent_runner()
    if not isinstance(runner, _Runner):
        set_default_agent_runner(_Runner(runner))


def outer_runner() -> AgentRunner:
    runner = get_default_agent_runner()
    return runner.wrapped if isinstance(runner, _Runner) else runner


def _begin(
    shared: Shared, root: Agent[Any], input: Any, options: dict[str, Any]
) -> tuple[Conversation, Agent[Any], Any]:
    given = options.get("run_config")
    config = given if isinstance(given, RunConfig) else RunConfig(**(given or {}))
    context = options.get("context")
    call_id = context.tool_call_id if isinstance(context, ToolContext) else ""
    is_tool, goes_on = call_id in shared.calls.agents, isinstance(input, RunState)
    if not is_tool:
        conversation = Conversation(shared, config)
    elif goes_on:
        conversation = shared.inner[call_id]
    else:
        conversation = shared.inner[call_id] = Conversation(shared, config, shown=True)
    options["run_config"] = conversation.config
    if is_tool and not goes_on and call_id in shared.paused:
        options.update(session=None, conversation_id=None, previous_response_id=None)
        return conversation, *conversation.resume(root, shared.paused[call_id])
    return conversation, conversation.start(root), input


class _Runner(AgentRunner):
    def __init__(self, wrapped: AgentRunner) -> None:
        self.wrapped = wrapped

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if (shared := current.get()) is None:
            return await self.wrapped.run(starting_agent, input, **options)
        conversation, agent, input = _begin(shared, starting_agent, input, options)
        result = await self.wrapped.run(agent, input, **options)
        conversation.finish(result.new_items)
        return result

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        if (shared := current.get()) is None:
            return self.wrapped.run_streamed(starting_agent, input, **options)
        conversation, agent, input = _begin(shared, starting_agent, input, options)
        result = self.wrapped.run_streamed(agent, input, **options)

        def finish(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and task.exception() is None:
                conversation.finish(result.new_items)

        assert result.run_loop_task
        result.run_loop_task.add_done_callback(finish)
        return result
