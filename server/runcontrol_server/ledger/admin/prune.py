"""Erases the sessions that have been idle for long, as DeleteSession would."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import Enum

from runcontrol_server.contract import limits
from runcontrol_server.ledger import rows
from runcontrol_server.ledger.admin.connection import Guest
from runcontrol_server.ledger.database import MAINTENANCE, Conflict
from runcontrol_server.ledger.rows import Address
from runcontrol_server.ledger.writer import Writer
from runcontrol_server.stored.v1 import stored_pb2 as stored

_BYTES_AT_ONCE = 4 * limits.MIB
# SQLite has one writer, and a server that waits long for its turn fails its runs.
_LARGEST_BESIDE_A_SERVER = 128 * limits.MIB
_SERVERS_TURN = 0.03


class Kept(Enum):
    BUSY = "it has an active or queued run"
    WAITING = "it waits for input"
    CHANGED = "it changed meanwhile"
    LARGE = "erasing it from outside would stall the server. Use `runcontrol delete`"


@dataclass
class Old:
    address: Address
    last_sequence: int
    size: int
    # None for a session that is erased.
    kept: Kept | None


async def prune(guest: Guest, seconds: float, waiting_too: bool, dry_run: bool) -> AsyncIterator[Old]:
    """Gives each session that has not changed for `seconds`, once its fate is settled."""
    before = rows.key_at(max(time.time_ns() - int(seconds * 1e9), 0))
    writer, after = Writer(guest), 0
    while page := await guest.fetch(MAINTENANCE["sessions_before"], after, before):
        after, group = page[-1][0], list[Old]()
        takes_turns = not guest.shared and await guest.is_served()
        for key, tenant, owner, data, last in page:
            session = stored.Summary.FromString(data).session
            ((size,),) = await guest.fetch(MAINTENANCE["session_size"], key)
            old = Old(
                Address(key, tenant, session.session_id, session.agent, session.user_id),
                last or 0,
                size,
                None,
            )
            if owner is not None or session.active_run_id or session.queued_run_ids:
                old.kept = Kept.BUSY
            elif session.open_interrupts and not waiting_too:
                old.kept = Kept.WAITING
            elif takes_turns and size > _LARGEST_BESIDE_A_SERVER:
                old.kept = Kept.LARGE
            group.append(old)
            if key == after or sum(it.size for it in group) > _BYTES_AT_ONCE:
                if not dry_run:
                    await asyncio.gather(*(_erase(writer, it) for it in group if not it.kept))
                    await asyncio.sleep(_SERVERS_TURN * takes_turns)
                while group:
                    yield group.pop(0)


async def _erase(writer: Writer, old: Old) -> None:
    try:
        await writer.write(rows.deletion_of(old.address, old.last_sequence))
    except Conflict:
        old.kept = Kept.CHANGED
