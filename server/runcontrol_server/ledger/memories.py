"""Reads long-term memory, in pieces that are bounded in time and size. The worker does the ranking."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any

from runcontrol_server.contract import memory
from runcontrol_server.contract.memory import Entries, Entry, ReadMemories, ScanMemories, Scanned
from runcontrol_server.ledger import tables
from runcontrol_server.ledger.database import Damaged, Database, Row, named
from runcontrol_server.ledger.tables import StoredMemory

_SQL = named("memories.sql")
_LIVE = {f"{row}_is_live": _SQL["live"].format(row=row) for row in "mn"}
_TESTS = _LIVE | {"is_latest": _SQL["is_latest"].format(**_LIVE)}
HOLDS_MEMORIES = _SQL["holds_memories"].format(**_TESTS)

_COLUMNS = {"namespace": "encode(namespace, 'hex')"}
_PAST_ALL = 2**63 - 1


@functools.lru_cache(256)
def _scan_sql(columns: tuple[str, ...], in_value: int, in_words: int) -> str:
    marks = (f"${number}" for number in range(10, 10 + in_value + in_words))
    tests = [f"strpos(value, {next(marks)}) > 0" for _ in range(in_value)]
    if in_words:
        tests.append("(" + " OR ".join(f"strpos(words, {mark}) > 0" for mark in marks) + ")")
    return _SQL["scan"].format(
        columns="".join(f" || '\t' || {_COLUMNS.get(column, column)}" for column in columns),
        needles="".join(f" AND {test}" for test in tests),
        **_TESTS,
    )


@functools.lru_cache(256)
def _listing_sql(name: str, first: int, count: int) -> str:
    marks = [f"${first + index}" for index in range(count)]
    names = ", ".join(f"(CAST({mark} AS BIGINT))" for mark in marks)
    return _SQL[name].format(numbers=", ".join(marks), names=names, **_TESTS)


class Memories:
    def __init__(self, database: Database) -> None:
        self._database = database
        # However many runs ask, few answers are in memory, and a rewind's read waits behind few.
        self._scans = asyncio.Semaphore(1)
        self._reads = asyncio.Semaphore(2)

    async def _fetch(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return await self._database.fetch(sql, *parameters, long=True)

    async def _fetch_listed(self, name: str, numbers: list[int], *parameters: Any) -> Sequence[Row]:
        """The list is padded to a power of two, so that few statements exist."""
        count = 1 << (len(numbers) - 1).bit_length()
        sql = _listing_sql(name, len(parameters) + 1, count)
        return await self._fetch(sql, *parameters, *numbers, *[0] * (count - len(numbers)))

    async def read(self, tenant: str, question: ReadMemories) -> Entries:
        scope = tables.memory_scope(tenant, question.space)
        asked = question.numbers or [tables.alias(scope, *name) for name in question.names]
        async with self._reads:
            found: dict[int, dict[int, int]] = {}
            for name, number, size in await self._fetch_listed(
                "sizes" if question.numbers else "latest", asked
            ):
                found.setdefault(name, {})[number] = size
            numbers: list[int] = []
            count = size = 0
            while count < len(asked) and size < memory.PAGE:
                sizes = found.get(asked[count], {})
                numbers += sizes
                size += sum(sizes.values())
                count += 1
            rows = await self._fetch_listed("rows", numbers, int(question.with_vectors)) if numbers else []
        entries = []
        for checksum, vectors, *row in rows:
            if not tables.is_sound_memory(row):
                raise Damaged("long-term memory")
            write = StoredMemory(*row)
            if question.with_vectors and write.vectors_key:
                self._check_vectors(write, checksum, vectors)
            # SQLite can have given an erased write's number to another.
            if write.scope == scope:
                entries.append(_entry(write, vectors or b""))
        return Entries(entries, count)

    @staticmethod
    def _check_vectors(write: StoredMemory, checksum: int | None, vectors: bytes | None) -> None:
        if not tables.is_sound((write.session, write.vectors_key, checksum, vectors)):
            raise Damaged("the vectors of long-term memory")

    async def scan(self, tenant: str, question: ScanMemories) -> Scanned:
        start = tables.memory_scope(tenant, question.space), *question.after
        window, reached = min(question.window, memory.LARGEST_WINDOW), None
        async with self._scans:
            while True:
                ((count, size),) = await self._fetch(_SQL["window_size"], *start, question.end, window)
                if count <= 1 or size <= 2 * memory.PAGE:
                    break
                window = max(min(count * 3 // 4, count * 2 * memory.PAGE // size), 1)
            if not count:
                return Scanned("", None)
            if count == window:
                for row in await self._fetch(_SQL["window_end"], *start, question.end, window - 1):
                    reached = row[0], row[1], row[2]
            needles = question.in_value, question.in_words
            sql = _scan_sql(tuple(question.columns), *map(len, needles))
            last = reached or (question.end, -_PAST_ALL, 0)
            ((lines,),) = await self._fetch(sql, *start, *last, question.now, "\n", *needles[0], *needles[1])
        return Scanned(lines or "", reached)


def _entry(write: StoredMemory, vectors: bytes) -> Entry:
    return Entry(
        write.namespace, write.key, write.created, write.updated, write.expires, write.lifetime, write.value,
        extra=write.extra, vectors=vectors, number=write.number,
    )  # fmt: skip
