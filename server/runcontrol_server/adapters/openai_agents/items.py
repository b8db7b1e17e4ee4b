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
_OUTPUTS = {"mcp_approval_response", *(f"{kind}_output" for kind in _CALLS)}
_ENVELOPE = {"type", "id", "call_id", "status", "name"}
# The output of a computer call has to be a screenshot. This is one black pixel.
_BLANK_SCREEN = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


def user(input: Input) -> Item:
    text = "\n\n".join(input.texts)
    if not input.files:
        return {"role": "user", "content": text}
    parts = [text_part(text)] if text else []
    return {"role": "user", "content": [*parts, *map(file_part, input.files)]}


def text_part(text: str) -> Item:
    return {"type": "input_text", "text": text}


def file_part(file: File) -> Item:
    if text := file.as_text():
        # Chat Completions takes no file but a PDF.
        return text_part(text)
    url = f"data:{file.media_type};base64,{base64.b64encode(file.data).decode()}"
    if file.media_type.startswith("image/"):
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "input_file", "file_data": url, "filename": file.name or "file"}


def assistant(text: str) -> Item:
    return {"role": "assistant", "content": text}


def text_of(items: Iterable[Item]) -> str:
    parts = (part for item in items if item.get("type") == "message" for part in item["content"])
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)


def reasoning_of(items: Iterable[Item]) -> str:
    thoughts = (item for item in items if item.get("type") == "reasoning")
    return "".join(
        part["text"] for item in thoughts for part in item.get("summary") or item.get("content") or []
    )


def is_claudes_thinking(item: Item) -> bool:
    model = (item.get("provider_data") or {}).get("model", "").lower()
    return item.get("type") == "reasoning" and ("claude" in model or "anthropic" in model)


def is_call(item: Item) -> bool:
    return item.get("type") in _CALLS


def is_output(item: Item) -> bool:
    return item.get("type") in _OUTPUTS


def is_hosted_call(item: Item) -> bool:
    """The provider has already run it, as with a web search."""
    return item.get("type", "").endswith("_call") and not is_call(item)


def call_id(item: Item) -> str:
    return str(item.get("approval_request_id") or item.get("call_id") or item.get("id") or "")


def call_ids(items: Iterable[Item]) -> Iterable[str]:
    return map(call_id, filter(is_call, items))


def name_of(call: Item) -> str:
    return str(call.get("name") or call["type"].removesuffix("_call"))


def arguments_of(call: Item) -> Any:
    if "arguments" not in call:
        return {key: value for key, value in call.items() if key not in _ENVELOPE and key != "result"}
    return parsed(call["arguments"])


def parsed(arguments: Any) -> Any:
    try:
        return json.loads(arguments or "{}")
    except (TypeError, ValueError):
        return arguments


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


def is_in_parts(result: Any) -> bool:
    return ItemHelpers._convert_tool_output_as_structured(result) is not None


def output_in_parts(call: Item, value: Any) -> Item | None:
    """None unless a function gave parts, such as images. As text, one can fill the model's context."""
    if call["type"] != "function_call":
        return None
    item = ItemHelpers.tool_call_output_item(ResponseFunctionToolCall.model_validate(call), value)
    return None if isinstance(item["output"], str) else dict(item)


def output(call: Item, text: str) -> Item:
    """What closes a call that the SDK did not."""
    item: Item = {"type": f"{call['type']}_output", "call_id": call_id(call), "output": text}
    match call["type"]:
        case "mcp_approval_request":
            return {**mcp_approval(call, False), "reason": text}
        case "computer_call":
            item["output"] = {"type": "computer_screenshot", "image_url": _BLANK_SCREEN}
        case "shell_call":
            item["output"] = [{"stdout": "", "stderr": text, "outcome": {"type": "exit", "exit_code": 1}}]
        case "apply_patch_call":
            item["status"] = "failed"
    return item
