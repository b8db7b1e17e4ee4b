"""Erases the sessions that have been idle for long, as DeleteSession would."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import Enum

from runcontrol_server.ledger import rows
from runcontrol_server.ledger.admin.connection import AdminConnection
from runcontrol_server.ledger.database import MAINTENANCE, Conflict, Row
from runcontrol_server.ledger.erasure import Eraser
from runcontrol_server.ledger.ledger import DamagedSession, session_of
from runcontrol_server.ledger.memories import HOLDS_MEMORIES
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.tables import LOWEST
from runcontrol_server.ledger.writer import Writer

# SQLite has one writer, and the server's commits must get their turns.
_PAUSE_FOR_THE_SERVER = 0.03
_POLL_SECONDS = 0.05


class WhyKept(Enum):
    BUSY = "it has an active or queued run"
    WAITING = "it waits for input"
    REMEMBERED = "long-term memory has something from it"
    CHANGED = "it changed meanwhile"
    DAMAGED = "it is damaged, so its age is unknown. `runcontrol delete` erases it"


@dataclass
class IdleSession:
    address: Address
    last_sequence: int
    size: int
    # None for a session that is erased.
    kept: WhyKept | None


async def prune(
    connection: AdminConnection, seconds: float, waiting_too: bool, remembered_too: bool, dry_run: bool
) -> AsyncIterator[IdleSession]:
    """Gives each session that has not changed for `seconds`, once it has been deleted or kept.

    It ends when the rows of all deleted sessions are erased, but for those made since it began.
    """
    await connection.refuse_older_format()
    began = rows.key_at(time.time_ns())
    before = max(began - rows.key_at(int(seconds * 1e9)), 0)
    writer, after = Writer(connection), LOWEST
    while page := await connection.fetch(MAINTENANCE["sessions_before"], after, before):
        group = [await _judge(connection, row, waiting_too, remembered_too) for row in page]
        after = group[-1].address.key
        if not dry_run:
            await asyncio.gather(*(_delete(writer, idle) for idle in group if not idle.kept))
            if not connection.shared and await connection.is_served():
                await asyncio.sleep(_PAUSE_FOR_THE_SERVER)
        for idle in group:
            yield idle
    if not dry_run:
        await _finish(connection, writer, began)


async def _judge(
    connection: AdminConnection, row: Row, waiting_too: bool, remembered_too: bool
) -> IdleSession:
    try:
        found = session_of(row)
    except DamagedSession as error:
        return IdleSession(error.address, 0, 0, WhyKept.DAMAGED)
    session, kept = found.summary.session, None
    if found.owner is not None or session.active_run_id or session.queued_run_ids:
        kept = WhyKept.BUSY
    elif session.open_interrupts and not waiting_too:
        kept = WhyKept.WAITING
    elif not remembered_too and await connection.fetch(
        HOLDS_MEMORIES, found.address.key, time.time_ns() // 1000
    ):
        kept = WhyKept.REMEMBERED
    ((size,),) = await connection.fetch(MAINTENANCE["session_size"], found.address.key)
    return IdleSession(found.address, session.last_sequence, size, kept)


async def _delete(writer: Writer, idle: IdleSession) -> None:
    try:
        await writer.write(rows.deletion_of(idle.address, idle.last_sequence))
    except Conflict:
        idle.kept = WhyKept.CHANGED


async def _finish(connection: AdminConnection, writer: Writer, last_key: int) -> None:
    """A server erases between its own commits, and so holds up none of its calls. Without one, this does."""
    eraser = Eraser(connection, writer)
    eraser.scrub = connection.scrub
    while True:
        is_scrubbed = await connection.is_served() or await eraser.erase_all()
        if is_scrubbed and not await connection.fetch(MAINTENANCE["erasure_to_wait_for"], last_key):
            return
        await asyncio.sleep(_POLL_SECONDS)
