"""Opening the ledger, and reading one session from it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count, takewhile
from pathlib import Path
from typing import Any, Self

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused, StartupError
from runcontrol_server.contract.storage import Past
from runcontrol_server.ledger.backends.sqlite import Sqlite
from runcontrol_server.ledger.database import READS, Database, Row
from runcontrol_server.ledger.rows import ARTIFACT, BLOB_PART, REWOUND, STATE, Address, Batch
from runcontrol_server.ledger.writer import Writer
from runcontrol_server.rules.rewind import Move, MovedRun
from runcontrol_server.rules.transcript import Keep, Transcript
from runcontrol_server.stored.v1 import stored_pb2 as stored

_LAST = 2**63 - 1


@dataclass(frozen=True, slots=True)
class StoredSession:
    address: Address
    owner: str | None
    summary: stored.Summary


def record_of(row: Row) -> stored.RunRecord:
    record = stored.RunRecord.FromString(row[0])
    record.run.rewound = row[1] == REWOUND
    return record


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
    def __init__(self, database: Database) -> None:
        self.database = database
        self.writer = Writer(database)

    @classmethod
    async def open(cls, location: str) -> Self:
        if is_postgres(location):
            from runcontrol_server.ledger.backends.postgres import Postgres

            return cls(await Postgres.open(location))
        return cls(Sqlite(Path(location)))

    async def close(self) -> None:
        await self.writer.idle()
        await self.database.close()

    async def read(self, name: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        return await self.database.fetch(READS[name], *parameters, long=long)

    async def read_runs(
        self, name: str, numbers: Iterable[int], *parameters: Any, **words: str
    ) -> Sequence[Row]:
        """For a query that lists runs. The list is padded to a power of two, so that few statements exist."""
        listed = list(numbers)
        listed += [0] * ((1 << (len(listed) - 1).bit_length()) - len(listed))
        marks = ", ".join(f"${len(parameters) + index + 1}" for index in range(len(listed)))
        sql = READS[name].format(numbers=marks, **words)
        return await self.database.fetch(sql, *parameters, *listed, long=len(listed) > 256)

    async def session(self, tenant: str, session_id: str) -> StoredSession | None:
        for key, owner, data, last in await self.read("session", tenant, session_id):
            summary = stored.Summary.FromString(data)
            session = summary.session
            session.last_sequence = last or 0
            return StoredSession(
                Address(key, tenant, session_id, session.agent, session.user_id), owner, summary
            )
        return None

    async def run(self, key: int, which: str | int) -> stored.RunRecord | None:
        """A run by its id or its number."""
        rows = await self.read("run_by_id" if isinstance(which, str) else "run_by_number", key, which)
        return record_of(rows[0]) if rows else None

    async def receipt(self, key: int, name: str) -> bytes | None:
        rows = await self.read("receipt", key, name)
        return rows[0][0] if rows else None

    async def batches(
        self, key: int, after: int, run: int = 0, until: int = _LAST
    ) -> tuple[list[Batch], int]:
        """About a page of batches past `after`, of one run or of all, and the sequence that it reaches."""
        index = await self.read("batch_index", key, after, until)
        if not index:
            return [], after
        size = taken = 0
        while taken < len(index) and size < limits.PAGE:
            size += index[taken][3] if run in (0, index[taken][2]) else 0
            taken += 1
        rows = await self.read("batches", key, index[0][0], index[taken - 1][0], run)
        return [Batch(key, *row) for row in rows], index[taken - 1][1]

    async def batches_of_run(self, key: int, record: stored.RunRecord, until: int) -> AsyncIterator[Batch]:
        """The run's batches that begin no later than the sequence `until`."""
        cursor, reached = -1, record.first_sequence - 1
        while cursor < reached < min(until, record.last_sequence or until):
            cursor = reached
            batches, reached = await self.batches(key, cursor, record.number, until)
            for batch in batches:
                yield batch
            # SQLite's short reads never yield, so a long run would block the loop.
            await asyncio.sleep(0)

    async def accepted(self, key: int, record: stored.RunRecord) -> pb.RunAccepted:
        first = record.first_sequence
        for row in await self.read("batches", key, first, first, record.number):
            return Batch(key, *row).events().events[0].run_accepted
        raise Refused("SESSION_NOT_FOUND", "The session was deleted")

    async def transcript(self, key: int, record: stored.RunRecord, until: int, keep: Keep) -> Transcript:
        """Folds the events of a run that has not ended. `keep` gets each message that they settle."""
        transcript = Transcript(record, keep)
        async for batch in self.batches_of_run(key, record, until):
            for event in batch.events().events[: until + 1 - batch.first]:
                transcript.apply(event)
        return transcript

    async def stored_so_far(self, key: int, number: int) -> tuple[set[int], int]:
        """The positions of an active run's stored messages, and the position of its next private record."""
        messages = await self.read("message_positions", key, number)
        ((next_record,),) = await self.read("next_record", key, number)
        return {position for (position,) in messages}, next_record

    async def lineage(self, key: int, head: int, low: int, high: int) -> list[int]:
        """The numbers of the runs that lead to run `head`, at depths `low` to `high`."""
        return [
            number for _, number in await self.read("lineage", key, head, low, high, long=high - low > 1000)
        ]

    async def past(self, key: int, head: int, low: int, high: int) -> list[Past]:
        numbers = await self.lineage(key, head, low, high)
        runs = {row[0]: Past(row[1], [], []) for row in await self.read_runs("records_of_runs", numbers, key)}
        for number, data in await self.read_runs("messages_of_runs", numbers, key):
            runs[number].messages.append(data)
        for number, data in await self.read_runs("private_records_of_runs", numbers, key):
            runs[number].records.append(data)
        return [runs[number] for number in numbers]

    async def values(self, address: Address) -> tuple[dict[str, str], dict[str, bytes]]:
        """The state as JSON text by key, and the current Artifact by name. Shared ones are included."""
        state, artifacts = {}, {}
        for key, value in await self.read("current_values", *address.scopes):
            if value is not None and key.startswith(STATE):
                state[key[1:].decode()] = value.decode()
            elif value is not None:
                artifacts[key[1:].decode()] = value
        return state, artifacts

    async def versions(self, address: Address, name: str) -> list[bytes]:
        """Each Artifact of that name since it was last deleted, oldest first."""
        rows = await self.read("live_writes", address.scope_of(name, True), ARTIFACT + name.encode())
        return list(takewhile(bool, (row[0] for row in rows)))[::-1]

    async def blob(self, address: Address, blob_id: str) -> AsyncIterator[bytes]:
        for part in count():
            rows = await self.read("blob_part", *address.scopes[:2], blob_id, part, long=True)
            if not rows:
                raise Refused("BLOB_NOT_FOUND", f"The session has no blob {blob_id!r}")
            yield rows[0][0]
            if len(rows[0][0]) < BLOB_PART:
                return

    async def plan_move(self, address: Address, head: stored.RunRecord | None, depth: int) -> Move:
        """What it takes to make `head` the head of a conversation that is now `depth` runs long."""
        key = address.key
        restored = (
            await self.read("rewound_branch", key, head.number, STATE) if head and head.run.rewound else []
        )
        kept = restored[0][0] - 1 if restored else head.depth if head else 0
        undone = await self.read("conversation_after", key, kept, STATE, long=depth - kept > 256)
        move = Move(
            head, [MovedRun(*row[:3]) for row in undone], [MovedRun(row[1], row[2], b"") for row in restored]
        )
        if any(row[3] for row in (*undone, *restored)):
            live = {moved.number: False for moved in move.undone} | {
                moved.number: True for moved in move.restored
            }
            move.artifacts = await self.artifacts(address, live.get)
        return move

    async def artifacts(self, address: Address, counts: Callable[[int, bool], bool]) -> list[pb.Blob]:
        """The session's own artifacts, from the runs for which `counts(run, is_live)` holds."""
        rows = await self.read("artifact_writes", address.key, address.scopes[0], STATE, long=True)
        latest = {key: value for run, is_live, key, value in rows if counts(run, is_live)}
        return [stored.Artifact.FromString(value).blob for value in latest.values() if value]
