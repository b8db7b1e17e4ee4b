"""What the adapter stores in the ledger."""

from typing import Any

import msgspec
from msgspec import Struct

from runcontrol_server.adapters.langgraph.codec import Value
from runcontrol_server.adapters.langgraph.lists import NewLists

# A thread's id, which is empty for the session's own, and a namespace.
Place = tuple[str, str]
ROOT: Place = ("", "")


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


class Began(Entry):
    """The first record of an attempt that starts from the run's input. Older ledgers have none."""


class Made(Entry):
    """A tool call of the node with this namespace. A later entry for the call takes this one's place."""

    ns: str
    id: str
    model_id: str
    returns_directly: bool
    subgraphs: list[int]
    # Those fields of its `Call` that tell what it gave, if the ledger's result does not.
    ending: Value | None


class Unsaid(Struct, array_like=True):
    ns: str
    author: str
    written: bool
    checks: list[str]
    reasoned: bool
    # A list of one, which shares the message with the node's writes.
    message: Value


class Drafts(Entry):
    """The replies of finished nodes that the run has yet to end, by number. None is one that it has ended."""

    changes: dict[int, Unsaid | None]


class Counted(Entry):
    """The value of a counter that the graph with this namespace keeps out of its checkpoints."""

    ns: str
    name: str
    count: Any


class Untracked(Entry):
    """The graph with this namespace has written a channel that it keeps out of its checkpoints."""

    ns: str
    name: str


_OfThread = Put | Writes | Delete | Said | Refused | Aside | Unsure | Shown | Ended
Record = tuple[NewLists[Value], _OfThread | Began | Made | Drafts | Counted | Untracked]
encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Record).decode


def task_of(ns: str) -> str:
    return ns.rpartition(":")[2]


def is_root_step(entry: Entry) -> bool:
    return isinstance(entry, Put) and entry.is_step and entry.place == ROOT
