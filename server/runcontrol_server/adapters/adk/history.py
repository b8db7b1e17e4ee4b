"""A conversation's ADK events: those that its runs recorded, and those that a cut-off run still owes."""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from google.adk.events import Event
from google.genai import types
from pydantic import BaseModel

from runcontrol_server.adapters.adk import records
from runcontrol_server.adapters.adk.open_calls import ABORTED, CONFIRMATION, HIDDEN, OpenCall, Origin, track
from runcontrol_server.adapters.adk.prompts import file_of, with_parts
from runcontrol_server.adapters.common.files import left_out_note, with_refused_files
from runcontrol_server.adapters.common.given import Reply, given_turn
from runcontrol_server.adapters.common.history import Repair
from runcontrol_server.agent import DECLINED, NOT_BEGUN, Input, PastRun, Run

# A parsed event takes some twenty times its stored size, which is all that the worker's cache counts.
_MOST_PARSED_EVENTS = 20_000


def user_content(input: Input) -> types.Content:
    parts = [types.Part(text=text) for text in input.texts]
    for file in input.files:
        inline = types.Blob(data=file.data, mime_type=file.media_type, display_name=file.name or None)
        parts.append(types.Part(inline_data=inline))
    return types.Content(role="user", parts=parts or [types.Part(text="")])


def text_of(event: Event, *, thought: bool = False) -> str:
    parts = (event.content and event.content.parts) or ()
    return "".join(part.text for part in parts if part.text and bool(part.thought) == thought)


def _reply_contents(reply: Reply) -> list[tuple[str, list[types.Part]]]:
    """Each is a role and its parts."""
    said, responses = [types.Part(text=reply.text)] if reply.text else [], []
    for call, result in reply.calls:
        # ADK acts on calls with its own names, as when it runs a tool whose confirmation it finds.
        name = f"old_{call.name[4:]}" if call.name.startswith("adk_") else call.name
        value = result.value if isinstance(result.value, dict) else {"result": result.value}
        said.append(types.Part(function_call=types.FunctionCall(id=call.id, name=name, args=call.args)))
        response = types.FunctionResponse(id=call.id, name=name, response=value)
        responses.append(types.Part(function_response=response))
    return [("model", said), ("user", responses)] if responses else [("model", said)]


def _is_not_heard(record: records.Record) -> bool:
    return not (record.event and record.event.input_transcription)


def _without_files(event: Event) -> Event:
    def note(part: types.Part) -> types.Part:
        return types.Part(text=left_out_note(file_of(part.inline_data))) if part.inline_data else part

    if event.author != "user" or not event.content:
        return event
    return event.model_copy(update={"content": with_parts(event.content, note)})


@dataclass(slots=True)
class ParsedRun:
    """The events of a run and of those that proceeded with it, and what is open after them."""

    # Of the first of them, in `run.past`.
    index: int
    open_calls: dict[str, OpenCall]
    time: float
    events: list[Event] = field(default_factory=list)
    # Every list and dict in the events, and a copy of each. Comparing them shows whether the agent's
    # code has changed an event, at a tenth of the cost of giving it copies.
    containers: list[Any] = field(default_factory=list)
    copies: list[Any] = field(default_factory=list)
    # Some of its events were made up here, so no model's provider has seen them.
    repaired: bool = False

    def following(self, index: int) -> "ParsedRun":
        return ParsedRun(index, dict(self.open_calls), self.time)

    def add(self, event: Event) -> None:
        self.events.append(event)
        self.time = max(self.time, event.timestamp)
        track(self.open_calls, event, self.index)

    def invent(self, event: Event) -> None:
        """Every reading must give the same event. Compaction selects events by their time."""
        event.id, event.timestamp = f"repair-{self.index}-{len(self.events)}", self.time + 1e-6
        self.repaired = True
        self.add(event)

    def watch(self, value: Any) -> None:
        value = value.__dict__ if isinstance(value, BaseModel) else value
        if isinstance(value, dict | list | set):
            self.containers.append(value)
            self.copies.append(value.copy())
            for item in value.values() if isinstance(value, dict) else value:
                if item is not None:
                    self.watch(item)


class _Cache:
    """Bounds the parsed runs that are kept in `PastRun.memo`, by dropping the oldest."""

    def __init__(self) -> None:
        self._kept: deque[tuple[weakref.ref[PastRun], int]] = deque()
        self._events = 0

    def keep(self, past: PastRun, parsed: ParsedRun) -> None:
        """`past` is the last of its runs."""
        parsed.watch(parsed.events)
        past.memo["adk"] = parsed
        self._kept.append((weakref.ref(past), len(parsed.events) + 1))
        self._events += len(parsed.events) + 1
        while self._events > _MOST_PARSED_EVENTS:
            reference, count = self._kept.popleft()
            self._events -= count
            if oldest := reference():
                oldest.memo.pop("adk", None)


_cache = _Cache()


def _tasks(runs: Sequence[PastRun]) -> Iterator[list[PastRun]]:
    """Each run with those that proceeded with it."""
    task: list[PastRun] = []
    for past in runs:
        if task and not past.proceeds:
            yield task
            task = []
        task.append(past)
    if task:
        yield task


def _keep_calls_to_close(parsed: ParsedRun) -> None:
    """ADK hides a call without a result from the model, but for a long-running one. Providers refuse it."""
    parsed.open_calls = {
        id: call
        for id, call in parsed.open_calls.items()
        if call.long_running and call.interim is None and not call.held and call.name not in HIDDEN
    }


class History:
    """What came before the run's task. `Replay` has the earlier attempts at that."""

    def __init__(self, run: Run, screens_input: bool, root: str) -> None:
        """`root` is the name of the agent that given replies are taken to be from."""
        self._root = root
        self.events: list[Event] = []
        self.open_calls: dict[str, OpenCall] = {}
        self._run = run
        self._screens_input = screens_input
        self._cancelled: list[ParsedRun] = []
        # How many of the events came before the end of the latest run that was cut off or repaired.
        self._last_break = 0

    async def read(self) -> None:
        parsed = ParsedRun(-1, {}, 0)
        refused = set(with_refused_files(self._run, self._run.past))
        count = records.task_number(self._run)
        for task in _tasks(self._run.past[:count]):
            past = task[-1]
            known: ParsedRun | None = past.memo.get("adk")
            if known is None or known.containers != known.copies:
                known = await self._parse(task, parsed.following(task[0].index))
                _cache.keep(past, known)
            parsed = known
            self.events += map(_without_files, parsed.events) if task[0] in refused else parsed.events
            if parsed.repaired or past.status in ("cancelled", "failed"):
                self._last_break = len(self.events)
            if past.status == "cancelled":
                self._cancelled.append(parsed)
        parsed = parsed.following(count)
        if self._follows_a_pause(parsed) and not self._run.resumes:
            await self._decline(parsed, bool(self._run.native_json))
        self.events += parsed.events
        self.open_calls = parsed.open_calls
        if parsed.repaired:
            self._last_break = len(self.events)

    def unscreened(self) -> list[PastRun]:
        """The steering messages that gave way to this run's, and that the app's plugins have yet to see."""
        before = reversed(self._run.past[: records.task_number(self._run)]) if self._screens_input else ()
        unheard = takewhile(lambda past: past.status == "cancelled" and not past.records, before)
        return [past for past in unheard if past.gave_way][::-1]

    def can_follow(self, interaction_id: str) -> bool:
        """Whether the history that Gemini keeps under this id lacks nothing but the current turn."""
        return all(event.interaction_id != interaction_id for event in self.events[: self._last_break])

    def cancelled_invocations(self) -> set[str]:
        return {event.invocation_id for parsed in self._cancelled for event in parsed.events}

    def _follows_a_pause(self, parsed: ParsedRun) -> bool:
        return parsed.index > 0 and self._run.past[parsed.index - 1].status == "input_required"

    async def _parse(self, task: list[PastRun], parsed: ParsedRun) -> ParsedRun:
        first, past = task[0], task[-1]
        recorded = records.read(task, goes_on=False)
        is_imported = bool(recorded and recorded[0].note and recorded[0].note.imported)
        if self._follows_a_pause(parsed) and any(message.role == "user" for message in first.messages):
            if is_imported:
                _keep_calls_to_close(parsed)
            await self._decline(parsed, first.is_native)
        speakers: dict[str, Origin] = {}
        has_input = False
        # In a live call, the transcript of the question can come after the first of the answer.
        for record in sorted(recorded, key=_is_not_heard):
            event = record.event
            if event is None or (record.note and record.note.private):
                continue
            if not event.partial:
                has_input |= event.author == "user"
                if first.is_native and event.author == "user":
                    self._reopen_confirmed(event, parsed)
                parsed.add(event)
            elif responses := event.get_function_responses():
                # The ledger's result lacks a call's images and files.
                if call := parsed.open_calls.get(responses[0].id or ""):
                    parsed.open_calls[call.id] = replace(call, media=responses[0].parts)
            else:
                speakers[event.author] = Origin.of(event)
        if first.given:
            await self._add_given(first, parsed)
        if past.status in ("cancelled", "failed"):
            if is_imported:
                _keep_calls_to_close(parsed)
                await self._close(parsed, NOT_BEGUN)
                return parsed
            # A message that a plugin never got to screen must not reach the model.
            if not (has_input or self._screens_input):
                await self._add_input(first, parsed)
            await self._close(parsed, NOT_BEGUN)
            self._add_unfinished(past, parsed, speakers)
            if last := next((event for event in reversed(parsed.events) if event.isolation_scope), None):
                # Or the next message would go to the task that was cut off.
                parsed.invent(Origin.of(last).event("model", [], error_code=ABORTED))
        elif past.status == "completed":
            # A task that was handed to a sub-agent stays open while that agent talks with the user.
            parsed.open_calls = {
                id: call for id, call in parsed.open_calls.items() if not (call.long_running or call.held)
            }
        return parsed

    def _reopen_confirmed(self, answer: Event, parsed: ParsedRun) -> None:
        """A call that is confirmed after further messages runs now, and so can be cut off."""
        late = {each.id for each in answer.get_function_responses() if each.name == CONFIRMATION}
        late -= parsed.open_calls.keys()
        for event in self.events if late else ():
            for request in event.get_function_calls():
                if request.id in late and request.args:
                    made = request.args["originalFunctionCall"]
                    parsed.open_calls[made["id"]] = OpenCall(
                        made["id"], made["name"], made.get("args", {}), Origin.of(event), parsed.index, False
                    )

    async def _add_given(self, past: PastRun, parsed: ParsedRun) -> None:
        origin = Origin(self._root, f"given-{past.index}", None, None)
        for entry in await given_turn(self._run, past, is_first=not self.events):
            if isinstance(entry, Reply):
                for role, parts in _reply_contents(entry):
                    parsed.invent(origin.event(role, parts))
            else:
                parsed.invent(
                    Event(author="user", invocation_id=origin.invocation_id, content=user_content(entry))
                )

    async def _add_input(self, past: PastRun, parsed: ParsedRun) -> None:
        for input in await Repair(self._run, [past]).inputs():
            content = user_content(input)
            parsed.invent(Event(author="user", invocation_id=f"repair-{parsed.index}", content=content))

    def _add_unfinished(self, past: PastRun, parsed: ParsedRun, speakers: dict[str, Origin]) -> None:
        for message in Repair(self._run, [past]).unfinished() if parsed.events else ():
            last = parsed.events[-1]
            # A crash can fall between an event's record and the end of its message.
            # A live model's reasoning can come after the record of its words.
            if all(
                (said.author, text_of(said)) != (message.author, message.text) for said in parsed.events[-2:]
            ):
                origin = speakers.get(message.author) or Origin(
                    message.author, last.invocation_id, None, None
                )
                parsed.invent(origin.event("model", [types.Part(text=message.text)]))

    async def _decline(self, parsed: ParsedRun, is_native: bool) -> None:
        if is_native:
            # By ADK's own API a user can talk on, and confirm a call or report on a long-running one later.
            later = {call.id for call in parsed.open_calls.values() if call.interim is not None}
            for call in parsed.open_calls.values():
                if call.name == CONFIRMATION:
                    later |= {call.id, call.args["originalFunctionCall"]["id"]}
            parsed.open_calls = {id: call for id, call in parsed.open_calls.items() if id not in later}
        await self._close(parsed, DECLINED)

    async def _close(self, parsed: ParsedRun, otherwise: str) -> None:
        """Gives each open call the ledger's result, in one event for each step so that roles alternate."""
        groups: dict[tuple[Origin, bool], list[types.Part]] = defaultdict(list)
        for call in parsed.open_calls.values():
            result = await Repair(self._run, [self._run.past[call.run]]).result(call.id, otherwise)
            # ADK hides what the model said between two responses that have one author.
            origin = call.origin if call.interim is None else replace(call.origin, author="user")
            groups[origin, call.name in HIDDEN].append(call.response(result.value))
        for (origin, _), parts in groups.items():
            parsed.invent(origin.event("user", parts, error_code=ABORTED))
