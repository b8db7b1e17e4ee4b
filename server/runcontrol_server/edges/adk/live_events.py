"""The responses of a live call, as the events that ADK's /run_live sends."""

import time
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import live_pb2 as live
from runcontrol_server.contract import jsontext
from runcontrol_server.edges.adk import wire
from runcontrol_server.edges.adk.events import Event

_METADATA = ("adk:grounding_metadata", "adk:citation_metadata")
_PARTS = ("adk:executable_code", "adk:code_execution_result", "adk:file_data")


@dataclass(slots=True)
class _Message:
    reasoning: bool
    pieces: list[str] = field(default_factory=list)


class LiveEvents:
    def __init__(self, app: str, speaks: bool) -> None:
        """If the model `speaks`, the text of its answers is a transcript."""
        self.in_exchange = False
        self._author = app
        self._speaks = speaks
        self._invocation_id = f"e-{uuid4()}"
        self._heard: list[str] = []
        self._messages: dict[str, _Message] = {}
        self._calls: dict[str, pb.ToolCall] = {}
        self._state: dict[str, Any] = {}
        self._usage = pb.Usage()
        # A run that only stores a change to the state is no turn.
        self._is_turn = False

    def of(self, response: live.LiveRunResponse) -> Iterator[Event]:
        if response.HasField("media"):
            media = response.media
            self._author = media.author or self._author
            inline = {"data": urlsafe_b64encode(media.data).decode(), "mime_type": media.media_type}
            yield self._part({"inline_data": inline})
        if response.clear_media:
            yield self._event(interrupted=True)
        for event in response.events:
            yield from self._of_event(event)
        yield from self._state_change()

    def _of_event(self, event: pb.Event) -> Iterator[Event]:
        kind = event.WhichOneof("kind")
        if kind in ("text_delta", "tool_call", "run_ended") and self._heard:
            text, self._heard = "".join(self._heard), []
            yield self._event("user", input_transcription={"text": text, "finished": True}, partial=False)
        self._is_turn |= kind in ("heard", "text_delta", "tool_call", "usage")
        match kind:
            case "run_accepted":
                self.in_exchange, self._is_turn = True, bool(event.run_accepted.text)
            case "heard":
                self._heard.append(text := event.heard.text)
                yield self._event("user", input_transcription={"text": text, "finished": False}, partial=True)
            case "text_delta":
                delta = event.text_delta
                self._author = delta.author or self._author
                message = self._messages.setdefault(delta.message_id, _Message(delta.reasoning))
                message.pieces.append(delta.text)
                yield self._said(delta.text, message, partial=True)
            case "message_ended":
                ended = event.message_ended
                message = self._messages.pop(ended.message_id, _Message(False))
                if text := ended.text if ended.HasField("text") else "".join(message.pieces):
                    yield self._said(text, message, partial=False)
            case "tool_call":
                call = self._calls[event.tool_call.tool_call_id] = event.tool_call
                self._author = call.author
                made = {"id": call.tool_call_id, "name": call.name, "args": jsontext.loads(call.args_json)}
                yield self._part({"function_call": made})
            case "tool_result" if event.tool_result.tool_call_id in self._calls:
                yield self._result(event.tool_result)
            case "state_changed":
                self._state |= jsontext.loads(event.state_changed.set_json or "{}")
            case "usage":
                yield from self._spent(event.usage)
            case "custom" if (name := event.custom.name) in _METADATA + _PARTS:
                fields = {name.removeprefix("adk:"): jsontext.loads(event.custom.value_json)}
                yield self._event(**fields) if name in _METADATA else self._part(fields)
            case "run_ended":
                yield from self._end(event.run_ended)

    def _said(self, text: str, message: _Message, partial: bool) -> Event:
        if self._speaks and not message.reasoning:
            return self._event(output_transcription={"text": text, "finished": not partial}, partial=partial)
        part = {"text": text} | ({"thought": True} if message.reasoning else {})
        return self._part(part, partial=partial, **{} if partial else {"interrupted": False})

    def _result(self, result: pb.ToolResult) -> Event:
        call = self._calls.pop(result.tool_call_id)
        # A result of over 1 MiB would hold up the audio. The session's events have it.
        value = jsontext.loads(result.result_json or '{"status": "The result is too large to show here."}')
        value = value if isinstance(value, dict) else {"result": value}
        actions: dict[str, Any] = {"state_delta": self._state}
        self._state = {}
        if call.name == "transfer_to_agent" and result.outcome == pb.TOOL_OUTCOME_SUCCEEDED:
            actions["transfer_to_agent"] = jsontext.loads(call.args_json).get("agent_name")
        response = {"id": call.tool_call_id, "name": call.name, "response": value}
        content = {"parts": [{"function_response": response}], "role": "user"}
        return self._event(call.author, content=content, actions=actions)

    def _state_change(self) -> Iterator[Event]:
        if self._state:
            state, self._state = self._state, {}
            yield self._event(actions={"state_delta": state})

    def _spent(self, total: pb.Usage) -> Iterator[Event]:
        before, self._usage = self._usage, total
        given, made = total.input_tokens - before.input_tokens, total.output_tokens - before.output_tokens
        if given or made:
            counts = {"prompt_token_count": given, "candidates_token_count": made}
            yield self._event(usage_metadata=counts | {"total_token_count": given + made})

    def _end(self, run: pb.Run) -> Iterator[Event]:
        yield from self._state_change()
        self.in_exchange, self._usage = False, pb.Usage()
        self._calls.clear()
        if run.status == pb.RUN_STATUS_FAILED:
            code = run.failure.reason or run.failure.code
            yield self._event(error_code=code, error_message=run.failure.message, turn_complete=True)
        elif self._is_turn or run.status == pb.RUN_STATUS_CANCELLED:
            yield self._event(turn_complete=True)

    def _part(self, part: dict[str, Any], **fields: Any) -> Event:
        return self._event(content={"parts": [part], "role": "model"}, **fields)

    def _event(self, author: str = "", **fields: Any) -> Event:
        event = wire.new_event(
            str(uuid4()), self._invocation_id, author or self._author, time.time(), **fields
        )
        return wire.public_event(event)
