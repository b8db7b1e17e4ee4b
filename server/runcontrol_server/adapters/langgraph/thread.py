"""The LangGraph thread that the adapter's records add up to."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from threading import RLock
from typing import Any, Self

from langgraph._internal._constants import NULL_TASK_ID
from langgraph.checkpoint.serde.base import SerializerProtocol

from runcontrol_server.adapters.langgraph.codec import Codec, Value
from runcontrol_server.adapters.langgraph.lists import Lists, NewLists
from runcontrol_server.adapters.langgraph.progress import Progress
from runcontrol_server.adapters.langgraph.records import (
    Aside,
    Began,
    Delete,
    Ended,
    Entry,
    Place,
    Put,
    Record,
    Refused,
    Said,
    Shown,
    Unsure,
    Writes,
    decode,
    encode,
    is_root_step,
)
from runcontrol_server.agent import PastRun, Run

_MEMO = "langgraph"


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
    # The index of the last run with a user message.
    asked: int = 0
    progress: Progress = field(default_factory=Progress)
    parsed: dict[bytes, Any] = field(default_factory=dict)
    _own_writes: set[tuple[Place, str]] = field(default_factory=set, init=False)

    def copy(self) -> Self:
        names = ("lists", "checkpoints", "writes", "latest", "shown", "said", "progress")
        return replace(self, **{name: getattr(self, name).copy() for name in names})

    def add_run(self, past: PastRun) -> None:
        if past.given:
            return
        records: list[Record] = [decode(data) for data in past.records]
        has_message = any(message.role == "user" for message in past.messages)
        if has_message:
            self.asked = past.index
        if has_message or (past.proceeds and self.unheard < past.index):
            # An attempt that was cut off before its input reached the channels is left for the next to add.
            starts = (index for index, (_, entry) in enumerate(records) if isinstance(entry, Began))
            records = records[max(starts, default=0) :]
            if not any(isinstance(entry, Ended) or is_root_step(entry) for _, entry in records):
                return
            self.turn = self.asked
            self.begin(resumes=False)
        elif not past.proceeds:
            self.begin(resumes=True)
        self.unheard = past.index + 1
        self.ended, self.unsure = None, False
        for lists, entry in records:
            self.apply(lists, entry)

    def begin(self, resumes: bool) -> None:
        self.progress = Progress(self.ended) if resumes and self.ended else Progress()

    def apply(self, lists: NewLists[Value], entry: Entry) -> None:
        self.lists.apply(lists)
        self.progress.apply(entry)
        match entry:
            case Put():
                parent = self.checkpoints.get((entry.place, entry.parent or ""))
                merged = parent.values | entry.values if parent else entry.values
                values = {name: value for name, value in merged.items() if value is not None}
                self.checkpoints[entry.place, entry.id] = Saved(entry.id, entry.parent, entry.header, values)
                self.latest[entry.place] = entry.id
                if is_root_step(entry):
                    self.said, self.refused, self.asides = [], frozenset(), frozenset()
            case Writes():
                key = entry.place, entry.checkpoint
                if key not in self._own_writes:
                    self._own_writes.add(key)
                    self.writes[key] = dict(self.writes.get(key, {}))
                writes = self.writes.setdefault(key, {})
                for index, channel, value in entry.writes:
                    if index < 0 or entry.task == NULL_TASK_ID or (entry.task, index) not in writes:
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
        if not run.attempts or thread.unheard < len(run.past):
            thread.begin(resumes=bool(run.answers))
        return cls(thread, run.record, serde)

    def write(self, entry: Entry) -> None:
        with self.lock:
            lists = self.thread.lists.unrecorded()
            self._record(encode((lists, entry)))
            self.thread.apply(lists, entry)
