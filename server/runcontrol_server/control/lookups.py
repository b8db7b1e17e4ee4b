"""Answers a worker's questions about what the ledger holds."""

import msgspec

from runcontrol_server.contract import memory, storage
from runcontrol_server.contract.reports import Question
from runcontrol_server.ledger import history
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address


async def look_up(ledger: Ledger, address: Address, question: Question) -> bytes:
    match question:
        case storage.ReadPast():
            return msgspec.msgpack.encode(await history.past(ledger, address.key, question))
        case storage.ReadVersions():
            return msgspec.msgpack.encode(await ledger.versions(address, question.name))
        case storage.ReadBlob():
            await ledger.blob_size(address, question.blob_id)
            return await ledger.blob_part(address.key, question.blob_id, question.part)
        case memory.ReadMemories():
            return msgspec.msgpack.encode(await ledger.memories.read(address.tenant, question))
        case memory.ScanMemories():
            return msgspec.msgpack.encode(await ledger.memories.scan(address.tenant, question))
        case storage.AwaitStored():
            return b""
    raise AssertionError(f"{type(question).__name__} is not a question about the ledger")
