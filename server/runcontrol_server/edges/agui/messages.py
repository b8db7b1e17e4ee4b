"""The ledger's messages as AG-UI's, under the same ids whether they are streamed or restated."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Final

from ag_ui import core as ag

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import jsontext
from runcontrol_server.edges.agui.request import PROVIDER, MediaPart

_PARTS: Final[dict[str, type[MediaPart]]] = {
    "image": ag.ImagePart,
    "audio": ag.AudioPart,
    "video": ag.VideoPart,
}
_UNFINISHED: Final = (pb.TOOL_OUTCOME_NOT_RUN, pb.TOOL_OUTCOME_UNKNOWN)


class MessageIds:
    """Events carry no message id for a call or a result, so each gets a message named for its call."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def unique(self, id: str) -> str:
        self._uses[id] += 1
        return id if self._uses[id] == 1 else f"{id}~{self._uses[id]}"

    def call(self, run_id: str, call: pb.ToolCall) -> str:
        return self.unique(f"{run_id}/{call.tool_call_id}")

    def result(self, run_id: str, result: pb.ToolResult) -> str:
        return self.unique(f"{run_id}/{result.tool_call_id}/result")


def blob_fields(blob: pb.Blob) -> dict[str, Any]:
    return {"blobId": blob.blob_id, "name": blob.name, "mediaType": blob.media_type, "size": blob.size}


def tool_message(id: str, result: pb.ToolResult) -> ag.ToolMessage:
    content = result.result_json
    if result.HasField("result_blob"):
        content = jsontext.dumps(blob_fields(result.result_blob))
    elif content.startswith('"'):
        content = jsontext.loads(content)
    outcome = pb.ToolOutcome.Name(result.outcome).removeprefix("TOOL_OUTCOME_").lower()
    return ag.ToolMessage(
        id=id,
        tool_call_id=result.tool_call_id,
        content=content,
        metadata={"runcontrol": {"outcome": outcome}},
    )


def free_call_ids(rendered: Sequence[tuple[ag.Message, pb.Message]], proceeding: bool) -> None:
    """Renames each call that did not finish and was made again under its id, which must name one call.

    If the last turn is `proceeding`, any such call of it may be about to be made again.
    """
    later: set[str] = set()
    results: dict[str, ag.ToolMessage] = {}
    for message, source in reversed(rendered):
        proceeding &= message.role != "user"
        if message.role == "tool" and source.tool_result.outcome in _UNFINISHED:
            results[message.tool_call_id] = message
        elif message.role == "assistant" and message.tool_calls:
            (call,) = message.tool_calls
            result, is_taken = results.pop(call.id, None), proceeding or call.id in later
            later.add(call.id)
            if result and is_taken:
                call.id = result.tool_call_id = message.id


def user_text(message: pb.Message) -> str:
    return message.text or message.data_json


def with_files(message: pb.Message, data: Mapping[str, bytes]) -> list[ag.ContentPart]:
    """A user's message. A file whose `data` is not given becomes a handle."""
    parts: list[ag.ContentPart] = [ag.TextPart(text=text)] if (text := user_text(message)) else []
    for blob in message.files:
        source: ag.PartSource = (
            ag.DataSource(value=base64.b64encode(data[blob.blob_id]).decode(), mime_type=blob.media_type)
            if blob.blob_id in data
            else ag.FileSource(value=blob.blob_id, provider=PROVIDER, mime_type=blob.media_type)
        )
        kind = _PARTS.get(blob.media_type.partition("/")[0], ag.DocumentPart)
        parts.append(kind(source=source, metadata={"filename": blob.name} if blob.name else None))
    return parts


def render(message: pb.Message, ids: MessageIds) -> list[ag.Message]:
    """Without a user's files. A message that was restarted is no part of the thread."""
    if message.restarted:
        return []
    if message.role == pb.ROLE_USER:
        return [ag.UserMessage(id=ids.unique(message.message_id), content=user_text(message))]
    if message.role == pb.ROLE_TOOL:
        return [tool_message(ids.result(message.run_id, message.tool_result), message.tool_result)]
    if message.role == pb.ROLE_REASONING:
        return [ag.ReasoningMessage(id=message.message_id, content=message.text)]
    rendered: list[ag.Message] = []
    if message.text or not message.tool_calls:
        rendered.append(
            ag.AssistantMessage(id=message.message_id, content=message.text, name=message.author or None)
        )
    for call in message.tool_calls:
        function = ag.FunctionCall(name=call.name, arguments=call.args_json)
        calls = [ag.ToolCall(id=call.tool_call_id, function=function)]
        rendered.append(ag.AssistantMessage(id=ids.call(message.run_id, call), tool_calls=calls))
    return rendered
