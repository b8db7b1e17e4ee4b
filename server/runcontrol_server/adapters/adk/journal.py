"""Writes a run's events to the ledger, each with the step that it came from."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

from google.adk.agents import InvocationContext
from google.adk.events import Event

from runcontrol_server.adapters.adk import records
from runcontrol_server.adapters.adk.records import INSIDE, Note
from runcontrol_server.agent import Run

# What the places of the calling code's steps begin with. It is None in code that no later attempt enters,
# such as a tool's own, where steps need no place.
enclosure: ContextVar[str | None] = ContextVar("runcontrol_adk_enclosure", default=None)


def place_of(*names: str | None) -> str | None:
    prefix = enclosure.get()
    return None if prefix is None else prefix + "|".join(name or "" for name in names)


def place_of_agent(context: InvocationContext, part: str = "") -> str | None:
    return place_of(context.node_path, context.branch, context.agent.name if context.agent else "", part)


def inside(place: str | None) -> str | None:
    return None if place is None else place + INSIDE


class Journal:
    def __init__(self, run: Run) -> None:
        self._run = run
        # The events that are on their way from a step to the session, by id.
        self._expected: dict[str, tuple[StepLog, Callable[[], None] | None]] = {}
        # The places of the nodes that are running, by their paths.
        self.nodes: dict[str, str] = {}

    def write(self, note: Note, event: Event | None = None) -> None:
        # A group is sent at once, which shortens the time in which a crash makes a finished step run again.
        with self._run.together() if note.kind == "step" and not event else nullcontext():
            self._run.record(records.encode(note, event))

    def expect(self, event: Event, log: "StepLog", on_stored: Callable[[], None] | None = None) -> None:
        self._expected[event.id] = log, on_stored

    def expects(self, event: Event) -> bool:
        return event.id in self._expected

    def expects_private(self, event: Event) -> bool:
        return event.id in self._expected and self._expected[event.id][0].private

    def check_stored(self, event: Event) -> None:
        """The step's generator has been resumed, so the event has gone as far as it will."""
        if expected := self._expected.pop(event.id, None):
            expected[0].write(withheld=True)

    def store(self, event: Event, temp: list[str]) -> Callable[[], None] | None:
        """Gives what to call once all that belongs with the event is stored too."""
        if expected := self._expected.pop(event.id, None):
            log, on_stored = expected
            log.write(event, temp=temp)
            return on_stored
        place = self.nodes.get(event.node_info.path, "")
        self.write(Note("draft" if place else "event", place, temp=temp), event)
        return None


class StepLog:
    """The records of one step."""

    def __init__(
        self, journal: Journal, place: str | None, context: InvocationContext, private: bool, begun: bool
    ) -> None:
        self.private = private
        self.begun = begun
        self._journal = journal
        self._place = place
        self._context = context

    def write(self, event: Event | None = None, **fields: Any) -> None:
        if self._place is not None:
            fields |= {"first": not self.begun, "ends_agent": self._context.end_invocation}
            self._journal.write(Note("step", self._place, private=self.private, **fields), event)
        elif event and not self.private:
            self._journal.write(Note(temp=fields["temp"]), event)
        self.begun = True

    def end(self, **fields: Any) -> None:
        # Once ADK is aborted, its agents and nodes return as if they had finished.
        if not self._context.is_aborted:
            self.write(last=True, **fields)
