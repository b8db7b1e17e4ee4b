"""Answers a worker's questions about what the ledger holds."""

import msgspec

from runcontrol_server.contract import storage
from runcontrol_server.contract.reports import Question
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address


async def look_up(ledger: Ledger, address: Address, question: Question) -> bytes:
    match question:
        case storage.ReadPast():
            return msgspec.msgpack.encode(
                await ledger.past(address.key, question.head, question.low, question.high)
            )
        case storage.ReadVersions():
            return msgspec.msgpack.encode(await ledger.versions(address, question.name))
        case storage.ReadBlob():
            return b"".join([part async for part in ledger.blob(address, question.blob_id)])
    raise AssertionError(f"{type(question).__name__} is not a question about the ledger")
