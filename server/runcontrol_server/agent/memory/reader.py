"""Asks the ledger about one space of memory, a page at a time."""

from collections.abc import Coroutine, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from runcontrol_server.agent.host import Asking, Host
from runcontrol_server.agent.memory.items import Seeds, now
from runcontrol_server.agent.values import AgentError
from runcontrol_server.contract import memory
from runcontrol_server.contract.memory import (
    Column,
    Entries,
    Entry,
    Place,
    ReadMemories,
    ScanMemories,
    Scanned,
)

T = TypeVar("T")

_is_blocking = ContextVar("runcontrol_memory_is_blocking", default=False)
_FIRST = -(2**63)
# No label begins with this byte, so it comes after all the namespaces that have a prefix.
_PAST_ALL_LABELS = b"\xff"


def blocking(call: Coroutine[Any, Any, T]) -> T:
    """The call blocks wherever it would wait for the ledger, so it ends without a loop."""
    token = _is_blocking.set(True)
    try:
        call.send(None)
    except StopIteration as ended:
        result: T = ended.value
        return result
    finally:
        _is_blocking.reset(token)
        call.close()
    raise TypeError("only a call that waits for nothing but memory can block")


@dataclass(frozen=True)
class Reader:
    host: Host
    space: str
    seeds: Seeds

    async def ask(self, question: Asking, answer_type: type[T]) -> T:
        answer = self.host.ask_blocking(question) if _is_blocking.get() else await self.host.ask(question)
        if answer is None:
            raise AgentError("Memory cannot be used once its run has ended")
        return msgspec.msgpack.decode(answer, type=answer_type)

    async def latest(self, names: Sequence[tuple[bytes, bytes]]) -> dict[tuple[bytes, bytes], Entry]:
        """The latest live write of each name that has one. It may be a deletion, or have expired."""
        found, done = {name: self.seeds.by_name[name] for name in names if name in self.seeds.by_name}, 0
        while done < len(names):
            page = await self._read(names=list(names[done : done + memory.ITEMS_AT_ONCE]))
            found |= {(entry.namespace, entry.key): entry for entry in page.entries}
            done += page.count
        return found

    async def numbered(self, numbers: list[int], with_vectors: bool = False) -> list[Entry]:
        """In the order of `numbers`, without any that has been erased meanwhile."""
        found = {number: self.seeds.entries[number] for number in numbers if number < 0}
        stored, done = [number for number in numbers if number > 0], 0
        while done < len(stored):
            some = stored[done : done + memory.ITEMS_AT_ONCE]
            page = await self._read(numbers=some, with_vectors=with_vectors)
            found |= {entry.number: entry for entry in page.entries}
            done += page.count
        return [found[number] for number in numbers if number in found]

    async def seeds_under(self, prefix: bytes) -> list[Entry]:
        """Those that no write hides."""
        seeds = [entry for entry in self.seeds.entries if entry.namespace.startswith(prefix)]
        if not seeds:
            return []
        first_write = Scan(self, prefix, [], window=1)
        await first_write.page()
        if not first_write.has_more:
            return seeds
        latest = await self.latest([(entry.namespace, entry.key) for entry in seeds])
        return [entry for entry in latest.values() if entry.number < 0]

    async def _read(self, **fields: Any) -> Entries:
        return await self.ask(lambda id: ReadMemories(id, self.space, **fields), Entries)


@dataclass
class Scan:
    """Goes through the ledger's items under a prefix: by namespace, and then oldest first."""

    reader: Reader
    prefix: bytes
    columns: list[Column]
    # How many writes the first page looks at. Later pages look at more.
    window: int = memory.LARGEST_WINDOW
    in_value: list[str] = field(default_factory=list)
    in_words: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._after: Place | None = self.prefix, _FIRST, _FIRST
        self._now = now()

    @property
    def has_more(self) -> bool:
        return self._after is not None

    async def page(self) -> list[str]:
        """A line for each item: its write's number and the columns, with tabs between."""
        assert self._after
        after, end = self._after, self.prefix + _PAST_ALL_LABELS
        window = min(self.window, memory.LARGEST_WINDOW)
        rest = window, self._now, self.columns, self.in_value, self.in_words
        page = await self.reader.ask(
            lambda id: ScanMemories(id, self.reader.space, after, end, *rest), Scanned
        )
        self._after, self.window = page.reached, window * 4
        return page.lines.split("\n") if page.lines else []

    def skip(self, namespace: bytes, with_children: bool) -> None:
        """Goes on after that namespace, if the scan has not passed it yet."""
        past = namespace + _PAST_ALL_LABELS if with_children else namespace, memory.NEVER, 0
        if self._after and self._after < past:
            self._after, self.window = past, 64
