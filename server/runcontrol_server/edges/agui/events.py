"""The ledger's events as AG-UI's."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from ag_ui import core as ag

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import jsontext
from runcontrol_server.contract.errors import Refused
from runcontrol_server.contract.reports import CLIENT_TOOL
from runcontrol_server.edges.agui.messages import MessageIds, blob_fields, tool_message
from runcontrol_server.edges.agui.state import SharedState


class Translator:
    """One run, up to its end. `calls` has each call that the client knows, and whether it is open."""

    def __init__(self, run_id: str, state: SharedState, calls: dict[str, bool]) -> None:
        self.ended = pb.Run()
        # Whether the events leave the client with wrong messages, which only a snapshot can correct.
        self.needs_snapshot = False
        self.withdrawn_reasoning: list[str] = []
        self._run_id = run_id
        self._state = state
        self._calls = calls
        self._ids = MessageIds()
        # Each open message: whether it is reasoning, and its text so far.
        self._open_messages: dict[str, tuple[bool, list[str]]] = {}

    def translate(self, events: Iterable[pb.Event]) -> list[ag.Event]:
        translated: list[ag.Event] = []
        # Deltas that are ready together go as one: a client's work for each grows with its transcript.
        for message_id, group in groupby(events, lambda event: event.text_delta.message_id):
            if message_id:
                translated += self._text([event.text_delta for event in group])
            else:
                for event in group:
                    translated += self._other(event)
        return translated

    def _text(self, deltas: list[pb.TextDelta]) -> list[ag.Event]:
        first, text = deltas[0], "".join(delta.text for delta in deltas)
        id = first.message_id
        events: list[ag.Event] = []
        if id not in self._open_messages:
            self._open_messages[id] = first.reasoning, []
            if first.reasoning:
                events += [
                    ag.ReasoningStartEvent(message_id=id),
                    ag.ReasoningMessageStartEvent(message_id=id),
                ]
            else:
                events.append(
                    ag.TextMessageStartEvent(message_id=id, role="assistant", name=first.author or None)
                )
        self._open_messages[id][1].append(text)
        content = ag.ReasoningMessageContentEvent if first.reasoning else ag.TextMessageContentEvent
        return [*events, content(message_id=id, delta=text)]

    def _other(self, event: pb.Event) -> list[ag.Event]:
        match event.WhichOneof("kind"):
            case "message_ended":
                return self._message_ended(event.message_ended)
            case "tool_call":
                return self._call(event.tool_call)
            case "tool_result":
                return self._result(event.tool_result)
            case "state_changed":
                return self._state.delta(event.state_changed)
            case "custom":
                return [ag.CustomEvent(name=event.custom.name, value=jsontext.loads(event.custom.value_json))]
            case "artifact_saved":
                return [ag.CustomEvent(name="runcontrol.artifact", value=blob_fields(event.artifact_saved))]
            case "run_accepted" if not event.run_accepted.resume:
                self._calls = dict.fromkeys(self._calls, False)
            case "heard":
                # AG-UI cannot add to a user's message, so the closing snapshot brings the transcript.
                self.needs_snapshot = True
            case "run_continued":
                cause = pb.ContinueCause.Name(event.run_continued.cause).removeprefix("CONTINUE_CAUSE_")
                return [ag.CustomEvent(name="runcontrol.continued", value={"cause": cause})]
            case "run_ended":
                self.ended = event.run_ended
        return []

    def _message_ended(self, ended: pb.MessageEnded) -> list[ag.Event]:
        id = ended.message_id
        reasoning, pieces = self._open_messages.pop(id)
        self.needs_snapshot |= ended.HasField("text") and ended.text != "".join(pieces)
        events: list[ag.Event] = (
            [ag.ReasoningMessageEndEvent(message_id=id), ag.ReasoningEndEvent(message_id=id)]
            if reasoning
            else [ag.TextMessageEndEvent(message_id=id)]
        )
        # AG-UI has no event that removes a message. The closing snapshot does, and this tells of it sooner.
        if ended.withdrawn or ended.restarted:
            self.needs_snapshot = True
            self.withdrawn_reasoning += [id] if reasoning else []
            events.append(ag.CustomEvent(name="runcontrol.withdrawn", value={"messageId": id}))
        return events

    def _call(self, call: pb.ToolCall) -> list[ag.Event]:
        id = call.tool_call_id
        # The ledger repeats a call when it is approved, or is safe to repeat and was cut off.
        if self._calls.get(id):
            return []
        # Some models use an id again, and the client takes that for more of the earlier call.
        self.needs_snapshot |= id in self._calls
        self._calls[id] = True
        parent = self._ids.call(self._run_id, call)
        return [
            ag.ToolCallStartEvent(tool_call_id=id, tool_call_name=call.name, parent_message_id=parent),
            ag.ToolCallArgsEvent(tool_call_id=id, delta=call.args_json),
            ag.ToolCallEndEvent(tool_call_id=id),
        ]

    def _result(self, result: pb.ToolResult) -> list[ag.Event]:
        message = tool_message(self._ids.result(self._run_id, result), result)
        # The client gave this result itself.
        if not self._calls.get(message.tool_call_id):
            return []
        self._calls[message.tool_call_id] = False
        return [
            ag.ToolCallResultEvent(
                message_id=message.id,
                tool_call_id=message.tool_call_id,
                content=message.content,
                role="tool",
                metadata=message.metadata,
            )
        ]


def started(input: ag.RunAgentInput, run_id: str) -> ag.Event:
    """`run_id` is the ledger's, if a run is streamed."""
    return ag.RunStartedEvent(
        thread_id=input.thread_id,
        run_id=input.run_id,
        protocol_version=ag.PROTOCOL_VERSION,
        metadata={"runcontrol": {"runId": run_id}} if run_id else None,
    )


def warning(code: str, message: str) -> ag.Event:
    return ag.CustomEvent(name="runcontrol.warning", value={"code": code, "message": message})


def undo_changed(effect: pb.Effect) -> ag.Event:
    value = {
        "runId": effect.run_id,
        "toolCallId": effect.call.tool_call_id,
        "name": effect.call.name,
        "undo": pb.Undo.Name(effect.undo).removeprefix("UNDO_"),
        "error": effect.undo_error,
    }
    return ag.CustomEvent(name="runcontrol.undo", value={key: text for key, text in value.items() if text})


def refused(error: Refused) -> ag.Event:
    metadata = {"runcontrol": error.metadata} if error.metadata else None
    return ag.RunErrorEvent(code=error.reason, message=error.message, metadata=metadata)


def finished(input: ag.RunAgentInput, runs: Sequence[pb.Run], waiting: Sequence[pb.Interrupt]) -> ag.Event:
    """How the last of the streamed `runs` ended, unless the thread is `waiting`."""
    run = runs[-1] if runs else pb.Run()
    read, written = (
        sum(ended.usage.input_tokens for ended in runs),
        sum(ended.usage.output_tokens for ended in runs),
    )
    tokens = ag.TokenUsage(input_tokens=read, output_tokens=written, total_tokens=read + written)
    usage = [tokens] if read or written else None
    if run.status == pb.RUN_STATUS_FAILED and not waiting:
        return _failed(run.failure, usage)
    event = ag.RunFinishedEvent(thread_id=input.thread_id, run_id=input.run_id, usage=usage)
    if interrupts := [_interrupt(interrupt) for interrupt in waiting if interrupt.reason != CLIENT_TOOL]:
        event.outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
    elif run.status == pb.RUN_STATUS_CANCELLED and not waiting:
        event.outcome = ag.RunFinishedCancelledOutcome()
        cause = pb.StopCause.Name(run.stop.cause).removeprefix("STOP_CAUSE_")
        event.metadata = {"runcontrol": {"cause": cause, "reason": run.stop.reason}}
    else:
        pending = [interrupt.tool_call.tool_call_id for interrupt in waiting]
        event.outcome = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=pending or None)
        event.result = jsontext.loads(run.output_json)
    return event


def _failed(failure: pb.Failure, usage: list[ag.TokenUsage] | None) -> ag.Event:
    event = ag.RunErrorEvent(code=failure.code, message=failure.message, usage=usage)
    if failure.code == "PROVIDER_ERROR":
        details = {
            "reason": failure.reason,
            "httpStatus": failure.http_status,
            "retryable": failure.retryable,
        }
        event.metadata = {"runcontrol": details}
    return event


def _interrupt(interrupt: pb.Interrupt) -> ag.Interrupt:
    schema = jsontext.loads(interrupt.response_schema_json)
    given = jsontext.loads(interrupt.metadata_json)
    metadata: dict[str, Any] = given if isinstance(given, dict) else {} if given is None else {"value": given}
    if interrupt.secret:
        metadata["runcontrol"] = {"secret": True}
    return ag.Interrupt(
        id=interrupt.id,
        reason=interrupt.reason,
        message=interrupt.message or None,
        tool_call_id=interrupt.tool_call.tool_call_id or None,
        response_schema=schema if isinstance(schema, dict) else None,
        expires_at=interrupt.expire_time.ToJsonString() if interrupt.HasField("expire_time") else None,
        metadata=metadata or None,
    )
