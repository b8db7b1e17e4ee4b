"""What the ledger needs from a database, and the SQL that both back ends share."""

import re
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, Protocol

from runcontrol_server.contract.errors import Refused

Row = Sequence[Any]
# A statement from writes.sql, with the rows of parameters to run it for.
Statements = list[tuple[str, list[Row]]]

# Where replicas tell each other what they have committed.
CHANNEL = "runcontrol"
# In a backup, the owner of each session that had one.
BACKUP = "backup"

_SQL = files(__package__) / "sql"
_FRAGMENTS = {
    "run": "r.message_count, r.record_count, r.write_count, r.blob_count, r.size, r.place, r.created,"
    " r.place_checksum, r.effects_checksum, r.session, r.number, r.run_id, r.previous, r.depth, r.status,"
    " r.tenant, r.agent, r.user_id, r.alias, r.ended, r.checksum",
    # Never waits, and lasts until the commit.
    "rounds_lock": "pg_try_advisory_xact_lock(1919905380)",
    # A session's row follows the columns of its last batch, which `last_batch` joins to it.
    "session": "b.session, b.first, b.last, b.run, b.final, b.checksum, s.owner, s.write_count, s.key,"
    " s.tenant, s.session_id, s.agent, s.user_id, s.alias, s.updated, s.sequence, s.waiting,"
    " s.checksum, s.summary",
    "last_batch": "b.session = s.key"
    " AND b.first = (SELECT first FROM batches WHERE session = s.key ORDER BY first DESC LIMIT 1)",
}


def expanded(sql: str) -> str:
    """Without its comments, and with the fragment for each word after an @."""
    return re.sub(r"@(\w+)", lambda word: _FRAGMENTS[word[1]], re.sub(r"--.*\n", "", sql)).strip()


def sql_file(name: str) -> str:
    return (_SQL / name).read_text()


def named(file: str) -> dict[str, str]:
    parts = re.split(r"^-- name: (\w+)\n", sql_file(file), flags=re.MULTILINE)
    return {name: expanded(text) for name, text in zip(parts[1::2], parts[2::2], strict=True)}


READS = named("reads.sql")
WRITES = named("writes.sql")
ERASING = named("erasing.sql")
REPLICAS = named("replicas.sql")
MAINTENANCE = named("maintenance.sql")
SEARCH = named("search/shared.sql")
FORMAT = 2


class Conflict(Exception):
    """The transaction broke a constraint, because another replica changed the session first."""


class LedgerFailed(Exception):
    """The database could not be read or written."""


class Damaged(Refused):
    """A row of one session fails its checksum, or is not where it must be. Trying again does not help."""

    def __init__(self, what: str) -> None:
        advice = "Restore the ledger from a backup, or delete the session"
        super().__init__("SESSION_DAMAGED", f"The ledger has damage in {what}. {advice}")
        self.what = what


class Database(Protocol):
    # Whether other replicas use it too.
    shared: bool

    @property
    def replica(self) -> str:
        """This process's name in the `replicas` table."""

    async def fetch(self, sql: str, *parameters: Any, long: bool = False) -> Sequence[Row]:
        """`long` marks a query that may read much, and so must not run on the loop."""

    async def commit(self, statements: Statements, size: int) -> None:
        """Runs one durable transaction of about `size` bytes. Calls never overlap.

        Called again with the same list after a LedgerFailed, it stores it once.
        """

    async def watch(
        self,
        on_notice: Callable[[str], None],
        on_renewed: Callable[[float], None],
        on_expelled: Callable[[], None],
    ) -> None:
        """Keeps the lease and passes on notices, until cancelled. An empty notice says some were missed.

        `on_renewed` gets the time, on the monotonic clock, until which workers may act. `on_expelled` says
        that the lease is lost.
        """

    async def close(self) -> None: ...
