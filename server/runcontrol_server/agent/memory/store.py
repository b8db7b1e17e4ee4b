"""`run.memory`."""

import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from runcontrol_server.agent.host import Host
from runcontrol_server.agent.memory import reader, vectors
from runcontrol_server.agent.memory.items import (
    MemoryItem,
    MemoryWrite,
    Name,
    Namespace,
    Seeds,
    decode_namespace,
    encode_name,
    encode_namespace,
    entry_of,
    item_of,
    now,
)
from runcontrol_server.agent.memory.reader import Reader, Scan
from runcontrol_server.agent.memory.search import Search
from runcontrol_server.agent.values import within
from runcontrol_server.contract import jsontext, limits, memory
from runcontrol_server.contract.memory import Entry, PutMemories, RefreshMemories


def _check_range(limit: int, offset: int) -> None:
    if min(operator.index(limit), operator.index(offset)) < 0:
        raise ValueError("limit and offset cannot be negative")


class Memory:
    """Items that all the sessions and agents of a tenant share. A rewind takes a run's writes back.

    Code that cannot await passes a call to `blocking`, as in `memory.blocking(memory.get(namespace, key))`.
    """

    blocking = staticmethod(reader.blocking)

    def __init__(self, host: Host, space: str = "", seeds: Seeds | None = None) -> None:
        self._host = host
        self._space = space
        self._reader = Reader(host, space, seeds or Seeds())

    def space(self, name: str) -> "Memory":
        """A memory that is apart from this one and from those of other names."""
        within(limits.ID, len(name.encode()), "The name of a space")
        return Memory(self._host, name)

    def starting_from(self, seeds: Seeds) -> "Memory":
        return Memory(self._host, self._space, seeds)

    async def get(self, namespace: Namespace, key: str, *, refresh: bool = True) -> MemoryItem | None:
        """`refresh` starts the item's time to live again."""
        return (await self.read([(namespace, key)], refresh=refresh)).get((tuple(namespace), key))

    async def read(self, names: Iterable[Name], *, refresh: bool = False) -> dict[Name, MemoryItem | None]:
        """It has None for an item that was deleted or has expired, and lacks one that was never written."""
        latest = await self._reader.latest([encode_name(*name) for name in names])
        time = now()
        if refresh:
            self._refresh([entry for entry in latest.values() if entry.expires > time])
        return {
            (decode_namespace(namespace), key.decode()): item_of(entry) if entry.expires > time else None
            for (namespace, key), entry in latest.items()
        }

    async def put(self, namespace: Namespace, key: str, value: Mapping[str, Any], **options: Any) -> None:
        """`options` are those of a `MemoryWrite`: `ttl`, `words` and `vectors`."""
        await self.write([MemoryWrite(namespace, key, value, **options)])

    async def delete(self, namespace: Namespace, key: str) -> None:
        await self.write([MemoryWrite(namespace, key, None)])

    async def write(self, writes: Iterable[MemoryWrite]) -> None:
        """If one is refused, none is made. They are stored in order with the run's events."""
        entries: dict[tuple[bytes, bytes], Entry] = {}
        time = 0
        for write in writes:
            time = max(now(), time + 1)
            entry = entry_of(write, time)
            entries[entry.namespace, entry.key] = entry
        piece: dict[tuple[bytes, bytes], Entry] = {}
        size = 0
        for name, entry in entries.items():
            piece[name] = entry
            size += entry.size
            if len(piece) == memory.ITEMS_AT_ONCE or size >= memory.PAGE // 2:
                await self._write_piece(piece, size)
                piece, size = {}, 0
        if piece:
            await self._write_piece(piece, size)

    async def _write_piece(self, entries: dict[tuple[bytes, bytes], Entry], size: int) -> None:
        """The read is answered once the piece before is durable, so pieces never pile up in the server."""
        for name, earlier in (await self._reader.latest(list(entries))).items():
            entry = entries[name]
            entry.created = earlier.created if earlier.expires > entry.updated else entry.updated
        self._host.send(PutMemories(self._space, list(entries.values())), size)

    async def search(
        self,
        prefix: Namespace = (),
        *,
        where: Mapping[str, Any] | None = None,
        words: Collection[str] | None = None,
        fragments: Collection[str] = (),
        vector: vectors.Vector | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh: bool = True,
    ) -> list[MemoryItem]:
        """The items under `prefix` that pass the filter `where`, by namespace and then oldest first.

        With `words`, those that have the most of them come first, and those with none are left out. Each of
        `fragments` counts as a word, and may be any part of one. With `vector`, the nearest come first.
        """
        _check_range(limit, offset)
        if words is not None and vector is not None:
            raise ValueError("a search is by words or by vector, not both")
        where = jsontext.loads(jsontext.dumps(where or {}))
        search = Search(self._reader, encode_namespace(prefix), where, offset, offset + limit)
        if not limit:
            return []
        if vector is not None:
            found = await search.by_vector(vector)
        else:
            found = await (search.in_order() if words is None else search.by_words(words, fragments))
        if refresh:
            self._refresh([entry for entry, _ in found])
        return [item_of(*result) for result in found]

    async def namespaces(
        self,
        prefix: Namespace = (),
        *,
        matches: Callable[[Namespace], bool] | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        """Those that hold an item, in order. Each is cut to `max_depth` labels after `matches` sees it."""
        _check_range(limit, offset)
        found: dict[Namespace, None] = {}
        scan = Scan(self._reader, encode_namespace(prefix), ["namespace"], window=256)
        while scan.has_more and len(found) < offset + limit:
            for text in dict.fromkeys(line.partition("\t")[2] for line in await scan.page()):
                namespace = decode_namespace(bytes.fromhex(text))
                is_match = matches is None or matches(namespace)
                if is_match:
                    found[namespace[:max_depth]] = None
                is_cut = is_match and max_depth is not None and len(namespace) >= max_depth
                scan.skip(encode_namespace(namespace[:max_depth] if is_cut else namespace), is_cut)
        for seed in await self._reader.seeds_under(scan.prefix):
            namespace = decode_namespace(seed.namespace)
            if matches is None or matches(namespace):
                found[namespace[:max_depth]] = None
        return sorted(found)[offset : offset + limit]

    def _refresh(self, entries: Sequence[Entry]) -> None:
        time = now()
        expiries = [(entry.number, time + entry.lifetime) for entry in entries if entry.lifetime]
        for first in range(0, len(expiries), memory.ITEMS_AT_ONCE):
            some = expiries[first : first + memory.ITEMS_AT_ONCE]
            self._host.send(RefreshMemories(self._space, some), memory.ROW_COST * len(some))
