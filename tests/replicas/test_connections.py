"""URLs as providers hand them out, poolers, and the settings that the ledger's connections end up with."""

import asyncio
import shutil
import socket
import time
from urllib.parse import quote

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol_server.contract.errors import StartupError
from runcontrol_server.ledger.backends.postgres_connections import Connector
from runcontrol_server.ledger.ledger import Ledger
from tests.auth.support import Authority
from tests.ledger.commands import fails, succeeds
from tests.replicas.conftest import AGENT, talking
from tests.robustness.cluster import Database, replicas
from tests.robustness.postgres import configure, pgbouncer


def ask(url, query):
    """What the query gives on a connection of the ledger's."""

    async def work():
        ledger = await Ledger.open(url)
        try:
            return (await ledger.database.fetch(query))[0][0]
        finally:
            await ledger.close()

    return asyncio.run(work())


def refusal(url):
    with pytest.raises(StartupError) as caught:
        ask(url, "SELECT 1")
    return str(caught.value)


def through(address, database):
    return database.url.replace(f"127.0.0.1:{database.postgres.port}", address)


@pytest.mark.parametrize(
    ("parameters", "setting", "value"),
    [
        ("channel_binding=prefer&gssencmode=disable&connect_timeout=10&sslsni=1", "jit", "off"),
        ("target_session_attrs=read-write&client_encoding=UTF8", "transaction_read_only", "off"),
        ("application_name=billing", "application_name", "billing"),
        ("fallback_application_name=billing", "application_name", "billing"),
        ("work_mem=9MB", "work_mem", "9MB"),
        ("options=" + quote("-c lock_timeout=7s --work-mem=9MB"), "work_mem", "9MB"),
        ("options=" + quote(r"-csearch_path=public,\ other"), "search_path", "public, other"),
        ("options=" + quote("-S 9216"), "work_mem", "9MB"),
        ("synchronous_commit=remote_apply", "synchronous_commit", "remote_apply"),
    ],
)
def test_a_parameter_has_its_effect(database, parameters, setting, value):
    assert ask(f"{database.url}?{parameters}", f"SHOW {setting}") == value


def test_parameters_outrank_the_rest_of_the_url_as_in_libpq(database):
    url = f"postgresql://nobody@127.0.0.1/absent?port={database.postgres.port}&user=postgres&dbname={database.name}"
    assert ask(url, "SELECT current_database()") == database.name


def test_keepalives_are_set_on_the_socket(database):
    async def options():
        url = f"{database.url}?keepalives=1&keepalives_idle=31&keepalives_interval=11&keepalives_count=4"
        connection = await Connector(f"{url}&tcp_user_timeout=9000", {}).connect()
        read = connection._transport.get_extra_info("socket").getsockopt
        names = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT
        found = (
            read(socket.SOL_SOCKET, socket.SO_KEEPALIVE),
            *(read(socket.IPPROTO_TCP, name) for name in names),
        )
        await connection.close()
        return found

    assert asyncio.run(options()) == (1, 31, 11, 4, 9000)


@pytest.mark.parametrize(
    "parameters",
    [
        "channel_binding=require", "gssencmode=require", "target_session_attrs=standby",
        "connect_timeout=soon", "sslmode=maybe",
        "keepalives_count=1000", "sslrootcert=system&sslmode=require", "sslrootcert=/absent.crt",
        "sslcrl=/absent.crl&sslmode=prefer", "require_auth=scram-sha-256", "pgbouncer=true", "port=1,2",
        "synchronous_commit=off", "default_transaction_isolation=serializable",
    ],
)  # fmt: skip
def test_a_parameter_that_cannot_have_its_effect_is_refused_by_name(database, parameters):
    name = parameters.partition("=")[0]
    assert name.removesuffix("_count") in refusal(f"{database.url}?{parameters}")


def test_the_systems_roots_verify_the_server(database, tmp_path, monkeypatch):
    authority, postgres = Authority(tmp_path), database.postgres
    for source, name in zip(authority.issue_server(), ("server.crt", "server.key"), strict=True):
        target = shutil.copy(source, postgres.folder / "data" / name)
        shutil.chown(target, postgres.folder.stat().st_uid)
        target.chmod(0o600)
    configure(postgres, ssl="on")
    monkeypatch.setenv("SSL_CERT_FILE", str(Authority(tmp_path).ca))
    assert "certificate verify failed" in refusal(f"{database.url}?sslrootcert=system")
    assert "certificate verify failed" in refusal(f"{database.url}?sslrootcert={Authority(tmp_path).ca}")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.ca))
    assert ask(
        f"{database.url}?sslrootcert=system", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
    )


@pytest.mark.parametrize(("theirs", "ours"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_commits_are_durable_and_never_less_so_than_the_database_asks(database, theirs, ours):
    own = Database(database.postgres)
    own.sql(f"ALTER DATABASE {own.name} SET synchronous_commit = {theirs}")
    assert ask(own.url, "SHOW synchronous_commit") == ours


def test_a_read_only_database_is_refused(database):
    with database.read_only():
        assert refusal(database.url).endswith("cannot be opened as a ledger: it is read-only")


def test_replicas_and_commands_work_through_a_stock_pgbouncer(database, session, tmp_path):
    with pgbouncer(database.postgres) as address:
        url = through(address, database)
        assert ask(url, "SHOW idle_in_transaction_session_timeout") == "5s"
        assert ask(f"{url}?options=-cwork_mem%3D9MB", "SHOW work_mem") == "9MB"
        with replicas(2, AGENT, db=url) as (owner, other):
            stream = talking(owner.api, session)
            assert other.api.Cancel(session_id=session).run == stream.finish()
            assert stream.events[-1].run_ended.stop.method == pb.STOP_METHOD_COOPERATIVE
            succeeds("verify", "--db", url)
            assert "1 session" in succeeds("prune", "--older-than", "0s", "--db", url)
            owner.server.stop(), other.server.stop()
        succeeds("copy", tmp_path / "copy.db", "--db", url)


@pytest.mark.parametrize("round_robin", [0, 1])
def test_transaction_pooling_is_refused_by_name(database, round_robin):
    settings = {"pool_mode": "transaction", "server_round_robin": round_robin, "min_pool_size": 3}
    with pgbouncer(database.postgres, **settings) as address:
        assert "transaction pooling" in refusal(through(address, database))
        assert "transaction pooling" in fails("verify", "--db", through(address, database))


def test_a_read_is_repeated_at_whatever_point_its_connection_is_dropped(database):
    async def work():
        ledger = await Ledger.open(database.url)
        for turns in range(12):
            await ledger.database.fetch("SELECT 0")
            # A new statement takes two round trips, and the answer to each is there by the loop's next turn.
            reading = asyncio.create_task(ledger.database.fetch(f"SELECT {turns} + 1"))
            for _ in range(turns):
                await asyncio.sleep(0)
                time.sleep(0.005)
            ledger.database._lease._connector.drop_all()
            assert (await reading)[0][0] == turns + 1
        await ledger.close()

    asyncio.run(work())
