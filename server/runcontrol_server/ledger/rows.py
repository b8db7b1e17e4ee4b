"""How a session's change is laid out in the tables."""

import random
import time
import zlib
from dataclasses import dataclass
from functools import cached_property

import msgspec

from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import limits
from runcontrol_server.ledger.database import Row
from runcontrol_server.ledger.writer import Transaction
from runcontrol_server.rules.change import Change, is_users
from runcontrol_server.stored.v1 import stored_pb2 as stored

NEVER_STARTED, IN_CONVERSATION, REWOUND = 0, 1, 2
ARTIFACT, STATE = b"a", b"s"
BLOB_PART = limits.MIB

_last_key = 0


def key_at(nanoseconds: int) -> int:
    """The lowest key that is made at that time."""
    return nanoseconds // 1000 << 10


def new_key() -> int:
    """A number that grows with time, and that another replica is most unlikely to pick."""
    global _last_key
    _last_key = max(_last_key + 1, key_at(time.time_ns()) | random.getrandbits(10))
    return _last_key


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


def batches_of(address: Address, change: Change) -> list[Batch]:
    return [
        Batch(
            address.key, segment.first, segment.first + len(segment.body.events) - 1,
            segment.run, segment.run_id, segment.final, segment.body.SerializeToString(),
        )
        for segment in change.segments
    ]  # fmt: skip


def run_row(address: Address, record: stored.RunRecord, effects: bytes) -> Row:
    run = record.run
    return (
        address.key, record.number, run.run_id, record.previous, record.depth,
        IN_CONVERSATION if record.depth else NEVER_STARTED, run.status,
        address.tenant, address.agent, address.user_id, new_key(), record.SerializeToString(), effects,
    )  # fmt: skip


def transaction_of(
    address: Address,
    summary: stored.Summary,
    owner: str | None,
    new: bool,
    change: Change,
    batches: list[Batch],
) -> Transaction:
    key = address.key
    rows: dict[str, list[Row]] = {
        "insert_batch": [
            (key, batch.first, batch.last, batch.run, int(batch.final), batch.data) for batch in batches
        ]
    }
    if new or change.summary_changed:
        values = owner, new_key(), summary.session.last_sequence, summary.SerializeToString()
        if new:
            rows["insert_session"] = [
                (key, address.tenant, address.session_id, address.agent, address.user_id, *values)
            ]
        else:
            rows["update_session"] = [(key, *values)]
    if change.runs:
        effects = {ending.record.number: ending.effects.SerializeToString() for ending in change.endings}
        rows["put_run"] = [
            run_row(address, record, effects.get(number, b"")) for number, record in change.runs.items()
        ]
        rows["insert_label"] = [
            (key, record.number, *label) for record in change.accepted for label in record.run.labels.items()
        ]
        rows["insert_caller"] = [(key, *caller) for caller in change.callers]
        rows["delete_callers"] = [(key, ending.record.number) for ending in change.endings]
    if change.messages:
        rows["insert_message"] = [(key, *message) for message in change.messages]
    if change.moves:
        rows["move_run"] = [(key, run, IN_CONVERSATION if live else REWOUND) for run, live in change.moves]
        rows["move_writes"] = [(key, run, int(live)) for run, live in change.moves]
    if change.writes:
        rows["insert_write"] = [
            (
                address.scope_of(write.key, write.artifact),
                (ARTIFACT if write.artifact else STATE) + write.key.encode(),
                key, write.run, write.blob_id, write.value,
            )
            for write in change.writes
        ]  # fmt: skip
    if change.records:
        rows["insert_record"] = [(key, *record) for record in change.records]
    if change.blobs:
        # The last part is always short, so a reader can tell a whole blob from one deleted under it.
        rows["insert_blob"] = [
            (
                address.scope_of(blob.artifact_name, True), blob.blob_id, part, key, blob.run,
                memoryview(blob.data)[part * BLOB_PART : (part + 1) * BLOB_PART],
            )
            for blob in change.blobs
            for part in range(len(blob.data) // BLOB_PART + 1)
        ]  # fmt: skip
    if change.receipts:
        rows["insert_receipt"] = [(key, *receipt) for receipt in change.receipts]
    return Transaction(rows, change.size + 64 * len(change.moves), [address.topic] if batches else [])


def deletion_of(address: Address, last_sequence: int) -> Transaction:
    key = address.key
    rows: dict[str, list[Row]] = {
        # This empty batch is deleted with the rest. It makes the deletion conflict with a run that another
        # replica has just started.
        "insert_batch": [(key, last_sequence + 1, last_sequence + 1, 0, 0, b"")],
        "delete_session": [(key,)],
        "delete_writes": [(key, address.scopes[0])],
        "delete_blobs": [(key,)],
    }
    # The size is unknown, so it is taken to be large.
    return Transaction(rows, limits.REQUEST, [address.topic])
