"""A request's body, and its parts as the contract's messages."""

import base64
from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import Any, Final

from ag_ui import core as ag
from pydantic import ValidationError

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.rules import fields

# The provider of a file handle whose value is the id of one of the thread's blobs.
PROVIDER: Final = "runcontrol"
_BYTES_A_VALUE: Final = 50
MediaPart = ag.ImagePart | ag.AudioPart | ag.VideoPart | ag.DocumentPart


def parsed_size(body: bytes) -> int:
    """About the memory that `parse` gives back. It refuses a body that has too many values to be parsed."""
    # Decoding blocks the loop for a time that grows with the number of values, which these marks bound.
    marks = sum(map(body.count, (b",", b"[", b"{")))
    if marks > limits.AGUI_MARKS:
        raise invalid("body", f"has over {limits.AGUI_MARKS} commas and opening brackets")
    return len(body) + _BYTES_A_VALUE * marks


def parse(body: bytes) -> ag.RunAgentInput:
    try:
        value = jsontext.parse(body.removeprefix(BOM_UTF8))
    except ValueError as error:
        raise invalid("body", f"is not valid JSON: {error}") from None
    items = _lists(value, "messages", "tools", "context", "resume")
    parts = sum(
        len(_lists(item, "content", "toolCalls", "tool_calls")) for item in items[: limits.AGUI_ITEMS]
    )
    if len(items) + parts > limits.AGUI_ITEMS:
        raise invalid("body", f"has over {limits.AGUI_ITEMS} messages, parts and other entries")
    try:
        input = ag.RunAgentInput.model_validate(value)
    except ValidationError as error:
        # Each member of a union has an error, and the one that got furthest is the one that was meant.
        cause = max(
            error.errors(include_input=False, include_url=False), key=lambda problem: len(problem["loc"])
        )
        path = ".".join(str(step) for step in cause["loc"] if "[" not in str(step))
        raise invalid(path or "body", f"is not valid: {cause['msg']}") from None
    fields.required("threadId", input.thread_id)
    fields.required("runId", input.run_id)
    ids = [message.id for message in input.messages if message.role == "user"]
    if len({"", *ids}) <= len(ids):
        raise invalid("messages", "needs an id of its own for each user message")
    return input


def _lists(value: Any, *names: str) -> list[Any]:
    members = [value.get(name) for name in names] if isinstance(value, dict) else []
    return [item for member in members if isinstance(member, list) for item in member]


def text_of(message: ag.Message) -> str:
    content = message.content
    if not isinstance(content, list):
        return content if isinstance(content, str) else ""
    text = "\n".join(part.text for part in content if part.type == "text")
    media = media_of(message)
    # The protocol forbids failing a run over a part that cannot be used, and a run needs some input.
    if message.role == "user" and not text and media and not any(map(is_readable, media)):
        return "(An attachment that could not be read)"
    return text


def media_of(message: ag.Message) -> list[MediaPart]:
    content = message.content
    return [part for part in content if part.type != "text"] if isinstance(content, list) else []


def is_readable(part: MediaPart) -> bool:
    """A URL is never fetched."""
    return part.source.type == "data" or (part.source.type == "file" and part.source.provider == PROVIDER)


def file_of(part: MediaPart, data: bytes) -> pb.File:
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
    return pb.File(
        name=name if isinstance(name, str) else "", media_type=part.source.mime_type or "", data=data
    )


def inline_data(source: ag.DataSource) -> bytes:
    try:
        return base64.b64decode(source.value, validate=True)
    except ValueError:
        raise invalid("messages", "has a data source that is not base64") from None


def client_tool(tool: ag.Tool) -> pb.ClientTool:
    parameters = {"type": "object", "properties": {}} if tool.parameters is None else tool.parameters
    return pb.ClientTool(
        name=tool.name, description=tool.description, parameters_json=jsontext.dumps(parameters)
    )


def resolved(interrupt_id: str, payload: Any) -> pb.ResumeEntry:
    return pb.ResumeEntry(
        interrupt_id=interrupt_id, status=pb.RESUME_STATUS_RESOLVED, payload_json=jsontext.dumps(payload)
    )


def cancelled(interrupt_id: str) -> pb.ResumeEntry:
    return pb.ResumeEntry(interrupt_id=interrupt_id, status=pb.RESUME_STATUS_CANCELLED)


def resume_entries(input: ag.RunAgentInput) -> list[pb.ResumeEntry]:
    """In a fixed order, so that a repeated resume is the same request."""
    return [
        resolved(entry.interrupt_id, entry.payload)
        if entry.status == "resolved"
        else cancelled(entry.interrupt_id)
        for entry in sorted(input.resume or [], key=lambda entry: entry.interrupt_id)
    ]


def tool_answers(messages: Sequence[ag.Message], waiting: list[pb.Interrupt]) -> dict[str, ag.ToolMessage]:
    """The results that the client gives for front-end calls, by the id of each call's interrupt."""
    calls = {interrupt.tool_call.tool_call_id: interrupt.id for interrupt in waiting}
    answers = {}
    for message in reversed(messages):
        if not calls:
            break
        if message.role == "tool" and message.tool_call_id in calls:
            answers[calls.pop(message.tool_call_id)] = message
        elif message.role == "assistant":
            # A result from before the call belongs to an earlier call with the same id.
            for call in message.tool_calls or []:
                calls.pop(call.id, None)
    return answers


def tool_payload(message: ag.ToolMessage) -> Any:
    text = text_of(message)
    if message.error is None:
        return text
    return {"error": message.error, "content": text} if text else {"error": message.error}
