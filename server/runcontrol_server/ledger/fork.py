"""Copies a conversation into a new session, which shares only the content of blobs with it.

The rows are written in pieces, and the session's own row last. Until then the fork's key is listed for
erasure, so one that fails or is cut off by a crash is never seen, and is cleaned up.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from msgspec.structs import replace

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import no_session
from runcontrol_server.ledger import history, rows, tables
from runcontrol_server.ledger.database import Conflict, Damaged, LedgerFailed, Row
from runcontrol_server.ledger.ledger import Ancestor, Ledger, record_of
from runcontrol_server.ledger.pieces import Pieces
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.tables import ROW_OVERHEAD, Counts, RunColumns, RunTable, StoredWrite
from runcontrol_server.ledger.writer import Transaction
from runcontrol_server.rules import progress, titles
from runcontrol_server.rules.session import Session
from runcontrol_server.stored.v1 import stored_pb2 as stored


async def fork(
    ledger: Ledger, source: Address, head: stored.RunRecord | None, target: Address, title: str = ""
) -> pb.Session:
    """Runs keep their ids and numbers. Their events are numbered anew, so the new ledger has no gaps.

    It raises Conflict if the target's id is taken.
    """
    async with hidden_session(ledger, target) as guard:
        return await _Fork(ledger, Pieces(ledger.writer, guard), source, target).make(head, title)


@asynccontextmanager
async def hidden_session(ledger: Ledger, target: Address) -> AsyncIterator[dict[str, list[Row]]]:
    """Lists a new session for erasure, and gives the rows that each of its transactions must have."""
    if await ledger.session(target.tenant, target.session_id):
        raise Conflict("the id is taken")
    replica = ledger.database.replica
    ledger.eraser.forks.add(target.key)
    try:
        await ledger.writer.write(Transaction({"insert_erasure": [tables.erasure_row(target.key, replica)]}))
        yield {"require_fork": [(target.key, replica)]}
    except Conflict:
        if replica != ledger.database.replica:
            raise LedgerFailed("this replica has lost its lease") from None
        raise
    finally:
        ledger.eraser.forks.remove(target.key)


class _Fork:
    def __init__(self, ledger: Ledger, pieces: Pieces, source: Address, target: Address) -> None:
        self._ledger = ledger
        self._pieces = pieces
        self._source = source
        self._target = target
        self._session = Session.new(target.session_id, target.agent, target.user_id, time.time_ns)

    async def make(self, head: stored.RunRecord | None, title: str) -> pb.Session:
        ledger, session, source = self._ledger, self._session, self._source
        runs: list[Ancestor] = []
        if head:
            session.summary.head, session.public.head_run_id = head.number, head.run.run_id
            runs = [run async for run in ledger.ancestors(source.key, head.number, head.depth)][::-1]
        titles.set_drawn(session.summary, await history.drawn_title(ledger, source.key, head))
        titles.set_own(session.summary, title)
        initial_writes = await self._copy_initial_state()
        for group in history.groups(runs):
            await self._copy_group(group)
        copied = {run.columns.number for run in runs}
        session.summary.run_count = max(copied, default=0)
        progress.set_artifacts(session, await ledger.artifacts(source, lambda run, _: run in copied))
        await self._pieces.flush()
        # If it still exists now, nothing was erased under the copy, and its erasure will see the new links.
        if not await ledger.exists(source.key):
            raise no_session(source.session_id)
        session.touch()
        key = self._target.key
        await self._pieces.flush(
            {
                "insert_session": [(None, initial_writes, *rows.session_row(self._target, session.summary))],
                "insert_receipt": [tables.receipt_row(key, *receipt) for receipt in session.change.receipts],
                "delete_erasure": [(key,)],
            }
        )
        return session.public

    async def _copy_initial_state(self) -> int:
        """It is run 0's. Gives the number of writes that the fork has of it."""
        counts = Counts()
        for (expected,) in await self._ledger.read("initial_write_count", self._source.key):
            await self._copy_rows(tables.WRITES, self._rows(tables.WRITES, 0, None), expected, counts)
        return counts.writes

    async def _copy_group(self, group: list[Ancestor]) -> None:
        ledger, key = self._ledger, self._source.key
        # The rows of small runs are read together, and those of a large one as they are copied.
        together: dict[RunTable, dict[int, list[Row]]] = {}
        if group[0].size <= history.PAGE:
            # A run that counts no rows is asked for too, since damage to its count would otherwise drop them.
            numbers = [run.columns.number for run in group]
            for table in _COUNTED:
                together[table] = await history.rows_of_group(ledger, key, table, numbers)
        for effects, *row in await history.own_rows(ledger, key, group):
            run, counts = RunColumns(*row[:-1]), Counts()
            if not tables.are_sound_effects(key, run.number, run.effects_checksum, effects):
                raise Damaged(f"the effects of run {run.run_id!r}")
            for table, count_of in _COUNTED.items():
                found = self._rows(table, run.number, together.get(table))
                await self._copy_rows(table, found, count_of(run), counts)
            record = record_of(row)
            await self._copy_events(record)
            copy = rows.run_row(self._target, record, effects, counts)
            await self._pieces.add("put_run", copy, len(row[-1]) + len(effects))
            for label in rows.label_rows(self._target.key, record):
                await self._pieces.add("insert_label", label)

    async def _rows(self, table: RunTable, run: int, read: dict[int, list[Row]] | None) -> AsyncIterator[Row]:
        if read is not None:
            for row in read[run]:
                yield row
            return
        after = table.start
        while page := await history.page_of_run(self._ledger, self._source.key, table, run, after):
            for row in page:
                yield row
            after = page[-1][table.order_index]

    async def _copy_rows(
        self, table: RunTable, found: AsyncIterator[Row], expected: int, counts: Counts
    ) -> None:
        async for row in found:
            if table is tables.BLOB_LINKS and row[4] == tables.UNFINISHED:
                continue
            expected -= 1
            if copy := self._copy_of(table, row, counts):
                statement, new_row, size = copy
                counts.size += size + ROW_OVERHEAD
                await self._pieces.add(statement, new_row, size)
        if expected:
            raise await self._ledger.absence(self._source.key, table.noun)

    def _copy_of(self, table: RunTable, row: Row, counts: Counts) -> tuple[str, Row, int] | None:
        """Counts it, and gives its statement, row and size. What sessions share is not copied."""
        key, theirs, ours = self._target.key, self._source.scopes[0], self._target.scopes[0]
        if table is tables.WRITES:
            write = StoredWrite(*row)
            if write.scope != theirs:
                return None
            counts.writes += 1
            copy = tables.write_row(key, write.run, ours, write.key, write.blob_id, write.value)
            return "insert_write", copy, len(write.value or b"")
        if table is tables.BLOB_LINKS:
            _, run, blob_id, scope, size, _, _ = row
            if scope != theirs:
                return None
            counts.blobs += 1
            return "put_blob_link", tables.blob_link_row(key, run, blob_id, ours, size), 0
        copy = tables.sealed(key, *row[1:-2], data=row[-1])
        if table is tables.MESSAGES:
            counts.messages += 1
            return "insert_message", copy, len(row[-1])
        counts.records += 1
        return "insert_record", copy, len(row[-1])

    async def _copy_events(self, record: stored.RunRecord) -> None:
        """Also brings the record in line with the copies."""
        session, public, run = self._session, self._session.public, record.run
        first, is_head = public.last_sequence + 1, record.number == session.summary.head
        run.session_id, run.rewound = public.session_id, False
        async for batch in self._ledger.batches_of_run(self._source.key, record, record.last_sequence):
            start, data = public.last_sequence + 1, batch.data
            public.last_sequence += batch.last + 1 - batch.first
            if batch.final and is_head and not record.declined_sequence:
                session.open_interrupts(list(run.interrupts))
            if batch.final or start != batch.first:
                body = batch.events()
                for sequence, event in enumerate(body.events, start):
                    event.sequence = sequence
                if batch.final:
                    body.events[-1].run_ended.CopyFrom(run)
                data = body.SerializeToString()
            copy = replace(batch, session=self._target.key, first=start, last=public.last_sequence, data=data)
            await self._pieces.add("insert_batch_of_fork", copy.row(), len(data))
        record.first_sequence, record.last_sequence = first, public.last_sequence
        record.declined_sequence = record.declined_sequence and public.last_sequence


_COUNTED: dict[RunTable, Callable[[RunColumns], int]] = {
    tables.MESSAGES: lambda run: run.message_count,
    tables.RECORDS: lambda run: run.record_count,
    tables.WRITES: lambda run: run.write_count,
    tables.BLOB_LINKS: lambda run: run.blob_count,
}
