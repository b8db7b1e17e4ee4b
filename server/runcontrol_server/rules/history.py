"""Checks the earlier messages that a session is to begin with, and makes a finished run of each turn."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from uuid import uuid4

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import invalid
from runcontrol_server.rules import fields
from runcontrol_server.rules.transcript import closed
from runcontrol_server.stored.v1 import stored_pb2 as stored

_NO_RESULT = "The conversation has no result for this call. It may or may not have had its effect."
# Anthropic takes no other characters, and OpenAI's Chat Completions nothing longer.
_PORTABLE_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
# Such an id has its run's number in it, so a run of the new session could make it again.
_NUMBERED_ID = re.compile(r"u\d+|[dmt]\d+(\.\d+)+")
_ANY_ROLE = {"message_id", "run_id", "role", "author"}
_FIELDS = {
    pb.ROLE_USER: _ANY_ROLE | {"text", "files", "data_json"},
    pb.ROLE_ASSISTANT: _ANY_ROLE | {"text", "tool_calls", "incomplete", "restarted"},
    pb.ROLE_REASONING: _ANY_ROLE | {"text", "incomplete", "restarted"},
    pb.ROLE_TOOL: _ANY_ROLE | {"tool_result"},
}
_OUTCOMES = frozenset(pb.ToolOutcome.values())
_SAFETIES = frozenset(pb.ToolSafety.values())


@dataclass(frozen=True, slots=True)
class Borrowed:
    """A blob of another session. `blob` is a part of one of the runs, and has yet to be given its size."""

    field: str
    blob: pb.Blob


class History:
    """Every run is COMPLETED and every call closed, so nothing in them can be resumed, approved or run."""

    def __init__(self) -> None:
        self._runs: list[stored.FinishedRun] = []
        self.borrowed: list[Borrowed] = []
        self._entries = 0
        self._run_ids: set[str] = set()
        self._call_ids: set[str] = set()
        self._answered: set[str] = set()
        # The turn's calls that have no result yet, as stored and oldest first, by the id that they came with.
        self._open: defaultdict[str, deque[str]] = defaultdict(deque)

    def read(self, messages: Sequence[pb.Message]) -> Iterator[int]:
        """Pauses after each message, and gives its size."""
        fields.count("messages", messages, limits.HISTORY)
        for index, message in enumerate(messages):
            field = f"messages[{index}]"
            self._check(field, message)
            if message.role == pb.ROLE_USER or not self._runs:
                self._begin_turn(message.run_id)
            if message.role == pb.ROLE_USER:
                self._add_input(field, message)
            elif message.role == pb.ROLE_TOOL:
                self._add_result(f"{field}.tool_result", message.tool_result)
            else:
                self._add_reply(field, message)
            yield message.ByteSize()

    def finished(self) -> Iterator[stored.FinishedRun]:
        """A call with no result gets one before the next reply, which is where providers want it."""
        for run in self._runs:
            whole = stored.FinishedRun(run=run.run, input=run.input, files=run.files)
            for item in run.items:
                whole.items.append(item)
                for call in item.message.tool_calls:
                    if call.tool_call_id not in self._answered:
                        _add_result(whole, closed(call.tool_call_id, pb.TOOL_OUTCOME_UNKNOWN, _NO_RESULT))
            yield whole

    def _check(self, field: str, message: pb.Message) -> None:
        if message.role not in _FIELDS:
            raise invalid(
                f"{field}.role",
                "must be USER, ASSISTANT, TOOL or REASONING. A system message belongs in the agent's "
                "instructions",
            )
        for given, _ in message.ListFields():
            if given.name not in _FIELDS[message.role]:
                role = pb.Role.Name(message.role).removeprefix("ROLE_")
                raise invalid(f"{field}.{given.name}", f"cannot come with the role {role}")
        self._entries += 1 + len(message.tool_calls) + len(message.files)
        if self._entries > limits.HISTORY:
            raise invalid(field, f"takes the history past {limits.HISTORY} messages, calls and files")
        for name in "message_id", "run_id", "author":
            fields.name(f"{field}.{name}", getattr(message, name))
        fields.size(f"{field}.text", message.text, limits.EVENT)

    def _begin_turn(self, run_id: str) -> None:
        if not run_id or run_id in self._run_ids:
            run_id = uuid4().hex
        self._run_ids.add(run_id)
        self._open.clear()
        self._runs.append(stored.FinishedRun(run=pb.Run(run_id=run_id)))

    def _add_input(self, field: str, message: pb.Message) -> None:
        if not (message.text or message.files or message.data_json):
            raise invalid(field, "is a user's, and needs text, files or data_json")
        fields.size(field, message.text + message.data_json, limits.EVENT)
        fields.json(f"{field}.data_json", message.data_json)
        fields.count(f"{field}.files", message.files, limits.FILES)
        run = self._runs[-1]
        run.input.CopyFrom(pb.Input(text=message.text, data_json=message.data_json, message_id=_id(message)))
        run.files.extend(message.files)
        for index, blob in enumerate(run.files):
            self._note_blob(f"{field}.files[{index}]", blob)

    def _add_reply(self, field: str, message: pb.Message) -> None:
        fields.count(f"{field}.tool_calls", message.tool_calls, limits.CALLS_IN_A_MESSAGE)
        reply = self._runs[-1].items.add(message=message).message
        reply.message_id = _id(message)
        if message.restarted:
            reply.text = ""
        for index, call in enumerate(reply.tool_calls):
            place, given_id = f"{field}.tool_calls[{index}]", call.tool_call_id
            fields.required(f"{place}.name", call.name)
            fields.name(f"{place}.author", call.author)
            fields.choice(f"{place}.safety", call.safety, _SAFETIES)
            fields.json(f"{place}.args_json", call.args_json)
            call.args_json = call.args_json or "{}"
            if given_id in self._call_ids or not _PORTABLE_CALL_ID.fullmatch(given_id):
                call.tool_call_id = f"call_{uuid4().hex[:24]}"
            self._call_ids.add(call.tool_call_id)
            self._open[given_id].append(call.tool_call_id)

    def _add_result(self, field: str, given: pb.ToolResult) -> None:
        if not (waiting := self._open.get(given.tool_call_id)):
            raise invalid(
                f"{field}.tool_call_id",
                f"is {given.tool_call_id[: limits.ID]!r}, but no call with that id has been made since the "
                "last user message and is without a result",
            )
        fields.choice(f"{field}.outcome", given.outcome, _OUTCOMES)
        fields.json(f"{field}.result_json", given.result_json)
        result = _add_result(self._runs[-1], given)
        result.tool_call_id = waiting.popleft()
        if result.HasField("result_blob"):
            if result.result_json:
                raise invalid(f"{field}.result_blob", "cannot come with result_json")
            self._note_blob(f"{field}.result_blob", result.result_blob)
        self._answered.add(result.tool_call_id)

    def _note_blob(self, field: str, blob: pb.Blob) -> None:
        fields.name(f"{field}.blob_id", blob.blob_id)
        fields.name(f"{field}.name", blob.name)
        fields.name(f"{field}.media_type", blob.media_type, limits.MEDIA_TYPE)
        if blob.data:
            blob.blob_id = ""
        elif blob.blob_id:
            self.borrowed.append(Borrowed(f"{field}.blob_id", blob))
        elif blob.size:
            raise invalid(field, "needs data or a blob_id")


def _id(message: pb.Message) -> str:
    return "" if message.run_id and _NUMBERED_ID.fullmatch(message.message_id) else message.message_id


def _add_result(run: stored.FinishedRun, result: pb.ToolResult) -> pb.ToolResult:
    return run.items.add(message=pb.Message(role=pb.ROLE_TOOL, tool_result=result)).message.tool_result
