"""Where the adapter enters the private code of ADK's live flow. Outside a call, nothing changes."""

import asyncio
import copy
import functools
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from google.adk.agents import InvocationContext, LlmAgent
from google.adk.events import Event
from google.adk.flows.llm_flows.tools._caller import _call_tool_async
from google.adk.live.live_request_queue import LiveRequestQueue
from google.adk.models.google_llm import Gemini
from google.adk.tools.base_tool import BaseTool
from google.genai import types

from runcontrol_server.adapters.adk.calls import Runner
from runcontrol_server.adapters.adk.live import AdkCall
from runcontrol_server.adapters.adk.live_input import ToolInput
from runcontrol_server.adapters.adk.live_options import may_go_live
from runcontrol_server.adapters.adk.live_tools import runs_in_thread
from runcontrol_server.adapters.adk.patches import _adk
from runcontrol_server.adapters.adk.run import current_adk_run
from runcontrol_server.adapters.adk.served import Served
from runcontrol_server.adapters.adk.steps import Events
from runcontrol_server.agent import Live

_FLOW = "google.adk.flows.llm_flows.base_llm_flow:BaseLlmFlow"
_CALLER = "google.adk.flows.llm_flows.tools._live_caller"
# google-genai builds a type's validator on first use, which would hold up a call's first frames.
_LAZY_TYPES = (
    *(types.LiveServerMessage, types.LiveConnectParameters, types.LiveSendRealtimeInputParameters),
    *(types.LiveClientContent, types.LiveClientToolResponse, types.Transcription),
)


def install() -> None:
    """It comes before the other patches, so that the live flow has ADK's own way to execute a call."""
    _adk.require(f"{_FLOW}._get_llm", "self, invocation_context")
    _adk.require("google.adk.runners:Runner._find_agent_to_run", "self, session, root_agent")
    _adk.replace(f"{_FLOW}.run_live", "self, invocation_context", _connect_through_call)
    _adk.replace(f"{_CALLER}:_call_tool_in_thread_pool", "tool, args, tool_context", _keep_on_loop)
    _adk.replace(f"{_CALLER}:_new_input_stream", "tool", _bound_input)
    _adk.replace(
        f"{_CALLER}:_execute_single_prepared_call",
        "invocation_context, prepared_call, agent, tool_runner",
        _watch_calls,
    )


def live_function(served: Served) -> Callable[[Live], Awaitable[None]] | None:
    if not may_go_live(served):
        return None
    _warm_up(served)

    async def hold_call(live: Live) -> None:
        await (await AdkCall.connect(served, live)).play()

    return hold_call


def _warm_up(served: Served) -> None:
    """Like `warm.clients`. ADK has a second client for live calls."""

    async def make_clients() -> None:
        for node in served.nodes():
            with suppress(Exception):
                if isinstance(node, LlmAgent) and type(model := node.canonical_live_model) is Gemini:
                    _ = model._live_api_client

    for kind in _LAZY_TYPES:
        kind.model_rebuild()
    with suppress(RuntimeError):
        asyncio.get_event_loop().run_until_complete(make_clients())


def _connect_through_call(run_live: Callable[..., Events]) -> Callable[..., Any]:
    def on_run(flow: Any, context: InvocationContext) -> Events:
        call = current_adk_run.get()
        if not isinstance(call, AdkCall):
            return run_live(flow, context)

        async def get_model(context: InvocationContext) -> SimpleNamespace:
            """All that the live flow does with its model is to connect."""
            model = await type(flow)._get_llm(flow, context)
            return SimpleNamespace(connect=functools.partial(call.connect_model, model, context))

        flow = copy.copy(flow)
        flow._get_llm = get_model
        return run_live(flow, context)

    return on_run


def _watch_calls(execute_call: Callable[..., Awaitable[Event | None]]) -> Callable[..., Any]:
    async def on_call(
        context: InvocationContext, prepared: Any, agent: Any, *, tool_runner: Runner
    ) -> Event | None:
        def execute(runner: Runner) -> Awaitable[Event | None]:
            return execute_call(context, prepared, agent, tool_runner=runner)

        if isinstance(call := current_adk_run.get(), AdkCall):
            made = prepared.tool, prepared.function_args, prepared.tool_context
            return await call.calls.of_live_model(*made, execute, tool_runner)
        return await execute(tool_runner)

    return on_call


def _keep_on_loop(call_in_thread: Callable[..., Awaitable[object]]) -> Callable[..., Any]:
    """ADK would give an async tool a loop of its own, where nothing cancels it and no service works."""

    def on_tool(tool: BaseTool, *, max_workers: int, **call: Any) -> Awaitable[object]:
        if runs_in_thread(tool) or not isinstance(current_adk_run.get(), AdkCall):
            return call_in_thread(tool, max_workers=max_workers, **call)
        return _call_tool_async(tool, **call)

    return on_tool


def _bound_input(new_stream: Callable[..., LiveRequestQueue | None]) -> Callable[..., Any]:
    def on_stream(tool: Any) -> LiveRequestQueue | None:
        stream = new_stream(tool)
        return ToolInput() if stream and isinstance(current_adk_run.get(), AdkCall) else stream

    return on_stream
