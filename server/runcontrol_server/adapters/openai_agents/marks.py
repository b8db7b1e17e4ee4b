"""Finds whether a tool or a handoff is read-only or safe to repeat."""

import inspect
from typing import Any

from agents import FunctionTool, Handoff

from runcontrol_server.adapters.common.calls import safety_of_hints
from runcontrol_server.agent import Safety, safety_of


def safety_of_tool(tool: FunctionTool) -> Safety | None:
    if annotations := tool.mcp_annotations:
        hints = annotations.model_dump(by_alias=True)
        return safety_of_hints(hints.get("readOnlyHint"), hints.get("idempotentHint"))
    return safety_of(tool, getattr(tool, "__wrapped__", None), tool.on_invoke_tool)


def safety_of_handoff(handoff: Handoff[Any, Any]) -> Safety | None:
    """One that `handoff()` made does nothing but call its `on_handoff`, which only a closure holds."""
    for part in getattr(handoff.on_invoke_handoff, "args", ()):
        names = inspect.getclosurevars(part).nonlocals if inspect.isfunction(part) else {}
        if handoff._agent_ref and "on_handoff" in names:
            return safety_of(handoff, names["on_handoff"]) if names["on_handoff"] else "read_only"
    return safety_of(handoff, handoff.on_invoke_handoff)
