"""A short way for audio on a Gemini connection, since converting a frame is most of what it costs."""

from collections.abc import Callable
from typing import Any

import msgspec
from google.adk.models.gemini_llm_connection import GeminiLlmConnection
from google.genai import types


class _Exact(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """A message with anything more in it takes the usual way."""


class _Blob(_Exact):
    data: bytes
    mime_type: str


class _Part(_Exact):
    inline_data: _Blob


class _Turn(_Exact):
    parts: tuple[_Part]
    role: str = "model"


class _Content(_Exact):
    model_turn: _Turn


class _Message(_Exact):
    server_content: _Content


_decode = msgspec.json.Decoder(_Message).decode

# Takes a frame and its media type, and tells whether it has dealt with them.
TryToPlay = Callable[[bytes, str], bool]


class AudioSocket:
    """Stands between the client's session and its WebSocket."""

    def __init__(self, connection: GeminiLlmConnection, try_to_play: TryToPlay) -> None:
        session: Any = connection._gemini_session
        self._socket, session._ws = session._ws, self
        self._try_to_play = try_to_play
        self._has_audio_field = connection._is_gemini_3_or_newer_live or connection._is_gemini_live_translate

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)

    async def recv(self, **options: Any) -> Any:
        while True:
            message = await self._socket.recv(**options)
            try:
                blob = _decode(message).server_content.model_turn.parts[0].inline_data
            except msgspec.DecodeError:
                return message
            if not self._try_to_play(blob.data, blob.mime_type):
                return message

    async def send_audio(self, audio: types.Blob) -> None:
        """It sends what ADK and the client would."""
        blob = {"data": audio.data, "mime_type": audio.mime_type}
        input = {"audio": blob} if self._has_audio_field else {"mediaChunks": [blob]}
        await self._socket.send(msgspec.json.encode({"realtime_input": input}).decode())
