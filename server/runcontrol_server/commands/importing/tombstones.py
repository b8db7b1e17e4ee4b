"""Remembers which sessions have been imported, so that one that is then erased here does not come back.

Each has a write that belongs to no session, under a digest of its name. No agent can read the scope.
"""

from hashlib import blake2b

import msgspec

from runcontrol_server.commands.importing.shared import NO_SESSION
from runcontrol_server.ledger import tables
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.writer import Transaction

# The scopes that sessions share have two or three names.
_SCOPE = '["import-adk"]'


def _key(tenant: str, session_id: str) -> bytes:
    return (
        tables.STATE + blake2b(msgspec.json.encode([tenant, session_id]), digest_size=16).hexdigest().encode()
    )


async def was_imported(ledger: Ledger, tenant: str, session_id: str) -> bool:
    key = _key(tenant, session_id)
    return bool(await ledger.read("live_writes", _SCOPE, key, tables.alias(_SCOPE), tables.alias(key)))


async def mark_imported(ledger: Ledger, tenant: str, session_id: str) -> None:
    if not await was_imported(ledger, tenant, session_id):
        row = tables.write_row(NO_SESSION, 0, _SCOPE, _key(tenant, session_id), "", b"true")
        await ledger.writer.write(Transaction({"insert_write": [row]}))
