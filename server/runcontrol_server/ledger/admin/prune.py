"""Erases the sessions that have been idle for long, as DeleteSession would."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import Enum

from runcontrol_server.contract import limits
from runcontrol_server.ledger import rows
from runcontrol_server.ledger.admin.connection import AdminConnection
from runcontrol_server.ledger.database import MAINTENANCE, Conflict
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.writer import Writer
from runcontrol_server.stored.v1 import stored_pb2 as stored

_BYTES_AT_ONCE = 4 * limits.MIB
# SQLite has one writer, and a server that has to wait long to write fails its runs.
_LARGEST_BESIDE_A_SERVER = 128 * limits.MIB
_PAUSE_FOR_THE_SERVER = 0.03


class WhyKept(Enum):
    BUSY = "it has an active or queued run"
    WAITING = "it waits for input"
    CHANGED = "it changed meanwhile"
    LARGE = "erasing it from outside would stall the server. Use `runcontrol delete`"


@dataclass
class IdleSession:
    address: Address
    last_sequence: int
    size: int
    # None for a session that is erased.
    kept: WhyKept | None


async def prune(
    connection: AdminConnection, seconds: float, waiting_too: bool, dry_run: bool
) -> AsyncIterator[IdleSession]:
    """Gives each session that has not changed for `seconds`, once it has been erased or kept."""
    before = rows.key_at(max(time.time_ns() - int(seconds * 1e9), 0))
    writer, after = Writer(connection), 0
    while page := await connection.fetch(MAINTENANCE["sessions_before"], after, before):
        after, group = page[-1][0], list[IdleSession]()
        shares_the_writer = not connection.shared and await connection.is_served()
        for key, tenant, owner, data, last in page:
            session = stored.Summary.FromString(data).session
            ((size,),) = await connection.fetch(MAINTENANCE["session_size"], key)
            idle = IdleSession(
                Address(key, tenant, session.session_id, session.agent, session.user_id),
                last or 0,
                size,
                None,
            )
            if owner is not None or session.active_run_id or session.queued_run_ids:
                idle.kept = WhyKept.BUSY
            elif session.open_interrupts and not waiting_too:
                idle.kept = WhyKept.WAITING
            elif shares_the_writer and size > _LARGEST_BESIDE_A_SERVER:
                idle.kept = WhyKept.LARGE
            group.append(idle)
            if key == after or sum(member.size for member in group) > _BYTES_AT_ONCE:
                if not dry_run:
                    await asyncio.gather(*(_erase(writer, member) for member in group if not member.kept))
                    await asyncio.sleep(_PAUSE_FOR_THE_SERVER * shares_the_writer)
                while group:
                    yield group.pop(0)


async def _erase(writer: Writer, idle: IdleSession) -> None:
    try:
        await writer.write(rows.deletion_of(idle.address, idle.last_sequence))
    except Conflict:
        idle.kept = WhyKept.CHANGED
