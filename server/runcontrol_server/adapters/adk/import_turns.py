"""Divides an ADK session's events into finished runs. It reads and stores nothing.

A run is one invocation, and has its id. An invocation that was resumed has a further run for each answer,
named after the answer's event. Every event is kept as a record, and later prompts are built from those.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from google.adk.events import Event
from pydantic_core import PydanticSerializationError

from runcontrol_server.adapters.adk.import_runs import Converter, Position, is_input
from runcontrol_server.adapters.adk.import_secrets import Scrubber
from runcontrol_server.agent import FinishedRun, encodable


@dataclass(slots=True)
class Turn:
    run: FinishedRun
    # The latest version of each artifact that its events name.
    artifacts: dict[str, int]
    # The session's events up to its end: how many, and the id of the last.
    event_count: int
    last_event_id: str
    # Set for ADK's rewind event. First the head goes back to where it was just before this run, which can
    # be one that is already rewound. The event's own run then makes ADK's changes to the state.
    rewind_before_run_id: str = ""


def _encodable(event: Event) -> Event:
    """Looking for text that cannot be encoded takes ten times as long as trying."""
    try:
        event.model_dump_json(exclude_none=True, fallback=str)
    except PydanticSerializationError:
        return encodable(event)
    return event


class Turns:
    def __init__(self) -> None:
        self.scrubber = Scrubber()
        self._converter = Converter()
        self._events: list[Event] = []
        self._count = 0
        self._run_ids: set[str] = set()
        # The invocations that began inside another's run, as a compaction does.
        self._inner: set[str] = set()
        # For each invocation, its first run and the calls that were open before that.
        self._beginnings: dict[str, tuple[str, Position | None]] = {}

    def add(self, event: Event) -> Turn | None:
        """Gives the run before the event, if the event begins another."""
        ended = self.cut() if self._begins_a_run(event) else None
        self._events.append(self.scrubber.event(_encodable(event)))
        if event.isolation_scope:
            self._converter.tasks.add(event.isolation_scope)
        self._count += 1
        return ended

    def cut(self) -> Turn | None:
        """Ends the run here. It raises ValueError for events that cannot be made into one."""
        events, self._events = self._events, []
        if not events:
            return None
        first = events[0]
        run_id = self._new_run_id(first)
        self._beginnings.setdefault(first.invocation_id, (run_id, self._converter.position()))
        self._inner.update(
            event.invocation_id for event in events if event.invocation_id != first.invocation_id
        )
        before = self._rewind(first.actions.rewind_before_invocation_id)
        artifacts = {
            name: version for event in events for name, version in event.actions.artifact_delta.items()
        }
        return Turn(self._converter.run(run_id, events), artifacts, self._count, events[-1].id, before)

    def _begins_a_run(self, event: Event) -> bool:
        if not self._events or event.actions.compaction:
            return False
        first = self._events[0]
        is_rewind = event.actions.rewind_before_invocation_id or first.actions.rewind_before_invocation_id
        if any(response.id in self._converter.tasks for response in event.get_function_responses()):
            # ADK writes a task's result as the user's.
            return bool(is_rewind)
        return bool(is_rewind) or event.invocation_id != first.invocation_id or is_input(event)

    def _new_run_id(self, first: Event) -> str:
        names = first.invocation_id, first.id, f"{first.id}-{self._count}"
        run_id = next(name for name in names if name and name not in self._run_ids)
        self._run_ids.add(run_id)
        return run_id

    def _rewind(self, invocation_id: str | None) -> str:
        if invocation_id and invocation_id in self._beginnings:
            run_id, position = self._beginnings[invocation_id]
            self._converter.go_back(position)
            return run_id
        if invocation_id in self._inner:
            raise ValueError(f"it was rewound to {invocation_id!r}, which is in the middle of a turn")
        # ADK ignores a rewind to an invocation that it does not know.
        return ""


def turns_of(events: Iterable[Event]) -> list[Turn]:
    """For a session that is small enough to hold."""
    turns = Turns()
    return [turn for turn in [*map(turns.add, events), turns.cut()] if turn]
