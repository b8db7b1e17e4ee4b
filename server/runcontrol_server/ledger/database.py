"""What the ledger needs from a database, and the SQL that both back ends share."""

import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, Protocol

from runcontrol_server.contract.errors import Refused, StartupError

Row = Sequence[Any]
# A statement from writes.sql, with the rows of parameters to run it for.
Statements = list[tuple[str, list[Row]]]

# Where replicas tell each other what they have committed.
CHANNEL = "runcontrol"

# Seconds between a replica's giving its runs up and the end of its lease, in which it has to stop them.
LEASE_MARGIN = 2.5

_SQL = files(__package__) / "sql"


def _named(file: str) -> dict[str, str]:
    parts = re.split(r"^-- name: (\w+)\n", (_SQL / file).read_text(), flags=re.MULTILINE)
    return {
        name: re.sub(r"--.*\n", "", text).strip() for name, text in zip(parts[1::2], parts[2::2], strict=True)
    }


READS = _named("reads.sql")
WRITES = _named("writes.sql")
REPLICAS = _named("replicas.sql")
MAINTENANCE = _named("maintenance.sql")
# Migration N takes a ledger from format N - 1 to format N.
MIGRATIONS = [
    file.read_text() for file in sorted((_SQL / "migrations").iterdir(), key=lambda file: file.name)
]
FORMAT = len(MIGRATIONS)


def upgrade_script(where: str, tables: set[str], version: int, **types: str) -> str:
    """The SQL that brings a database with these tables to the current format. Empty if it is there."""
    if tables and "runcontrol_format" not in tables:
        raise StartupError(
            f"{where} is not a RunControl ledger: it has other tables, such as {min(tables)!r}"
        )
    if version > FORMAT:
        raise StartupError(
            f"{where} has ledger format {version}; this release reads up to {FORMAT}. Upgrade RunControl"
        )
    if version == FORMAT:
        return ""
    steps = "".join(MIGRATIONS[version:]).format(**types)
    return f"{steps}DELETE FROM runcontrol_format; INSERT INTO runcontrol_format VALUES ({FORMAT});"


class Conflict(Exception):
    """The transaction broke a constraint, because another replica changed the session first."""


class LedgerFailed(Exception):
    """The database could not be read or written."""


class Damaged(Refused):
    """A row of one session fails its checksum, or is not where it must be. Trying again does not help."""

    def __init__(self, what: str) -> None:
        advice = "Restore the ledger from a backup, or delete the session"
        super().__init__("SESSION_DAMAGED", f"The ledger has damage in {what}. {advice}")


class Database(Protocol):
    # Whether other replicas use it too.
    shared: bool
    # This process's name in the `replicas` table.
    replica: str

    async def fetch(self, sql: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        """`long` marks a query that may read much, and so must not run on the loop."""

    async def commit(self, statements: Statements, size: int) -> None:
        """Runs one durable transaction of about `size` bytes. Calls never overlap."""

    async def watch(
        self,
        on_notice: Callable[[str], None],
        on_renewed: Callable[[float], None],
        on_expelled: Callable[[], None],
    ) -> None:
        """Keeps the lease and passes on notices, until cancelled. An empty notice says some were missed.

        `on_renewed` gets the time, on the monotonic clock, at which `on_expelled` follows without another
        renewal. Other replicas leave this one's runs alone for `LEASE_MARGIN` seconds more.
        """

    async def close(self) -> None: ...
