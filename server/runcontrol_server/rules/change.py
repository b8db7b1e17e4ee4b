"""What the rules have decided and the ledger has yet to store. One change is one transaction."""

from dataclasses import dataclass, field
from uuid import uuid4

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract import memory, storage
from runcontrol_server.stored.v1 import stored_pb2 as stored


@dataclass(slots=True)
class Segment:
    """Consecutive events of one run, or with `run` 0 of the session itself."""

    run: int
    run_id: str
    first: int
    # Only `events` is set, so its bytes are also a valid tail of a WatchResponse.
    body: api.StartRunResponse = field(default_factory=api.StartRunResponse)
    size: int = 0
    final: bool = False


def is_users(user_id: str, key: str) -> bool:
    """Whether a user's sessions share the key. Those with no user must not see each other's values."""
    return bool(user_id) and key.startswith("user:")


@dataclass(frozen=True, slots=True)
class Write:
    """A new value for a state key or an artifact's name. None removes it."""

    run: int
    artifact: bool
    key: str
    value: bytes | None
    blob_id: str = ""
    # For an imported value: when it was written, in nanoseconds. That orders it among other sessions' values.
    imported_time: int | None = None


@dataclass(frozen=True, slots=True)
class BlobLink:
    """Makes a blob a run's. It has no size while parts of it are still to come."""

    run: int
    blob_id: str
    size: int | None
    artifact_name: str = ""


@dataclass(frozen=True, slots=True)
class Ending:
    record: stored.RunRecord
    effects: stored.Effects


@dataclass(slots=True)
class Change:
    segments: list[Segment] = field(default_factory=list)
    size: int = 0
    summary_changed: bool = False
    # In the order of their last change, so that one run ends before the next one starts.
    runs: dict[int, stored.RunRecord] = field(default_factory=dict)
    accepted: list[stored.RunRecord] = field(default_factory=list)
    endings: list[Ending] = field(default_factory=list)
    # Runs that leave the conversation (False) or come back to it (True).
    moves: list[tuple[int, bool]] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    # Each is a run's number and depth, a position in that run and a Message.
    messages: list[tuple[int, int, int, bytes]] = field(default_factory=list)
    # Each is a run's number, a position in that run and a record or a part of one.
    records: list[tuple[int, int, storage.Record]] = field(default_factory=list)
    blob_links: list[BlobLink] = field(default_factory=list)
    # Each is a blob's id, the number of a part and its data.
    blob_parts: list[tuple[str, int, bytes]] = field(default_factory=list)
    # Each is a run's number and what it writes.
    memories: list[tuple[int, memory.PutMemories]] = field(default_factory=list)
    refreshes: list[memory.RefreshMemories] = field(default_factory=list)
    receipts: list[tuple[str, bytes]] = field(default_factory=list)
    # Runs whose caller is attached to the named replica.
    callers: list[tuple[int, str]] = field(default_factory=list)

    def add_blob(self, run: int, name: str, media_type: str, data: bytes, artifact_name: str = "") -> pb.Blob:
        blob = pb.Blob(blob_id=uuid4().hex, name=name, media_type=media_type, size=len(data))
        for part, piece in enumerate(storage.parts(data)):
            self.put_blob(run, storage.PutBlob(blob.blob_id, part, piece, artifact_name))
        return blob

    def link_blob(self, run: int, blob: pb.Blob) -> pb.Blob:
        """Gives a run another run's blob, so that a fork has it even without that run."""
        self.blob_links.append(BlobLink(run, blob.blob_id, blob.size))
        return blob

    def add_message(self, record: stored.RunRecord, position: int, data: bytes) -> None:
        self.messages.append((record.number, record.depth, position, data))

    def add_record(self, run: int, position: int, report: storage.Record) -> None:
        self.records.append((run, position, report))
        self.size += len(report.data) + 1

    def put_blob(self, run: int, report: storage.PutBlob) -> None:
        is_last = len(report.data) < storage.PART
        if is_last or report.part == 0:
            size = report.part * storage.PART + len(report.data) if is_last else None
            self.blob_links.append(BlobLink(run, report.blob_id, size, report.artifact_name))
        self.blob_parts.append((report.blob_id, report.part, report.data))
        self.size += len(report.data) + 1

    def put_memories(self, run: int, report: memory.PutMemories) -> None:
        self.memories.append((run, report))
        self.size += sum(entry.size + memory.ROW_COST for entry in report.entries)

    def refresh_memories(self, report: memory.RefreshMemories) -> None:
        self.refreshes.append(report)
        self.size += memory.ROW_COST * len(report.expiries)

    def __bool__(self) -> bool:
        return bool(self.size or self.summary_changed or self.receipts or self.runs or self.messages)
