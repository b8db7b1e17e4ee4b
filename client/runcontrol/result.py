"""What a run has produced."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from runcontrol.v1 import ledger_pb2 as ledger

Status = Literal[
    "unspecified", "queued", "running", "stopping", "completed", "input_required", "cancelled", "failed"
]

MESSAGE_SEPARATOR = "\n\n"


def status_of(run: ledger.Run) -> Status:
    return cast(Status, ledger.RunStatus.Name(run.status).removeprefix("RUN_STATUS_").lower())


def describe_failure(failure: ledger.Failure) -> str:
    """The code and, for a provider's error, whether a retry can help. The message has the HTTP status."""
    if failure.code != "PROVIDER_ERROR":
        return failure.code
    return f"{failure.code}, a retry {'may' if failure.retryable else 'will not'} help"


@dataclass
class _Text:
    reasoning: bool
    parts: list[str] = field(default_factory=list)


class Result:
    """A run with its output so far. It grows as a stream is read, and a stopped run keeps what it had."""

    def __init__(self, run: ledger.Run) -> None:
        self.run = run
        self.tool_calls: list[ledger.ToolCall] = []
        self.tool_results: list[ledger.ToolResult] = []
        self.artifacts: list[ledger.Blob] = []
        # Set once the run's own stream has stopped it and rewound its turn.
        self.rewound: ledger.Rewound | None = None
        self._texts: dict[str, _Text] = {}
        self._open_call_ids: set[str] = set()

    @property
    def session_id(self) -> str:
        return self.run.session_id

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @property
    def status(self) -> Status:
        return status_of(self.run)

    @property
    def interrupts(self) -> Sequence[ledger.Interrupt]:
        return self.run.interrupts

    @property
    def text(self) -> str:
        """The agent's messages, with a blank line between them. None was withdrawn or restarted."""
        return self._join(reasoning=False)

    @property
    def reasoning(self) -> str:
        return self._join(reasoning=True)

    @property
    def output(self) -> Any:
        """The agent's structured output, or None."""
        return json.loads(self.run.output_json or "null")

    def _join(self, reasoning: bool) -> str:
        texts = ("".join(text.parts) for text in self._texts.values() if text.reasoning == reasoning)
        return MESSAGE_SEPARATOR.join(filter(None, texts))

    def add_events(self, events: Iterable[ledger.Event]) -> None:
        texts = self._texts
        for event in events:
            match event.WhichOneof("kind"):
                case "text_delta":
                    delta = event.text_delta
                    text = texts.get(delta.message_id)
                    if text is None:
                        text = texts[delta.message_id] = _Text(delta.reasoning)
                    text.parts.append(delta.text)
                case "message_ended" if event.message_ended.restarted:
                    texts.pop(event.message_ended.message_id, None)
                case "message_ended" if event.message_ended.HasField("text"):
                    # The text replaces the message's deltas. For a withdrawn message it is empty.
                    ended = event.message_ended
                    texts.setdefault(ended.message_id, _Text(False)).parts = [ended.text]
                # A call that is safe to repeat comes again when the run goes on, and is still one call.
                case "tool_call" if event.tool_call.tool_call_id not in self._open_call_ids:
                    self._open_call_ids.add(event.tool_call.tool_call_id)
                    self.tool_calls.append(event.tool_call)
                case "tool_result":
                    self._open_call_ids.discard(event.tool_result.tool_call_id)
                    self.tool_results.append(event.tool_result)
                case "artifact_saved":
                    self.artifacts.append(event.artifact_saved)
                case "usage":
                    self.run.usage.CopyFrom(event.usage)
                case "run_accepted" if event.run_accepted.queued:
                    self.run.status = ledger.RUN_STATUS_QUEUED
                case "run_accepted" | "run_started":
                    self.run.status = ledger.RUN_STATUS_RUNNING
                case "run_continued":
                    self.run.continuations += 1
                case "run_stopping":
                    self.run.status = ledger.RUN_STATUS_STOPPING
                    self.run.stop.CopyFrom(event.run_stopping)
                case "run_ended":
                    self.run = event.run_ended

    def add_messages(self, messages: Iterable[ledger.Message]) -> None:
        for message in messages:
            if message.role in (ledger.ROLE_ASSISTANT, ledger.ROLE_REASONING) and not message.restarted:
                text = _Text(message.role == ledger.ROLE_REASONING)
                self._texts.setdefault(message.message_id, text).parts.append(message.text)
                self.artifacts += message.files
            self.tool_calls += message.tool_calls
            if message.HasField("tool_result"):
                self.tool_results.append(message.tool_result)

    def __repr__(self) -> str:
        return f"<Result of run {self.run_id!r}: {self.status}>"


class AnswerText:
    """Picks the answer's text out of a run's events."""

    def __init__(self) -> None:
        self._message_id: str | None = None

    def of(self, event: ledger.Event) -> str:
        delta = event.text_delta
        text = delta.text
        if not text or delta.reasoning:
            return ""
        previous, self._message_id = self._message_id, delta.message_id
        return text if previous in (self._message_id, None) else MESSAGE_SEPARATOR + text
