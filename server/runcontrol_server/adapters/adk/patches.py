"""Where the adapter enters ADK's private code. Outside a run, each hook only calls what it replaced.

A plugin would not do. It misses agents under `AgentTool(include_plugins=False)`, an earlier plugin can
cut it out, and it sees a tool's result before the agent's own callbacks have redacted it.
"""

import asyncio
import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from google.adk.agents import BaseAgent, Context, InvocationContext
from google.adk.events import Event
from google.adk.models import BaseLlm
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.base_toolset import BaseToolset

from runcontrol_server.adapters.adk.calls import Runner
from runcontrol_server.adapters.adk.models import Responses
from runcontrol_server.adapters.adk.run import current_adk_run
from runcontrol_server.adapters.adk.steps import Events
from runcontrol_server.adapters.common.lasting import lasting_task
from runcontrol_server.adapters.common.patches import Patcher

_adk = Patcher("google-adk", "2.17.1")
_MCP = "google.adk.tools.mcp_tool.session_context"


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
        _watch_replies,
    )
    _adk.replace(
        "google.adk.flows.llm_flows.context._interactions:"
        "InteractionsRequestProcessor._find_previous_interaction_id",
        "self, invocation_context",
        _follow_whole_interactions,
    )
    _adk.replace(
        "google.adk.models.gemini_context_cache_manager:GeminiContextCacheManager.cleanup_cache",
        "self, cache_name",
        _keep_caches,
    )
    _install_steps()
    _watch_model(BaseLlm)
    BaseLlm.__pydantic_init_subclass__ = classmethod(_watch_model)  # type: ignore[assignment]


def _install_steps() -> None:
    flow, agent = "google.adk.flows.llm_flows.base_llm_flow:BaseLlmFlow", "google.adk.agents:BaseAgent"
    runner, node_runner = "google.adk.runners:Runner", "google.adk.workflow._node_runner:NodeRunner"
    _adk.replace(f"{flow}._run_one_step_async", "self, invocation_context", _step_model)
    _adk.replace(
        "google.adk.flows.llm_flows.functions:handle_function_calls_async",
        "invocation_context, function_call_event, tools_dict",
        _give_recorded_results,
    )
    _adk.replace(
        f"{agent}._handle_agent_callbacks",
        "self, ctx, callback_type, plugin_hook, callbacks, end_invocation_on_content",
        _step_callbacks,
    )
    _adk.replace(f"{agent}._run_with_lifecycle", "self, parent_context, impl_fn", _step_custom_agent)
    _adk.replace(f"{node_runner}.run", "self, node_input, resume_inputs", _step_node)
    _adk.replace(
        f"{runner}._process_event_with_plugin_callbacks", "self, invocation_context, event", _watch_plugins
    )
    _adk.require(f"{flow}._preprocess_async", "self, invocation_context, llm_request")
    _adk.require(
        f"{flow}._postprocess_handle_function_calls_async",
        "self, invocation_context, function_call_event, llm_request",
    )
    _adk.require(f"{node_runner}._create_child_context", "self, resume_inputs")
    _adk.require(f"{runner}._new_invocation_context", "self, session, invocation_id")


def share_mcp_servers() -> None:
    """MCP is optional and slow to import, so it is patched only once an agent has imported it."""
    if _MCP in sys.modules:
        _patch_mcp()


@functools.cache
def _patch_mcp() -> None:
    _adk.replace(f"{_MCP}:SessionContext.start", "self", _share_mcp_server)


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


def _step_model(run_step: Callable[..., Events]) -> Callable[..., Any]:
    def on_step(flow: Any, context: InvocationContext) -> Events:
        if adk_run := current_adk_run.get():
            return adk_run.steps.of_model(flow, context, lambda: run_step(flow, context))
        return run_step(flow, context)

    return on_step


def _give_recorded_results(run_calls: Callable[..., Awaitable[Event | None]]) -> Callable[..., Any]:
    async def on_calls(context: InvocationContext, reply: Event, *rest: Any, **options: Any) -> Event | None:
        adk_run = current_adk_run.get()
        recorded = adk_run.steps.results.pop(reply.id, None) if adk_run else None
        return recorded or await run_calls(context, reply, *rest, **options)

    return on_calls


def _step_callbacks(run_callbacks: Callable[..., Awaitable[Event | None]]) -> Callable[..., Any]:
    def on_callbacks(
        agent: BaseAgent, context: InvocationContext, *, callbacks: list[Any], **options: Any
    ) -> Awaitable[Event | None]:
        def call(chosen: list[Any]) -> Awaitable[Event | None]:
            return run_callbacks(agent, context, callbacks=chosen, **options)

        if adk_run := current_adk_run.get():
            return adk_run.steps.of_callbacks(context, options["end_invocation_on_content"], callbacks, call)
        return call(callbacks)

    return on_callbacks


def _step_custom_agent(run_agent: Callable[..., Events]) -> Callable[..., Any]:
    def on_agent(agent: BaseAgent, parent: InvocationContext, code: Callable[..., Events]) -> Events:
        if (adk_run := current_adk_run.get()) and adk_run.is_opaque(agent):
            steps = adk_run.steps
            return run_agent(
                agent, parent, lambda context: steps.of_opaque(agent, context, lambda: code(context))
            )
        return run_agent(agent, parent, code)

    return on_agent


def _step_node(run_node: Callable[..., Awaitable[Context]]) -> Callable[..., Any]:
    async def on_node(runner: Any, node_input: Any = None, *, resume_inputs: Any = None) -> Context:
        begin = functools.partial(run_node, runner, node_input, resume_inputs=resume_inputs)
        adk_run = current_adk_run.get()
        return await (adk_run.steps.of_node(runner, resume_inputs, begin) if adk_run else begin())

    return on_node


def _watch_plugins(show: Callable[..., Awaitable[Event]]) -> Callable[..., Any]:
    def on_event(runner: Any, *, invocation_context: InvocationContext, event: Event) -> Awaitable[Event]:
        begin = functools.partial(show, runner, invocation_context=invocation_context, event=event)
        adk_run = current_adk_run.get()
        return adk_run.pass_plugins(event, begin) if adk_run else begin()

    return on_event


def _watch_replies(read_model: Callable[..., Responses]) -> Callable[..., Any]:
    def on_reply(
        flow: Any, responses: Responses, context: InvocationContext, request: Any, reply: Any, **options: Any
    ) -> Responses:
        if adk_run := current_adk_run.get():
            responses = adk_run.read_model(responses, context, reply)
        return read_model(flow, responses, context, request, reply, **options)

    return on_reply


def _watch_model(kind: Any, /, **_: Any) -> None:
    """Callbacks, tools and summarizers call a model directly, so each class of model is entered."""
    generate = kind.generate_content_async
    if not (hasattr(generate, "watched") or hasattr(generate, "__isabstractmethod__")):
        kind.generate_content_async = _watch_generate(generate, kind.__name__)
    for subclass in kind.__subclasses__():
        _watch_model(subclass)


def _watch_generate(generate: Callable[..., Responses], client: str) -> Callable[..., Any]:
    @functools.wraps(generate)
    def on_model(model: BaseLlm, *arguments: Any, **options: Any) -> Responses:
        responses = generate(model, *arguments, **options)
        # A subclass may have its own name for the parameter.
        requests = [value for value in (*arguments, *options.values()) if isinstance(value, LlmRequest)]
        if requests and (adk_run := current_adk_run.get()):
            return adk_run.models.call(model, client, requests[0], responses)
        return responses

    on_model.watched = True  # type: ignore[attr-defined]
    return on_model


def _follow_whole_interactions(find: Callable[..., str | None]) -> Callable[..., Any]:
    """With no interaction to follow, ADK sends the whole history, which has the repairs."""

    def on_find(processor: Any, context: InvocationContext) -> str | None:
        found, adk_run = find(processor, context), current_adk_run.get()
        return None if found and adk_run and not adk_run.history.can_follow(found) else found

    return on_find


def _keep_caches(delete: Callable[..., Awaitable[None]]) -> Callable[..., Any]:
    """A fork or a rewind can still name a cache that this run has replaced, so it is left to expire."""

    async def on_delete(manager: Any, cache_name: str) -> None:
        if not current_adk_run.get():
            await delete(manager, cache_name)

    return on_delete


def _share_mcp_server(start: Callable[..., Any]) -> Callable[..., Any]:
    """The connection's task and process serve the worker's later runs too."""

    async def on_start(connection: Any) -> Any:
        try:
            return await lasting_task(start(connection))
        except asyncio.CancelledError:
            # ADK has not pooled the connection yet, so nothing else would ever close it.
            await connection.close()
            raise

    return on_start


def keep_open(toolset: BaseToolset) -> None:
    """AgentTool closes its agent's toolsets after each call, while other runs still use them."""

    async def stay_open() -> None:
        pass

    toolset.close = stay_open  # type: ignore[method-assign]
