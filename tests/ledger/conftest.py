import sqlite3
from contextlib import closing
from functools import partial

import pytest

from tests.ledger import sample
from tests.ledger.commands import succeeds


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """The sample on SQLite, and what the API showed of it. Tests leave it as it is."""
    db = tmp_path_factory.mktemp("sample") / "ledger.db"
    return db, sample.make(db)


@pytest.fixture
def db(original, new_ledger):
    """A copy of the sample, on each back end."""
    location = new_ledger()
    succeeds("copy", location, "--db", original[0])
    return location


@pytest.fixture
def file(original, tmp_path):
    """A copy of the sample, on SQLite."""
    succeeds("backup", tmp_path / "ledger.db", "--db", original[0])
    return tmp_path / "ledger.db"


@pytest.fixture(scope="session")
def sql_on(request):
    """Gives a function that runs a statement on a ledger, as another program would."""

    def run(db, statement):
        if db.startswith("postgresql:"):
            return request.getfixturevalue("postgres").sql(db, statement)
        with closing(sqlite3.connect(db)) as connection, connection:
            return "\n".join("|".join(map(str, row)) for row in connection.execute(statement))

    return lambda db: partial(run, str(db))


@pytest.fixture
def sql(db, sql_on):
    return sql_on(db)


@pytest.fixture(scope="session")
def served(new_ledger, sql_on):
    """A server on each back end, with `sql` for its ledger. Tests give their sessions ids of their own."""
    with sample.serving(new_ledger()) as (replica,):
        replica.sql = sql_on(replica.server.db)
        yield replica
