"""The rows of each table, and how a reader knows that they are as they were written.

A row ends with the columns that its checksum covers, the checksum, and its data if it has any. The checksum's
upper half is of those columns alone, so that an index of rows can be checked without reading their data.

Damage to a column that a row is looked up by would hide the row. So a row that may or may not exist is also
looked up by an alias, a number worked out from the same names, and a run's row counts the rows that are its.
"""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any
from zlib import crc32

import msgspec

from runcontrol_server.contract.memory import Entry
from runcontrol_server.ledger.database import Damaged, Row

NEVER_STARTED, IN_CONVERSATION, REWOUND = 0, 1, 2
ARTIFACT, STATE = b"a", b"s"
# What a row is taken to cost beyond its data.
ROW_OVERHEAD = 256
UNFINISHED = -1

_encode = msgspec.msgpack.Encoder().encode


def checksum(columns: Row, data: bytes | None = None) -> int:
    of_columns = crc32(_encode(columns))
    return of_columns >> 1 << 32 | crc32(data or b"", of_columns)


def sealed(*columns: Any, data: bytes | None) -> tuple[Any, ...]:
    return *columns, checksum(columns, data), data


def bare(*columns: Any) -> tuple[Any, ...]:
    """A row that has no data."""
    return *columns, checksum(columns)


def is_sound(row: Row) -> bool:
    """For columns, their checksum and data."""
    *columns, stored, data = row
    return isinstance(data, bytes | None) and checksum(columns, data) == stored


def has_sound_columns(row: Row) -> bool:
    """For columns and their checksum, where the data was not read."""
    *columns, stored = row
    return isinstance(stored, int) and checksum(columns) >> 32 == stored >> 32


def is_sound_without_data(row: Row) -> bool:
    return is_sound((*row, None))


def alias(*names: str | bytes) -> int:
    """It is positive."""
    return int.from_bytes(blake2b(_encode(names), digest_size=8).digest()) >> 1 | 1


def alias_in(session: int, name: str) -> int:
    """It is near the session's key, so that new rows are next to each other in the index."""
    return session + crc32(name.encode())


# Sessions


def session_row(
    key: int,
    tenant: str,
    session_id: str,
    agent: str,
    user_id: str,
    updated: int,
    sequence: int,
    waiting: int,
    data: bytes,
) -> tuple[Any, ...]:
    """All but its first three columns."""
    names = tenant, session_id, agent, user_id
    return sealed(key, *names, alias(tenant, session_id), updated, sequence, waiting, data=data)


# Runs


class Counts(msgspec.Struct, gc=False):
    messages: int = 0
    records: int = 0
    writes: int = 0
    blobs: int = 0
    size: int = 0


class RunColumns(msgspec.Struct, gc=False):
    """A row of `runs` without its record and effects."""

    message_count: int
    record_count: int
    write_count: int
    blob_count: int
    size: int
    place: int
    created: int
    place_checksum: int
    effects_checksum: int
    session: int
    number: int
    run_id: str
    previous: int
    depth: int
    status: int
    tenant: str
    agent: str
    user_id: str
    alias: int
    ended: int
    checksum: int


def run_row(
    counts: Counts, place: int, created: int, columns: Row, ended: int, record: bytes, effects: bytes
) -> Row:
    """`columns` are those from `session` to `user_id`."""
    session, number, run_id = columns[:3]
    return (
        *msgspec.structs.astuple(counts), place, created, place + created,
        checksum((session, number), effects),
        *sealed(*columns, alias_in(session, run_id), ended, data=record), effects,
    )  # fmt: skip


def is_sound_run(row: Row) -> bool:
    """For a run's columns, which its record may follow."""
    place, created, place_checksum = row[5:8]
    if not (isinstance(place, int) and isinstance(created, int) and place + created == place_checksum):
        return False
    return is_sound(row[9:]) if len(row) > len(RunColumns.__struct_fields__) else has_sound_columns(row[9:])


def are_sound_effects(session: int, number: int, stored: int, effects: bytes) -> bool:
    return is_sound((session, number, stored, effects))


# What belongs to a run


def write_row(
    session: int, run: int, scope: str, key: bytes, blob_id: str, value: bytes | None
) -> tuple[Any, ...]:
    """All but its first three columns, for a live write."""
    return alias(scope), *sealed(session, run, scope, key, alias(key), blob_id, data=value)


class StoredWrite(msgspec.Struct, gc=False):
    id: int
    id_alias: int
    live: int
    scope_alias: int
    session: int
    run: int
    scope: str
    key: bytes
    key_alias: int
    blob_id: str
    checksum: int
    value: bytes | None


def is_sound_write(row: Row) -> bool:
    write_id, id_alias, live, scope_alias, _, _, scope = row[:7]
    signed = {1: alias(scope), 0: -alias(scope)}.get(live)
    return write_id == id_alias and scope_alias == signed and is_sound(row[4:])


def memory_scope(tenant: str, space: str) -> str:
    return msgspec.json.encode((tenant, space)).decode()


def memory_row(session: int, run: int, scope: str, entry: Entry, vectors_key: int) -> Row:
    """All but its first three columns."""
    name, size = alias(scope, entry.namespace, entry.key), entry.size + ROW_OVERHEAD
    # A scan gives the namespace in hexadecimal.
    scan_size = size - len(entry.vectors) - len(entry.extra) + len(entry.namespace)
    return entry.expires, *sealed(
        session, run, name, name, scope, entry.namespace, entry.key, entry.created, entry.updated,
        entry.lifetime, size, scan_size, vectors_key, entry.sketches, entry.words, entry.value,
        data=entry.extra,
    )  # fmt: skip


class StoredMemory(msgspec.Struct, gc=False):
    id: int
    number: int
    expires: int
    expires_copy: int
    session: int
    run: int
    alias: int
    alias_copy: int
    scope: str
    namespace: bytes
    key: bytes
    created: int
    updated: int
    lifetime: int
    size: int
    scan_size: int
    vectors_key: int
    sketches: str
    words: str
    value: str
    checksum: int
    extra: bytes


def is_sound_memory(row: Row) -> bool:
    write_id, number, expires, expires_copy = row[:4]
    return (write_id, expires) == (number, expires_copy) and is_sound(row[4:])


def blob_link_row(session: int, run: int, blob_id: str, scope: str, size: int) -> Row:
    return sealed(session, run, blob_id, scope, size, alias(scope, blob_id), data=None)[:-1]


def receipt_row(session: int, name: str, data: bytes) -> Row:
    return sealed(session, name, alias_in(session, name), data=data)


def label_row(session: int, run: int, name: str, value: str) -> Row:
    """All but its first column."""
    return sealed(session, run, name, value, data=None)[:-1]


def erasure_row(session: int, forker: str = "") -> Row:
    return forker, int(bool(forker)), session, checksum((session,))


@dataclass(frozen=True)
class RunTable:
    """A table whose rows belong to a run, which counts them."""

    name: str
    # One of its rows, in a message.
    noun: str
    # The column that orders a run's rows, its index in a row, and a value before its first.
    order: str
    order_index: int
    start: int | str
    # The SQL for the size of a row's data.
    size: str
    run_index: int = 1

    def check(self, row: Row) -> Row:
        if not CHECKS[self.name](row):
            raise Damaged(self.noun)
        return row


LOWEST = -(2**63)
MESSAGES = RunTable("messages", "a message", "position", 2, LOWEST, "length(data)")
RECORDS = RunTable("records", "a private record", "position", 2, LOWEST, "length(data)")
WRITES = RunTable("writes", "a write of state", "id", 0, LOWEST, "coalesce(length(value), 0)", run_index=5)
BLOB_LINKS = RunTable("blob_links", "a link to a blob", "blob_id", 2, "", "0")

# Whether a whole row is sound, by its table.
CHECKS: dict[str, Callable[[Row], bool]] = {
    "sessions": lambda row: row[0] in (0, 1) and is_sound(row[3:]),
    "batches": is_sound,
    "runs": lambda row: is_sound_run(row[:-1]) and are_sound_effects(row[9], row[10], row[8], row[-1]),
    "labels": lambda row: is_sound_without_data(row[1:]),
    "messages": is_sound,
    "records": is_sound,
    "writes": is_sound_write,
    "memories": is_sound_memory,
    "memory_vectors": is_sound,
    "blobs": is_sound,
    "blob_links": is_sound_without_data,
    "receipts": is_sound,
    "endings": lambda row: is_sound(row[1:]),
    "ending_rounds": is_sound_without_data,
    "webhook": lambda row: is_sound_without_data(row[2:]),
    "deliveries": is_sound_without_data,
    "search_documents": lambda row: isinstance(row[-1], str) and is_sound((*row[:-1], row[-1].encode())),
    "erasures": lambda row: is_sound_without_data(row[2:]),
}
