"""Finds whether a tool is read-only or safe to repeat."""

from typing import Any

from pydantic_ai import FunctionToolset, RunContext

from runcontrol_server.adapters.common.calls import safety_of_hints
from runcontrol_server.agent import Safety, safety_of


def safety_of_tool(ctx: RunContext[Any], name: str) -> Safety | None:
    tool: Any = (ctx.tool_manager.tools or {}).get(name) if ctx.tool_manager else None
    if tool is None:
        return None
    hints = (tool.tool_def.metadata or {}).get("annotations")
    if isinstance(hints, dict):
        return safety_of_hints(hints.get("readOnlyHint"), hints.get("idempotentHint"))
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    if tool.tool_def.kind == "output":
        processor = getattr(tool.toolset, "processors", {}).get(name)
        return safety_of(getattr(getattr(processor, "_function_schema", None), "function", None))
    parts: list[object] = []

    def look_in(toolset: object) -> None:
        # A wrapper can rename a tool, and can hold several toolsets that each have one of this name.
        own = toolset.tools.get(tool.original_name) if isinstance(toolset, FunctionToolset) else None
        if own and own.function_schema.call == tool.call_func:
            parts.extend((own, own.function))

    if hasattr(tool, "call_func"):
        tool.toolset.apply(look_in)
    return safety_of(*parts)
