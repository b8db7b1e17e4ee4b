"""Where the adapter changes LangChain's own code. Outside a run, it does as before."""

import functools
from collections.abc import Callable
from typing import Any

from langchain_core.tools import BaseTool

from runcontrol_server.adapters.common.patches import Patcher
from runcontrol_server.adapters.langgraph.calls import current_calls

_langchain = Patcher("langchain-core", "1.9.8")


@functools.cache
def install() -> None:
    _langchain.require("langchain_core.tools:BaseTool._filter_injected_args", "self, tool_input")
    _langchain.replace("langchain_core.tools:BaseTool.run", "self, tool_input", _admit)
    _langchain.replace("langchain_core.tools:BaseTool.arun", "self, tool_input", _admit_async)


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
