"""The caller's frames, as the requests that ADK sends to its model."""

import asyncio
import json

from google.adk.events import Event
from google.adk.live.live_request_queue import LiveRequest, LiveRequestQueue
from google.genai import types
from pydantic import ValidationError

from runcontrol_server.agent import AgentError, Frame

# A data frame with only this key holds one of ADK's own `LiveRequest`s.
_ADK = "adk"
# A streaming tool that reads its input slowly keeps so many requests: ten seconds of audio.
_MOST_UNREAD = 500


class Requests(LiveRequestQueue):
    """It tells when ADK wants more. Frames wait in the call until then, where old media is dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._wanted = asyncio.Event()

    async def get(self) -> LiveRequest:
        if not self._queue.empty():
            return self._queue.get_nowait()
        # ADK's own end is there only once, and each stage of a sequence needs it.
        if self.closed:
            return LiveRequest(close=True)
        self._wanted.set()
        try:
            return await self._queue.get()
        finally:
            self._wanted.clear()

    def send(self, req: LiveRequest) -> None:
        self._wanted.clear()
        super().send(req)

    @property
    def is_wanted(self) -> bool:
        return self._wanted.is_set()

    async def until_wanted(self) -> None:
        await self._wanted.wait()


class ToolInput(LiveRequestQueue):
    """The `input_stream` of a streaming tool."""

    def send(self, req: LiveRequest) -> None:
        if self._queue.qsize() >= _MOST_UNREAD:
            self._queue.get_nowait()
        super().send(req)


def request_of(frame: Frame, detects_speech: bool) -> LiveRequest:
    """The provider refuses the signals that do not fit the way in which speech is detected."""
    match frame.kind:
        case "audio" | "image":
            return LiveRequest(blob=types.Blob(data=frame.data, mime_type=frame.media_type))
        case "speech_started":
            return LiveRequest(activity_start=None if detects_speech else types.ActivityStart())
        case "speech_ended" | "audio_paused" if detects_speech:
            return LiveRequest(audio_stream_end=True)
        case "speech_ended" | "audio_paused":
            return LiveRequest(activity_end=types.ActivityEnd())
    value = frame.value
    if isinstance(value, dict) and value.keys() == {_ADK}:
        return _adks_own(json.dumps(value[_ADK]))
    return LiveRequest(content=types.Content(role="user", parts=[types.Part(text=frame.text)]))


def check_not_forged(parts: list[types.Part], events: list[Event]) -> None:
    """An end user gives only its own message, or else the results that long-running tools have left to it."""
    left_to_caller = {
        (call.id, call.name)
        for event in events
        for call in event.get_function_calls()
        if call.id in (event.long_running_tool_ids or ())
    }
    results = [part.function_response for part in parts if part.function_response]
    allowed = {"function_response"} if results else {"text", "inline_data", "file_data"}
    if any(part.model_dump(exclude_none=True).keys() - allowed for part in parts) or any(
        (result.id, result.name) not in left_to_caller for result in results
    ):
        raise AgentError(
            "A caller that is tied to a user can send only text and files, or else the results of "
            "long-running calls, unless the server has --user-history"
        )


def _adks_own(text: str) -> LiveRequest:
    try:
        request = LiveRequest.model_validate_json(text)
    except ValidationError as error:
        raise AgentError(f"The frame is not a valid LiveRequest: {error.errors()[0]['msg']}") from None
    # The agent cannot tell whether the caller is tied to one user, who may not set these.
    if any(key.startswith("app:") for key in request.state_delta or ()):
        raise AgentError("A caller cannot set app: state during a live call")
    parts = (request.content and request.content.parts) or None
    if any(part.function_call for part in parts or ()):
        raise AgentError("A caller's message cannot have a function call")
    content = types.Content(role="user", parts=parts) if parts else None
    return LiveRequest(
        content=content, partial=request.partial, state_delta=request.state_delta, close=request.close
    )
