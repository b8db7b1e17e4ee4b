"""The `user:` and `app:` state and the `user:` artifacts that ADK's sessions share.

An imported run writes the keys that its events did, so that a rewind takes them back. The ledger orders
those writes by their time, and before all that were made in RunControl. Some values come from no event, so
`settle` finally gives each key ADK's value. What has been set or rewound in RunControl stays as it is.
"""

import random
from collections.abc import AsyncIterator
from hashlib import blake2b

from runcontrol_server.adapters.adk.import_secrets import Scrubber
from runcontrol_server.commands.importing.artifacts import Artifact, Artifacts
from runcontrol_server.commands.importing.reading import same_json, sorted_json, texts
from runcontrol_server.commands.importing.services import SQL
from runcontrol_server.commands.importing.stores import Owner
from runcontrol_server.contract import jsontext
from runcontrol_server.ledger import rows, tables
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.tables import ARTIFACT, LOWEST, STATE, StoredWrite
from runcontrol_server.rules import fields
from runcontrol_server.rules.change import Change, Write
from runcontrol_server.stored.v1 import stored_pb2 as stored

# The key of the session that `settle` writes as. There is none, so its writes last as a deleted session's do.
NO_SESSION = 1


class Shared:
    def __init__(self, ledger: Ledger, tenant: str) -> None:
        self._ledger = ledger
        self._tenant = tenant
        # The id of each shared key's latest rewound write, and a digest of its value.
        self._rewound: dict[tuple[str, bytes], tuple[int, bytes]] | None = None

    async def _current(self, address: Address) -> dict[bytes, StoredWrite]:
        found = await self._ledger.read("current_writes", *address.scopes, *address.scope_aliases)
        writes = sorted((StoredWrite(*tables.WRITES.check(row)) for row in found), key=lambda write: write.id)
        return {bytes(write.key): write for write in writes if write.scope != address.scopes[0]}

    async def settle(self, owner: Owner, artifacts: Artifacts, dry_run: bool) -> AsyncIterator[str]:
        """Gives the keys and names for which RunControl has a value of its own."""
        if owner.user is not None:
            fields.required("its user's id", owner.user)
        address = Address(NO_SESSION, self._tenant, "", owner.app, owner.user or "")
        state = texts(Scrubber().values(owner.state()))
        fields.state("its state", jsontext.join(state))
        files = await artifacts.of(owner.app, owner.user, None) if owner.user else {}
        current, change = await self._current(address) if state or files else {}, Change()
        for key, text in state.items():
            write = current.get(STATE + key.encode())
            if write and _has(write, text):
                continue
            if (write and not _is_imported(write)) or await self._was_rewound(address, key, text, write):
                yield key
            else:
                change.writes.append(Write(0, False, key, text.encode(), imported_time=_time_after(write)))
        if change.writes and not dry_run:
            await self._store(address, change)
        for name, artifact in files.items():
            write = current.get(ARTIFACT + name.encode())
            if write and not _is_imported(write):
                yield name
            elif not dry_run:
                await self._add_versions(address, artifact, write)

    async def _was_rewound(self, address: Address, key: str, text: str, current: StoredWrite | None) -> bool:
        if self._rewound is None:
            self._rewound, after = {}, LOWEST
            while page := await self._ledger.database.fetch(SQL["rewound_shared_writes"], after):
                for write in (StoredWrite(*row) for row in page):
                    if write.key.startswith(STATE) and write.value:
                        self._rewound[write.scope, bytes(write.key)] = write.id, _digest(write.value.decode())
                after = page[-1][0]
        id, digest = self._rewound.get((address.scope_of(key, False), STATE + key.encode()), (0, b""))
        return digest == _digest(text) and id > (current.id if current else LOWEST)

    async def _add_versions(self, address: Address, artifact: Artifact, latest: StoredWrite | None) -> None:
        known = stored.Artifact.FromString(latest.value).version if latest and latest.value else -1
        for version in artifact.versions:
            if version.version > known and (item := await artifact.item(version)).HasField("artifact"):
                change, file = Change(), item.artifact.file
                saved = stored.Artifact(
                    blob=change.add_blob(0, file.name, file.media_type, file.data, file.name),
                    version=version.version,
                    metadata_json=item.artifact.metadata_json,
                    create_time=version.create_time,
                )
                change.writes.append(Write(0, True, file.name, saved.SerializeToString(), saved.blob.blob_id))
                await self._store(address, change)

    async def _store(self, address: Address, change: Change) -> None:
        await self._ledger.writer.write(
            rows.transaction_of(address, stored.Summary(), None, False, change, [])
        )


def _is_imported(write: StoredWrite) -> bool:
    return write.session == NO_SESSION or write.id < 0


def _time_after(write: StoredWrite | None) -> int:
    """For a value that no event has written. It must come before the events of a later import."""
    if write:
        return rows.time_of_imported_write(write.id) + 1000
    # Some time in 1970. If all took the same, the search for a free id would grow with their number.
    return random.randrange(10**16)


def _has(write: StoredWrite, text: str | None) -> bool:
    return bool(write.value and text and same_json(write.value.decode(), text))


def _digest(text: str) -> bytes:
    return blake2b(sorted_json(text), digest_size=16).digest()
