"""An admin command's connection to a ledger. It takes no lock or lease, so servers go on beside it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from runcontrol_server.contract import limits
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger.database import Row, Statements

Cursor = Callable[[int], Awaitable[Sequence[Row]]]

_CHUNK_BYTES = 4 * limits.MIB
_CHUNK_ROWS = 128


@dataclass(frozen=True)
class Table:
    """A table's content, on its way to a new ledger."""

    name: str
    columns: list[str]
    rows: AsyncIterator[Row]


class AdminConnection(ABC):
    """It is a `Database`, so the ledger's reader and writer work on it."""

    shared: bool
    replica = "admin"
    # Names the ledger in messages.
    where: str

    @abstractmethod
    async def fetch(self, sql: str, *parameters: Any, long: bool = False) -> Sequence[Row]: ...

    @abstractmethod
    async def commit(self, statements: Statements, size: int) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def snapshot(self) -> None:
        """From here on, every read sees the ledger as it is now."""

    @abstractmethod
    async def is_served(self) -> bool: ...

    @abstractmethod
    async def corruption(self) -> list[str]:
        """What the database's own checks find."""

    @abstractmethod
    async def _cursor(self, sql: str, *parameters: Any) -> Cursor: ...

    async def watch(
        self,
        on_notice: Callable[[str], None],
        on_renewed: Callable[[float], None],
        on_expelled: Callable[[], None],
    ) -> None:
        raise TypeError("an admin connection has no lease to keep")

    async def stream(self, sql: str, *parameters: Any) -> AsyncIterator[Row]:
        """Reads a snapshot a few rows at a time: the larger they turn out to be, the fewer.

        PostgreSQL keeps each stream's cursor until the snapshot ends, so it is for whole tables only.
        """
        take, count = await self._cursor(sql, *parameters), 4
        while True:
            rows = await take(count)
            for row in rows:
                yield row
            if len(rows) < count:
                return
            largest = max(sum(len(value) for value in row if isinstance(value, bytes)) for row in rows)
            count = max(min(count * 4, _CHUNK_ROWS, _CHUNK_BYTES // (largest + 1)), 1)


def require_current(where: str, upgrade: str) -> None:
    if upgrade:
        raise StartupError(
            f"{where} is empty or has an older format. `runcontrol serve` brings it up to date"
        )
