"""The earlier messages of a thread that the server has not seen, as the history of a new session."""

import asyncio
from collections.abc import Sequence

from ag_ui import core as ag

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.edges.agui import request

_AT_ONCE = 64


async def creation(agent: str, earlier: Sequence[ag.Message]) -> api.CreateSessionRequest:
    asked = api.CreateSessionRequest(agent=agent)
    for count, message in enumerate(earlier, 1):
        # A user's message with nothing in it says nothing, and CreateSession would refuse it.
        if message.role != "user" or request.text_of(message) or request.media_of(message):
            asked.messages.append(_message(message))
        if count % _AT_ONCE == 0:
            await asyncio.sleep(0)
    return asked


def _message(message: ag.Message) -> pb.Message:
    if message.role == "tool":
        return pb.Message(role=pb.ROLE_TOOL, tool_result=_result(message))
    made = pb.Message(role=pb.ROLE_REASONING, message_id=message.id, text=request.text_of(message))
    if message.role == "user":
        made.role = pb.ROLE_USER
        made.files.extend(map(_blob, filter(request.is_readable, request.media_of(message))))
    elif message.role == "assistant":
        made.role, made.author = pb.ROLE_ASSISTANT, message.name or ""
        made.tool_calls.extend(map(_call, message.tool_calls or []))
    return made


def _blob(part: request.MediaPart) -> pb.Blob:
    file, source = request.file_of(part, b""), part.source
    if source.type == "data":
        return pb.Blob(name=file.name, media_type=file.media_type, data=request.inline_data(source))
    return pb.Blob(name=file.name, media_type=file.media_type, blob_id=source.value)


def _call(call: ag.ToolCall) -> pb.ToolCall:
    arguments = call.function.arguments.strip() or "{}"
    try:
        jsontext.parse(arguments)
    except ValueError:
        # A stream that was cut off leaves a part of them.
        arguments = jsontext.dumps(arguments)
    return pb.ToolCall(tool_call_id=call.id, name=call.function.name, args_json=arguments)


def _result(message: ag.ToolMessage) -> pb.ToolResult:
    outcome = pb.TOOL_OUTCOME_SUCCEEDED if message.error is None else pb.TOOL_OUTCOME_FAILED
    result = pb.ToolResult(tool_call_id=message.tool_call_id, outcome=outcome)
    data = jsontext.dumps(request.tool_payload(message)).encode()
    if len(data) > limits.INLINE_RESULT:
        result.result_blob.CopyFrom(pb.Blob(media_type="application/json", data=data))
    else:
        result.result_json = data.decode()
    return result
