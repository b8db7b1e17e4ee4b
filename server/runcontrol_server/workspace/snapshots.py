"""How a folder is laid out in the ledger's blobs.

A snapshot's entries are sorted by path and cut into pages, and its index lists each page's first path and
place. Its root is the place of that index. A snapshot shares the pages, and the pieces of files, that it has
in common with the one that it was made from, so it stores and compares only what has changed.
"""

import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import cached_property

import msgspec
from msgspec import Struct

from runcontrol_server.contract.storage import PART
from runcontrol_server.workspace.entries import Change, Edits, Entries, Entry, Place, differences, edited

# A page that has grown to twice as many entries is cut up.
_PAGE_ENTRIES = 128
_CACHED_PARTS = 3

Index = list[tuple[bytes, Place]]
# Adds bytes to a blob.
Put = Callable[[bytes], Place]


class Snapshot(Struct, array_like=True, dict=True):
    """A whole snapshot in memory, which only a worker holds. An empty root means that there is none."""

    root: bytes = b""
    index: Index = []
    pages: list[Entries] = []

    @cached_property
    def entries(self) -> Entries:
        entries: Entries = {}
        for page in self.pages:
            entries.update(page)
        return entries

    def changes_to(self, other: "Snapshot") -> list[Change]:
        shared = set(self.index) & set(other.index)
        return differences(self._entries_besides(shared), other._entries_besides(shared))

    def _entries_besides(self, shared: set[tuple[bytes, Place]]) -> Entries:
        pages = (page for listed, page in zip(self.index, self.pages, strict=True) if listed not in shared)
        return {path: entry for page in pages for path, entry in page.items()}

    def blob_ids(self) -> set[str]:
        places = [place for _, place in self.index]
        places += (place for entry in self.entries.values() for place in entry.places)
        places += [msgspec.msgpack.decode(self.root, type=Place)] if self.root else []
        return {place.blob_id for place in places}

    def edit(self, edits: Edits, put: Put) -> "Snapshot":
        """The contents of the new entries must be stored already."""
        if self.root and not edits:
            return self
        by_page: defaultdict[int, Edits] = defaultdict(dict)
        for path, entry in edits.items():
            by_page[_page_of(self.index, path)][path] = entry
        new = Snapshot()
        for number, page in enumerate(self.pages or [{}]):
            if number in by_page:
                new._add_pages(sorted(edited(page, by_page[number]).items()), put)
            elif page:
                new.index.append(self.index[number])
                new.pages.append(page)
        new.root = msgspec.msgpack.encode(put(_packed(new.index)))
        return new

    def _add_pages(self, entries: list[tuple[bytes, Entry]], put: Put) -> None:
        size = _PAGE_ENTRIES if len(entries) >= 2 * _PAGE_ENTRIES else 2 * _PAGE_ENTRIES
        for start in range(0, len(entries), size):
            self.pages.append(page := dict(entries[start : start + size]))
            self.index.append((entries[start][0], put(_packed(page))))


def _packed(value: Index | Entries) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(value), 1)


def _page_of(index: Index, path: bytes) -> int:
    return max(bisect_right(index, path, key=lambda page: page[0]) - 1, 0)


class Reader:
    """It holds no more than a few parts of blobs, unless it is asked to `load` a whole snapshot."""

    def __init__(self, read_part: Callable[[str, int], Awaitable[bytes]]) -> None:
        self._read_part = read_part
        self._parts: dict[tuple[str, int], bytes] = {}
        self._snapshots: dict[bytes, Snapshot] = {}
        self._pages: dict[Place, Entries] = {}

    async def read(self, place: Place) -> bytes:
        pieces, end = [], place.offset + place.size
        for number in range(place.offset // PART, (end - 1) // PART + 1):
            key = place.blob_id, number
            part = self._parts[key] = self._parts.pop(key, b"") or await self._read_part(*key)
            if len(self._parts) > _CACHED_PARTS:
                del self._parts[next(iter(self._parts))]
            pieces.append(part[max(place.offset - number * PART, 0) : end - number * PART])
        return b"".join(pieces)

    def remember(self, snapshot: Snapshot) -> None:
        self._snapshots[snapshot.root] = snapshot
        self._pages.update(zip((place for _, place in snapshot.index), snapshot.pages, strict=True))

    async def load(self, root: bytes) -> Snapshot:
        if root not in self._snapshots:
            index = await self._index(root)
            self.remember(Snapshot(root, index, [await self._page(place) for _, place in index]))
        return self._snapshots[root]

    async def find(self, root: bytes, path: bytes) -> Entry | None:
        index = await self._index(root)
        return (await self._page(index[_page_of(index, path)][1])).get(path) if index else None

    async def entries(self, root: bytes, start: bytes) -> AsyncIterator[tuple[bytes, Entry]]:
        """In order, from the path `start` on."""
        async for entry in self._entries_of(await self._index(root), start):
            yield entry

    async def changes(self, before: bytes, after: bytes, start: bytes = b"") -> AsyncIterator[Change]:
        """In order, from the path `start` on. The pages that both snapshots have are not read."""
        indexes = await self._index(before), await self._index(after)
        shared = set(indexes[0]) & set(indexes[1])
        olds, news = (
            self._entries_of([page for page in index if page not in shared], start) for index in indexes
        )
        old, new = await anext(olds, None), await anext(news, None)
        while old or new:
            path = min(side[0] for side in (old, new) if side)
            was, now = (dict([side] if side and side[0] == path else []) for side in (old, new))
            for change in differences(was, now):
                yield change
            old = await anext(olds, None) if was else old
            new = await anext(news, None) if now else new

    async def _entries_of(self, index: Index, start: bytes) -> AsyncIterator[tuple[bytes, Entry]]:
        for _, place in index[_page_of(index, start) :]:
            for entry in (await self._page(place)).items():
                if entry[0] >= start:
                    yield entry

    async def _index(self, root: bytes) -> Index:
        if root in self._snapshots or not root:
            return self._snapshots[root].index if root else []
        data = await self.read(msgspec.msgpack.decode(root, type=Place))
        return msgspec.msgpack.decode(zlib.decompress(data), type=Index)

    async def _page(self, place: Place) -> Entries:
        if place in self._pages:
            return self._pages[place]
        return msgspec.msgpack.decode(zlib.decompress(await self.read(place)), type=Entries)
