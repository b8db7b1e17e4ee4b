"""Makes a finished run of some ADK events: the messages, calls and interrupts that it would have had here."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from google.adk.events import Event
from google.adk.workflow.utils._workflow_hitl_utils import confirmation_interrupt_id, parse_tool_confirmation
from google.genai import types

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.adapters.adk import records
from runcontrol_server.adapters.adk.credentials import jsonable
from runcontrol_server.adapters.adk.failures import failure_in
from runcontrol_server.adapters.adk.history import text_of
from runcontrol_server.adapters.adk.interrupts import call_id_of, question
from runcontrol_server.adapters.adk.open_calls import (
    ABORTED,
    CONFIRMATION,
    CREDENTIAL,
    INPUT,
    OpenCall,
    track,
)
from runcontrol_server.adapters.adk.usage import token_counts
from runcontrol_server.agent import FinishedRun, approval_schema, json_text

# ADK's own calls, which are interrupts here.
_REQUESTS = (CONFIRMATION, CREDENTIAL, INPUT)
_APPROVED = json_text({"approved": True})
_NOTE = records.Note(imported=True)


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e6) * 1000


def _parts(event: Event) -> list[types.Part]:
    return (event.content and event.content.parts) or []


def _json(value: Any) -> str:
    return json_text(jsonable(value))


def _said(event: Event) -> str:
    transcription = event.input_transcription if event.author == "user" else event.output_transcription
    return text_of(event) or (transcription and transcription.text) or ""


def is_input(event: Event) -> bool:
    """Whether it has a caller's message or answers. ADK also writes a node's input as the user's."""
    return event.author == "user" and not event.node_info.path and bool(_parts(event) or _said(event))


def _is_approval(request: OpenCall) -> bool:
    return request.name == CONFIRMATION or request.id.startswith(confirmation_interrupt_id(""))


def _tool_call(call: OpenCall) -> pb.ToolCall:
    return pb.ToolCall(
        tool_call_id=call.id, name=call.name, args_json=_json(call.args), author=call.origin.author
    )


@dataclass(frozen=True, slots=True)
class Position:
    calls: dict[str, OpenCall]
    waiting: list[OpenCall]
    shown: set[str]


class Converter:
    """It takes a session's runs in order, since a call can be answered in a later one."""

    def __init__(self) -> None:
        # All that have no final response. ADK takes one even after further messages.
        self._calls: dict[str, OpenCall] = {}
        # The requests that are the head's interrupts, in their order.
        self._waiting: list[OpenCall] = []
        # The calls that are open in the ledger too.
        self._shown: set[str] = set()
        # The calls that hand a task to a sub-agent. One stays open while that agent talks with the user.
        self.tasks: set[str] = set()

    def position(self) -> Position | None:
        return Position(dict(self._calls), self._waiting, set(self._shown)) if self._calls else None

    def go_back(self, position: Position | None) -> None:
        position = position or Position({}, [], set())
        self._calls, self._waiting, self._shown = dict(position.calls), position.waiting, set(position.shown)

    def run(self, run_id: str, events: list[Event]) -> FinishedRun:
        run = FinishedRun(run=pb.Run(run_id=run_id), time=nanoseconds(events[0].timestamp))
        approved = self._take_input(run.input, events[0]) if is_input(events[0]) else []
        for call in approved:
            # It begins now, and so is in doubt if no result follows.
            self._show(run, call)
        for event in events:
            if not event.partial:
                self._add(run, event)
        made = [
            call.id for event in events for call in event.get_function_calls() if call.id not in self.tasks
        ]
        self._end(
            run,
            events,
            [self._calls[id] for id in (*(call.id for call in approved), *made) if id in self._calls],
        )
        return run

    def _take_input(self, input: pb.Input, event: Event) -> list[OpenCall]:
        """Gives the calls that it approves."""
        approved = []
        answers = {response.id: response.response or {} for response in event.get_function_responses()}
        if any(request.id in answers for request in self._waiting):
            for request in self._waiting:
                # ADK lets a caller answer only some. The others are asked again when this run ends.
                entry = input.resume.add(status=pb.RESUME_STATUS_RESOLVED)
                if request.id in answers:
                    entry.payload_json = _payload(request, answers[request.id])
                if (
                    _is_approval(request)
                    and entry.payload_json == _APPROVED
                    and (call := self._waiting_call(request))
                ):
                    approved.append(call)
            return approved
        input.text = _said(event)
        for part in _parts(event):
            if file := part.inline_data:
                media_type = file.mime_type or "application/octet-stream"
                input.files.add(name=file.display_name, media_type=media_type, data=file.data)
        if input.text or input.files or not answers:
            input.message_id = event.id
            self._waiting, self._shown = [], set()
        return []

    def _add(self, run: FinishedRun, event: Event) -> None:
        run.items.add(time=nanoseconds(event.timestamp), record=records.encode(_NOTE, event))
        if delta := event.actions.state_delta:
            run.items.add(state=pb.StateChanged(set_json=json_text(delta)))
        if event.author != "user":
            _add_speech(run, event)
        if (
            event.output is not None
            and (node := confirmation_interrupt_id(event.node_info.path)) in self._shown
        ):
            self._shown.remove(node)
            result = pb.ToolResult(tool_call_id=node, result_json=_json(event.output))
            run.items.add(message=pb.Message(role=pb.ROLE_TOOL, tool_result=result))
        responses = [(each, self._calls.get(each.id or "")) for each in event.get_function_responses()]
        track(self._calls, event, 0)
        for made in event.get_function_calls():
            if made.id in self._calls and made.name not in _REQUESTS and made.id not in self.tasks:
                self._show(run, self._calls[made.id])
        for response, call in responses:
            if (
                call
                and call.id not in self._calls
                and call.name not in _REQUESTS
                and call.id not in self.tasks
            ):
                if call.id not in self._shown:
                    self._show(run, call)
                self._shown.remove(call.id)
                run.items.add(message=pb.Message(role=pb.ROLE_TOOL, tool_result=_result(event, response)))

    def _show(self, run: FinishedRun, call: OpenCall) -> None:
        self._shown.add(call.id)
        message = pb.Message(role=pb.ROLE_ASSISTANT, author=call.origin.author, tool_calls=[_tool_call(call)])
        run.items.add(message=message)

    def _end(self, run: FinishedRun, events: list[Event], unanswered: list[OpenCall]) -> None:
        calls = {
            call.id: self._calls[call.id] for call in (*self._waiting, *unanswered) if call.id in self._calls
        }
        requests = [call for call in calls.values() if call.long_running and not call.held]
        if requests:
            # Otherwise the run leaves the interrupts open as they are.
            if run.input.resume or [call.id for call in requests] != [call.id for call in self._waiting]:
                for request in requests:
                    self._ask(run, request)
            self._waiting = requests
            return
        self._waiting, self._shown = [], set()
        if problem := _problem(events, unanswered):
            run.run.failure.CopyFrom(pb.Failure(code="AGENT_ERROR", message=problem))

    def _ask(self, run: FinishedRun, request: OpenCall) -> None:
        asked = question(request, gates_a_call=_is_approval(request))
        interrupt = run.run.interrupts.add(
            reason=asked["reason"], message=asked["message"], secret=asked.get("secret", False)
        )
        if call := self._waiting_call(request):
            interrupt.tool_call.CopyFrom(_tool_call(call))
            self._shown.add(call.id)
        if interrupt.reason == "tool_call":
            interrupt.message = interrupt.message or f"Allow {interrupt.tool_call.name} to run?"
            # The store does not have the tool's parameters.
            asked["schema"] = approval_schema(None)
        if asked.get("schema") is not None:
            interrupt.response_schema_json = _json(asked["schema"])
        if asked["metadata"] is not None:
            interrupt.metadata_json = _json(asked["metadata"])
        run.contexts.append(_json(asked["context"]).encode())

    def _waiting_call(self, request: OpenCall) -> OpenCall | None:
        if request.name == INPUT:
            # A workflow's tool has no call of its own, so it is known by its request's id.
            asked = request.args["payload"] if _is_approval(request) else None
            return replace(request, name=asked["tool_name"], args=asked["args"]) if asked else None
        if call := self._calls.get(call_id_of(request)):
            return call
        # A remote agent's call is not among the events.
        original = request.args.get("originalFunctionCall")
        return original and replace(
            request, id=original["id"], name=original["name"], args=original.get("args", {})
        )


def _add_speech(run: FinishedRun, event: Event) -> None:
    for role, text in (pb.ROLE_REASONING, text_of(event, thought=True)), (pb.ROLE_ASSISTANT, _said(event)):
        if text:
            run.items.add(message=pb.Message(role=role, author=event.author, text=text))
    extras = [(event, name) for name in ("grounding_metadata", "citation_metadata")]
    names = "executable_code", "code_execution_result", "file_data"
    for holder, name in (*extras, *((part, name) for part in _parts(event) for name in names)):
        if value := getattr(holder, name):
            run.items.add(
                custom=pb.Custom(name=f"adk:{name}", value_json=value.model_dump_json(exclude_none=True))
            )
    if event.usage_metadata:
        counts = token_counts(event.usage_metadata)
        run.run.usage.input_tokens += counts["input_tokens"]
        run.run.usage.output_tokens += counts["output_tokens"]
    if event.output is not None and any("/" not in path for path in event.node_info.output_for or ()):
        run.run.output_json = _json(event.output)


def _payload(request: OpenCall, response: Any) -> str:
    if request.name == CREDENTIAL:
        return ""
    if request.name == INPUT and response.keys() == {"result"}:
        response = response["result"]
    if not _is_approval(request):
        return _json(response)
    # ADK stores an answer before it finds that it is not valid, and then runs nothing.
    with suppress(ValueError, TypeError):
        if parse_tool_confirmation(json.loads(response) if isinstance(response, str) else response).confirmed:
            return _APPROVED
    return _json({"approved": False})


def _result(event: Event, response: types.FunctionResponse) -> pb.ToolResult:
    value = response.response or {}
    outcome = pb.TOOL_OUTCOME_FAILED if value.get("isError") is True else pb.TOOL_OUTCOME_SUCCEEDED
    return pb.ToolResult(
        tool_call_id=response.id or "",
        outcome=pb.TOOL_OUTCOME_UNKNOWN if event.error_code == ABORTED else outcome,
        result_json=_json(value),
    )


def _problem(events: list[Event], unanswered: list[OpenCall]) -> str:
    """Why the invocation did not come to its end, if its events show that."""
    last = next((event for event in reversed(events) if event.content or event.error_code), None)
    if last and (last.error_code == ABORTED or failure_in(last)):
        code = last.error_code or last.finish_reason
        return f"The agent ended with the error {getattr(code, 'value', code)}"
    return f"ADK has no result for the call of {unanswered[0].name}" if unanswered else ""
