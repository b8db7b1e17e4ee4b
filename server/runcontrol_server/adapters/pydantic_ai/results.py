"""What a call gave, as a ToolResult's value and a note of the rest, and back."""

from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import ApprovalRequired, CallDeferred, ToolCallPart, ToolReturn, ToolReturnPart
from pydantic_ai.messages import RetryInfo

from runcontrol_server.adapters.pydantic_ai.values import jsonable
from runcontrol_server.agent import json_text

_RETURN: TypeAdapter[ToolReturn[Any]] = TypeAdapter(ToolReturn)


def split(result: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(result, ToolReturn):
        return jsonable(result.return_value), {"returned": jsonable(replace(result, return_value=None))}
    return jsonable(result), {}


def joined(value: Any, note: dict[str, Any]) -> ToolReturn[Any]:
    """Parsing makes a file of a file's JSON, which a model would otherwise be given as text."""
    return _RETURN.validate_json(json_text({**note.get("returned", {}), "return_value": value}))


def rejection(call: ToolCallPart, feedback: str) -> ToolReturnPart:
    """What answers a call whose submitted output was rejected."""
    return ToolReturnPart(
        call.tool_name, feedback, call.tool_call_id, outcome="retried", retry=RetryInfo(cause="model_retry")
    )


def note_of_deferral(deferral: ApprovalRequired | CallDeferred) -> dict[str, Any]:
    kind = "approval" if isinstance(deferral, ApprovalRequired) else "result"
    return {"awaits": kind, "metadata": jsonable(deferral.metadata)}


def deferral_in(note: dict[str, Any]) -> Exception | None:
    if "awaits" not in note:
        return None
    return (ApprovalRequired if note["awaits"] == "approval" else CallDeferred)(metadata=note["metadata"])
