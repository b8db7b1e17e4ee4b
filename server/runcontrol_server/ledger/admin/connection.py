"""An admin command's connection to a ledger. It takes no lock or lease, so servers go on beside it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger import scanning
from runcontrol_server.ledger.database import FORMAT, MAINTENANCE, Row, Statements
from runcontrol_server.ledger.scanning import Cursor as Cursor

_ROWS_AT_ONCE = 128
# The columns that can be large, by table.
_DATA = {
    "sessions": ["summary"],
    "runs": ["record", "effects"],
    "writes": ["value"],
    "search_documents": ["words"],
    "memories": ["sketches", "words", "value", "extra"],
    **{
        table: ["data"] for table in ("batches", "messages", "records", "blobs", "receipts", "memory_vectors")
    },
}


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

    async def scrub(self) -> bool:
        """Takes what has been erased out of a SQLite ledger's files. Tells whether it could."""
        return True

    async def format(self) -> int:
        return int((await self.fetch(MAINTENANCE["format"]))[0][0])

    async def refuse_older_format(self) -> None:
        if (version := await self.format()) < FORMAT:
            raise StartupError(
                f"{self.where} has ledger format {version}, and this command needs format {FORMAT}. Save it "
                "with `runcontrol ledger backup`, stop its servers, and run `runcontrol ledger upgrade`"
            )

    async def stream(self, sql: str, *parameters: Any) -> AsyncIterator[Row]:
        """Reads small rows from a snapshot.

        PostgreSQL keeps each stream's cursor until the snapshot ends, so it is for whole tables only.
        """
        take = await self._cursor(sql, *parameters)
        while rows := await take(_ROWS_AT_ONCE):
            for row in rows:
                yield row

    async def scan(self, table: str) -> AsyncIterator[Row]:
        """Reads all the rows of a table from a snapshot, in no particular order."""
        size = " + ".join(f"coalesce(length({column}), 0)" for column in _DATA.get(table, ())) or "0"
        async for rows in scanning.chunks(self._cursor, f"SELECT * FROM {table}", size):
            for row in rows:
                yield row


def require_current(where: str, version: int) -> None:
    """Refuses a database that is no ledger yet. Each command says which formats it takes."""
    if not version:
        raise StartupError(f"{where} is empty. `runcontrol serve` makes a ledger of it")
