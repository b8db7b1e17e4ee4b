"""The Responses API's input items, as plain JSON."""

import base64
import json
from collections.abc import Iterable
from typing import Any

from agents import ItemHelpers
from openai.types.responses import ResponseFunctionToolCall

from runcontrol_server.agent import File, Input

Item = dict[str, Any]

MCP_APPROVAL = "mcp_approval_request"
# Calls that this process carries out, other than those of function tools.
LOCAL_CALLS = {"custom_tool_call", "shell_call", "local_shell_call", "apply_patch_call", "computer_call"}
_CALLS = {"function_call", MCP_APPROVAL, *LOCAL_CALLS}
_OUTPUTS = {"mcp_approval_response", *(f"{it}_output" for it in _CALLS)}
_ENVELOPE = {"type", "id", "call_id", "status", "name"}


def user(input: Input) -> Item:
    text = "\n\n".join(input.texts)
    if not input.files:
        return {"role": "user", "content": text}
    parts = [{"type": "input_text", "text": text}] if text else []
    return {"role": "user", "content": [*parts, *map(_file, input.files)]}


def _file(file: File) -> Item:
    if text := file.as_text():
        # Chat Completions takes no file but a PDF.
        return {"type": "input_text", "text": text}
    url = f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "file_data": url, "filename": file.name or "file"}


def assistant(text: str) -> Item:
    return {"role": "assistant", "content": text}


def text_of(items: Iterable[Item]) -> str:
    parts = (part for it in items if it.get("type") == "message" for part in it["content"])
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)


def is_call(item: Item) -> bool:
    return item.get("type") in _CALLS


def is_output(item: Item) -> bool:
    return item.get("type") in _OUTPUTS


def is_hosted_call(item: Item) -> bool:
    """The provider has already run it, as with a web search."""
    return item.get("type", "").endswith("_call") and not is_call(item)


def call_id(item: Item) -> str:
    return str(item.get("approval_request_id") or item.get("call_id") or item.get("id") or "")


def name_of(call: Item) -> str:
    return str(call.get("name") or call["type"].removesuffix("_call"))


def arguments_of(call: Item) -> Any:
    if "arguments" not in call:
        return {key: value for key, value in call.items() if key not in _ENVELOPE and key != "result"}
    try:
        return json.loads(call["arguments"] or "{}")
    except (TypeError, ValueError):
        return call["arguments"]


def open_calls(items: Iterable[Item]) -> list[Item]:
    calls = {}
    for item in items:
        if is_call(item):
            calls[call_id(item)] = item
        elif is_output(item):
            calls.pop(call_id(item), None)
    return list(calls.values())


def mcp_approval(call: Item, approved: bool) -> Item:
    return {"type": "mcp_approval_response", "approval_request_id": call["id"], "approve": approved}


def output_in_parts(call: Item, value: Any) -> list[Item]:
    """Empty unless a function gave parts, such as images. As text, one can fill the model's context."""
    if call["type"] != "function_call":
        return []
    output = ItemHelpers.tool_call_output_item(ResponseFunctionToolCall.model_validate(call), value)
    return [] if isinstance(output["output"], str) else [dict(output)]


def outputs(call: Item, text: str) -> list[Item]:
    """What closes a call that the SDK did not."""
    output: Item = {"type": f"{call['type']}_output", "call_id": call_id(call), "output": text}
    match call["type"]:
        case "mcp_approval_request":
            return [mcp_approval(call, False)]
        case "computer_call":
            # Its output has to be a screenshot. Without one, the SDK leaves the call out of the prompt.
            return []
        case "shell_call":
            output["output"] = [{"stdout": "", "stderr": text, "outcome": {"type": "exit", "exit_code": 1}}]
        case "apply_patch_call":
            output["status"] = "failed"
    return [output]
