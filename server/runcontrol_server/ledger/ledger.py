"""Opening the ledger, and reading one session from it. Every row is checked as it is read."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any, Self

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused, StartupError, no_session
from runcontrol_server.contract.storage import PART
from runcontrol_server.ledger import tables
from runcontrol_server.ledger.backends.sqlite import Sqlite
from runcontrol_server.ledger.database import READS, Damaged, Database, Row
from runcontrol_server.ledger.endings import Endings
from runcontrol_server.ledger.erasure import Eraser
from runcontrol_server.ledger.memories import Memories
from runcontrol_server.ledger.rows import Address, Batch
from runcontrol_server.ledger.search.documents import WordIndex
from runcontrol_server.ledger.search.sqlite import SqliteWords
from runcontrol_server.ledger.tables import ARTIFACT, LOWEST, REWOUND, STATE, RunColumns, StoredWrite
from runcontrol_server.ledger.writer import Writer
from runcontrol_server.rules.transcript import Keep, Transcript
from runcontrol_server.stored.v1 import stored_pb2 as stored

_LAST = 2**63 - 1
RUNS_AT_ONCE = 256


@dataclass(frozen=True, slots=True)
class StoredSession:
    address: Address
    owner: str | None
    summary: stored.Summary


class DamagedSession(Damaged):
    """The session's own row is damaged. `address` and `owner` are as that row has them."""

    def __init__(self, address: Address, owner: str | None) -> None:
        super().__init__(str(address))
        self.address = address
        self.owner = owner


@dataclass(frozen=True, slots=True)
class Ancestor:
    """A run on the way to a head."""

    columns: RunColumns
    # About the bytes of its own row and of those that it counts.
    size: int


def session_of(row: Row) -> StoredSession:
    """For the columns that the SQL calls @session."""
    batch, (owner, _, key, tenant, session_id, agent, user_id, _, _, sequence, _, _, data) = row[:6], row[6:]
    address, last = Address(key, tenant, session_id, agent, user_id), batch[2] or 0
    has_sound_batch = batch[0] is None or tables.has_sound_columns(batch)
    if not (tables.is_sound(row[8:]) and has_sound_batch and last >= sequence):
        raise DamagedSession(address, owner)
    summary = stored.Summary.FromString(data)
    summary.session.last_sequence = last
    return StoredSession(address, owner, summary)


def record_of(row: Row) -> stored.RunRecord:
    """For a run's columns and its record."""
    if not tables.is_sound_run(row):
        raise Damaged("a run")
    record = stored.RunRecord.FromString(row[-1])
    record.run.rewound = row[5] == REWOUND
    return record


def _writes(rows: Iterable[Row]) -> list[StoredWrite]:
    """Oldest first."""
    return sorted((StoredWrite(*tables.WRITES.check(row)) for row in rows), key=lambda write: write.id)


def is_postgres(location: str) -> bool:
    """True for a PostgreSQL URL and False for a SQLite file. Raises for a location that is neither."""
    if location.startswith(("postgresql://", "postgres://")):
        if not find_spec("asyncpg"):
            raise StartupError("PostgreSQL needs asyncpg: pip install 'runcontrol[postgres]'")
        return True
    if "://" in location or location in ("", ":memory:"):
        raise StartupError("A ledger is the path of a SQLite file, or a postgresql:// URL")
    return False


class Ledger:
    # `open` sets it.
    word_index: WordIndex

    def __init__(self, database: Database) -> None:
        self.database = database
        self.writer = Writer(database)
        self.eraser = Eraser(database, self.writer)
        self.memories = Memories(database)
        self.endings = Endings(database, self.writer)

    @classmethod
    async def open(cls, location: str) -> Self:
        if is_postgres(location):
            from runcontrol_server.ledger.backends.postgres import Postgres
            from runcontrol_server.ledger.search.postgres import PostgresWords

            self = cls(postgres := await Postgres.open(location))
            self.word_index = PostgresWords(postgres)
            return self
        sqlite = await Sqlite.open(Path(location))
        self = cls(sqlite)
        self.eraser.scrub = sqlite.scrubber.scrub
        self.word_index = SqliteWords(sqlite)
        return self

    async def close(self) -> None:
        await self.eraser.close()
        await self.writer.idle()
        await self.database.close()

    async def read(self, name: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        return await self.database.fetch(READS[name], *parameters, long=long)

    async def read_listed(
        self, name: str, numbers: Iterable[int], *parameters: Any, **words: str
    ) -> Sequence[Row]:
        """For a query with a list of numbers. It is padded to a power of two, so few statements exist."""
        listed = list(numbers)
        listed += listed[-1:] * ((1 << (len(listed) - 1).bit_length()) - len(listed))
        marks = ", ".join(f"${len(parameters) + index + 1}" for index in range(len(listed)))
        return await self.database.fetch(READS[name].format(numbers=marks, **words), *parameters, *listed)

    async def exists(self, key: int) -> bool:
        return bool(await self.read("last_sequence", key))

    async def absence(self, key: int, what: str) -> Refused:
        """The error for rows that were not found, though the session cannot be without them."""
        return (
            Damaged(what)
            if await self.exists(key)
            else Refused("SESSION_NOT_FOUND", "The session was deleted")
        )

    # Sessions and runs

    async def session(self, tenant: str, session_id: str, user_id: str = "") -> StoredSession | None:
        """With a `user_id`, another user's session is refused as not found, even if it is damaged."""
        for row in await self.read("session", tenant, session_id, tables.alias(tenant, session_id)):
            if user_id not in ("", row[12]):
                raise no_session(session_id)
            try:
                return session_of(row)
            except DamagedSession as error:
                address = Address(error.address.key, tenant, session_id, error.address.agent, row[12])
                raise DamagedSession(address, error.owner) from None
        return None

    async def locate(self, tenant: str, session_id: str, user_id: str) -> tuple[Address, str | None]:
        """A session's address and owner, whether or not it is damaged."""
        try:
            found = await self.session(tenant, session_id, user_id)
        except DamagedSession as error:
            return error.address, error.owner
        if found is None:
            raise no_session(session_id)
        return found.address, found.owner

    async def run(self, key: int, which: str | int) -> stored.RunRecord | None:
        """A run by its id, or by a number that the ledger has given. None for 0, or for a deleted session."""
        if isinstance(which, str):
            for row in await self.read("run_by_id", key, which, tables.alias_in(key, which)):
                record = record_of(row)
                if (row[9], record.run.run_id) == (key, which):
                    return record
        elif which:
            for row in await self.read("run_by_number", key, which):
                return record_of(row)
            if await self.exists(key):
                raise Damaged("the index of runs")
        return None

    async def receipt(self, key: int, name: str) -> bytes | None:
        rows = await self.read("receipt", key, name, tables.alias_in(key, name))
        if not all(map(tables.is_sound, rows)):
            raise Damaged("the answer to an earlier request")
        return next((row[-1] for row in rows if (row[0], row[1]) == (key, name)), None)

    async def lineage(self, key: int, head: int, low: int, high: int) -> list[Ancestor]:
        """The runs that lead to run `head`, at depths `low` to `high`. None lacks a message or a record."""
        found = []
        for messages, records, size, *row in await self.read("lineage", key, head, low, high):
            run = RunColumns(*row)
            if not tables.is_sound_run(row):
                raise Damaged("a run")
            if (messages, records) != (run.message_count, run.record_count):
                raise await self.absence(key, f"the history of run {run.run_id!r}")
            found.append(Ancestor(run, size + run.size + tables.ROW_OVERHEAD))
        linked = all(earlier.columns.number == later.columns.previous for earlier, later in pairwise(found))
        if len(found) != high - low + 1 or not linked:
            raise await self.absence(key, "the index of runs")
        return found

    async def ancestors(self, key: int, head: int, depth: int, low: int = 1) -> AsyncIterator[Ancestor]:
        """Run `head`, which is at `depth`, and those before it down to depth `low`, newest first."""
        while depth >= low:
            page = await self.lineage(key, head, max(depth - RUNS_AT_ONCE + 1, low), depth)
            for ancestor in reversed(page):
                yield ancestor
            head, depth = page[0].columns.previous, depth - len(page)
            if depth >= low:
                await asyncio.sleep(0)

    # Events

    async def batches(
        self, key: int, after: int, run: int = 0, until: int = _LAST
    ) -> tuple[list[Batch], int]:
        """About a page of batches past `after`, of one run or of all, and the sequence that it reaches."""
        reached, size, wanted = after, 0, []
        for length, *columns in await self.read("batch_index", key, after, until):
            _, first, last, of_run, _, _ = columns
            if not tables.has_sound_columns(columns) or first > reached + 1:
                raise await self.absence(key, f"the events after {reached}")
            if last > after and run in (0, of_run):
                wanted.append(first)
                size += length
            reached = max(reached, last)
            if size >= limits.PAGE:
                break
        batches = await self._batches_between(key, wanted[0], wanted[-1], run) if wanted else []
        if len(batches) != len(wanted):
            raise await self.absence(key, f"the events after {after}")
        return batches, reached

    async def _batches_between(self, key: int, low: int, high: int, run: int) -> list[Batch]:
        batches = []
        for run_id, alias, *row in await self.read("batches", key, low, high, run):
            _, first, last, number, final, _, data = row
            is_named = not number or (isinstance(run_id, str) and tables.alias_in(key, run_id) == alias)
            if not (tables.is_sound(row) and is_named):
                raise await self.absence(key, f"the events from {first}")
            batches.append(Batch(key, first, last, number, run_id or "", final, data))
        return batches

    async def batches_of_run(self, key: int, record: stored.RunRecord, until: int) -> AsyncIterator[Batch]:
        """The run's batches that begin no later than the sequence `until`, which the session has reached."""
        cursor, until = record.first_sequence - 1, min(until, record.last_sequence or until)
        while cursor < until:
            batches, reached = await self.batches(key, cursor, record.number, until)
            if reached == cursor:
                raise await self.absence(key, f"the events after {cursor}")
            cursor = reached
            for batch in batches:
                yield batch
            # SQLite's short reads never yield, so a long run would block the loop.
            await asyncio.sleep(0)

    async def accepted(self, key: int, record: stored.RunRecord) -> pb.RunAccepted:
        first = record.first_sequence
        for batch in await self._batches_between(key, first, first, record.number):
            return batch.events().events[0].run_accepted
        raise await self.absence(key, f"the input of run {record.run.run_id!r}")

    async def transcript(self, key: int, record: stored.RunRecord, until: int, keep: Keep) -> Transcript:
        """Folds the events of a run that has not ended. `keep` gets each message that they settle."""
        transcript = Transcript(record, keep)
        async for batch in self.batches_of_run(key, record, until):
            for event in batch.events().events[: until + 1 - batch.first]:
                transcript.apply(event)
        return transcript

    async def stored_so_far(self, key: int, number: int) -> tuple[set[int], int]:
        """The positions of an active run's stored messages, and the position of its next private record."""
        positions, after = set[int](), LOWEST
        while rows := await self.read("message_positions", key, number, after):
            if not all(map(tables.has_sound_columns, rows)):
                raise Damaged(tables.MESSAGES.noun)
            positions.update(row[2] for row in rows)
            after = rows[-1][2]
            await asyncio.sleep(0)
        ((next_record,),) = await self.read("next_record", key, number)
        return positions, next_record

    # State, artifacts and blobs

    async def values(self, address: Address) -> tuple[dict[str, str], dict[str, bytes]]:
        """The state as JSON text by key, and the current Artifact by name. Shared ones are included."""
        rows = await self.read("current_writes", *address.scopes, *address.scope_aliases)
        current = {(address.scopes.index(write.scope), write.key): write.value for write in _writes(rows)}
        state, artifacts = {}, {}
        for (_, key), value in sorted(current.items(), key=lambda entry: entry[0][::-1]):
            if value is not None and key.startswith(STATE):
                state[key[1:].decode()] = value.decode()
            elif value is not None:
                artifacts[key[1:].decode()] = value
        return state, artifacts

    async def versions(self, address: Address, name: str) -> list[bytes]:
        """Each Artifact of that name since it was last deleted, oldest first."""
        scope, key = address.scope_of(name, True), ARTIFACT + name.encode()
        rows = await self.read("live_writes", scope, key, tables.alias(scope), tables.alias(key))
        return list(takewhile(bool, (write.value or b"" for write in reversed(_writes(rows)))))[::-1]

    async def artifacts(self, address: Address, counts: Callable[[int, bool], bool]) -> list[pb.Blob]:
        """The session's own artifacts, from the runs for which `counts(run, is_live)` holds."""
        latest: dict[bytes, tuple[int, pb.Blob | None]] = {}
        query, after = ("artifact_writes", address.key, address.scopes[0], STATE), (LOWEST, LOWEST)
        while rows := await self.read(*query, *after, long=True):
            for write in _writes(rows):
                if counts(write.run, bool(write.live)) and write.id > latest.get(write.key, (0,))[0]:
                    blob = stored.Artifact.FromString(write.value).blob if write.value else None
                    latest[write.key] = write.id, blob
            after = rows[-1][5], rows[-1][0]
        return [blob for _, blob in latest.values() if blob]

    async def blob_size(self, address: Address, blob_id: str) -> int:
        """Refuses a blob that the session may not read, or that was never finished."""
        scopes = address.scopes[:2]
        rows = await self.read(
            "blob_links", blob_id, *scopes, *(tables.alias(scope, blob_id) for scope in scopes)
        )
        for _, _, _, _, size, _, _ in [tables.BLOB_LINKS.check(row) for row in rows]:
            if size != tables.UNFINISHED:
                return int(size)
        raise Refused("BLOB_NOT_FOUND", f"The session has no blob {blob_id!r}")

    async def blob_part(self, key: int, blob_id: str, part: int) -> bytes:
        """For a blob whose size shows that it has this part."""
        for row in await self.read("blob_part", blob_id, part, key, long=True):
            if tables.is_sound(row):
                return bytes(row[-1])
        raise await self.absence(key, f"the blob {blob_id}")

    async def blob(self, address: Address, blob_id: str) -> AsyncIterator[bytes]:
        for part in range(await self.blob_size(address, blob_id) // PART + 1):
            yield await self.blob_part(address.key, blob_id, part)
