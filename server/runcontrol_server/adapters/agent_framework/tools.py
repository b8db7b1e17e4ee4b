"""What the adapter knows of particular tools: their marks, MCP's hints, and an orchestration's handoffs."""

import inspect
from collections.abc import Iterable
from typing import Any

from agent_framework import FunctionTool

from runcontrol_server.adapters.common.calls import safety_of_hints
from runcontrol_server.agent import Safety, safety_of


def safety_of_tool(tool: FunctionTool) -> Safety | None:
    function = tool.func
    if mark := safety_of(tool, function):
        return mark
    match getattr(function, "__module__", None):
        case "agent_framework_orchestrations._handoff":
            return "read_only"
        case "agent_framework._mcp" if inspect.isfunction(function):
            return _hinted(inspect.getclosurevars(function).nonlocals)
    return None


def _hinted(variables: Any) -> Safety | None:
    """Only the connection has a tool's hints, and only the tool's function knows the connection."""
    if "remote_tool_name" not in variables:
        return None
    hints = variables["mcp_tool"]._tool_annotations_by_name.get(variables["remote_tool_name"])
    return safety_of_hints(hints.read_only_hint, hints.idempotent_hint) if hints else None


def note_handoff(middleware: Iterable[Any], tool_name: str | None, call_id: str | None) -> None:
    """An executor hands off only for a call that its middleware has seen, and a finished one passes none."""
    for member in middleware:
        if target := getattr(member, "_handoff_functions", {}).get(tool_name):
            member._invoked_handoffs.append((call_id, target))
