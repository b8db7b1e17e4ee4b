"""The webhook's queue: which replica sends, how far it has read, and what it has yet to deliver."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from runcontrol_server.ledger import tables
from runcontrol_server.ledger.database import Row
from runcontrol_server.ledger.endings import QUERIES, Cursor
from runcontrol_server.ledger.ledger import Ledger
from runcontrol_server.ledger.writer import Transaction

log = logging.getLogger("runcontrol.webhook")

_AT_ONCE = 500


class Delivery(NamedTuple):
    # That of its ending.
    position: int
    # The attempts that have failed.
    failures: int
    # In milliseconds since the epoch.
    due: int


class Deliveries:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._database = ledger.database

    async def claim(self, head: Cursor) -> int | None:
        """How far the endings are queued, or None if another replica sends. A new queue is at `head`."""
        me = self._database.replica
        rows = await self._database.fetch(QUERIES["webhook"])
        if not (rows and rows[0][-1]):
            claim: Row = me, *tables.bare(head.position)
            await self._ledger.writer.write(Transaction({"claim_webhook": [claim]}))
            rows = await self._database.fetch(QUERIES["webhook"])
        if not rows or rows[0][1] != me:
            return None
        if tables.CHECKS["webhook"](rows[0][:-1]):
            return int(rows[0][2])
        log.error("The webhook's place in the ledger is damaged, so all that is kept is delivered again")
        return (await self._ledger.endings.oldest()).position

    async def queue(self, after: int, head: Cursor, now: int) -> int:
        """Adds some of the endings up to `head`, and gives the position that it has reached."""
        rows = await self._database.fetch(QUERIES["positions"], after, head.position, _AT_ONCE)
        reached = int(rows[-1][0]) if len(rows) == _AT_ONCE else head.position
        writes: dict[str, list[Row]] = {
            "insert_delivery": [tables.bare(position, 0, now) for (position,) in rows],
            "advance_webhook": [(self._database.replica, *tables.bare(reached))],
        }
        await self._ledger.writer.write(Transaction(writes))
        return reached

    async def next(self, most: int) -> list[Delivery]:
        """Those that are due first. A damaged one is due now."""
        return [
            Delivery(*row[:-1]) if tables.CHECKS["deliveries"](row) else Delivery(row[0], 0, 0)
            for row in await self._database.fetch(QUERIES["next_deliveries"], most)
        ]

    async def settle(self, finished: Iterable[int], postponed: Iterable[Delivery]) -> None:
        writes: dict[str, list[Row]] = {
            "delete_delivery": [(position, self._database.replica) for position in finished],
            "postpone_delivery": [
                (*tables.bare(*delivery), self._database.replica) for delivery in postponed
            ],
        }
        await self._ledger.writer.write(Transaction(writes))

    async def count(self) -> int:
        return int((await self._database.fetch(QUERIES["count_deliveries"], long=True))[0][0])
