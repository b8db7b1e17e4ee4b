"""A run's artifacts."""

import threading
import time
from typing import Any
from uuid import uuid4

import msgspec

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.agent.host import Host
from runcontrol_server.agent.values import Artifact, LimitExceeded, within
from runcontrol_server.contract import jsontext, limits
from runcontrol_server.contract.reports import SetArtifact
from runcontrol_server.contract.storage import (
    PART,
    AwaitStored,
    PutBlob,
    ReadBlob,
    ReadVersions,
    Record,
    parts,
)
from runcontrol_server.contract.unicode import printable
from runcontrol_server.stored.v1 import stored_pb2 as stored

_PARTS_IN_FLIGHT = 4


def put_blob(host: Host, data: bytes, media_type: str, artifact_name: str = "") -> pb.Blob:
    within(limits.BLOB, len(data), "A blob")
    within(limits.MEDIA_TYPE, len(media_type.encode()), "A media type")
    blob = pb.Blob(blob_id=uuid4().hex, name=artifact_name, media_type=media_type, size=len(data))
    for part, piece in enumerate(parts(data)):
        _send_part(host, part, PutBlob(blob.blob_id, part, piece, artifact_name))
    return blob


def put_record(host: Host, data: bytes) -> None:
    within(limits.BLOB, len(data), "A record")
    series = uuid4().int >> 65 if len(data) >= PART else 0
    for part, piece in enumerate(parts(data)):
        _send_part(host, part, Record(piece, series, last=len(piece) < PART))


def _send_part(host: Host, part: int, report: PutBlob | Record) -> None:
    """Waits for the ledger now and then. Parts that piled up would make one long commit for every session."""
    if part and part % _PARTS_IN_FLIGHT == 0:
        host.ask_blocking(AwaitStored)
    host.send(report, len(report.data))


async def read_blob(host: Host, blob_id: str) -> bytes:
    pieces: list[bytes] = []
    while not pieces or len(pieces[-1]) == PART:
        piece = await host.ask(lambda id: ReadBlob(id, printable(blob_id), len(pieces)))
        if piece is None:
            raise LookupError(f"the session has no blob {blob_id!r}")
        pieces.append(piece)
    return b"".join(pieces)


class Artifacts:
    """Named, versioned files. A name that starts with `user:` is shared by the user's sessions."""

    def __init__(self, host: Host, latest: dict[str, bytes]) -> None:
        self._host = host
        self._latest = latest
        self._numbering = threading.Lock()

    def names(self) -> list[str]:
        return sorted(self._latest)

    def latest(self, name: str) -> Artifact | None:
        return Artifact.of(self._latest[name]) if name in self._latest else None

    def save(
        self, name: str, data: bytes, media_type: str = "application/octet-stream", metadata: Any = None
    ) -> Artifact:
        if not name:
            raise ValueError("an artifact needs a name")
        within(limits.ID, len(name.encode()), "An artifact's name")
        if name not in self._latest and len(self._latest) >= limits.ARTIFACTS:
            raise LimitExceeded(f"A session holds at most {limits.ARTIFACTS} artifacts")
        metadata_json = "" if metadata is None else jsontext.dumps(metadata)
        within(limits.ARTIFACT_METADATA, len(metadata_json), "An artifact's metadata")
        blob = put_blob(self._host, bytes(data), media_type, name)
        with self._numbering:
            previous = self.latest(name)
            artifact = self._latest[name] = stored.Artifact(
                blob=blob,
                version=previous.version + 1 if previous else 0,
                metadata_json=metadata_json,
                create_time=time.time(),
            ).SerializeToString()
            self._host.send(SetArtifact(name, artifact))
        return Artifact.of(artifact)

    def delete(self, name: str) -> None:
        """Removes every version. A rewind brings them back."""
        if self._latest.pop(name, None):
            self._host.send(SetArtifact(name, None))

    async def versions(self, name: str) -> list[Artifact]:
        """Oldest first."""
        answer = await self._host.ask(lambda id: ReadVersions(id, printable(name)))
        return [Artifact.of(data) for data in msgspec.msgpack.decode(answer)] if answer else []

    async def load(self, name: str, version: int | None = None) -> bytes | None:
        artifact = self.latest(name)
        if artifact and version not in (None, artifact.version):
            artifact = next((old for old in await self.versions(name) if old.version == version), None)
        return await read_blob(self._host, artifact.blob.id) if artifact else None
