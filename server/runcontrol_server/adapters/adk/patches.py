"""Where the adapter enters ADK's private code. Outside a run, each hook only calls what it replaced.

A plugin would not do. It misses agents under `AgentTool(include_plugins=False)`, an earlier plugin can
cut it out, and it sees a tool's result before the agent's own callbacks have redacted it.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

from google.adk.agents import Context, InvocationContext
from google.adk.events import Event
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.base_toolset import BaseToolset

from runcontrol_server.adapters.adk.run import current_adk_run
from runcontrol_server.adapters.common.patches import Patcher

Responses = AsyncGenerator[LlmResponse, None]
Runner = Callable[[], Awaitable[Any]]

_adk = Patcher("google-adk", "2.17.1")


def install() -> None:
    _adk.replace(
        "google.adk.flows.llm_flows.tools._caller:_execute_single_prepared_call",
        "invocation_context, prepared_call, agent, tool_runner",
        _watch_calls,
    )
    _adk.replace(
        "google.adk.workflow._tool_node:_ToolNode._run_tool_with_plugin_callbacks",
        "self, ctx, args",
        _watch_nodes,
    )
    _adk.replace(
        "google.adk.flows.llm_flows.base_llm_flow:BaseLlmFlow._run_and_handle_error",
        "self, response_generator, invocation_context, llm_request, model_response_event",
        _watch_models,
    )


def _watch_calls(execute_call: Callable[..., Awaitable[Event | None]]) -> Callable[..., Any]:
    async def on_call(
        context: InvocationContext, prepared: Any, agent: Any, *, tool_runner: Runner
    ) -> Event | None:
        def execute(runner: Runner) -> Awaitable[Event | None]:
            return execute_call(context, prepared, agent, tool_runner=runner)

        if adk_run := current_adk_run.get():
            call = prepared.tool, prepared.function_args, prepared.tool_context
            return await adk_run.calls.of_model(*call, execute, tool_runner)
        return await execute(tool_runner)

    return on_call


def _watch_nodes(execute_node: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    async def on_node(node: Any, *, ctx: Context, args: dict[str, Any]) -> Any:
        if adk_run := current_adk_run.get():
            return await adk_run.calls.of_node(
                node.tool, args, ctx, lambda: execute_node(node, ctx=ctx, args=args)
            )
        return await execute_node(node, ctx=ctx, args=args)

    return on_node


def _watch_models(read_model: Callable[..., Responses]) -> Callable[..., Any]:
    def on_model(
        flow: Any,
        responses: Responses,
        context: InvocationContext,
        request: LlmRequest,
        *rest: Any,
        **options: Any,
    ) -> Responses:
        if adk_run := current_adk_run.get():
            responses = adk_run.read_model(responses, context, request)
        return read_model(flow, responses, context, request, *rest, **options)

    return on_model


def keep_open(toolset: BaseToolset) -> None:
    """AgentTool closes its agent's toolsets after each call, while other runs still use them."""

    async def stay_open() -> None:
        pass

    toolset.close = stay_open  # type: ignore[method-assign]
