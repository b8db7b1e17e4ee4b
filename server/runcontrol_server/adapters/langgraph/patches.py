"""Where the adapter changes the code of LangChain and its clients."""

import asyncio
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.constants import TAG_NOSTREAM
from langgraph.pregel._executor import AsyncBackgroundExecutor
from langgraph.pregel._loop import AsyncPregelLoop

from runcontrol_server.adapters.common.clients import share_fastmcp_servers
from runcontrol_server.adapters.common.patches import Patcher
from runcontrol_server.adapters.langgraph.calls import current_calls
from runcontrol_server.adapters.langgraph.checks import checks_of, expects_no_checks
from runcontrol_server.adapters.langgraph.nodes import current_node, current_nodes
from runcontrol_server.adapters.langgraph.saver import LedgerSaver

_langchain = Patcher("langchain-core", "1.9.8")
_langgraph = Patcher("langgraph", "1.3.6")
_openai = Patcher("langchain-openai", "1.8.11")


def install() -> None:
    _patch_langchain()
    # It is slow to import, and a graph that has an MCP client imports it as it is loaded.
    if "fastmcp" in sys.modules:
        share_fastmcp_servers()


@functools.cache
def _patch_langchain() -> None:
    _langchain.require("langchain_core.tools:BaseTool._filter_injected_args", "self, tool_input")
    _langchain.replace("langchain_core.tools:BaseTool.run", "self, tool_input", _admit)
    _langchain.replace("langchain_core.tools:BaseTool.arun", "self, tool_input", _admit_async)
    _langgraph.replace("langgraph.prebuilt:ToolNode._run_one", "self, call, input_type, tool_runtime", _check)
    _langgraph.replace(
        "langgraph.prebuilt:ToolNode._arun_one", "self, call, input_type, tool_runtime", _check_async
    )
    for method in "stream", "astream":
        _langgraph.replace(f"langgraph.pregel:Pregel.{method}", "self, input, config", _hide_unchecked)
    pregel = "langgraph.pregel"
    _langgraph.replace(f"{pregel}:Pregel.stream", "self, input, config", _keep_whole_on_the_loop)
    _langgraph.replace(f"{pregel}._runner:run_with_retry", "task, retry_policy", _as_step)
    _langgraph.replace(f"{pregel}._runner:arun_with_retry", "task, retry_policy", _as_step_async)
    _langgraph.replace(f"{pregel}._loop:PregelLoop.put_writes", "self, task_id, writes", _end_step)
    _langgraph.replace(f"{pregel}._loop:PregelLoop._first", "self, input_keys, updated_channels", _go_on)
    for executor in "BackgroundExecutor", "AsyncBackgroundExecutor":
        _langgraph.replace(f"{pregel}._executor:{executor}.submit", "self, fn", _write_at_once)
    # A node may import this only when it first calls `init_chat_model`.
    if find_spec("langchain_openai"):
        target = "langchain_openai.chat_models.base:BaseChatOpenAI._should_stream_usage"
        _openai.replace(target, "self, stream_usage", _ask_for_usage)


def _admit(run: Callable[..., Any]) -> Callable[..., Any]:
    def admitted(self: BaseTool, tool_input: Any, *arguments: Any, **options: Any) -> Any:
        if (calls := current_calls.get()) is None:
            return run(self, tool_input, *arguments, **options)
        attempt = calls.prepare(self, tool_input, options)
        if attempt.is_finished:
            return attempt.replay()
        with calls.running(attempt):
            attempt.use.start_blocking()
            return attempt.end(run(self, tool_input, *arguments, **options))

    return admitted


def _admit_async(arun: Callable[..., Any]) -> Callable[..., Any]:
    async def admitted(self: BaseTool, tool_input: Any, *arguments: Any, **options: Any) -> Any:
        if (calls := current_calls.get()) is None:
            return await arun(self, tool_input, *arguments, **options)
        attempt = calls.prepare(self, tool_input, options)
        if attempt.is_finished:
            return attempt.replay()
        with calls.running(attempt):
            await attempt.use.start()
            return attempt.end(await arun(self, tool_input, *arguments, **options))

    return admitted


def _check(run_one: Callable[..., Any]) -> Callable[..., Any]:
    """A result is stored as `wrap_tool_call` leaves it, since that may mask it."""

    def checked(self: Any, call: Any, *arguments: Any, **options: Any) -> Any:
        if (calls := current_calls.get()) is None or not self._wrap_tool_call:
            return run_one(self, call, *arguments, **options)
        if earlier := calls.kept.checked_output(call["id"]):
            return earlier[0]
        with calls.checking(call["id"]) as check:
            return check.passed(run_one(self, call, *arguments, **options))

    return checked


def _check_async(run_one: Callable[..., Any]) -> Callable[..., Any]:
    async def checked(self: Any, call: Any, *arguments: Any, **options: Any) -> Any:
        if (calls := current_calls.get()) is None or not (self._awrap_tool_call or self._wrap_tool_call):
            return await run_one(self, call, *arguments, **options)
        if earlier := calls.kept.checked_output(call["id"]):
            return earlier[0]
        with calls.checking(call["id"]) as check:
            return check.passed(await run_one(self, call, *arguments, **options))

    return checked


def _as_step(run: Callable[..., Any]) -> Callable[..., Any]:
    def stepped(task: Any, *arguments: Any, **options: Any) -> Any:
        if (nodes := current_nodes.get()) is None:
            return run(task, *arguments, **options)
        with nodes.running(task) as step:
            if step:
                step.start_blocking()
            return run(task, *arguments, **options)

    return stepped


def _as_step_async(arun: Callable[..., Any]) -> Callable[..., Any]:
    async def stepped(task: Any, *arguments: Any, **options: Any) -> Any:
        if (nodes := current_nodes.get()) is None:
            return await arun(task, *arguments, **options)
        with nodes.running(task) as step:
            if step:
                await step.start()
            return await arun(task, *arguments, **options)

    return stepped


def _keep_whole_on_the_loop(stream: Callable[..., Any]) -> Callable[..., Any]:
    """While a graph blocks the loop no other step can finish, so its nodes must not wait for a pause."""

    def kept_whole(*arguments: Any, **options: Any) -> Any:
        if (node := current_node.get()) and threading.current_thread() is threading.main_thread():
            node.divides = False
        return stream(*arguments, **options)

    return kept_whole


def _end_step(put_writes: Callable[..., None]) -> Callable[..., None]:
    def ends(self: Any, task_id: str, writes: Any, **options: Any) -> None:
        nodes, task = current_nodes.get(), getattr(self, "tasks", {}).get(task_id)
        if not (nodes and task):
            put_writes(self, task_id, writes, **options)
            return
        with nodes.storing(task, writes if options.get("cached") else None):
            put_writes(self, task_id, writes, **options)
            nodes.position.note_untracked(self, writes)

    return ends


def _write_at_once(submit: Callable[..., Any]) -> Callable[..., Any]:
    """In the background, a node's writes would be recorded apart from its replies, and behind other nodes."""

    def submits(self: Any, fn: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(saver := getattr(fn, "__self__", None), LedgerSaver):
            # Writes that cannot be stored fail again in the background, where LangGraph expects that.
            with suppress(Exception):
                saver.put_writes(*arguments)
                return _done(isinstance(self, AsyncBackgroundExecutor))
        return submit(self, fn, *arguments, **options)

    return submits


def _done(is_async: bool) -> Any:
    future = asyncio.get_running_loop().create_future() if is_async else Future[None]()
    future.set_result(None)
    return future


def _go_on(first: Callable[..., Any]) -> Callable[..., Any]:
    def starts(self: Any, **options: Any) -> Any:
        if (nodes := current_nodes.get()) is None:
            return first(self, **options)
        if self.checkpointer is None:
            # A subgraph inherits the durability "sync", and waits for this even if it saves nothing.
            self._put_checkpoint_fut = _done(isinstance(self, AsyncPregelLoop))
        with nodes.starting(self):
            return first(self, **options)

    return starts


def _hide_unchecked(stream: Callable[..., Any]) -> Callable[..., Any]:
    """A node may build an agent with checks as it runs, which is too late to give the run whole messages."""

    def hidden(self: Any, input: Any, config: Any = None, **options: Any) -> Any:
        if expects_no_checks.get() and checks_of(self):
            config = config or {}
            config = {**config, "tags": [*(config.get("tags") or ()), TAG_NOSTREAM]}
        return stream(self, input, config, **options)

    return hidden


def _ask_for_usage(should_ask: Callable[..., bool]) -> Callable[..., bool]:
    """Unless it is told to, ChatOpenAI asks only OpenAI's own host for a stream's usage."""

    def asks(self: Any, stream_usage: bool | None = None, **options: Any) -> bool:
        chosen = any("stream_options" in each for each in (options, self.model_kwargs))
        if stream_usage is None and self.stream_usage is None and not chosen and current_calls.get():
            return True
        return should_ask(self, stream_usage, **options)

    return asks
