"""Erases, a piece at a time, the rows of deleted sessions and of forks that were never finished."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from runcontrol_server.ledger import tables
from runcontrol_server.ledger.database import ERASING, Conflict, Database, LedgerFailed, Row
from runcontrol_server.ledger.pieces import PIECE, ROW_COST, Pieces
from runcontrol_server.ledger.tables import LOWEST, StoredWrite
from runcontrol_server.ledger.writer import Transaction, Writer
from runcontrol_server.system.tasks import spawn

log = logging.getLogger("runcontrol.ledger")

_PLAIN_TABLES = (
    "batches",
    "messages",
    "records",
    "receipts",
    "labels",
    "runs",
    "memories",
    "memory_vectors",
    "search_documents",
)
# Sessions that are deleted in quick succession share their commits, and the scrub that follows.
_REST_SECONDS = 0.25
_SESSIONS_AT_ONCE = 100


class Eraser:
    """The `erasures` table lists its work, so any replica goes on with what a crash has cut off."""

    def __init__(self, database: Database, writer: Writer) -> None:
        # The keys of the forks that this process is making.
        self.forks: set[int] = set()
        # It gets the key of each session before its rows are erased.
        self.on_found: Callable[[int], None] = lambda key: None
        # Takes erased data out of the database's files, and tells whether it could.
        self.scrub: Callable[[], Awaitable[bool]] | None = None
        self._database = database
        self._writer = writer
        self._task: asyncio.Task[None] | None = None
        self._wanted = self._closed = False
        # A crash may have come between an erasure and its scrub.
        self._needs_scrub = True
        self._settled_keys: set[tuple[str, bytes]] = set()

    def on_lasting_write(self, scope: str, key: bytes) -> None:
        """No rewind can take this write back, so what deleted sessions wrote to its key before can go."""
        self._settled_keys.add((scope, key))
        self.wake()

    def wake(self) -> None:
        """Does whatever there is to do in the background. After a failure, the next call tries again."""
        self._wanted = True
        if not (self._task or self._closed):
            self._task = spawn(self._work())

    async def close(self) -> None:
        self._closed = True
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _work(self) -> None:
        try:
            while self._wanted:
                self._wanted = False
                with suppress(Conflict, LedgerFailed):
                    await self.erase_all()
                await asyncio.sleep(_REST_SECONDS)
        finally:
            self._task = None

    async def erase_all(self) -> bool:
        """Tells whether nothing is left in the files either."""
        me, after, failure = self._database.replica, LOWEST, None
        while rows := await self._database.fetch(ERASING["pending"], me, after, _SESSIONS_AT_ONCE):
            after = rows[-1][0]
            claims = [(key, owner, me) for key, owner in rows if key not in self.forks]
            try:
                await self._erase(claims)
            except LedgerFailed:
                # A session whose pages are corrupt must not keep the others from being erased.
                for claim in claims:
                    try:
                        await self._erase([claim])
                    except LedgerFailed as error:
                        failure = error
            if len(rows) < _SESSIONS_AT_ONCE:
                # Under a steady flow of deletions, the scrub must get its turn.
                break
        await self._erase_under_settled_keys()
        if self._needs_scrub:
            self._needs_scrub = bool(self.scrub and not await self.scrub())
        if failure:
            raise failure
        return not self._needs_scrub

    async def _erase_under_settled_keys(self) -> None:
        keys, self._settled_keys = self._settled_keys, set()
        pieces = Pieces(self._writer)
        try:
            for scope, name in keys:
                self._needs_scrub |= await _Erasure(self._database, pieces, 0).erase_hidden_writes(
                    scope, name
                )
            await pieces.flush()
        except LedgerFailed:
            self._settled_keys |= keys
            raise

    async def _erase(self, claims: list[tuple[int, str, str]]) -> None:
        """Each claim is a session's key, the replica that its erasure names, and this one."""
        if not claims:
            return
        self._needs_scrub = True
        for key, _, _ in claims:
            self.on_found(key)
        await self._writer.write(Transaction({"claim_erasure": [*claims]}))
        pieces = Pieces(self._writer)
        for key, _, me in claims:
            if await self._database.fetch(ERASING["claimed"], key, me):
                await _Erasure(self._database, pieces, key).run()
        await pieces.flush()


class _Erasure:
    """Of one session. Each step can be done twice, and leaves a way to find whatever is still to go."""

    def __init__(self, database: Database, pieces: Pieces, key: int) -> None:
        self._database = database
        self._pieces = pieces
        self._key = key

    async def _read(self, name: str, *parameters: Any) -> Sequence[Row]:
        # SQLite's short reads never yield.
        await asyncio.sleep(0)
        return await self._database.fetch(ERASING[name], *parameters)

    async def run(self) -> None:
        for table in _PLAIN_TABLES:
            await self._erase_table(table)
        await self._erase_blobs()
        await self._erase_writes()
        await self._pieces.add("delete_erasure", (self._key,))

    async def _erase_table(self, table: str) -> None:
        most = PIECE // ROW_COST
        while sizes := await self._read(table, self._key, most):
            size = taken = 0
            while taken < len(sizes) and size < PIECE:
                size += sizes[taken][0] + ROW_COST
                taken += 1
            await self._pieces.add(f"erase_{table}", (self._key, taken), size)
            # A full piece has been stored by now, so the next read starts after it.
            if size < PIECE:
                return

    async def _erase_blobs(self) -> None:
        after: Row = LOWEST, ""
        while links := await self._read("blob_links", self._key, *after):
            for run, blob_id, stays in links:
                if not stays:
                    await self._unlink(self._key, run, blob_id)
            after = links[-1][:2]

    async def _unlink(self, session: int, run: int, blob_id: str) -> None:
        for part, size in await self._read("unwanted_parts", blob_id, session):
            await self._pieces.add("erase_blob_part", (blob_id, part), size)
        await self._pieces.add("erase_blob_link", (session, run, blob_id))

    async def _erase_writes(self) -> None:
        """A live write that other sessions share stays for as long as a rewind can make it current."""
        after: Row = LOWEST, LOWEST
        done: set[tuple[str, bytes]] = set()
        while writes := await self._read("writes", self._key, *after):
            for _, write_id, live, scope, name, size in writes:
                if live != 1 or not str(scope).startswith("["):
                    await self._pieces.add("erase_write", (write_id,), size)
                elif (scope, name) not in done:
                    done.add((scope, name))
                    await self.erase_hidden_writes(scope, name)
            after = writes[-1][:2]

    async def erase_hidden_writes(self, scope: str, name: bytes) -> bool:
        """They can be of sessions deleted long ago. Tells whether there were any."""
        after = LOWEST
        for row in await self._read("lasting_write", scope, name):
            if not tables.is_sound_write(row):
                log.warning("Earlier values of a shared key are kept, since its latest is damaged")
                break
            while hidden := await self._read("hidden_writes", scope, name, after, StoredWrite(*row).id):
                for write_id, session, run, blob_id, size in hidden:
                    if blob_id:
                        await self._unlink(session, run, blob_id)
                    await self._pieces.add("erase_write", (write_id,), size)
                after = hidden[-1][0]
        return after != LOWEST
