"""Reads a whole table in bounded memory, whatever the sizes of its rows."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from runcontrol_server.contract import limits
from runcontrol_server.ledger.database import Row

# Gives the next rows of a query, at most so many.
Cursor = Callable[[int], Awaitable[Sequence[Row]]]

_SMALL_ROW = 16 * limits.KIB
_SMALL_ROWS_AT_ONCE = 256


async def chunks(
    open_cursor: Callable[[str], Awaitable[Cursor]], query: str, size: str
) -> AsyncIterator[Sequence[Row]]:
    """Gives the small rows many at a time, and then the large ones singly. `size` is SQL for a row's size."""
    for comparison, count in ("<=", _SMALL_ROWS_AT_ONCE), (">", 1):
        take = await open_cursor(f"SELECT * FROM ({query}) scanned WHERE {size} {comparison} {_SMALL_ROW}")
        while rows := await take(count):
            yield rows
