"""Finds and ranks items. The database leaves out what cannot match, and this code judges the rest."""

import heapq
from collections.abc import Callable, Collection, Mapping
from typing import Any

import msgspec

from runcontrol_server.agent.memory import filters, vectors
from runcontrol_server.agent.memory.items import spelled
from runcontrol_server.agent.memory.reader import Reader, Scan
from runcontrol_server.contract import memory
from runcontrol_server.contract.memory import Column, Entry

# So many items, the nearest by their sketches, have their vectors compared.
SHORTLIST = 1000
_SHORTLIST_FOR_EACH_RESULT = 4

Found = list[tuple[Entry, float | None]]


class Search:
    """Gives the results from `start` to `stop`."""

    def __init__(
        self, reader: Reader, prefix: bytes, where: Mapping[str, Any], start: int, stop: int
    ) -> None:
        self._reader = reader
        self._prefix = prefix
        self._test = filters.members_test(where) if where else None
        self._needles = list(filters.needles(where))[: memory.NEEDLES]
        self._start, self._stop = start, stop
        self._has_begun = False

    def _scan(self, *columns: Column, **options: Any) -> Scan:
        listed: list[Column] = [*columns, "value"] if self._test else [*columns]
        return Scan(self._reader, self._prefix, listed, in_value=self._needles, **options)

    async def _page(self, scan: Scan) -> list[list[str]]:
        """The first page begins with the seeds."""
        seeds = [] if self._has_begun else await self._reader.seeds_under(self._prefix)
        self._has_begun = True
        rows = [[str(seed.number), *(getattr(seed, column) for column in scan.columns)] for seed in seeds]
        rows += [line.split("\t") for line in await scan.page()]
        test, decode = self._test, msgspec.json.decode
        return [row for row in rows if test(decode(row[-1]))] if test else rows

    async def _results(self, scores: Mapping[int, float | None]) -> Found:
        entries = await self._reader.numbered(list(scores)[self._start : self._stop])
        # An item that is written during the search can be met twice.
        latest = {(entry.namespace, entry.key): entry for entry in entries}
        return [
            (entry, scores[entry.number])
            for entry in latest.values()
            if entry.namespace.startswith(self._prefix)
        ]

    async def in_order(self) -> Found:
        numbers: list[int] = []
        scan = self._scan(window=max(2 * self._stop, 256))
        while scan.has_more and len(numbers) < self._stop:
            numbers += [int(row[0]) for row in await self._page(scan)]
        return await self._results(dict.fromkeys(numbers))

    async def _best(self, scan: Scan, count: int, rate: Callable[[str], int]) -> list[tuple[int, int, int]]:
        """The items whose first column has the highest ratings: each rating negated, place and number."""
        best: list[tuple[int, int, int]] = []
        seen = 0
        while scan.has_more:
            rows = await self._page(scan)
            floor = -best[-1][0] if len(best) == count else 0
            best += [
                (-rating, place, int(row[0]))
                for place, row in enumerate(rows, seen)
                if (rating := rate(row[1])) > floor
            ]
            best, seen = heapq.nsmallest(count, best), seen + len(rows)
        return best

    async def by_words(self, words: Collection[str], fragments: Collection[str]) -> Found:
        parts = set(map(spelled, fragments))
        whole = set(map(spelled, words)) - parts
        needles = [*parts, *(f" {word} " for word in whole)]
        if not needles:
            return []

        def count(text: str) -> int:
            matched = len(whole.intersection(text.split()))
            return matched + sum(part in text for part in parts) if parts else matched

        scan = self._scan("words", in_words=needles if len(needles) <= memory.NEEDLES else [])
        best = await self._best(scan, self._stop, count)
        return await self._results({number: -rating for rating, _, number in best})

    async def by_vector(self, vector: vectors.Vector) -> Found:
        """Items without a vector of this length come last, and have no score."""
        query = vectors.unit(vector)
        sketch, dimensions, unscored = vectors.sketch(query), str(len(query)), 1

        def nearness(text: str) -> int:
            length, *sketches = text.split(" ")
            if length != dimensions:
                return unscored
            distance = min([(int(other, 16) ^ sketch).bit_count() for other in sketches])
            return unscored + 1 + vectors.BITS - distance

        size = max(SHORTLIST, _SHORTLIST_FOR_EACH_RESULT * self._stop)
        shortlist = await self._best(self._scan("sketches"), size, nearness)
        places = {number: place for rating, place, number in shortlist if -rating != unscored}
        numbers, scored = list(places), []
        for first in range(0, len(numbers), memory.ITEMS_AT_ONCE):
            for entry in await self._reader.numbered(numbers[first : first + memory.ITEMS_AT_ONCE], True):
                score = vectors.similarity(query, vectors.unpack(entry.vectors, len(query)))
                scored.append((-score, places[entry.number], entry.number))
        scores: dict[int, float | None] = {number: -score for score, _, number in sorted(scored)}
        return await self._results(
            scores | {number: None for *_, number in shortlist if number not in places}
        )
