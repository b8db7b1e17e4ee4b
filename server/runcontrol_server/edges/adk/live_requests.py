"""What a client of ADK's /run_live sends: its query, and then `LiveRequest`s, which become frames."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from pydantic_core import to_json
from starlette.datastructures import QueryParams

from runcontrol.v1 import live_pb2 as live
from runcontrol_server.contract import jsontext
from runcontrol_server.edges.adk import bodies

# The close codes of WebSocket.
INVALID, POLICY = 1007, 1008


class Close(Exception):
    def __init__(self, code: int, reason: str) -> None:
        super().__init__(code, reason)
        self.code = code
        self.reason = reason


class Query(BaseModel):
    user_id: str
    session_id: str
    app_name: str = ""
    modalities: list[Literal["TEXT", "AUDIO", "VIDEO"]] = ["AUDIO"]
    proactive_audio: bool | None = None
    enable_affective_dialog: bool | None = None
    # It changes nothing, since the adapter always connects again by itself.
    enable_session_resumption: bool | None = None
    save_live_blob: bool = False
    explicit_vad_signal: bool | None = None

    @classmethod
    def of(cls, given: QueryParams) -> "Query":
        return cls.model_validate({**given, "modalities": given.getlist("modalities") or ["AUDIO"]})

    def settings_json(self) -> str:
        """The adapter reads its part of ADK's RunConfig from the setting "live"."""
        if self.save_live_blob:
            raise Close(POLICY, "save_live_blob is not supported, since the media of a call is never stored")
        options = self.model_dump(
            include={"enable_affective_dialog", "explicit_vad_signal"}, exclude_none=True
        )
        options["response_modalities"] = self.modalities
        if self.proactive_audio is not None:
            options["proactivity"] = {"proactive_audio": self.proactive_audio}
        if "VIDEO" in self.modalities:
            # The provider gives video only of an avatar. This is ADK's default.
            options["avatar_config"] = {"avatar_name": "Kai"}
        return jsontext.dumps({"live": options})


class _LiveRequest(bodies.Body):
    """ADK takes these names only in snake case, and ignores the others. Here camel case works too."""

    content: bodies.Content | None = None
    blob: bodies.Blob | None = None
    activity_start: dict[str, Any] | None = None
    activity_end: dict[str, Any] | None = None
    audio_stream_end: bool = False
    close: bool = False
    partial: bool = False
    state_delta: dict[str, Any] | None = None


def frames_of(text: str) -> Iterator[live.LiveFrame]:
    """In the order in which ADK acts on the fields of one request."""
    try:
        request = _LiveRequest.model_validate_json(text)
    except ValidationError:
        raise Close(INVALID, "Invalid live request") from None
    if request.state_delta:
        if any(key.startswith("app:") for key in request.state_delta):
            raise Close(POLICY, "A caller cannot set app: state during a live call")
        yield _for_adk(request, "state_delta")
    if request.close:
        yield _for_adk(request, "close")
        return
    if request.activity_start is not None:
        yield live.LiveFrame(signal=live.LIVE_SIGNAL_SPEECH_STARTED)
    elif request.activity_end is not None:
        yield live.LiveFrame(signal=live.LIVE_SIGNAL_SPEECH_ENDED)
    elif request.audio_stream_end:
        yield live.LiveFrame(signal=live.LIVE_SIGNAL_AUDIO_PAUSED)
    elif blob := request.blob:
        media = live.Media(data=blob.data or b"", media_type=blob.mime_type or "")
        is_image = media.media_type.lower().startswith("image/")
        yield live.LiveFrame(image=media) if is_image else live.LiveFrame(audio=media)
    if request.content:
        if any(part.function_call for part in request.content.parts or ()):
            raise Close(INVALID, "User message cannot contain function calls.")
        yield _for_adk(request, "content", "partial")


def _for_adk(request: _LiveRequest, *fields: str) -> live.LiveFrame:
    value = request.model_dump(include=set(fields), exclude_none=True)
    return live.LiveFrame(data_json=to_json({"adk": value}, bytes_mode="base64").decode())
