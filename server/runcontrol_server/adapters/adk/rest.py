"""A run that came by ADK's REST API: the message as its caller sent it, and the events that go back."""

import asyncio
from typing import Any

import msgspec
from google.adk.agents import InvocationContext
from google.adk.auth.auth_credential import _redact_credential_secrets
from google.adk.events import Event
from google.adk.events._internal_metadata import public_event, public_metadata
from google.adk.models.llm_response import LlmResponse
from google.genai import types
from pydantic import ValidationError
from pydantic_core import to_json

from runcontrol_server.adapters.common import adk_rest
from runcontrol_server.agent import AgentError, Input, Run, encodable

# In characters. Escaped, so many still fit a Custom event.
_PIECE = 400_000
_BATCH_SECONDS = 0.005

_decode_request = msgspec.json.Decoder(adk_rest.Request).decode


def request_of(run: Run) -> adk_rest.Request | None:
    return _decode_request(run.native_json) if run.native_json else None


def message_of(request: adk_rest.Request, input: Input) -> types.Content | None:
    files, others, start = iter(input.files), iter(input.data or ()), 0
    parts = []
    for outline in request.parts:
        part = dict(next(others) if outline is None else outline)
        if outline and "text" in outline:
            part["text"] = input.text[start : start + outline["text"]]
            start += outline["text"] + 1
        if outline and "inline_data" in outline:
            part["inline_data"] = {**outline["inline_data"], "data": next(files).data}
        parts.append(part)
    try:
        return types.Content.model_validate({"role": "user", "parts": parts}) if parts else None
    except ValidationError as error:
        first = error.errors()[0]
        raise AgentError(f"newMessage.{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _is_only_text(response: LlmResponse) -> bool:
    parts = response.content and response.content.parts
    return bool(parts and not response.custom_metadata and all(part.text is not None for part in parts))


class Relay:
    """Sends ADK's events to the caller, in the order in which ADK's runner would give them."""

    def __init__(self, run: Run) -> None:
        self._run = run
        # What the partial events of the latest reply have in common, and whether that is yet to be sent.
        self._shared = b""
        self._is_new = False
        self._responses: list[msgspec.Raw] = []
        self._size = 0
        self._timer: asyncio.TimerHandle | None = None

    def send(self, event: Event) -> None:
        self.flush()
        fields = public_event(event).model_dump(mode="json", exclude_none=True, by_alias=True, fallback=str)
        data = to_json(_redact_credential_secrets(fields), inf_nan_mode="null")
        if len(data) <= _PIECE:
            self._run.emit(adk_rest.EVENT, msgspec.Raw(data))
            return
        text = data.decode()
        for start in range(0, len(text), _PIECE):
            end = start + _PIECE
            self._run.emit(adk_rest.PIECE, adk_rest.Piece(text[start:end], not start, end >= len(text)))

    def shared_fields(self, reply: Event, context: InvocationContext) -> bytes:
        """`reply` is the event that ADK fills in with each of a model's responses."""
        stamps: dict[str, Any] = {
            # A callback's changes can hold `temp:` values and credentials, which must not be stored.
            "actions": reply.actions.model_copy(update={"state_delta": {}}),
            "node_info": reply.node_info.model_copy(update={"path": context.node_path or ""}),
            "isolation_scope": context.isolation_scope,
            "custom_metadata": public_metadata(self._run.input.settings),
        }
        return reply.model_copy(update=stamps).model_dump_json(exclude_none=True, by_alias=True).encode()

    def send_text(self, response: LlmResponse, shared: bytes) -> bool:
        """Sends a partial response that has not passed through ADK. False if ADK has something to add."""
        if not _is_only_text(response):
            return False
        try:
            data = response.model_dump_json(exclude_none=True, by_alias=True)
        except ValueError:
            data = encodable(response).model_dump_json(exclude_none=True, by_alias=True, fallback=str)
        if len(data) > _PIECE:
            return False
        if shared is not self._shared:
            self.flush()
            self._shared, self._is_new = shared, True
        self._responses.append(msgspec.Raw(data))
        self._size += len(data)
        # A reply's first text goes at once. The rest gathers, since each event has a cost in the server.
        if self._is_new or self._size > _PIECE // 2:
            self.flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        return True

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._responses:
            partials = adk_rest.Partials(self._responses)
            if self._is_new:
                partials.shared = msgspec.Raw(self._shared)
            self._responses, self._size, self._is_new = [], 0, False
            self._run.emit(adk_rest.PARTIALS, partials)

    def end(self) -> None:
        self.flush()
        self._run.emit(adk_rest.RETURNED)
