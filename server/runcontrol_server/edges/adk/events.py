"""A session's ADK events: those that its runs recorded, and those that only its messages can give."""

from base64 import urlsafe_b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Final

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.control.caller import Caller
from runcontrol_server.control.service import Service
from runcontrol_server.edges.adk import wire

Event = dict[str, Any]

_ABORTED: Final = {"error_code": "INVOCATION_ABORTED", "error_message": "Invocation was aborted by client."}
# An event is held as its record, parsed, and as it is sent.
_COPIES: Final = 3


class _Note(msgspec.Struct):
    """What matters here of the line that the adapter puts before an event."""

    private: bool = False


_decode_note = msgspec.json.Decoder(_Note).decode


def parts_of(event: Event) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = event.get("content", {}).get("parts", [])
    return parts


def aborted(run: pb.Run) -> dict[str, str]:
    """The fields with which ADK marks the end of an invocation that was stopped."""
    by_a_limit = run.stop.cause in (pb.STOP_CAUSE_BUDGET, pb.STOP_CAUSE_TIMEOUT) and run.stop.reason
    return {**_ABORTED, "error_message": run.stop.reason} if by_a_limit else _ABORTED


class _Task:
    """What has been seen of a run, and of those that proceeded with it."""

    def __init__(self, run: pb.Run) -> None:
        self.first = self.run = run
        self.last: Event | None = None
        self.made = 0
        # The name and the author of each call that has no response yet, by its id.
        self.open_calls: dict[str, tuple[str, str]] = {}

    def see(self, event: Event) -> None:
        self.last = event
        for part in parts_of(event):
            if call := part.get("functionCall"):
                self.open_calls[call.get("id")] = call.get("name"), event["author"]
            elif response := part.get("functionResponse"):
                self.open_calls.pop(response.get("id"), None)

    def make(self, author: str, **fields: Any) -> Event:
        """Every reading gives the same event."""
        self.made += 1
        invocation_id = self.last["invocationId"] if self.last else self.first.run_id
        ended = self.run.HasField("end_time") and author != "user"
        time = (self.run.end_time if ended else self.run.create_time).ToMicroseconds() / 1e6
        id = f"{self.run.run_id}-{self.made}"
        event = wire.public_event(wire.new_event(id, invocation_id, author, time, **fields))
        self.see(event)
        return event


class Events:
    def __init__(self, service: Service, session_id: str, caller: Caller) -> None:
        self._service = service
        self._session_id = session_id
        self._caller = caller

    async def read(self, run_id: str = "") -> AsyncGenerator[tuple[str, Event], None]:
        """Each event with the id of its task's first run: those of the conversation, or of one run."""
        task: _Task | None = None
        async with aclosing(self._service.read_records(self._session_id, self._caller, run_id)) as items:
            async for item in items:
                if isinstance(item, bytes):
                    assert task
                    if event := await self._parse(item):
                        task.see(event)
                        yield task.first.run_id, event
                elif task and item.run.proceeds:
                    task.run = item.run
                else:
                    if task:
                        async for event in self._unrecorded(task):
                            yield task.first.run_id, event
                    task = _Task(item.run)
        if task:
            async for event in self._unrecorded(task):
                yield task.first.run_id, event

    async def find(self, invocation_id: str, run_id: str = "") -> str:
        """The id of the first run with an event of that invocation, or empty."""
        async with aclosing(self.read(run_id)) as events:
            async for found, event in events:
                if event["invocationId"] == invocation_id:
                    return found
        return ""

    async def _parse(self, record: bytes) -> Event | None:
        await self._caller.call.transcript.hold(_COPIES * len(record))
        note, _, data = record.rpartition(b"\n")
        if not data or (note and _decode_note(note).private):
            return None
        fields = msgspec.json.decode(data)
        # An imported rewind's marker would name an invocation that is not listed.
        if fields.get("partial") or "rewind_before_invocation_id" in fields.get("actions", ()):
            return None
        event = wire.public_event(fields)
        return wire.redacted(event) if wire.may_have_credentials(data) else event

    async def _unrecorded(self, task: _Task) -> AsyncGenerator[Event, None]:
        """The messages of a run that recorded no event, and what a stop has cut off."""
        run, has_records = task.run, task.last is not None
        was_stopped = run.status == pb.RUN_STATUS_CANCELLED
        if has_records and not was_stopped:
            return
        async for message in self._messages(run.run_id):
            result = message.tool_result
            if result.tool_call_id in task.open_calls:
                name, author = task.open_calls[result.tool_call_id]
                response = {"id": result.tool_call_id, "name": name, "response": await self._result(result)}
                content = {"role": "user", "parts": [{"function_response": response}]}
                yield task.make(author, content=content, **aborted(run) if was_stopped else {})
            elif (message.incomplete or not has_records) and (parts := await self._parts(message)):
                is_users = message.role == pb.ROLE_USER
                content = {"role": "user" if is_users else "model", "parts": parts}
                yield task.make("user" if is_users else message.author or run.agent, content=content)
        if was_stopped and not (task.last and task.last.get("errorCode") == _ABORTED["error_code"]):
            speaker = task.last["author"] if task.last else "user"
            yield task.make(run.agent if speaker == "user" else speaker, **aborted(run))

    async def _messages(self, run_id: str) -> AsyncGenerator[pb.Message, None]:
        request = api.ListMessagesRequest(
            session_id=self._session_id, run_id=run_id, page_size=limits.PAGE_SIZE
        )
        while True:
            page = await self._service.list_messages(request, self._caller)
            for message in page.messages:
                if not message.restarted:
                    yield message
            request.page_token = page.next_page_token
            if not request.page_token:
                return

    async def _parts(self, message: pb.Message) -> list[dict[str, Any]]:
        thought = {"thought": True} if message.role == pb.ROLE_REASONING else {}
        parts: list[dict[str, Any]] = [
            {"text": text, **thought} for text in (message.text, message.data_json) if text
        ]
        await self._caller.call.transcript.hold(_COPIES * sum(file.size for file in message.files))
        for file in message.files:
            inline = {
                "data": urlsafe_b64encode(await self._blob(file)).decode(),
                "mime_type": file.media_type,
            }
            parts.append({"inline_data": inline | ({"display_name": file.name} if file.name else {})})
        for call in message.tool_calls:
            fields = {"id": call.tool_call_id, "name": call.name, "args": jsontext.loads(call.args_json)}
            parts.append({"function_call": fields})
        return parts

    async def _result(self, result: pb.ToolResult) -> dict[str, Any]:
        await self._caller.call.transcript.hold(_COPIES * result.result_blob.size)
        text = await self._blob(result.result_blob) if result.HasField("result_blob") else result.result_json
        value = msgspec.json.decode(text or "null")
        return value if isinstance(value, dict) else {"result": value}

    async def _blob(self, blob: pb.Blob) -> bytes:
        request = api.ReadBlobRequest(session_id=self._session_id, blob_id=blob.blob_id)
        async with aclosing(self._service.read_blob(request, self._caller)) as responses:
            return b"".join([api.ReadBlobResponse.FromString(data).data async for data in responses])
