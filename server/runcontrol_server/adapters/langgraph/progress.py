"""How far a graph has come with a message, or with a set of answers."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from langgraph._internal._constants import RESUME
from langgraph.pregel._task_status import CONTROL_WRITES

from runcontrol_server.adapters.langgraph.records import (
    Began,
    Counted,
    Drafts,
    Ended,
    Entry,
    Made,
    Put,
    Unsaid,
    Untracked,
    Writes,
    is_root_step,
    task_of,
)


@dataclass
class Progress:
    """What the attempts at one message, or at one set of answers, have done besides the checkpoints."""

    # The pause that the answers are for.
    pause: Ended = field(default_factory=lambda: Ended(False, []))
    began: bool = False
    took_step: bool = False
    finished: bool = False
    checkpoints: dict[str, Put] = field(default_factory=dict)
    # The calls of unfinished tasks, by the task's id and their own.
    calls: dict[str, dict[str, Made]] = field(default_factory=dict)
    # The model's ids for calls of tools with `return_direct`.
    direct: set[str] = field(default_factory=set)
    drafts: dict[int, Unsaid] = field(default_factory=dict)
    counts: dict[tuple[str, str], Any] = field(default_factory=dict)
    untracked: set[tuple[str, str]] = field(default_factory=set)
    # The tasks whose writes hold their answers.
    answered: set[str] = field(default_factory=set)

    def copy(self) -> Self:
        names = ("checkpoints", "direct", "drafts", "counts", "untracked", "answered")
        calls = {task: made.copy() for task, made in self.calls.items()}
        return replace(self, calls=calls, **{name: getattr(self, name).copy() for name in names})

    def apply(self, entry: Entry) -> None:
        match entry:
            case Put():
                self.checkpoints[entry.id] = entry
                self.took_step |= is_root_step(entry)
            case Writes():
                channels = {channel for _, channel, _ in entry.writes}
                if RESUME in channels:
                    self.answered.add(entry.task)
                if channels - CONTROL_WRITES:
                    self.calls.pop(entry.task, None)
            case Made():
                self.calls.setdefault(task_of(entry.ns), {})[entry.id] = entry
                if entry.returns_directly:
                    self.direct.add(entry.model_id)
            case Drafts():
                for number, draft in entry.changes.items():
                    if draft:
                        self.drafts[number] = draft
                    else:
                        self.drafts.pop(number, None)
            case Counted():
                self.counts[entry.ns, entry.name] = entry.count
            case Untracked():
                self.untracked.add((entry.ns, entry.name))
            case Began():
                self.began = True
            case Ended():
                self.finished = not entry.paused

    def has_written(self, channel: str) -> bool:
        return any(is_root_step(put) and put.values.get(channel) for put in self.checkpoints.values())
