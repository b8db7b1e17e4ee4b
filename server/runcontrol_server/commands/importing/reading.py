"""Reads and checks all of a session before anything of it is stored."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import time_ns
from typing import Any

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.adapters.adk.import_runs import nanoseconds
from runcontrol_server.adapters.adk.import_turns import Turn, Turns
from runcontrol_server.commands.importing.services import Listed
from runcontrol_server.commands.importing.spool import Spool
from runcontrol_server.commands.importing.stores import Store
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.rules import fields, finished
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


def is_shared(key: str) -> bool:
    return key.startswith(("user:", "app:"))


def texts(values: dict[str, Any]) -> dict[str, str]:
    return {key: jsontext.dumps(value) for key, value in values.items()}


@dataclass
class Reading:
    # Those that the ledger lacks.
    turns: Spool[Turn] = field(default_factory=Spool)
    create_time: int = 0
    # JSON text by key: the state as ADK has it, and the last value that the session's events give each key.
    state: dict[str, str] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict)
    # When each of those values was written, in nanoseconds.
    times: dict[str, int] = field(default_factory=dict)
    # Where the session's own state differs from what its events lead to. None removes a key.
    corrections: dict[str, str | None] = field(default_factory=dict)

    @property
    def initial_state(self) -> dict[str, str]:
        """ADK keeps no record of the first value of a key that an event has overwritten."""
        return {key: text for key, text in self.state.items() if not (key in self.written or is_shared(key))}

    def close(self) -> None:
        self.turns.close()

    async def read(self, store: Store, listed: Listed, known: int, on_events: Callable[[int], None]) -> None:
        """The ledger has the first `known` events. They are read again for the calls that they left open."""
        turns, count = Turns(), 0
        async for piece in store.pieces(listed):
            began = piece.events[0].timestamp if piece.events else piece.last_update_time
            self.create_time = self.create_time or nanoseconds(began)
            for event in piece.events:
                self._take(turns.add(event), known)
                if (count := count + 1) == known:
                    self._take(turns.cut(), known)
            on_events(len(piece.events))
        self._take(turns.cut(), known)
        self.state = texts(turns.scrubber.values(piece.state))
        fields.state("its state", jsontext.join(self.state))
        # Some releases merge a change into the old value, or take null for a removal.
        corrections = {
            key: self.state.get(key)
            for key, text in self.written.items()
            if not is_shared(key) and (key not in self.state or not same_json(text, self.state[key]))
        }
        if corrections and not await store.has_changed(listed):
            self.corrections = corrections

    def _take(self, turn: Turn | None, known: int) -> None:
        if turn is None:
            return
        for key in filter(is_shared, self.written) if turn.rewind_before_run_id else ():
            # A rewind here takes shared values back, and ADK's did not. Each keeps its place in time.
            change = pb.StateChanged(set_json=jsontext.join({key: self.written[key]}))
            turn.run.items.insert(0, stored.FinishedItem(time=self.times[key], state=change))
        time = turn.run.time
        for item in turn.run.items:
            time = item.time or time
            if item.HasField("state"):
                fields.state("a change to its state", item.state.set_json)
                values = jsontext.split(item.state.set_json)
                self.written |= values
                self.times |= dict.fromkeys(values, time)
        if turn.event_count > known:
            _check(turn.run)
            self.turns.append(turn)


def same_json(one: str, other: str) -> bool:
    """PostgreSQL gives an object's members back in an order of its own."""
    return one == other or sorted_json(one) == sorted_json(other)


def sorted_json(text: str) -> bytes:
    return msgspec.json.encode(jsontext.loads(text), order="sorted")


def _check(run: stored.FinishedRun) -> None:
    fields.name("an invocation's id", run.run.run_id)
    fields.name("an event's id", run.input.message_id)
    fields.size("an invocation's output", run.run.output_json, limits.OUTPUT)
    if sum(interrupt.ByteSize() for interrupt in run.run.interrupts) > limits.INTERRUPTS:
        raise ValueError(f"it has interrupts of over {limits.INTERRUPTS // limits.KIB} KiB")
    if run.ByteSize() > limits.EVENT:
        # The rules refuse a run at their first step, and only one of this size.
        trial = stored.FinishedRun(run=run.run, contexts=run.contexts, items=run.items)
        trial.input.text = run.input.text
        next(finished.add_in_steps(Session.new("", "", "", time_ns), trial))
