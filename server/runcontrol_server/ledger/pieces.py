"""Writes a long job as many short transactions, so that other sessions' commits come between them."""

from runcontrol_server.contract import limits
from runcontrol_server.ledger.database import Row
from runcontrol_server.ledger.writer import Transaction, Writer

PIECE = limits.MIB
# A row takes a database about as long as this many bytes do, so a piece has at most 512.
ROW_COST = 2 * limits.KIB


class Pieces:
    def __init__(self, writer: Writer, in_each: dict[str, list[Row]] | None = None) -> None:
        """`in_each` goes into every transaction."""
        self._writer = writer
        self._in_each = in_each or {}
        self._rows: dict[str, list[Row]] = {}
        self._size = 0

    async def add(self, statement: str, row: Row, size: int = 0) -> None:
        """It is stored no earlier than all that was added before it."""
        self._rows.setdefault(statement, []).append(row)
        self._size += size + ROW_COST
        if self._size >= PIECE:
            await self.flush()

    async def flush(self, also: dict[str, list[Row]] | None = None) -> None:
        rows, size, self._rows, self._size = self._rows | (also or {}), self._size, {}, 0
        if rows:
            await self._writer.write(Transaction(rows | self._in_each, size))
