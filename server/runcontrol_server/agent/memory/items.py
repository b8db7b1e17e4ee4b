"""What memory is given and what it gives, and how those travel to the ledger."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from runcontrol_server.agent.memory import vectors
from runcontrol_server.agent.values import within
from runcontrol_server.contract import jsontext, memory
from runcontrol_server.contract.memory import Entry
from runcontrol_server.contract.unicode import printable

Namespace = tuple[str, ...]
Name = tuple[Namespace, str]

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True, slots=True)
class MemoryWrite:
    namespace: Namespace
    key: str
    # A JSON object. None deletes the item.
    value: Mapping[str, Any] | None
    # Seconds until it expires.
    ttl: float | None = None
    # What a search by words or by vector finds it by.
    words: Collection[str] = ()
    vectors: Sequence[Sequence[float]] = ()
    # Kept with the item for an adapter, and never searched.
    extra: bytes = b""


@dataclass(frozen=True, slots=True)
class MemoryItem:
    namespace: Namespace
    key: str
    value: dict[str, Any]
    created: datetime
    updated: datetime
    extra: bytes = b""
    # From a search: the cosine similarity, or the number of words that matched.
    score: float | None = None


def encode_namespace(namespace: Sequence[str]) -> bytes:
    if isinstance(namespace, str) or not all(isinstance(label, str) for label in namespace):
        raise TypeError(f"a namespace is a tuple of strings, not {namespace!r}")
    if any("\0" in label for label in namespace):
        raise ValueError("a namespace cannot hold a zero byte")
    return "".join(f"{label}\0" for label in namespace).encode()


def decode_namespace(data: bytes) -> Namespace:
    return tuple(data.decode().split("\0")[:-1])


def encode_name(namespace: Sequence[str], key: str) -> tuple[bytes, bytes]:
    if not isinstance(key, str):
        raise TypeError(f"a memory's key must be a string, not {type(key).__name__}")
    name = encode_namespace(namespace), key.encode()
    within(memory.NAME, sum(map(len, name)), "A memory's namespace with its key")
    return name


def now() -> int:
    return time.time_ns() // 1000


def spelled(word: str) -> str:
    """Words are stored with spaces between them."""
    return "_".join(printable(word).replace("\0", " ").split())


def entry_of(write: MemoryWrite, now: int) -> Entry:
    entry = Entry(*encode_name(write.namespace, write.key), now, now, memory.DELETED)
    if write.value is None:
        return entry
    if not isinstance(write.value, Mapping):
        raise TypeError(f"a memory's value must be a mapping, not {type(write.value).__name__}")
    entry.value, entry.extra, entry.expires = jsontext.dumps(write.value), bytes(write.extra), memory.NEVER
    if write.ttl is not None:
        if not write.ttl > 0:
            raise ValueError(f"a memory's time to live must be positive, not {write.ttl}")
        entry.lifetime = max(int(min(write.ttl * 1e6, memory.NEVER / 2)), 1)
        entry.expires = now + entry.lifetime
    if write.words:
        entry.words = f" {' '.join(map(spelled, write.words))} "
    units = [vectors.unit(vector) for vector in write.vectors]
    if len(set(map(len, units))) > 1:
        raise ValueError("the vectors of one memory must be equally long")
    entry.vectors = vectors.pack(units)
    within(memory.ITEM, entry.size, "A memory")
    entry.sketches = vectors.sketches_text(units)
    return entry


class Seeds:
    """Items that the code brings. Each shows for as long as the ledger has no live write of its name."""

    def __init__(self, writes: Iterable[MemoryWrite] = ()) -> None:
        created = now()
        entries = [entry_of(write, created) for write in writes]
        # Their numbers are negative indexes of this list, which tells them from the ledger's.
        self.entries = entries
        for index, entry in enumerate(entries):
            entry.number = index - len(entries)
        self.by_name = {(entry.namespace, entry.key): entry for entry in entries}


def item_of(entry: Entry, score: float | None = None) -> MemoryItem:
    return MemoryItem(
        decode_namespace(entry.namespace),
        entry.key.decode(),
        jsontext.loads(entry.value),
        _EPOCH + timedelta(microseconds=entry.created),
        _EPOCH + timedelta(microseconds=entry.updated),
        entry.extra,
        score,
    )
