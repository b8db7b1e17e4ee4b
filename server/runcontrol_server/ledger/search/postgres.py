"""The full-text index on PostgreSQL: a GIN index of each document as a tsvector."""

from runcontrol_server.ledger.backends.postgres import Postgres
from runcontrol_server.ledger.database import named
from runcontrol_server.ledger.search.documents import Revision, has_all, statements_of
from runcontrol_server.ledger.search.words import Term

_SQL = named("search/postgres.sql")
_LATEST = 256


class PostgresWords:
    def __init__(self, database: Postgres) -> None:
        self._database = database

    async def store(self, revisions: list[Revision]) -> None:
        await self._database.commit_aside([(_SQL["no_wait_for_the_disk"], [()]), *statements_of(revisions)])

    async def find(self, tenant: str, terms: list[Term], before: int, most: int) -> list[int]:
        """GIN gives all its matches, in no order. For common words the latest documents are enough."""
        fetch, query = self._database.fetch, _SQL["among_latest"].format(conditions=has_all(terms, 4))
        latest = await fetch(query, tenant, before, _LATEST, *(term.needle for term in terms), long=True)
        found = sorted((key for key, matches in latest if matches), reverse=True)[:most]
        if len(found) < most and len(latest) == _LATEST:
            wanted = " & ".join(f"'{term.text}'{':*' if term.is_prefix else ''}" for term in terms)
            before = min(key for key, _ in latest)
            found += [
                key for (key,) in await fetch(_SQL["by_words"], wanted, before, most - len(found), long=True)
            ]
        return found
