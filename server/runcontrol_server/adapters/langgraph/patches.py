"""Where the adapter changes the code of LangChain and its clients."""

import functools
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from langchain_core.tools import BaseTool
from langgraph.constants import TAG_NOSTREAM

from runcontrol_server.adapters.common.clients import share_fastmcp_servers
from runcontrol_server.adapters.common.patches import Patcher
from runcontrol_server.adapters.langgraph.calls import current_calls
from runcontrol_server.adapters.langgraph.checks import checks_of, expects_no_checks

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
    # A node may import this only when it first calls `init_chat_model`.
    if find_spec("langchain_openai"):
        target = "langchain_openai.chat_models.base:BaseChatOpenAI._should_stream_usage"
        _openai.replace(target, "self, stream_usage", _ask_for_usage)


def _admit(run: Callable[..., Any]) -> Callable[..., Any]:
    def admitted(self: BaseTool, tool_input: Any, *arguments: Any, **options: Any) -> Any:
        if (calls := current_calls.get()) is None:
            return run(self, tool_input, *arguments, **options)
        attempt = calls.prepare(self, tool_input, options)
        if attempt.call.output:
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
        if attempt.call.output:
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
        with calls.checking(call["id"]) as check:
            return check.passed(run_one(self, call, *arguments, **options))

    return checked


def _check_async(run_one: Callable[..., Any]) -> Callable[..., Any]:
    async def checked(self: Any, call: Any, *arguments: Any, **options: Any) -> Any:
        if (calls := current_calls.get()) is None or not (self._awrap_tool_call or self._wrap_tool_call):
            return await run_one(self, call, *arguments, **options)
        with calls.checking(call["id"]) as check:
            return check.passed(await run_one(self, call, *arguments, **options))

    return checked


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
