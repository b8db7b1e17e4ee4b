"""The bodies of requests. As in ADK, a field has two spellings, and a bad one gets FastAPI's 422."""

from codecs import BOM_UTF8
from typing import Any, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from runcontrol_server.contract import jsontext, limits
from runcontrol_server.control.call import Call
from runcontrol_server.edges.adk.replies import Problem

_BYTES_A_VALUE = 200


class Body(BaseModel):
    # Built at their first use, so that a server without ADK agents starts no later for them.
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, defer_build=True)


class GenaiType(Body):
    """One of `google.genai.types`. The worker checks what is inside a field that is `Any` here."""

    model_config = ConfigDict(extra="forbid", val_json_bytes="base64")


class Blob(GenaiType):
    data: bytes | None = None
    display_name: str | None = None
    mime_type: str | None = None


class FileData(GenaiType):
    display_name: str | None = None
    file_uri: str | None = None
    mime_type: str | None = None


class FunctionResponse(GenaiType):
    id: str | None = None
    name: str | None = None
    response: dict[str, Any] | None = None
    parts: list[dict[str, Any]] | None = None
    scheduling: str | None = None
    will_continue: bool | None = None


class Part(GenaiType):
    text: str | None = None
    inline_data: Blob | None = None
    file_data: FileData | None = None
    function_response: FunctionResponse | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    audio_metadata: Any = None
    audio_transcription: Any = None
    code_execution_result: Any = None
    document_metadata: Any = None
    executable_code: Any = None
    function_call: Any = None
    image_metadata: Any = None
    media_processing: Any = None
    media_resolution: Any = None
    part_metadata: Any = None
    speech_metadata: Any = None
    spreadsheet_metadata: Any = None
    tool_call: Any = None
    tool_response: Any = None
    video_metadata: Any = None


class Content(GenaiType):
    parts: list[Part] | None = None
    role: str | None = None


class ToolConfirmation(Body):
    model_config = ConfigDict(extra="forbid")

    hint: str | None = None
    confirmed: bool = False
    payload: Any = None


class RunAgent(Body):
    app_name: str | None = None
    user_id: str
    session_id: str
    new_message: Content | None = None
    streaming: bool = False
    state_delta: dict[str, Any] | None = None
    function_call_event_id: str | None = None
    invocation_id: str | None = None
    custom_metadata: dict[str, Any] | None = None
    service_tier: str | None = None


class CreateSession(Body):
    session_id: str | None = None
    state: dict[str, Any] | None = None
    events: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None


class UpdateSession(Body):
    state_delta: dict[str, Any]


class RewindSession(Body):
    rewind_before_invocation_id: str


class SaveArtifact(Body):
    filename: str
    artifact: Part
    custom_metadata: dict[str, Any] | None = None


class UpdateMemory(Body):
    session_id: str


AnyBody = TypeVar("AnyBody", bound=Body)


def unprocessable(kind: str, place: list[str], message: str, **more: Any) -> Problem:
    return Problem(422, [{"type": kind, "loc": place, "msg": message, **more}])


async def json_of(body: bytes, call: Call) -> Any:
    """None for an empty body."""
    # Decoding blocks the loop for a time that grows with the number of values, which these marks bound.
    marks = sum(map(body.count, (b",", b"[", b"{")))
    if marks > limits.ADK_MARKS:
        raise Problem(413, f"The body has over {limits.ADK_MARKS} commas and opening brackets")
    await call.transcript.hold(2 * len(body) + _BYTES_A_VALUE * marks)
    try:
        return jsontext.parse(body.removeprefix(BOM_UTF8)) if body else None
    except ValueError as error:
        raise unprocessable(
            "json_invalid", ["body"], "JSON decode error", ctx={"error": str(error)}
        ) from None


def checked(kind: type[AnyBody], value: Any) -> AnyBody:
    if value is None:
        raise unprocessable("missing", ["body"], "Field required", input=None)
    try:
        return kind.model_validate(value, from_attributes=True)
    except ValidationError as error:
        problems = msgspec.json.decode(error.json(include_url=False, include_input=False))
        raise Problem(422, [{**each, "loc": ["body", *each["loc"]]} for each in problems[:100]]) from None
