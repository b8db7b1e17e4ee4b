"""All changes to the SDK's own code. Outside a run, each leaves the SDK's behaviour as it is."""

import asyncio
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from agents import Agent, Model, RunConfig, RunResult, RunResultStreaming, RunState
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.run_config import DEFAULT_MAX_TURNS
from agents.tool_context import ToolContext

from runcontrol_server.adapters.common.lasting import lasting
from runcontrol_server.adapters.common.patches import Patcher
from runcontrol_server.adapters.openai_agents import errors
from runcontrol_server.adapters.openai_agents.conversation import Conversation, Conversations
from runcontrol_server.adapters.openai_agents.hooks import conversation_of
from runcontrol_server.adapters.openai_agents.models import WatchedModel

_sdk = Patcher("openai-agents", "0.30.0")
_LOOP = "agents.run_internal.run_loop"
# The runner's options that make the provider keep the history.
_CHAINING = ("conversation_id", "previous_response_id", "auto_previous_response_id")

current: ContextVar[Conversations | None] = ContextVar("runcontrol_openai_agents", default=None)


def install() -> None:
    """`Agent.as_tool` passes no hooks on, so the SDK's runner is the one place that sees every agent."""
    _patch_once()
    runner = get_default_agent_runner()
    if not isinstance(runner, _Runner):
        set_default_agent_runner(_Runner(runner))


@functools.cache
def _patch_once() -> None:
    for method in "run", "run_streamed":
        _sdk.require(f"agents.run:AgentRunner.{method}", "self, starting_agent, input")
    # The adapter reads these private fields.
    for field in "FunctionTool._agent_instance", "Handoff._agent_ref":
        _sdk.require(f"agents:{field}")
    _sdk.require("agents:ItemHelpers._convert_tool_output_as_structured", "output")
    _sdk.require("agents:ModelBehaviorError._terminal_usage")
    _sdk.replace(f"{_LOOP}:get_model", "agent, run_config", _watch_models)
    for module in _LOOP, "agents.models.openai_responses":
        _sdk.replace(f"{module}:response_terminal_failure_error", "event_type, response", _keep_cause)
    _sdk.replace(f"{_LOOP}:response_error_event_failure_error", "event_type, event", _keep_cause)
    _sdk.replace(
        "agents.mcp.util:MCPUtil._extract_custom_data",
        "server, context, tool_name, tool_display_name, arguments, result, tool_output",
        _notice_mcp_errors,
    )
    _sdk.replace(
        "agents.tracing.processors:BatchTraceProcessor._ensure_thread_started", "self", _share_thread
    )


def _watch_models(get_model: Callable[..., Model]) -> Callable[..., Any]:
    def watched(agent: Agent[Any], run_config: RunConfig) -> Any:
        conversation = conversation_of(agent)
        if conversation and conversation.replay:
            return conversation.replay
        model, group = get_model(agent, run_config), current.get()
        return WatchedModel(model, group, conversation) if group else model

    return watched


def _keep_cause(make_error: Callable[..., Any]) -> Callable[..., Any]:
    return lambda event_type, source: errors.with_cause(make_error(event_type, source), source)


def _notice_mcp_errors(extract: Callable[..., Any]) -> Callable[..., Any]:
    """The SDK gives a result that has `isError` as ordinary text, and this is the last to see the flag."""
    is_error = _sdk.require("agents.mcp._compat:result_is_error", "result")

    def notice(*, context: Any, result: Any, **others: Any) -> Any:
        if (group := current.get()) and isinstance(context, ToolContext) and is_error(result):
            group.calls.failed.add(context.tool_call_id)
        return extract(context=context, result=result, **others)

    return notice


def _share_thread(start: Callable[..., None]) -> Callable[..., None]:
    """The first trace starts the exporter's thread, which must not be taken for the work of that run."""

    def start_shared(processor: Any) -> None:
        if not (processor._worker_thread and processor._worker_thread.is_alive()):
            lasting(lambda: start(processor))

    return start_shared


def outer_runner() -> AgentRunner:
    runner = get_default_agent_runner()
    return runner.wrapped if isinstance(runner, _Runner) else runner


class _Inner:
    """A call of the runner within a run: that of an agent which is a tool, or one by the agent's own code."""

    def __init__(self, group: Conversations, root: Agent[Any], input: Any, options: dict[str, Any]) -> None:
        context = options.get("context")
        call_id = context.tool_call_id if isinstance(context, ToolContext) else ""
        self._group, self._is_tool = group, group.calls.agents.get(call_id) is root
        goes_on = isinstance(input, RunState)
        self.conversation = group.inner[call_id] if self._is_tool and goes_on else self._converse(options)
        self.agent, self.input = self.conversation.start(root), input
        if not self._is_tool:
            for request in input.get_interruptions() if goes_on else ():
                group.unasked.pop(request.call_id, None)
            self.options = {**options, "run_config": self.conversation.config}
            return
        group.inner[call_id] = self.conversation
        self._call_id = call_id
        group.calls.enter(call_id)
        if not goes_on and (paused := group.paused.get(call_id)):
            self.agent, self.input = self.conversation.resume(root, paused)
            options["session"] = None
            if options.get("previous_response_id"):
                options["previous_response_id"] = paused.get("response_id")
        self.options = options | self.conversation.options()

    def _converse(self, options: dict[str, Any]) -> Conversation:
        given = options.get("run_config")
        return Conversation(
            self._group,
            given if isinstance(given, RunConfig) else RunConfig(**(given or {})),
            # Any other runner is never resumed from the ledger and is not heard, so it keeps its hooks.
            options.get("hooks") if self._is_tool else None,
            options.get("max_turns", DEFAULT_MAX_TURNS),
            provider_keeps_history=any(map(options.get, _CHAINING)),
        )

    def finish(self, result: RunResult | RunResultStreaming) -> None:
        self.conversation.finish(result.new_items)
        if not self._is_tool:
            self._group.unasked.update({request.call_id: request.name for request in result.interruptions})
        elif result.interruptions:
            self._group.calls.leave_open(self._call_id)


class _Runner(AgentRunner):
    def __init__(self, wrapped: AgentRunner) -> None:
        self.wrapped = wrapped

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        if (group := current.get()) is None:
            return await self.wrapped.run(starting_agent, input, **options)
        inner = _Inner(group, starting_agent, input, options)
        try:
            result = await self.wrapped.run(inner.agent, inner.input, **inner.options)
        except BaseException:
            inner.conversation.abandon()
            raise
        inner.finish(result)
        return result

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        if (group := current.get()) is None:
            return self.wrapped.run_streamed(starting_agent, input, **options)
        inner = _Inner(group, starting_agent, input, options)
        result = self.wrapped.run_streamed(inner.agent, inner.input, **inner.options)

        def finish(task: asyncio.Task[Any]) -> None:
            if task.cancelled() or task.exception():
                inner.conversation.abandon()
            else:
                inner.finish(result)

        assert result.run_loop_task
        result.run_loop_task.add_done_callback(finish)
        return result
