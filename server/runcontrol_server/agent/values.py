"""The plain values that an agent is given."""

import json
import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import charset_normalizer

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import denials, jsontext, limits
from runcontrol_server.contract.storage import Past
from runcontrol_server.stored.v1 import stored_pb2 as stored

Outcome = Literal["succeeded", "failed", "not_run", "unknown"]
Role = Literal["user", "assistant", "tool", "reasoning"]

Status = Literal["completed", "input_required", "cancelled", "failed", "running"]

_TEXT_TYPE = re.compile(
    r"text/|application/([\w.-]+\+|x-)?(json|jsonl|ndjson|xml|yaml|toml|csv|markdown|sql|javascript|sh)\b",
    re.IGNORECASE,
)
# The first that fits is taken. The library tries UTF-16 and UTF-32 only after their byte order marks.
_ENCODINGS = ["utf_32", "utf_16", "ascii", "utf_8", "cp1252", "latin_1"]

OUTCOMES: dict[int, Outcome] = {
    pb.TOOL_OUTCOME_SUCCEEDED: "succeeded",
    pb.TOOL_OUTCOME_FAILED: "failed",
    pb.TOOL_OUTCOME_NOT_RUN: "not_run",
    pb.TOOL_OUTCOME_UNKNOWN: "unknown",
}
_ROLES: dict[int, Role] = {
    pb.ROLE_USER: "user",
    pb.ROLE_ASSISTANT: "assistant",
    pb.ROLE_TOOL: "tool",
    pb.ROLE_REASONING: "reasoning",
}
_STATUSES: dict[int, Status] = {
    pb.RUN_STATUS_COMPLETED: "completed",
    pb.RUN_STATUS_INPUT_REQUIRED: "input_required",
    pb.RUN_STATUS_CANCELLED: "cancelled",
    pb.RUN_STATUS_FAILED: "failed",
    pb.RUN_STATUS_RUNNING: "running",
    pb.RUN_STATUS_STOPPING: "running",
}


class AgentError(Exception):
    """Fails the run with a message that the caller sees. Other exceptions show only their type."""


class LimitExceeded(AgentError):
    """The agent gave a value that is over a limit."""


class ToolFailed(AgentError):
    """A call that an earlier attempt made has failed or was cut off, as its `result` says."""

    def __init__(self, name: str, result: "ToolResult") -> None:
        problem = result.value.get("error", result.value) if isinstance(result.value, dict) else result.value
        super().__init__(f"The earlier call of {name!r} did not succeed: {problem}")
        self.result = result


def within(limit: int, size: int, what: str) -> None:
    if size > limit:
        unit, name = (limits.MIB, "MiB") if limit >= limits.MIB else (1, "bytes")
        raise LimitExceeded(f"{what} takes {size} bytes; the limit is {limit // unit} {name}")


@dataclass(frozen=True, slots=True)
class Blob:
    """Bytes in the ledger: `await run.read_blob(blob)`."""

    id: str
    name: str
    media_type: str
    size: int

    @classmethod
    def of(cls, blob: pb.Blob) -> Self:
        return cls(blob.blob_id, blob.name, blob.media_type, blob.size)


@dataclass(frozen=True, slots=True)
class File:
    name: str
    media_type: str
    data: bytes = field(repr=False)
    blob: Blob

    def as_text(self) -> str | None:
        """A text file under its name, for a model that takes no such file. None for any other."""
        if not _TEXT_TYPE.match(self.media_type):
            return None
        # The library's scores are left out of it, since they take a short text such as "£5" for another.
        readings = charset_normalizer.from_bytes(
            self.data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
        )
        return f"{self.name}:\n{min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding))}"


@dataclass(frozen=True, slots=True)
class Artifact:
    """One version of a named file that the agent saved. Versions count from 0."""

    blob: Blob
    version: int
    metadata: Any
    create_time: float

    @classmethod
    def of(cls, data: bytes) -> Self:
        saved = stored.Artifact.FromString(data)
        return cls(Blob.of(saved.blob), saved.version, jsontext.loads(saved.metadata_json), saved.create_time)


@dataclass(frozen=True, slots=True)
class ClientTool:
    """A tool that the caller runs: `run.request_client_tool`."""

    name: str
    description: str
    parameters: Any

    @property
    def schema(self) -> Any:
        """`parameters`, or the schema of no arguments if the caller gave none."""
        return self.parameters or {"type": "object", "properties": {}}


@dataclass(frozen=True, slots=True)
class Input:
    text: str
    files: list[File]
    data: Any
    tools: list[ClientTool]
    # What the caller chose for this run, such as a model's name. It is not state.
    settings: dict[str, Any] = field(default_factory=dict)
    # Its sender may give no earlier messages, so no message but a user's may be made of `data`.
    untrusted: bool = False

    @property
    def texts(self) -> list[str]:
        """What a model reads: `text`, and then `data` as JSON, each unless it is blank."""
        data = "" if self.data is None else json.dumps(self.data, ensure_ascii=False)
        return [text for text in (self.text, data) if text.strip()]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    args: Any
    author: str

    @classmethod
    def of(cls, call: pb.ToolCall) -> Self:
        return cls(call.tool_call_id, call.name, jsontext.loads(call.args_json), call.author)


@dataclass(frozen=True, slots=True)
class ToolResult:
    """`value` explains a call that did not finish. A result over 1 MiB is JSON text in `blob` instead."""

    call_id: str
    outcome: Outcome
    value: Any
    blob: Blob | None

    @classmethod
    def of(cls, result: pb.ToolResult) -> Self:
        blob = Blob.of(result.result_blob) if result.HasField("result_blob") else None
        return cls(result.tool_call_id, OUTCOMES[result.outcome], jsontext.loads(result.result_json), blob)


@dataclass(frozen=True, slots=True)
class Message:
    id: str
    role: Role
    text: str
    author: str
    files: list[Blob]
    data: Any
    tool_calls: list[ToolCall]
    tool_result: ToolResult | None
    incomplete: bool

    @classmethod
    def of(cls, data: bytes) -> Self:
        message = pb.Message.FromString(data)
        return cls(
            message.message_id,
            _ROLES[message.role],
            message.text,
            message.author,
            [Blob.of(blob) for blob in message.files],
            jsontext.loads(message.data_json),
            [ToolCall.of(call) for call in message.tool_calls],
            ToolResult.of(message.tool_result) if message.HasField("tool_result") else None,
            message.incomplete,
        )


@dataclass(frozen=True, slots=True)
class Answer:
    """The answer to one interrupt. `call` has the final arguments, edited or not."""

    reason: str
    cancelled: bool
    payload: Any = field(repr=False)
    context: Any
    call: ToolCall | None
    edited: bool

    @property
    def approved(self) -> bool:
        return isinstance(self.payload, dict) and self.payload.get("approved") is True

    @property
    def refused(self) -> bool:
        """It was cancelled, or it denies an approval."""
        return self.cancelled or (self.reason == "tool_call" and not self.approved)

    @property
    def denial_reason(self) -> str:
        """Why the user denied the approval, if they said."""
        return denials.reason_in(self.payload)

    @property
    def refusal(self) -> str:
        """What to tell the model of a call that was `refused`. It has the user's reason."""
        return denials.explained(self.payload)


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a run failed. `reason` is set for the code PROVIDER_ERROR."""

    code: str
    message: str
    reason: str


class PastRun:
    """An earlier run of the conversation. It never changes, so `memo` can keep what is derived from it.

    One with the status "running" is the present run, as far as it had come in other processes.
    """

    def __init__(self, past: Past) -> None:
        record = stored.RunRecord.FromString(past.record)
        self.run_id = record.run.run_id
        self.status = _STATUSES[record.run.status]
        failure = record.run.failure
        self.failure = Failure(failure.code, failure.message, failure.reason) if failure.code else None
        # It had no message or answers of its own, and went on with those of the run before it.
        self.proceeds = record.run.proceeds
        # Whether it, or a part of it, followed another attempt at the same message or answers.
        self.went_on = bool(self.proceeds or record.run.continuations)
        # It was a steering message that never reached the agent, since the next run answers it too.
        stop = record.run.stop
        self.gave_way = (stop.cause, stop.method) == (pb.STOP_CAUSE_SUPERSEDED, pb.STOP_METHOD_NOT_STARTED)
        # It came by the framework's own API.
        self.is_native = bool(record.native_json)
        # As in its `Input`.
        self.untrusted = record.untrusted
        # It came with the session, and its messages are all that there is of it.
        self.given = record.given and not past.records
        self.left_call_ids = list(record.left_call_ids)
        self.number = record.number
        self.previous = record.previous
        # Its index in `run.past`.
        self.index = record.depth - 1
        # What the adapter passed to `run.record`, in order.
        self.records = past.records
        self.memo: dict[str, Any] = {}
        self.size = sum(map(len, past.messages)) + sum(map(len, past.records))
        self._opening_count = record.opening_count
        self._messages = past.messages
        if record.run.continuations:
            self._messages = [data for data in past.messages if not pb.Message.FromString(data).restarted]

    @cached_property
    def messages(self) -> list[Message]:
        return [Message.of(data) for data in self._messages]

    def lend_messages(self) -> list[Message]:
        """`messages` for code that may change the JSON values in them, which later runs must not see."""
        return [Message.of(data) for data in self._messages] if self._has_json else self.messages

    @cached_property
    def _has_json(self) -> bool:
        return any(
            message.tool_calls or message.tool_result or message.data is not None for message in self.messages
        )

    @property
    def opening(self) -> list[Message]:
        """The results that closed earlier calls as it began."""
        return [message for message in self.lend_messages()[: self._opening_count] if message.role != "user"]

    @property
    def unfinished(self) -> list[Message]:
        """The answers that a stop or failure cut off."""
        if self.given:
            return []
        return [message for message in self.messages if message.incomplete and message.role == "assistant"]
