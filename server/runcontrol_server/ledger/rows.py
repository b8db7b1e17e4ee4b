"""How a session's change is laid out in the tables."""

import random
import time
import zlib
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import msgspec
from google.protobuf.timestamp_pb2 import Timestamp

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.ledger import tables
from runcontrol_server.ledger.database import Row
from runcontrol_server.ledger.tables import ROW_OVERHEAD, Counts, sealed
from runcontrol_server.ledger.writer import Transaction
from runcontrol_server.rules.change import Change, is_users
from runcontrol_server.stored.v1 import stored_pb2 as stored

_last_key = 0


def key_at(nanoseconds: int) -> int:
    """The lowest key that is made at that time."""
    return nanoseconds // 1000 << 10


def new_key() -> int:
    """A number that grows with time, and that another replica is most unlikely to pick."""
    global _last_key
    _last_key = max(_last_key + 1, key_at(time.time_ns()) | random.getrandbits(10))
    return _last_key


def place_in_time(when: Timestamp, number: int) -> int:
    """Orders rows by a time, or is 0 if that is unset. `number` tells those of one microsecond apart."""
    return key_at(when.ToNanoseconds()) | number % 1024 if when.seconds else 0


def imported_write_id(nanoseconds: int) -> int:
    """The id orders a key's writes. An imported one's is negative, so those that are made here come later."""
    return min(key_at(max(nanoseconds, 0)) - 2**62, -(2**32))


def time_of_imported_write(write_id: int) -> int:
    return (write_id + 2**62 >> 10) * 1000


def session_name(tenant: str, session_id: str) -> str:
    return f"session {session_id!r}" + (f" of tenant {tenant!r}" if tenant else "")


def topic(tenant: str, session_id: str) -> str:
    """Names a session in notices. Two sessions may share one, at the cost of a needless read."""
    return f"{zlib.crc32(f'{tenant}/{session_id}'.encode()):x}"


@dataclass(frozen=True)
class Address:
    """Where a session's rows are."""

    key: int
    tenant: str
    session_id: str
    agent: str
    user_id: str

    def __str__(self) -> str:
        return session_name(self.tenant, self.session_id)

    @cached_property
    def topic(self) -> str:
        return topic(self.tenant, self.session_id)

    @cached_property
    def scopes(self) -> tuple[str, str, str]:
        """The session's own scope, its user's and its agent's. Without a user, the second stays empty."""
        shared = (self.tenant, self.agent, self.user_id), (self.tenant, self.agent)
        user, agent = (msgspec.json.encode(names).decode() for names in shared)
        return str(self.key), user, agent

    @cached_property
    def scope_aliases(self) -> list[int]:
        return [tables.alias(scope) for scope in self.scopes]

    def scope_of(self, key: str, artifact: bool) -> str:
        if is_users(self.user_id, key):
            return self.scopes[1]
        return self.scopes[2 if key.startswith("app:") and not artifact else 0]


class Batch(msgspec.Struct, frozen=True, gc=False):
    """Stored events of one run. `data` is a StartRunResponse with only its events."""

    session: int
    first: int
    last: int
    run: int
    run_id: str
    final: bool
    data: bytes

    def events(self) -> api.StartRunResponse:
        return api.StartRunResponse.FromString(self.data)

    def row(self) -> Row:
        return sealed(self.session, self.first, self.last, self.run, int(self.final), data=self.data)


def batches_of(address: Address, change: Change) -> list[Batch]:
    return [
        Batch(
            address.key, segment.first, segment.first + len(segment.body.events) - 1,
            segment.run, segment.run_id, segment.final, segment.body.SerializeToString(),
        )
        for segment in change.segments
    ]  # fmt: skip


def run_row(address: Address, record: stored.RunRecord, effects: bytes, counts: Counts) -> Row:
    columns = (
        address.key, record.number, record.run.run_id, record.previous, record.depth, record.run.status,
        address.tenant, address.agent, address.user_id,
    )  # fmt: skip
    place = tables.IN_CONVERSATION if record.depth else tables.NEVER_STARTED
    ended = place_in_time(record.run.end_time, address.key + record.number)
    return tables.run_row(counts, place, new_key(), columns, ended, record.SerializeToString(), effects)


def label_rows(key: int, record: stored.RunRecord) -> list[Row]:
    return [tables.label_row(key, record.number, *label) for label in record.run.labels.items()]


def session_row(address: Address, summary: stored.Summary) -> Row:
    names = address.tenant, address.session_id, address.agent, address.user_id
    sequence = summary.session.last_sequence
    waiting = place_in_time(summary.session.wait_time, address.key)
    return tables.session_row(address.key, *names, new_key(), sequence, waiting, summary.SerializeToString())


def transaction_of(
    address: Address,
    summary: stored.Summary,
    owner: str | None,
    new: bool,
    change: Change,
    batches: list[Batch],
) -> Transaction:
    key = address.key
    rows: dict[str, list[Row]] = {"insert_batch": [batch.row() for batch in batches]}
    counts = _add_contents(rows, address, change)
    _add_memories(rows, address, change)
    initial_writes = counts.pop(0).writes if 0 in counts else 0
    if new:
        rows["insert_session"] = [(owner, initial_writes, *session_row(address, summary))]
    elif change.summary_changed:
        rows["update_session"] = [(key, owner, *session_row(address, summary)[-5:])]
    if change.runs:
        effects = {ending.record.number: ending.effects.SerializeToString() for ending in change.endings}
        rows["put_run"] = [
            run_row(address, record, effects.get(number, b""), counts.pop(number, Counts()))
            for number, record in change.runs.items()
        ]
        rows["insert_label"] = [row for record in change.accepted for row in label_rows(key, record)]
        rows["insert_caller"] = [(key, *caller) for caller in change.callers]
        rows["delete_callers"] = [(key, ending.record.number) for ending in change.endings]
    if counts:
        rows["count_rows"] = [(key, run, *msgspec.structs.astuple(added)) for run, added in counts.items()]
    if change.moves:
        spans = _spans(change.moves)
        rows["move_runs"] = [
            (key, low, high, tables.IN_CONVERSATION if live else tables.REWOUND) for low, high, live in spans
        ]
        rows["move_writes"] = [(key, low, high, int(live)) for low, high, live in spans]
    if change.receipts:
        rows["insert_receipt"] = [tables.receipt_row(key, *receipt) for receipt in change.receipts]
    size = change.size + 4 * ROW_OVERHEAD * len(change.moves)
    return Transaction(rows, size, [address.topic] if batches else [])


def _add_contents(rows: dict[str, list[Row]], address: Address, change: Change) -> dict[int, Counts]:
    """Adds the rows that runs count, and gives those counts by run."""
    key, counts = address.key, defaultdict[int, Counts](Counts)

    def add(statement: str, run: int, row: Row, data: bytes | None) -> Counts:
        rows.setdefault(statement, []).append(row)
        counts[run].size += len(data or b"") + ROW_OVERHEAD
        return counts[run]

    for run, depth, position, data in change.messages:
        add("insert_message", run, sealed(key, run, position, depth, data=data), data).messages += 1
    for run, position, part in change.records:
        row: Row = sealed(key, run, position, part.series, int(part.last), data=part.data)
        add("insert_record", run, row, part.data).records += 1
    # It spares the search for a free id when one event has set many keys.
    taken = defaultdict[int, int](int)
    for write in change.writes:
        name = (tables.ARTIFACT if write.artifact else tables.STATE) + write.key.encode()
        scope = address.scope_of(write.key, write.artifact)
        row = tables.write_row(key, write.run, scope, name, write.blob_id, write.value)
        statement = "insert_write"
        if write.imported_time is not None and scope != address.scopes[0]:
            first = imported_write_id(write.imported_time)
            statement, row = "insert_imported_write", (*row, first + taken[first])
            taken[first] += 1
        add(statement, write.run, row, write.value).writes += 1
    for link in change.blob_links:
        size = tables.UNFINISHED if link.size is None else link.size
        scope = address.scope_of(link.artifact_name, True)
        row = tables.blob_link_row(key, link.run, link.blob_id, scope, size)
        add("put_blob_link", link.run, row, None).blobs += link.size is not None
    if change.blob_parts:
        rows["insert_blob"] = [sealed(blob_id, part, data=data) for blob_id, part, data in change.blob_parts]
    return counts


def _add_memories(rows: dict[str, list[Row]], address: Address, change: Change) -> None:
    for run, put in change.memories:
        scope = tables.memory_scope(address.tenant, put.space)
        for entry in put.entries:
            vectors_key = new_key() if entry.vectors else 0
            row = tables.memory_row(address.key, run, scope, entry, vectors_key)
            rows.setdefault("insert_memory", []).append(row)
            if vectors_key:
                row = sealed(address.key, vectors_key, data=entry.vectors)
                rows.setdefault("insert_memory_vectors", []).append(row)
    for refresh in change.refreshes:
        scope = tables.memory_scope(address.tenant, refresh.space)
        rows.setdefault("refresh_memory", []).extend((scope, *expiry) for expiry in refresh.expiries)


def _spans(moves: list[tuple[int, bool]]) -> list[tuple[int, int, bool]]:
    """Runs with consecutive numbers move with one statement."""
    spans = []
    for (_, live), group in groupby(enumerate(moves), lambda entry: (entry[1][0] - entry[0], entry[1][1])):
        numbers = [number for _, (number, _) in group]
        spans.append((numbers[0], numbers[-1], live))
    return spans


def deletion_of(address: Address, last_sequence: int | None) -> Transaction:
    """Takes the session away, and leaves its rows for an `Eraser`.

    It conflicts with any event after `last_sequence`, which is None for a session too damaged to have more.
    """
    key = address.key
    rows: dict[str, list[Row]] = {"delete_session": [(key,)], "insert_erasure": [tables.erasure_row(key)]}
    if last_sequence is not None:
        rows["insert_batch"] = [Batch(key, last_sequence + 1, last_sequence + 1, 0, "", False, b"").row()]
    return Transaction(rows, 0, [address.topic])
