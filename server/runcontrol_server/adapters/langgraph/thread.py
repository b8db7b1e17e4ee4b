"""The adapter's records, and the LangGraph thread that they add up to."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from threading import RLock
from typing import Any, Self

import msgspec
from langgraph.checkpoint.serde.base import SerializerProtocol
from msgspec import Struct

from runcontrol_server.adapters.langgraph.codec import Codec, Value
from runcontrol_server.adapters.langgraph.lists import Lists, NewLists
from runcontrol_server.agent import PastRun, Run

# A thread's id, which is empty for the session's own, and a namespace.
Place = tuple[str, str]
ROOT: Place = ("", "")
_MEMO = "langgraph"


class Entry(Struct, tag=True, array_like=True):
    pass


class Put(Entry):
    """A checkpoint. `values` has only what differs from its parent's; None is a channel that was emptied."""

    place: Place
    id: str
    parent: str | None
    is_step: bool
    header: bytes
    values: dict[str, Value | None]


class Writes(Entry):
    place: Place
    checkpoint: str
    task: str
    path: str
    writes: list[tuple[int, str, Value]]


class Delete(Entry):
    thread: str


class Said(Entry):
    """A message of one of the root graph's tasks, in case the task never finishes."""

    task: str
    message: bytes
    # It has only the calls of a reply that no node has written, and counts only for those that were made.
    if_called: bool = False


class Refused(Entry):
    """The ids of messages that were `Said`, and that a later node removed."""

    ids: list[str]


class Aside(Entry):
    """An author that spoke inside a tool, and so outside the conversation. Only older ledgers have these."""

    author: str


class Unsure(Entry):
    """Whether some open message may be private or unchecked, and must stay out of prompts after a crash."""

    is_unsure: bool


class Shown(Entry):
    """The digests of channels as they were copied to the session's state."""

    digests: dict[str, bytes]


class Ended(Entry):
    """The graph finished or paused. `calls` are those of the nodes that a resume runs again."""

    paused: bool
    calls: list[bytes]
    # The replies that middleware will check after the resume.
    withheld: list[bytes] = []
    # The graph ended on calls that it gave no results.
    open_calls: bool = False


_Record = tuple[NewLists[Value], Put | Writes | Delete | Said | Refused | Aside | Unsure | Shown | Ended]
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Record).decode


@dataclass(frozen=True, slots=True)
class Saved:
    id: str
    parent: str | None
    header: bytes
    values: dict[str, Value]


@dataclass
class Thread:
    """A copy shares the values inside its dicts, and replaces one before it changes it."""

    lists: Lists[Value] = field(default_factory=Lists)
    checkpoints: dict[tuple[Place, str], Saved] = field(default_factory=dict)
    # For each checkpoint, by task and index: the task's path, the channel and the value.
    writes: dict[tuple[Place, str], dict[tuple[str, int], tuple[str, str, Value]]] = field(
        default_factory=dict
    )
    latest: dict[Place, str] = field(default_factory=dict)
    shown: dict[str, bytes] = field(default_factory=dict)
    # These three are since the root graph's last step.
    said: list[Said] = field(default_factory=list)
    refused: frozenset[str] = frozenset()
    asides: frozenset[str] = frozenset()
    unsure: bool = False
    ended: Ended | None = None
    # Indexes in `run.past`: the last run whose input the graph took, and the first that came too late.
    turn: int = 0
    unheard: int = 0
    parsed: dict[bytes, Any] = field(default_factory=dict)
    _own_writes: set[tuple[Place, str]] = field(default_factory=set, init=False)

    def copy(self) -> Self:
        names = ("lists", "checkpoints", "writes", "latest", "shown", "said")
        return replace(self, **{name: getattr(self, name).copy() for name in names})

    def add_run(self, past: PastRun) -> None:
        records: list[_Record] = [_decode(data) for data in past.records]
        if any(message.role == "user" for message in past.messages):
            # A run that was cut off before its input reached the channels is left for the next to add.
            if not any(isinstance(entry, Ended) or _is_root_step(entry) for _, entry in records):
                return
            self.turn = past.index
        self.unheard = past.index + 1
        self.ended, self.unsure = None, False
        for lists, entry in records:
            self.apply(lists, entry)

    def apply(self, lists: NewLists[Value], entry: Entry) -> None:
        self.lists.apply(lists)
        match entry:
            case Put():
                parent = self.checkpoints.get((entry.place, entry.parent or ""))
                merged = parent.values | entry.values if parent else entry.values
                values = {name: value for name, value in merged.items() if value is not None}
                self.checkpoints[entry.place, entry.id] = Saved(entry.id, entry.parent, entry.header, values)
                self.latest[entry.place] = entry.id
                if _is_root_step(entry):
                    self.said, self.refused, self.asides = [], frozenset(), frozenset()
            case Writes():
                key = entry.place, entry.checkpoint
                if key not in self._own_writes:
                    self._own_writes.add(key)
                    self.writes[key] = dict(self.writes.get(key, {}))
                writes = self.writes.setdefault(key, {})
                for index, channel, value in entry.writes:
                    if index < 0 or (entry.task, index) not in writes:
                        writes[entry.task, index] = entry.path, channel, value
            case Delete():
                self.checkpoints = {k: v for k, v in self.checkpoints.items() if k[0][0] != entry.thread}
                self.writes = {k: v for k, v in self.writes.items() if k[0][0] != entry.thread}
                self.latest = {k: v for k, v in self.latest.items() if k[0] != entry.thread}
            case Said():
                self.said.append(entry)
            case Refused():
                self.refused |= set(entry.ids)
            case Aside():
                self.asides |= {entry.author}
            case Unsure():
                self.unsure = entry.is_unsure
            case Shown():
                self.shown.update(entry.digests)
            case Ended():
                self.ended = entry


def _is_root_step(entry: Entry) -> bool:
    return isinstance(entry, Put) and entry.is_step and entry.place == ROOT


class Recorder:
    """One run's view of the thread, and its way to add to it. Hold `lock` from encoding to `write`."""

    def __init__(self, thread: Thread, record: Callable[[bytes], None], serde: SerializerProtocol) -> None:
        self.thread = thread
        self.codec = Codec(serde, thread.lists, thread.parsed)
        self.lock = RLock()
        self._record = record

    @classmethod
    def of(cls, run: Run, serde: SerializerProtocol) -> Self:
        # The cached thread moves on to the latest run, since one for each run would take quadratic memory.
        known = next((past for past in reversed(run.past) if _MEMO in past.memo), None)
        thread: Thread = known.memo.pop(_MEMO) if known else Thread()
        for past in run.past[known.index + 1 if known else 0 :]:
            thread.add_run(past)
        if run.past:
            run.past[-1].memo[_MEMO] = thread
            thread = thread.copy()
        return cls(thread, run.record, serde)

    def write(self, entry: Entry) -> None:
        with self.lock:
            lists = self.thread.lists.unrecorded()
            self._record(_encode((lists, entry)))
            self.thread.apply(lists, entry)
