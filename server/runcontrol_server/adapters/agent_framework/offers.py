"""A tool call can change which tools the model is offered, with `add_tools` and `remove_tools`."""

import inspect
from typing import Any

from agent_framework import FunctionInvocationContext, FunctionTool

from runcontrol_server.adapters.agent_framework.history import Json


def names(context: FunctionInvocationContext) -> list[str]:
    return [tool.name for tool in context.tools or [] if isinstance(tool, FunctionTool)]


def changes(context: FunctionInvocationContext, before: list[str]) -> Json:
    after = names(context)
    if after == before:
        return {}
    return {"adds": [name for name in after if name not in before], "removes": sorted({*before} - {*after})}


def can_restore(context: FunctionInvocationContext, kept: Json) -> bool:
    return "adds" not in kept or _named_tools(context).keys() >= {*kept["adds"]}


def restore(context: FunctionInvocationContext, kept: Json) -> list[str]:
    """Gives the names of the added tools that it could not find."""
    if "adds" not in kept:
        return []
    context.remove_tools(kept["removes"])
    known = _named_tools(context)
    missing = [name for name in kept["adds"] if name not in names(context)]
    context.add_tools([known[name] for name in missing if name in known])
    return [name for name in missing if name not in known]


def _named_tools(context: FunctionInvocationContext) -> dict[str | None, Any]:
    """A function cannot be stored, so an added tool is looked for among those that the tool's code names."""
    function = inspect.unwrap(context.function.func or names)
    variables = inspect.getclosurevars(function) if inspect.isfunction(function) else None
    values = [*variables.globals.values(), *variables.nonlocals.values()] if variables else []
    return {_name(tool): tool for value in values for tool in _members(value) if callable(tool)}


def _members(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [member for item in value.values() for member in (item if isinstance(item, list) else [item])]
    return list(value) if isinstance(value, list | tuple) else [value]


def _name(tool: Any) -> str | None:
    return tool.name if isinstance(tool, FunctionTool) else getattr(tool, "__name__", None)
