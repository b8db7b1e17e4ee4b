"""What a tool gave its caller, kept so that a node which runs again gets the same."""

import sys
from contextlib import suppress
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from runcontrol_server.adapters.common.calls import safety_of_hints
from runcontrol_server.adapters.langgraph import messages
from runcontrol_server.agent import Outcome, Safety, encodable, safety_of


def safety_of_tool(tool: BaseTool) -> Safety | None:
    functions = (getattr(tool, name, None) for name in ("func", "coroutine", "_run", "_arun"))
    if (mark := safety_of(tool, *functions)) or not tool.metadata:
        return mark
    # `langchain.mcp` nests the hints. langchain-mcp-adapters does not, and spells them as its `mcp` does.
    match tool.metadata:
        case {"mcp": {"tool": {"annotations": dict(hints)}}} | hints:
            return safety_of_hints(
                hints.get("read_only_hint", hints.get("readOnlyHint")),
                hints.get("idempotent_hint", hints.get("idempotentHint")),
            )


def result_of(output: Any) -> tuple[Any, Outcome]:
    """What the model will read. This also makes the output's messages fit to be sent."""
    results = [message for message in messages.written(output) if isinstance(message, ToolMessage)]
    for result in results:
        result.content = encodable(result.content)
    if not results:
        return output, "succeeded"
    return results[-1].content, "failed" if results[-1].status == "error" else "succeeded"


def is_all_in_result(output: Any, tool_name: str, for_model: bool) -> bool:
    """Whether the ledger's ToolResult is enough to make the output again."""
    if not for_model:
        return type(output) is str
    return (
        type(output) is ToolMessage
        and (type(output.content), output.name) == (str, tool_name)
        and output.artifact is None
        and not (output.id or output.additional_kwargs or output.response_metadata)
    )


def readdressed(output: Any, old_id: str, new_id: str) -> Any:
    """The output, as the answer to a call with the new id. With none, it is for a direct call."""
    if isinstance(output, ToolMessage):
        return output.model_copy(update={"tool_call_id": new_id}) if new_id else output.content
    for message in messages.written(output) if new_id else ():
        if isinstance(message, ToolMessage) and message.tool_call_id == old_id:
            message.tool_call_id = new_id
    return output


def parts_of(error: Exception) -> list[Any]:
    return [type(error).__module__, type(error).__name__, list(error.args), dict(vars(error))]


def error_from(parts: list[Any]) -> Exception | None:
    """None unless its class is loaded, and takes the error's own arguments."""
    with suppress(Exception):
        module, name, arguments, attributes = parts
        kind = getattr(sys.modules[module], name)
        if issubclass(kind, Exception):
            error: Exception = kind(*arguments)
            vars(error).update(attributes)
            return error
    return None
