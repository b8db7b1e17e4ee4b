"""What the earlier attempts at a run's task did, played back in the order in which it happened.

An attempt that goes on invokes the app again, on the session as it was when the task began. So ADK's own
code finds the position, whatever the app is made of. Each step that has finished gives its recorded events
instead of running, and the first one that has not waits until all those have been played.
"""

import asyncio
import copy
import json
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from google.adk.events import Event

from runcontrol_server.adapters.adk import records
from runcontrol_server.adapters.adk.records import INSIDE, Note
from runcontrol_server.agent import AgentError, Run

# How long a step waits for an earlier one that the app may never come to, in seconds.
_PATIENCE = 20
# How long it waits for a change to the state that nothing may make again, such as one by a finished tool.
_COURTESY = 0.2
_DIVERGED = (
    "The run cannot go on, since the app did not take the steps that it took before. Its code has changed, "
    "or decides by something that is not in the session. Send a new message instead"
)


@dataclass(eq=False, slots=True)
class Entry:
    index: int
    note: Note
    event: Event | None
    # Later entries wait until the app has come to this one.
    awaited: bool
    # The session is to get its event. That is still open for a draft.
    counts: bool
    # It changes the state, and the code that made it may be about to read that state and make it again.
    expected: bool = False


def _likeness(event: Event) -> str:
    differing = {"id", "timestamp", "invocation_id", "custom_metadata"}
    fields = event.model_dump(mode="json", exclude=differing, exclude_none=True, fallback=str)
    return json.dumps(fields, sort_keys=True)


class Replay:
    def __init__(self, run: Run) -> None:
        self.entries: list[Entry] = []
        # The latest record of each call, by its place.
        self.calls: dict[str, Entry] = {}
        # Puts an entry's event and its changes into the session.
        self.restore: Callable[[Entry], None] = lambda entry: None
        self._steps: defaultdict[str, deque[list[Entry]]] = defaultdict(deque)
        # The events of the nodes that have not ended, by their places.
        self._drafts: defaultdict[str, list[Entry]] = defaultdict(list)
        # The events that code which runs again is likely to make again.
        self._repeatable: dict[str, deque[Entry]] = {}
        # The ids of the played events that are on their way through ADK.
        self._lent: dict[str, Event] = {}
        self._played = 0
        self._progress = asyncio.Event()
        for record in records.read(run.attempts, goes_on=True):
            if record.note is None and record.event and record.event.author != "user":
                raise AgentError(
                    "This turn was stored before runs had steps, so it cannot go on. Send a new message"
                )
            if record.note and record.note.imported:
                raise AgentError("This turn was imported, so it cannot go on. Send a new message")
            self._add(record.note or Note(), record.event)

    def _add(self, note: Note, event: Event | None) -> None:
        if note.kind == "event" and event and event.partial:
            return
        entry = Entry(len(self.entries), note, event, note.kind == "step", note.kind != "draft")
        self.entries.append(entry)
        if note.kind == "step":
            steps = self._steps[note.place]
            if note.first:
                steps.append([])
            steps[-1].append(entry)
            for draft in self._drafts.pop(note.place, ()):
                draft.awaited = draft.counts = True
        elif note.kind == "call":
            self.calls[note.place] = entry
        elif event:
            if note.kind == "draft":
                self._drafts[note.place].append(entry)
            entry.expected = note.kind == "event" and bool(event.actions.state_delta)
            self._repeatable.setdefault(_likeness(event), deque()).append(entry)

    def data(self, kind: str) -> list[Any]:
        return [entry.note.data for entry in self.entries if entry.note.kind == kind]

    def messages(self) -> list[Event]:
        """The user's events, as far as the attempts have stored them."""
        return [entry.event for entry in self.entries if entry.event and entry.event.author == "user"]

    def take(self, place: str | None) -> list[Entry]:
        """The entries of the next step in this place. There are none if it is new."""
        steps = self._steps.get(place) if place else None
        return steps.popleft() if steps else []

    def has_more(self, place: str | None) -> bool:
        return bool(place and self._steps.get(place))

    def pass_over(self, place: str, before: Entry | None = None) -> list[Entry]:
        """Nothing is to wait for what happened in this call or node, whose code will not run again."""
        passed = [
            entry
            for entry in self.entries[self._played : before.index if before else None]
            if entry.note.place.startswith(place + INSIDE)
            or (entry.note.place == place and entry.note.kind == "draft")
        ]
        for entry in passed:
            entry.awaited, entry.counts = False, True
        self._wake()
        return passed

    async def play(self, entry: Entry) -> Event | None:
        """Gives a copy of the entry's event, for the step to pass to ADK."""
        if entry.note.withheld:
            raise AgentError(
                "The run cannot go on, since a custom agent did not pass on an event of an agent that it "
                "ran. Send a new message instead"
            )
        await self._reach(entry.index)
        end = entry.index + 1
        # Or ADK would summarise the session again.
        while end < len(self.entries) and (event := self.entries[end].event) and event.actions.compaction:
            end += 1
        self._play_until(end)
        if entry.event is None:
            return None
        self._lent[entry.event.id] = entry.event
        return entry.event.model_copy(deep=True)

    def has_played(self, event: Event) -> bool:
        return event.id in self._lent

    def undo_changes(self, event: Event) -> None:
        """An agent derives its `output_key` from a played reply again, which a plugin may have masked."""
        recorded = self._lent[event.id].actions.state_delta
        event.actions.state_delta |= copy.deepcopy(recorded)

    async def catch_up(self, place: str | None = None) -> None:
        """Comes before anything new is done. A place with recorded steps inside it goes on to those."""
        if self._played < len(self.entries):
            ahead = (entry.note.place for entry in self.entries[self._played :] if entry.awaited)
            if not (place and any(other.startswith(place + INSIDE) for other in ahead)):
                await self._reach(len(self.entries))
                self._play_until(len(self.entries))

    def finish(self) -> None:
        """The app has ended."""
        if self._waits_before(len(self.entries)):
            raise AgentError(_DIVERGED)
        self._play_until(len(self.entries))

    @property
    def expects_repeats(self) -> bool:
        return bool(self._repeatable)

    def is_repeat(self, event: Event) -> bool:
        """Whether an earlier attempt has stored this event. The session then gets that one."""
        likeness = _likeness(event)
        if likeness not in self._repeatable:
            return False
        entry = self._repeatable[likeness].popleft()
        if not self._repeatable[likeness]:
            del self._repeatable[likeness]
        if entry.index < self._played and not entry.counts:
            self.restore(entry)
        entry.awaited, entry.counts, entry.expected = False, True, False
        # The runner stores the events of all branches in turn, so it cannot wait here for another branch.
        if not self._waits_before(entry.index):
            self._play_until(entry.index + 1)
        self._wake()
        return True

    def _waits_before(self, index: int) -> bool:
        return any(self.entries[earlier].awaited for earlier in range(self._played, index))

    async def _reach(self, index: int) -> None:
        while (must := self._waits_before(index)) or any(
            entry.expected for entry in self.entries[self._played : index]
        ):
            try:
                await asyncio.wait_for(self._progress.wait(), _PATIENCE if must else _COURTESY)
            except TimeoutError:
                if must:
                    raise AgentError(_DIVERGED) from None
                return

    def _play_until(self, end: int) -> None:
        for entry in self.entries[self._played : end]:
            self._played += 1
            if entry.counts:
                self.restore(entry)
        self._wake()

    def _wake(self) -> None:
        self._progress.set()
        self._progress = asyncio.Event()
