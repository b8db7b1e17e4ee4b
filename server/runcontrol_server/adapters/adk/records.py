"""The form of the adapter's records: a note, and then on a line of its own the event that it is about."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from google.adk.events import Event

from runcontrol_server.adapters.adk.failures import failure_in
from runcontrol_server.agent import PastRun, Run

# It joins the place of a call, a node or a custom agent to the places of what runs inside it.
INSIDE = "\x1f"


class Note(msgspec.Struct, omit_defaults=True):
    """What a later attempt needs to know. Most notes come with an event."""

    # "event": one that the runner, a workflow agent or other code that runs again has made.
    # "step": of a model call with its tools, of an agent's callbacks, of a node or of a custom agent.
    # "draft": a node's own event, which counts only if that node ends or makes it again.
    # "call": one tool call has returned, maybe before the others of its batch.
    # "state", "memory": the values that a change replaced, and a write that waits for the run's end.
    kind: Literal["event", "step", "draft", "call", "state", "memory"] = "event"
    # Where in the app it happened. The steps in one place follow each other.
    place: str = ""
    first: bool = False
    last: bool = False
    # The step has set ADK's `end_invocation`.
    ends_agent: bool = False
    # The event is of the session of an agent under an AgentTool, which is no part of the conversation.
    private: bool = False
    # A custom agent did not pass one of the step's events on.
    withheld: bool = False
    # The `temp:` keys that the event has set. Their values are never stored.
    temp: list[str] = []
    # What a node that has ended waits for.
    interrupts: list[str] = []
    # The event happened outside RunControl, so ADK's own rules say what the model sees of it.
    imported: bool = False
    data: Any = None


@dataclass(eq=False, slots=True)
class Record:
    # None if it was stored before runs had steps.
    note: Note | None
    event: Event | None


_decode_note = msgspec.json.Decoder(Note).decode


def encode(note: Note, event: Event | None = None) -> bytes:
    data = event.model_dump_json(exclude_none=True, fallback=str).encode() if event else b""
    return msgspec.json.encode(note) + b"\n" + data


def _decode(data: bytes) -> Record:
    note, _, event = data.rpartition(b"\n")
    return Record(_decode_note(note) if note else None, Event.model_validate_json(event) if event else None)


def task_number(run: Run) -> int:
    """The index in `run.past` of the first attempt at the run's message or answers."""
    return len(run.past) - len(run.attempts)


def read(attempts: Sequence[PastRun], *, goes_on: bool) -> list[Record]:
    """The records of the attempts at one task. `goes_on` says that another attempt follows the last."""
    records: list[Record] = []
    for attempt in attempts:
        records += map(_decode, attempt.records)
        if attempt.status == "failed" and (goes_on or attempt is not attempts[-1]):
            _forget_failed_reply(records)
    return _without_lost_questions(records) if any(attempt.went_on for attempt in attempts) else records


def _without_lost_questions(records: list[Record]) -> list[Record]:
    """A node that was cut off as it asked for input has asked again since, under a new id."""
    ends = (record.note for record in records if record.note and record.note.last)
    asked = {note.place: note.interrupts for note in ends}

    def is_lost(note: Note | None, event: Event | None) -> bool:
        if not (note and event and event.long_running_tool_ids and note.kind == "draft"):
            return False
        return note.place in asked and event.long_running_tool_ids.isdisjoint(asked[note.place])

    return [record for record in records if not is_lost(record.note, record.event)]


def _forget_failed_reply(records: list[Record]) -> None:
    """Some failures of a model are an event, after which the agent ends as usual. It is to be asked again."""
    for index in reversed(range(len(records))):
        note, event = records[index].note, records[index].event
        if not (note and event) or event.partial or note.private:
            continue
        if failure_in(event) and note.kind == "step":
            records[index:] = [
                later for later in records[index:] if later.note and later.note.kind not in ("step", "event")
            ]
            return
        if event.content:
            return
