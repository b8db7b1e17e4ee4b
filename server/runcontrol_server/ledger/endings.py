"""The endings of all sessions' runs, in one order that a reader can follow without missing any.

Replicas commit side by side, so a number that is taken inside a run's commit could appear after a higher one.
That commit therefore stores its ending with no position. Later, a round gives positions to the endings that
are committed by then. Rounds follow each other, and a replica that finds another making one does not wait.

Positions grow with the time and are far apart between rounds. So one from a history that this ledger does not
have, such as the part that a fail-over has lost, lies in none of its rounds.
"""

import asyncio
import random
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import Refused, invalid
from runcontrol_server.ledger import tables
from runcontrol_server.ledger.database import Database, LedgerFailed, Row, named
from runcontrol_server.ledger.rows import Address, key_at
from runcontrol_server.ledger.writer import Transaction, Writer
from runcontrol_server.rules.change import Ending
from runcontrol_server.stored.v1 import stored_pb2 as stored

QUERIES = named("endings.sql")
# The notice that there are endings to number.
ENDINGS = "endings"
_AT_ONCE = 500
_RETRY_SECONDS = 0.01


class Cursor(NamedTuple):
    ledger: int
    position: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"([0-9a-f]{1,16})-([0-7][0-9a-f]{15})", text.strip())):
            raise invalid("cursor", "is not one that WatchEndings has given")
        return cls(int(match[1], 16), int(match[2], 16))

    def __str__(self) -> str:
        return f"{self.ledger:x}-{self.position:016x}"


class Audience(NamedTuple):
    tenant: str
    # 0 for all the tenant's users. A user's id would outlast the deletion of their sessions.
    user_alias: int

    @classmethod
    def of(cls, tenant: str, user_id: str) -> Self:
        return cls(tenant, tables.alias(tenant, user_id) if user_id else 0)


class _Round(NamedTuple):
    ledger: int
    previous: int
    first: int
    last: int


@dataclass(frozen=True, slots=True)
class StoredEnding:
    position: int
    session: int
    tenant: str
    # None if its rows are damaged.
    run: pb.Run | None
    # Then `run` is only the outline.
    session_deleted: bool = False


def add_rows(transaction: Transaction, address: Address, endings: list[Ending]) -> None:
    """Only for runs that end here and now. Those that are forked or imported are not news."""
    audience = Audience.of(address.tenant, address.user_id)
    transaction.rows["insert_ending"] = [
        tables.sealed(0, address.key, ending.record.number, *audience, data=_outline(ending.record.run))
        for ending in endings
    ]
    transaction.notices.append(ENDINGS)


def _outline(run: pb.Run) -> bytes:
    return pb.Run(
        session_id=run.session_id,
        run_id=run.run_id,
        agent=run.agent,
        status=run.status,
        end_time=run.end_time,
    ).SerializeToString()


def position_at(seconds_ago: float) -> int:
    return max(key_at(time.time_ns() - int(seconds_ago * 1e9)), 0)


def _ending(row: Row) -> StoredEnding:
    is_deleted, own_row, run_row = row[0], row[1:9], row[9:]
    _, position, session, _, tenant, _, _, outline = own_row
    if not (tables.CHECKS["endings"](own_row) and (is_deleted or tables.is_sound_run(run_row))):
        return StoredEnding(position, session, tenant, None)
    if is_deleted:
        return StoredEnding(position, session, tenant, pb.Run.FromString(outline), session_deleted=True)
    run = stored.RunRecord.FromString(run_row[-1]).run
    run.rewound = run_row[5] == tables.REWOUND
    return StoredEnding(position, session, tenant, run)


class Endings:
    def __init__(self, database: Database, writer: Writer) -> None:
        # Set whenever this replica learns that a run has ended.
        self.added = asyncio.Event()
        self._database = database
        self._writer = writer
        self._numbering = asyncio.Lock()

    async def _round(self, query: str, *parameters: int) -> _Round | None:
        """The checksum is left to `verify`. Refusing the row would stop every stream for good."""
        rows = await self._database.fetch(QUERIES[query], *parameters)
        return _Round(*rows[0][:-1]) if rows else None

    async def number(self) -> Cursor:
        """Gives the cursor that follows every ending that was committed before the call."""
        async with self._numbering:
            while True:
                # In this order: if no round follows `newest`, those endings are still without a position.
                newest = await self._round("newest_round")
                rows = await self._database.fetch(QUERIES["unnumbered"], _AT_ONCE)
                if newest and not rows:
                    # Another replica may have made a round between the two reads.
                    newest = await self._round("newest_round") or newest
                    return Cursor(newest.ledger, newest.last)
                made = await self._try_round(newest, rows)
                if made != await self._round("round_from", made.last):
                    await asyncio.sleep(_RETRY_SECONDS)
                elif len(rows) < _AT_ONCE:
                    return Cursor(made.ledger, made.last)

    async def _try_round(self, newest: _Round | None, rows: Sequence[Row]) -> _Round:
        ledger, previous = (newest.ledger, newest.last) if newest else (random.getrandbits(48), 0)
        # The first position is no ending's. It is the cursor that comes before them all.
        first = max(previous, position_at(0)) + 1 + random.getrandbits(20)
        made = _Round(ledger, previous, first, first + len(rows))
        numbered: list[Row] = []
        for position, row in enumerate(rows, first + 1):
            # A damaged row stays so.
            checksum = tables.checksum((position, *row[2:6]), row[-1]) if tables.CHECKS["endings"](row) else 0
            numbered.append((row[0], row[2], position, checksum, made.last))
        await self._writer.write(
            Transaction({"insert_ending_round": [tables.bare(*made)], "number_ending": numbered})
        )
        return made

    async def oldest(self) -> Cursor:
        """The cursor before all the endings that are kept."""
        if oldest := await self._round("oldest_round"):
            return Cursor(oldest.ledger, oldest.first)
        raise LedgerFailed("the database has lost its latest commits")

    async def check(self, cursor: Cursor) -> None:
        """Refuses a cursor unless the ledger has every ending after it."""
        found = await self._round("round_from", cursor.position)
        if found and found.ledger == cursor.ledger and found.first <= cursor.position:
            return
        oldest, advice = await self.oldest(), "Watch from the start, and skip the runs that you know"
        if oldest.ledger != cursor.ledger:
            raise Refused("CURSOR_UNKNOWN", f"The cursor is of another ledger. {advice}")
        if cursor.position < oldest.position:
            raise Refused(
                "CURSOR_EXPIRED",
                "The cursor is older than the server's --keep-endings. Watch from the start, and find "
                "the runs that ended earlier with ListRuns",
            )
        raise Refused(
            "CURSOR_UNKNOWN",
            f"The ledger lacks the cursor, as after a restore or a fail-over that lost commits. {advice}",
        )

    async def audiences(self, after: int, until: int) -> set[Audience]:
        """All who are to hear of an ending between those positions."""
        rows = await self._database.fetch(QUERIES["audiences"], after, until)
        return {Audience(tenant, user) for tenant, alias in rows for user in (alias, 0)}

    async def measure_page(self, audience: Audience, after: int, until: int) -> tuple[int, int]:
        """The position that a page after `after` reaches, and about its bytes. An empty one has none."""
        reached, size = until, 0
        for position, length in await self._fetch("sizes", audience, after, until):
            reached, size = position, size + length + 64
            if size >= limits.PAGE:
                break
        return reached, size

    async def read(self, audience: Audience | None, after: int, until: int) -> list[StoredEnding]:
        """With no `audience`, of all tenants."""
        return [_ending(row) for row in await self._fetch("endings", audience, after, until)]

    async def _fetch(self, query: str, audience: Audience | None, after: int, until: int) -> Sequence[Row]:
        names: Sequence[Any] = ()
        condition = ""
        if audience and audience.user_alias:
            names, condition = audience, "AND e.tenant = $3 AND e.user_alias = $4 AND e.user_alias <> 0"
        elif audience:
            names, condition = audience[:1], "AND e.tenant = $3"
        return await self._database.fetch(QUERIES[query].format(audience=condition), after, until, *names)

    async def expire(self, before: int) -> bool:
        """Drops some of what lies before that position. Tells whether there was any."""
        if not await self._database.fetch(QUERIES["anything_to_expire"], before):
            return False
        rows: dict[str, list[Row]] = {
            "expire_ending_rounds": [(before, _AT_ONCE)],
            "expire_endings": [(_AT_ONCE,)],
        }
        # The round that stays must not keep its endings, which in a quiet ledger would be for good.
        if (oldest := await self._round("oldest_round")) and oldest.last < before:
            rows["empty_ending_round"] = [(oldest.last, tables.checksum(oldest._replace(first=oldest.last)))]
        await self._writer.write(Transaction(rows))
        return True
