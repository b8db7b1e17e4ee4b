"""Makes a StartRun of a request to run. Its function responses become the answers to open interrupts."""

from contextlib import aclosing, suppress
from typing import Any
from uuid import uuid4

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.adapters.common import adk_rest
from runcontrol_server.contract import jsontext
from runcontrol_server.contract.reports import CLIENT_TOOL
from runcontrol_server.edges.adk import bodies, wire
from runcontrol_server.edges.adk.events import Events, parts_of
from runcontrol_server.edges.adk.replies import Problem
from runcontrol_server.edges.adk.request import Request
from runcontrol_server.stored.v1 import stored_pb2 as stored

_CONFIRMATION = "adk_request_confirmation"
# An answer to one of these lets a tool run, so it counts only once.
_GATES = (_CONFIRMATION, "adk_request_credential")


class Start:
    def __init__(self, request: Request, session: pb.Session) -> None:
        # ADK's form of an invocation's id, which the adapter uses as that.
        self.command = api.StartRunRequest(session_id=session.session_id, run_id=f"e-{uuid4()}")
        self.native = adk_rest.Request()
        self._request = request
        self._session = session
        self._input = self.command.input

    @property
    def native_json(self) -> str:
        return msgspec.json.encode(self.native).decode()

    async def take(self, body: bodies.RunAgent) -> None:
        self.native.invocation_id, self.native.service_tier = body.invocation_id, body.service_tier
        # Never empty, since a resume would then inherit its settings, as it does not in ADK.
        self._input.settings_json = jsontext.dumps(body.custom_metadata or {})
        if body.state_delta:
            self._input.state_json = jsontext.dumps(body.state_delta)
            self.native.state_keys = list(body.state_delta)
        # In ADK the newer of two runs goes on, and the older one fails once its step is done.
        self.command.on_busy = api.ON_BUSY_STEER
        if body.new_message is None:
            await self._go_on(body)
            return
        parts = body.new_message.parts or []
        if not parts:
            raise Problem(400, "No parts in the new_message.")
        if any(part.function_call for part in parts):
            raise Problem(400, "User message cannot contain function calls.")
        if any(part.function_response for part in parts):
            if any(part.text for part in parts):
                raise Problem(400, "Message cannot contain both function responses and text.")
            parts = await self._answer(parts)
        self._add_message(parts)

    async def leave_interrupts_open(self) -> None:
        await self._answer([])

    async def _go_on(self, body: bodies.RunAgent) -> None:
        if not (body.invocation_id or body.state_delta or self._session.head_run_id):
            raise Problem(400, "Running an agent requires either a new_message or an invocation_id.")
        if body.invocation_id and await self._was_cut_off(body.invocation_id):
            self._input.proceed = True
        else:
            await self.leave_interrupts_open()

    async def _was_cut_off(self, invocation_id: str) -> bool:
        """Whether it is the latest, and was stopped or failed."""
        request, session = self._request, self._session
        if not session.head_run_id:
            return False
        head = await request.service.run_record(session.session_id, session.head_run_id, request.caller)
        if head.run.status not in (pb.RUN_STATUS_CANCELLED, pb.RUN_STATUS_FAILED):
            return False
        return invocation_id == head.run.turn_run_id or bool(
            await self._events().find(invocation_id, head.run.run_id)
        )

    def _events(self) -> Events:
        return Events(self._request.service, self._session.session_id, self._request.caller)

    def _add_message(self, parts: list[bodies.Part]) -> None:
        texts, others = [], []
        for part in parts:
            fields = part.model_dump(exclude_none=True)
            if part.text is not None:
                texts.append(part.text)
                fields["text"] = len(part.text)
            if file := part.inline_data:
                media_type = file.mime_type or "application/octet-stream"
                self._input.files.add(name=file.display_name, media_type=media_type, data=file.data)
                fields["inline_data"].pop("data", None)
            if part.text is None and not file:
                others.append(fields)
            self.native.parts.append(fields if part.text is not None or file else None)
        self._input.text = "\n".join(texts)
        self._input.data_json = jsontext.dumps(others) if others else ""

    async def _answer(self, parts: list[bodies.Part]) -> list[bodies.Part]:
        """Gives the parts that answer no interrupt. An interrupt that gets no answer stays open."""
        waiting, rest = await self._open_interrupts(), []
        for part in parts:
            response = part.function_response
            if response and (interrupt := waiting.pop(response.id or "", None)):
                self._input.resume.add(
                    interrupt_id=interrupt.id,
                    status=pb.RESUME_STATUS_RESOLVED,
                    payload_json=jsontext.dumps(self._payload(interrupt, response)),
                )
                fields = response.model_dump(exclude_none=True, exclude={"response"})
                self.native.responses[fields["id"]] = fields
            else:
                rest.append(part)
        for interrupt in waiting.values():
            if interrupt.reason == CLIENT_TOOL:
                raise Problem(409, f"The session waits for the result of {interrupt.tool_call.name!r}")
            self._input.resume.add(interrupt_id=interrupt.id)
        await self._check_late([part.function_response for part in rest if part.function_response])
        return rest

    async def _open_interrupts(self) -> dict[str, pb.Interrupt]:
        """By the id of the function call with which ADK has asked."""
        request, session = self._request, self._session
        if not session.open_interrupts:
            return {}
        head = await request.service.run_record(session.session_id, session.head_run_id, request.caller)
        return dict(zip(_request_ids(head), session.open_interrupts, strict=True))

    def _payload(self, interrupt: pb.Interrupt, response: bodies.FunctionResponse) -> Any:
        value = response.response or {}
        if interrupt.reason == "tool_call":
            given = _parsed(value["response"]) if value.keys() == {"response"} else value
            if not isinstance(given, dict):
                raise Problem(400, f"The response to {response.id!r} is not a tool confirmation")
            confirmation = bodies.checked(bodies.ToolConfirmation, given)
            return {"approved": confirmation.confirmed, "payload": confirmation.payload, "response": value}
        if interrupt.reason == "adk:credential":
            return wire.in_camel_case(value)
        if interrupt.reason == "input_required":
            if value.keys() == {"result"}:
                wants_text = (jsontext.loads(interrupt.response_schema_json) or {}).get("type", "string")
                return value["result"] if wants_text == "string" else _parsed(value["result"])
            self.native.unwrapped.append(response.id or "")
        return value

    async def _check_late(self, responses: list[bodies.FunctionResponse]) -> None:
        """A response that answers no interrupt is a message of its own, which ADK gives to the call."""
        ids = {response.id for response in responses}
        if not ids:
            return
        names: dict[str, str] = {}
        answered, long_running = set[str](), set[str]()
        async with aclosing(self._events().read()) as events:
            async for _, event in events:
                long_running.update(id for id in event.get("longRunningToolIds", ()) if id in ids)
                for part in parts_of(event):
                    if (call := part.get("functionCall", {})) and call.get("id") in ids:
                        names[call["id"]] = call.get("name")
                    elif (response := part.get("functionResponse")) and response.get("id") in names:
                        answered.add(response["id"])
        if unknown := ids - names.keys():
            raise Problem(400, f"Function call not found for function response ids: {unknown}.")
        for id, name in names.items():
            if id not in long_running and self._request.caller.user_id:
                raise Problem(403, f"A caller that is tied to a user cannot replace the result of {name!r}")
            if name in _GATES:
                # A late credential would be stored, as any message is.
                if id in answered or name != _CONFIRMATION or not await self._was_passed_over(id):
                    raise Problem(409, f"The request {id!r} was already answered or declined")
                # Of two answers that race, only one gets through.
                self.command.expected_head_run_id = self._session.head_run_id

    async def _was_passed_over(self, request_id: str) -> bool:
        """Whether a message by ADK's API came in place of its answer. For ADK the request is still open."""
        request, is_superseded = self._request, False
        async with aclosing(request.service.read_records(self._session.session_id, request.caller)) as items:
            async for item in items:
                if isinstance(item, bytes):
                    continue
                if is_superseded:
                    return bool(item.native_json or item.given)
                if item.declined_cause == pb.STOP_CAUSE_SUPERSEDED:
                    is_superseded = request_id in _request_ids(item)
        return is_superseded


def _request_ids(record: stored.RunRecord) -> list[str]:
    """Of the function calls with which ADK has asked, in the order of the run's interrupts."""
    return [msgspec.json.decode(context)["request"] for context in record.contexts]


def _parsed(value: Any) -> Any:
    """ADK's own web client sends some values as JSON text."""
    with suppress(ValueError):
        return jsontext.parse(value) if isinstance(value, str) else value
    return value
