"""Stores that real releases wrote, imported and then compared with what ADK makes of them."""

import hashlib
import sqlite3
import subprocess
from contextlib import closing

import pytest

from runcontrol.v1 import ledger_pb2 as pb
from runcontrol.v1 import run_control_pb2 as api
from runcontrol_server.contract.adk_ids import session_id
from tests.harness import YES, answer, new_id
from tests.importing.stores import STORES, restore
from tests.ledger.commands import succeeds

# What each session that waits is told, in ADK and here.
ANSWERS = {
    "waiting": ("adk_request_confirmation", {"confirmed": True}, YES),
    "ordering": ("order", {"status": "shipped"}, {"status": "shipped"}),
}
# Today's ADK cannot read a store until it has these columns.
MISSING = {"1.18.0": ["input_transcription", "output_transcription"]}
MISSING["1.4.2"] = [*MISSING["1.18.0"], "custom_metadata", "usage_metadata", "citation_metadata"]


def for_adk(name, uri, postgres):
    statements = [f"ALTER TABLE events ADD {column} JSON" for column in MISSING.get(name.split("-")[0], ())]
    for statement in statements:
        if postgres:
            postgres.sql(uri, statement)
        else:
            with closing(sqlite3.connect(uri.removeprefix("sqlite:///"))) as connection:
                connection.execute(statement)
    if name.endswith("database"):
        return uri.replace("sqlite:", "sqlite+aiosqlite:")
    return uri.replace("postgresql:", "postgresql+asyncpg:")


def checksum(uri, folder, postgres):
    if postgres:
        lines = subprocess.check_output([postgres.bin / "pg_dump", uri]).splitlines()
        return hashlib.sha256(b"".join(line for line in lines if not line.startswith(b"\\"))).digest()
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize("name", STORES)
def test_the_next_prompt_is_the_one_that_adk_sends(name, tenant, adk, provider, tmp_path, request):
    postgres = request.getfixturevalue("postgres") if name.endswith("postgres") else None
    source = restore(name, tmp_path / "source", postgres)
    twin = for_adk(name, restore(name, tmp_path / "twin", postgres), postgres)
    before = checksum(source, tmp_path / "source", postgres)
    assert "0 skipped" in tenant.take(source)
    assert checksum(source, tmp_path / "source", postgres) == before

    sessions = adk("sessions", twin)
    assert len(tenant.ListSessions().sessions) == len(sessions) >= 8
    for (user, id), (state, _) in sessions.items():
        session = tenant.session(session_id("shop", user, id))
        assert (session.user_id, tenant.state(session.session_id)) == (user, state)
        if id in ANSWERS:
            call, response, payload = ANSWERS[id]
            (interrupt,) = session.open_interrupts
            step, given = ("answer", call, response), {"resume": [answer(interrupt, payload)]}
        else:
            assert not session.open_interrupts
            step, given = ("say", "next"), {"text": "next"}
        provider.requests.clear()
        adk("talk", twin, user, id, [step])
        run = tenant.run(session.session_id, streaming=api.STREAMING_MESSAGES, **given).run
        assert run.status == pb.RUN_STATUS_COMPLETED, (id, run)
        expected, sent = provider.requests
        assert sent.body == expected.body, id
    assert "0 problems" in succeeds("verify", "--db", tenant.server.db)


def test_a_role_that_can_only_read_imports_into_a_new_postgres_ledger(postgres, tmp_path):
    # ADK would add an index to this store when it opened it.
    source, role, ledger = (
        restore("1.18.0-postgres", tmp_path, postgres),
        f"r{new_id()}",
        postgres.new_database(),
    )
    postgres.sql(source, f"CREATE ROLE {role} LOGIN; GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}")
    uri = source.replace("postgresql://postgres@", f"postgresql+asyncpg://{role}:p/w@") + "?ssl=disable"
    assert "15 new sessions" in succeeds("import-adk", uri, "--db", ledger, "--dry-run")
    assert postgres.sql(ledger, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == "0"
    assert "15 new sessions" in succeeds("import-adk", uri, "--db", ledger)
    assert "15 unchanged" in succeeds("import-adk", source.replace("ql:", "ql+psycopg2:"), "--db", ledger)
    assert "Checked 15 sessions" in succeeds("verify", "--db", ledger)
