import socket

import pytest

from runcontrol_server.testing import Server
from tests.replicas.conftest import AGENT
from tests.robustness.cluster import Database, replicas


def complaint(url, password="hunter2"):
    """All that a server prints before it gives up."""
    with pytest.raises(RuntimeError) as caught:
        Server(AGENT, db=url.replace("postgres@", f"postgres:{password}@"))
    (line,) = str(caught.value).splitlines()[1:]
    assert "hunter" not in line and "ter2" not in line
    return line


def test_replicas_that_start_together_migrate_once(postgres):
    database = Database(postgres)
    with replicas(4, AGENT, db=database.url) as started:
        assert [replica.api.run("shared", "hello").text for replica in started] == ["echo: hello"] * 4
        assert database.sql("SELECT count(*) FROM runcontrol_format") == "1"
        assert len(database.leases()) == 4


def test_a_foreign_database_is_refused_and_left_alone(postgres):
    database = Database(postgres)
    database.sql("CREATE TABLE invoices (id INT)")
    assert "is not a RunControl ledger: it has other tables, such as 'invoices'" in complaint(database.url)
    assert database.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == "invoices"


def test_a_newer_ledger_is_refused(postgres):
    database = Database(postgres)
    database.sql("CREATE TABLE runcontrol_format AS SELECT 999 AS version")
    assert "has ledger format 999" in complaint(database.url)


def test_a_missing_database_is_named(postgres):
    assert 'database "absent" does not exist' in complaint(postgres.url("absent"))


def test_an_unreachable_database_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        line = complaint(f"postgresql://postgres@{address}/runs")
    assert f"The database 'runs' at {address} cannot be opened as a ledger" in line


@pytest.mark.parametrize("password", ["hun/ter2", "hunter?2", "hun#ter2", "hun@ter2", "hun[ter2"])
def test_a_password_that_breaks_the_url_is_not_quoted(postgres, password):
    assert "Percent-encode" in complaint(postgres.url(), password)
